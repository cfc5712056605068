//! The flight recorder's way to the disk: what triggers a dump, how often, and who writes it.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use commprobe_launch::as_invoker;
use commprobe_trace::recent::{Excerpt, Recent};

use super::Settings;
use super::board::Board;
use super::log::{Entry, Log};
use super::store::{Store, StoreError};

/// Others may remove or move a dump.
const RECOUNT_EVERY: Duration = Duration::from_secs(10);
const RATE: &str = "rate";
const QUOTA: &str = "quota";
const ERROR: &str = "error";

#[derive(Clone, Copy, PartialEq)]
pub enum Trigger {
    Spike,
    Stall,
    Signal,
}

impl Trigger {
    const ALL: [Self; 3] = [Self::Spike, Self::Stall, Self::Signal];

    fn name(self) -> &'static str {
        match self {
            Self::Spike => "spike",
            Self::Stall => "stall",
            Self::Signal => "signal",
        }
    }
}

/// Someone who asks for a dump must not be turned away because a job had a spike.
struct Limiter {
    every: Duration,
    last_automatic: Option<Instant>,
    last_signal: Option<Instant>,
}

impl Limiter {
    fn new(every: Duration) -> Self {
        Self { every, last_automatic: None, last_signal: None }
    }

    fn admits(&mut self, trigger: Trigger, now: Instant) -> bool {
        let last = match trigger {
            Trigger::Signal => &mut self.last_signal,
            Trigger::Spike | Trigger::Stall => &mut self.last_automatic,
        };
        let is_due = last.is_none_or(|last| now.duration_since(last) >= self.every);
        *last = if is_due { Some(now) } else { *last };
        is_due
    }
}

#[derive(Clone)]
struct Teller {
    board: Arc<Board>,
    log: Log,
}

impl Teller {
    fn skipped(&self, trigger: Trigger, reason: &'static str, detail: &str) {
        *self.board.metrics().skipped_dumps.entry(reason).or_default() += 1;
        // A bad minute has a spike in every second.
        if reason != RATE || trigger == Trigger::Signal {
            self.log.write(&Entry::DumpSkipped { trigger: trigger.name(), reason, detail });
        }
    }
}

pub struct Dumps {
    /// Absent without a folder.
    writer: Option<SyncSender<(Trigger, Excerpt)>>,
    limiter: Limiter,
    teller: Teller,
}

impl Dumps {
    pub fn start(settings: &Settings, board: &Arc<Board>, log: &Log) -> Result<Self> {
        let teller = Teller { board: Arc::clone(board), log: log.clone() };
        board.metrics().dumps = Trigger::ALL.map(|trigger| (trigger.name(), 0)).into();
        board.metrics().skipped_dumps = [RATE, QUOTA, ERROR].map(|reason| (reason, 0)).into();
        let mut writer = None;
        if let Some(folder) = &settings.dump_dir {
            let store =
                as_invoker(|| Store::open(folder, settings.dump_quota)).with_context(|| {
                    format!(
                        "cannot write to {} (--dump-dir takes another folder)",
                        folder.display()
                    )
                })?;
            let ((sender, requests), teller) = (sync_channel(1), teller.clone());
            super::spawn(move || write_each(&requests, &store, &teller))?;
            writer = Some(sender);
        }
        Ok(Self { writer, limiter: Limiter::new(settings.dump_every), teller })
    }

    pub fn take(&mut self, trigger: Trigger, recent: &Recent) {
        match &self.writer {
            None if trigger != Trigger::Signal => {}
            None => self.teller.skipped(trigger, ERROR, "start the agent with --dump-dir"),
            Some(_) if !self.limiter.admits(trigger, Instant::now()) => {
                self.teller.skipped(trigger, RATE, "the last one is newer than --dump-every");
            }
            Some(writer) => {
                if writer.try_send((trigger, recent.excerpt())).is_err() {
                    self.teller.skipped(trigger, ERROR, "earlier ones are still being written");
                }
            }
        }
    }
}

fn write_each(requests: &Receiver<(Trigger, Excerpt)>, store: &Store, teller: &Teller) {
    let recount = || {
        let bytes = as_invoker(|| store.bytes()).unwrap_or(0);
        teller.board.metrics().dump_bytes = bytes;
    };
    loop {
        recount();
        let (trigger, excerpt) = match requests.recv_timeout(RECOUNT_EVERY) {
            Ok(request) => request,
            Err(RecvTimeoutError::Timeout) => continue,
            Err(RecvTimeoutError::Disconnected) => return,
        };
        match write(store, trigger, excerpt) {
            Ok((path, bytes)) => {
                recount();
                *teller.board.metrics().dumps.entry(trigger.name()).or_default() += 1;
                teller.log.write(&Entry::Dump { trigger: trigger.name(), path: &path, bytes });
            }
            Err(error @ StoreError::TooLarge(_)) => {
                teller.skipped(trigger, QUOTA, &error.to_string())
            }
            Err(error) => teller.skipped(trigger, ERROR, &error.to_string()),
        }
    }
}

/// The trace is made in memory, because room is made for it before it is written.
fn write(
    store: &Store,
    trigger: Trigger,
    mut excerpt: Excerpt,
) -> Result<(String, u64), StoreError> {
    excerpt.closing.extend(commprobe_capture::closing_notes(excerpt.pids()));
    let mut trace = Vec::new();
    excerpt.write(&mut trace)?;
    drop(excerpt);
    let path = as_invoker(|| Ok(store.add(trigger.name(), &trace)))??;
    Ok((path.to_string_lossy().into_owned(), trace.len() as u64))
}

#[cfg(test)]
mod tests {
    use super::Trigger::{Signal, Spike, Stall};
    use super::*;

    #[test]
    fn refused_dumps_do_not_delay_the_next_and_signals_have_their_own_turn() {
        let (mut limiter, start) = (Limiter::new(Duration::from_secs(60)), Instant::now());
        for (second, trigger, expected) in [
            (0, Spike, true),
            (1, Stall, false),
            (2, Signal, true),
            (3, Signal, false),
            (59, Spike, false),
            (60, Stall, true),
            (61, Signal, false),
            (62, Signal, true),
        ] {
            let now = start + Duration::from_secs(second);
            assert_eq!(limiter.admits(trigger, now), expected, "at {second} s");
        }
    }
}
