//! Reads one thread's ring. Nothing in it is trusted.

use std::sync::atomic::Ordering::Relaxed;

use commprobe_abi::call::{Call, kind};
use commprobe_abi::segment::Cursor;
use commprobe_trace::Omission;

use super::memory::Mapping;
use crate::clock;
use crate::clock::{CycleClock, SECOND};
use crate::recorder::Stream;
use crate::sink::{Caller, Sink};

/// Converts between the job's stamps and the trace's time.
#[derive(Clone, Copy)]
pub struct JobClock {
    pub counts_cycles: bool,
    pub offset_ns: u64,
}

impl JobClock {
    #[inline(always)]
    pub fn time(self, stamp: u64, cycles: &CycleClock) -> u64 {
        if self.counts_cycles { cycles.time(stamp) } else { stamp.wrapping_sub(self.offset_ns) }
    }

    pub fn stamp(self, time: u64, cycles: &CycleClock) -> u64 {
        if self.counts_cycles { cycles.cycles(time) } else { time.wrapping_add(self.offset_ns) }
    }
}

#[derive(Clone, Copy, Default)]
pub struct Reader {
    /// The owner's id on the host, from its first record on.
    pub tid: Option<u32>,
    last_stamp: u64,
    last_time: u64,
    /// It offered a record that was never written. Reading on would make this process allocate
    /// the job's memory.
    pub is_damaged: bool,
}

pub fn skip(mapping: &Mapping, cursor: &Cursor, count: u64) {
    mapping.header().pool.take(cursor, count, |_, _| Some(()));
}

impl Reader {
    pub fn take(
        &mut self,
        (mapping, cursor): (&Mapping, &Cursor),
        count: u64,
        (clock, cycles): (JobClock, &CycleClock),
        caller: Caller,
        sink: &mut Sink,
    ) {
        let (stream, latest) = (Stream::Calls(caller.probe), clock::now() + SECOND);
        if !sink.recorder.has_room_for(count) {
            skip(mapping, cursor, count);
            return self.lose(count, (caller.pid, stream), sink);
        }
        let mut left = count;
        let outcome = mapping.header().pool.take(cursor, count, |chunk, range| {
            for record in &mapping.chunks().get(chunk)?.0[range] {
                let call = Some(record.load()).filter(|call| call.kind != 0)?;
                left -= 1;
                if self.pass_on(&call, (clock, cycles), latest, caller, sink).is_none() {
                    sink.recorder.count_lost(stream, 1);
                }
            }
            Some(())
        });
        if outcome.is_none() {
            self.is_damaged = true;
            sink.recorder.count_lost(stream, left);
            let text = format!(
                "Pid {} has damaged one of its rings, which is read no further.",
                caller.pid
            );
            sink.recorder.omit(Omission::Calls, text);
        }
    }

    #[inline(always)]
    fn pass_on(
        &mut self,
        call: &Call,
        (clock, cycles): (JobClock, &CycleClock),
        latest: u64,
        caller: Caller,
        sink: &mut Sink,
    ) -> Option<()> {
        let is_time = call.since != 0 && !matches!(call.kind, kind::PROXY_OP | kind::COLLECTIVE);
        let since = if is_time { clock.time(call.since, cycles) } else { call.since };
        let mut time = self.last_time;
        if call.time != self.last_stamp {
            // A step in the conversion must not reorder a thread's records.
            time = Some(clock.time(call.time, cycles).max(time)).filter(|time| *time <= latest)?;
            if call.kind != kind::SETUP {
                (self.last_stamp, self.last_time) = (call.time, time);
            }
        }
        sink.call(caller, &Call { time, since, ..*call });
        Some(())
    }

    pub fn count_dropped(&self, cursor: &Cursor, whose: (u32, Stream), sink: &mut Sink) {
        if cursor.dropped().load(Relaxed) != 0 {
            self.lose(cursor.dropped().swap(0, Relaxed), whose, sink);
        }
    }

    fn lose(&self, count: u64, (pid, stream): (u32, Stream), sink: &mut Sink) {
        sink.recorder.count_lost(stream, count);
        sink.recorder.gap(stream, pid, self.last_time + 1, clock::now());
    }
}
