//! Analyses a trace from its file.

use std::io::{self, Read};

use commprobe_report::{Report, StepEntry};
use commprobe_trace::Reader;

use crate::ledger::Step;
use crate::pairing::Transfer;
use crate::summary::StepNames;
use crate::{Analyser, Observer};

/// Reads a whole trace. The analyser comes back for what the report does not hold.
pub fn analyse(
    mut reader: Reader<impl Read + Send>,
    observer: &mut impl Observer,
) -> io::Result<(Report, Analyser)> {
    let mut analyser = Analyser::default();
    reader.each_block(|block| analyser.feed(block, observer))?;
    analyser.close(observer);
    observer.trace_end(&analyser)?;
    Ok((analyser.report(reader.damage()), analyser))
}

pub fn report(reader: Reader<impl Read + Send>) -> io::Result<Report> {
    Ok(analyse(reader, &mut ())?.0)
}

/// Names each block's steps at its end, when more is known of their ranks.
struct Lister<F> {
    steps: Vec<Step>,
    visit: F,
}

impl<F: FnMut(StepEntry) -> io::Result<()>> Observer for Lister<F> {
    fn step(&mut self, _: &Analyser, step: &Step, _: &Transfer) {
        self.steps.push(*step);
    }

    fn block_end(&mut self, analyser: &Analyser) -> io::Result<()> {
        let mut names = StepNames::default();
        self.steps.drain(..).try_for_each(|step| (self.visit)(names.entry(analyser, &step)))
    }
}

/// Gives every step to `visit`, in the order in which they ended.
pub fn each_step(
    reader: Reader<impl Read + Send>,
    visit: impl FnMut(StepEntry) -> io::Result<()>,
) -> io::Result<()> {
    analyse(reader, &mut Lister { steps: Vec::new(), visit }).map(drop)
}
