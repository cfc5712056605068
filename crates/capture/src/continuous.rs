//! A recording that takes up jobs as they come, and goes on until a signal ends it.

use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use commprobe_host::process;
use commprobe_launch::signals;

use super::session::{DRAIN_EVERY, KernelWakeup};
use super::sources::Sources;
use super::{Mode, Options, Target, target};

/// Each wake-up costs, so it is as late as the sources allow. The kernel's ring holds 50,000 events.
fn pause(sources: &Sources) -> Duration {
    let is_lively = sources.kernel.as_ref().is_some_and(|kernel| kernel.last_records > 200);
    if sources.sees_calls() {
        DRAIN_EVERY
    } else if is_lively {
        Duration::from_millis(25)
    } else if sources.sink.catalogue.pids().next().is_some() {
        Duration::from_millis(250)
    } else {
        Duration::from_secs(1)
    }
}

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
        let wakeup = KernelWakeup::of(sources.kernel.as_ref())?;
        on_start();
        while !sources.sink.recorder.has_failed() {
            sources.drain();
            tokio::select! {
                biased;
                () = signals::stop_requested() => break,
                () = wakeup.rung() => {}
                () = tokio::time::sleep(pause(&sources)) => {}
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
