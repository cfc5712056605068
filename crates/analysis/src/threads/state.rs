//! Whether a thread has a CPU, as far as the scheduler's events tell.

use commprobe_report::Cause;
use commprobe_trace::Timestamp;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum RunState {
    #[default]
    Unknown,
    /// Runnable when tracing began. Its next switch tells whether it had the CPU.
    Found {
        since: Timestamp,
        cpu: u16,
    },
    Running {
        since: Timestamp,
    },
    Asleep {
        since: Timestamp,
    },
    Waiting(Wait),
    Gone,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Wait {
    pub since: Timestamp,
    /// The time before this is already on the timeline.
    pub booked: Timestamp,
    pub cpu: u16,
    /// The cause while no other task has the CPU. `Throttled` holds in any case.
    pub otherwise: Cause,
}

impl Wait {
    pub fn new(since: Timestamp, cpu: u16, otherwise: Cause) -> Self {
        Self { since, booked: since, cpu, otherwise }
    }
}
