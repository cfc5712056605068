//! From a recording or a file to a snapshot each second. A view that is slow or paused holds up a
//! replay, and never a recording.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, channel, sync_channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use commprobe_analysis::live::{Live, LiveReport};
use commprobe_capture::{Options, Recorded, Target, Watcher};
use commprobe_diagnosis::diagnose;
use commprobe_trace::recent::{Excerpt, Limits, Recent};
use commprobe_trace::{Block, Note, Reader};
use commprobe_views::top::Snapshot;
use nix::time::ClockId;

/// A refresh follows the recorder's count of lost events, which comes each second.
const SOONEST_NS: u64 = 500_000_000;
const LATEST_NS: u64 = 2_000_000_000;

pub struct Update {
    pub snapshot: Snapshot,
    /// What the snapshot was made from.
    pub excerpt: Excerpt,
}

type Updates = Receiver<Result<Update>>;

/// An excerpt, and whether it is the last.
type Refresh = io::Result<(Excerpt, bool)>;

fn refreshes(mut reader: Reader<impl Read>, limits: Limits) -> impl Iterator<Item = Refresh> {
    let (mut recent, mut block, mut is_over) = (Recent::new(limits), Block::default(), false);
    let mut next = move || -> Refresh {
        let began = recent.elapsed_ns();
        while reader.next_block(&mut block)? {
            recent.push(&block)?;
            let has_counts = block.notes.iter().any(|note| matches!(note, Note::Clock { .. }));
            let due = if has_counts { SOONEST_NS } else { LATEST_NS };
            if recent.elapsed_ns().saturating_sub(began) >= due && !recent.has_ended() {
                return Ok((recent.excerpt(), false));
            }
        }
        let mut excerpt = recent.excerpt();
        let why =
            reader.damage().or((!recent.has_ended()).then_some("its recorder did not finish"));
        let text = why.map(|why| format!("The trace is incomplete: {why}."));
        excerpt.closing.extend(text.map(|text| Note::Caveat { text, omits: None }));
        Ok((excerpt, true))
    };
    std::iter::from_fn(move || {
        let refresh = (!is_over).then(&mut next)?;
        is_over = !matches!(refresh, Ok((_, false)));
        Some(refresh)
    })
}

fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<JoinHandle<T>> {
    thread::Builder::new().spawn(work).context("cannot start a thread")
}

#[derive(Clone, Copy, PartialEq)]
enum Pace {
    FullSpeed,
    TraceTime,
    /// Takes at most half a CPU.
    Resting,
    /// Also takes only a tenth of a CPU that the job wants.
    GivingWay,
}

#[allow(unsafe_code)]
fn give_way() {
    // SAFETY: it takes no pointer. On Linux it concerns this thread alone.
    unsafe { libc::nice(10) };
}

fn own_cpu_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().map_or(Duration::ZERO, Duration::from)
}

fn update(live: &mut Live, refresh: Refresh) -> Result<Update> {
    let (excerpt, is_last) = refresh?;
    let LiveReport { report, histories } = live.look(&excerpt)?;
    let snapshot =
        Snapshot::new(diagnose(report).gravest_first(), histories, excerpt.elapsed_ns, is_last);
    Ok(Update { snapshot, excerpt })
}

fn analyse(
    refreshes: impl Iterator<Item = Refresh> + Send + 'static,
    pace: Pace,
) -> Result<Updates> {
    let (sender, updates) = sync_channel(0);
    let (mut live, mut shown) = (Live::default(), None::<(Instant, u64)>);
    spawn(move || {
        if pace == Pace::GivingWay {
            give_way();
        }
        for refresh in refreshes {
            let (began, spent_before) = (Instant::now(), own_cpu_time());
            let update = update(&mut live, refresh).context("cannot read the trace");
            let spent = own_cpu_time().saturating_sub(spent_before);
            log::debug!("a refresh took {spent:?}");
            let elapsed_ns = update.as_ref().map_or(0, |update| update.excerpt.elapsed_ns);
            if let Some((at, before_ns)) = shown.filter(|_| pace == Pace::TraceTime) {
                let moved_ns = elapsed_ns.saturating_sub(before_ns).min(LATEST_NS);
                thread::sleep(Duration::from_nanos(moved_ns).saturating_sub(at.elapsed()));
            }
            if sender.send(update).is_err() {
                return;
            }
            shown = Some((Instant::now(), elapsed_ns));
            if matches!(pace, Pace::Resting | Pace::GivingWay) {
                thread::sleep((spent * 2).saturating_sub(began.elapsed()));
            }
        }
    })?;
    Ok(updates)
}

pub fn replay(path: &Path, limits: Limits, keeps_time: bool) -> Result<Updates> {
    let refreshes = refreshes(Reader::open(File::open(path)?)?, limits);
    analyse(refreshes, if keeps_time { Pace::TraceTime } else { Pace::FullSpeed })
}

/// Runs `all` at its own speed, and gives only the latest item to a taker that falls behind.
fn latest<T: Send + 'static>(
    all: impl Iterator<Item = T> + Send + 'static,
) -> Result<impl Iterator<Item = T>> {
    let (slot, (bell, rung)) = (Arc::new(Mutex::new(None)), sync_channel(1));
    let filled = Arc::clone(&slot);
    spawn(move || {
        for item in all {
            *filled.lock().unwrap_or_else(PoisonError::into_inner) = Some(item);
            let _ = bell.try_send(());
        }
    })?;
    let take = move |()| slot.lock().unwrap_or_else(PoisonError::into_inner).take();
    Ok(rung.into_iter().filter_map(take))
}

/// The recorder notes where the threads stand only at its end, and a hang cannot be told without.
fn with_closing_notes(refresh: Refresh) -> Refresh {
    let (mut excerpt, is_last) = refresh?;
    if !is_last {
        excerpt.closing.extend(commprobe_capture::closing_notes(excerpt.pids()));
    }
    Ok((excerpt, is_last))
}

pub struct Recording {
    thread: JoinHandle<Result<Recorded>>,
    has_left: Arc<AtomicBool>,
}

impl Recording {
    /// Returns once the recording has begun.
    pub fn start(
        options: Options,
        job_output: Option<File>,
        limits: Limits,
    ) -> Result<(Self, Updates)> {
        let ((pipe, pipe_in), (announce, begun)) = (io::pipe()?, channel());
        let watcher = Watcher { job_output, ..Watcher::default() };
        let is_own_job = matches!(options.target, Target::BuiltIn { .. });
        let pace = if is_own_job { Pace::Resting } else { Pace::GivingWay };
        let has_left = Arc::clone(&watcher.has_left);
        let thread = spawn(move || {
            let file = OwnedFd::from(pipe_in).into();
            commprobe_capture::record_watched(&options, file, Some(&watcher), move |_| {
                _ = announce.send(())
            })
        })?;
        let recording = Self { thread, has_left };
        // The first notes can be more than a pipe holds, so the reading starts at once.
        let opened = Reader::open(pipe).map(|reader| latest(refreshes(reader, limits)));
        if begun.recv().is_err() {
            return Err(recording.stop().err().unwrap_or(anyhow!("the recording did not begin")));
        }
        let updates = analyse(opened??.map(with_closing_notes), pace)?;
        Ok((recording, updates))
    }

    pub fn stop(self) -> Result<Recorded> {
        self.has_left.store(true, Relaxed);
        self.thread.join().unwrap_or_else(|_| Err(anyhow!("the recorder failed")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_taker_that_falls_behind_holds_nothing_up() {
        let (done, finished) = channel();
        let items =
            latest((0..1000).chain(std::iter::from_fn(move || done.send(()).ok().and(None))));
        finished.recv().unwrap();
        assert_eq!(items.unwrap().collect::<Vec<_>>(), [999]);
    }
}
