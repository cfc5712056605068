//! What a view hears of a trace while it is analysed, beyond the totals in its report.

use std::io;

use commprobe_trace::{Event, Pid, Tid, Timestamp};

use super::Analyser;
use crate::calls::Call;
use crate::ledger::Step;
use crate::pairing::Transfer;
use crate::threads::timeline::Stretch;

/// A time in which a proxy or a compute thread could not run, long enough for a peer to notice.
pub struct Stall {
    pub pid: Option<Pid>,
    pub tid: Tid,
    pub stretch: Stretch,
}

pub trait Observer {
    /// Comes before the analyser takes the event in.
    #[inline(always)]
    fn event(&mut self, _: &Analyser, _: &Event) {}

    /// Steps come in the order in which they ended.
    fn step(&mut self, _: &Analyser, _: &Step, _: &Transfer) {}

    /// Each rank's calls to synchronising collectives come in the order in which they ended.
    fn call(&mut self, _: &Call) {}

    /// The calls on some connections ceased or began to be seen.
    fn gap(&mut self, _: &Analyser, _time: Timestamp) {}

    /// Gathering them takes a pass over all threads, so only those who ask are told.
    fn wants_stalls(&self) -> bool {
        false
    }

    fn stall(&mut self, _: &Analyser, _: &Stall) {}

    /// An error ends the analysis.
    fn block_end(&mut self, _: &Analyser) -> io::Result<()> {
        Ok(())
    }

    fn trace_end(&mut self, analyser: &Analyser) -> io::Result<()> {
        self.block_end(analyser)
    }
}

impl Observer for () {}

impl Observer for Vec<Step> {
    fn step(&mut self, _: &Analyser, step: &Step, _: &Transfer) {
        self.push(*step);
    }
}
