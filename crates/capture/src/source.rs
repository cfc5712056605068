//! What a recording asks of each of its sources, in the order of a recording's life.

use commprobe_trace::Released;

use crate::kernel::KernelEvent;
use crate::sink::Sink;

pub trait EventSource {
    /// Takes up a process that was not born traced.
    fn cover(&mut self, _: &mut Sink, _pid: u32) {}

    /// Hands over what has come since the last call. It runs at the recording's pace.
    fn drain(&mut self, _: &mut Sink) {}

    /// Hears of something that the kernel's programs saw.
    fn react(&mut self, _: &mut Sink, _: &KernelEvent) {}

    /// Runs four times a second.
    fn upkeep(&mut self, _: &mut Sink) {}

    /// Forgets what has ended, in a recording that outlasts its jobs, and adds what it had of that.
    fn release(&mut self, _: &Sink, _: &mut Released) {}

    /// Returns once nothing of it is left in the job. What happens after the trace's `end` is no part of it.
    fn finish(self: Box<Self>, _: &mut Sink, _end: u64) {}
}
