//! A recording that takes up jobs as they come, and goes on until a signal ends it.

use std::io::Write;

use anyhow::Result;
use commprobe_host::process;
use commprobe_launch::signals;

use super::pace::Pace;
use super::sources::Sources;
use super::{Mode, Options, Target, target};

/// If `output` blocks, so does the recorder, and the sources drop and count their events.
pub fn record_until_stopped(
    options: &Options,
    output: impl Write + 'static,
    on_start: impl FnOnce(),
) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        let roots = present_roots(&options.target)?;
        let subject = options.target.subject(&roots);
        let mut sources = Sources::start(options, subject, Box::new(output), Mode::Continuous)?;
        sources.cover_running(&roots)?;
        let mut pace = Pace::of(&sources)?;
        on_start();
        while !sources.sink.recorder.has_failed() {
            sources.drain();
            tokio::select! {
                biased;
                () = signals::stop_requested() => break,
                () = pace.wait(&sources) => {}
            }
        }
        Ok(sources.finish()?)
    })
}

/// A selector need not pick anything yet.
fn present_roots(target: &Target) -> Result<Vec<u32>> {
    let Target::Running { pids, selectors } = target else { return Ok(Vec::new()) };
    let named = pids.iter().map(|id| process::process_of(*id));
    named.chain(target::select(selectors).into_iter().map(Ok)).collect()
}
