//! When the recorder reads its sources next. Each wake-up takes a CPU from the job, so it is as
//! late as they allow.

use std::os::fd::OwnedFd;
use std::task::Poll;
use std::time::{Duration, Instant};
use std::{future, io};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::Mode;
use super::kernel::Kernel;
use super::rings::Rings;
use super::sources::Sources;

const BRISK: Duration = Duration::from_millis(5);
/// The kernel's smaller ring holds 50,000 events.
const EASY: Duration = Duration::from_millis(25);
/// It outlasts the time for which a budget that has run out keeps its probes off.
const STAYS_BRISK: Duration = Duration::from_secs(3);
/// Probes that fire this often overrun their budget between two easy drains.
const FLOOD_RECORDS_PER_MS: u128 = 40;
const LIVELY_RECORDS: usize = 200;

pub struct Pace {
    /// Rings when the kernel has an event that must not wait.
    kernel: Vec<AsyncFd<OwnedFd>>,
    /// Ring when a process hands in its rings.
    offers: Vec<AsyncFd<OwnedFd>>,
    pause: Duration,
    brisk_until: Instant,
}

#[allow(unsafe_code)]
fn bells(all: impl Iterator<Item = io::Result<OwnedFd>>) -> io::Result<Vec<AsyncFd<OwnedFd>>> {
    // SAFETY: the descriptor is owned, so it stays the same and open for as long as it is watched.
    all.map(|bell| Ok(unsafe { AsyncFd::register_with_interest(bell?, Interest::READABLE) }?))
        .collect()
}

impl Pace {
    pub fn of(sources: &Sources) -> io::Result<Self> {
        Ok(Self {
            kernel: bells(sources.kernel.iter().map(Kernel::wakeup))?,
            offers: Vec::new(),
            pause: BRISK,
            brisk_until: Instant::now() + STAYS_BRISK,
        })
    }

    pub fn listen_for_offers(&mut self, rings: &Rings) -> io::Result<()> {
        self.offers = bells(rings.wakeups())?;
        Ok(())
    }

    pub async fn wait(&mut self, sources: &Sources) {
        self.pause = self.next_pause(sources);
        let offers = if self.pause > BRISK { &self.offers[..] } else { &[] };
        let rung = future::poll_fn(|context| {
            for bell in self.kernel.iter().chain(offers) {
                if let Poll::Ready(Ok(mut ready)) = bell.poll_read_ready(context) {
                    ready.clear_ready();
                    return Poll::Ready(());
                }
            }
            Poll::Pending
        });
        let _ = tokio::time::timeout(self.pause, rung).await;
    }

    fn next_pause(&mut self, sources: &Sources) -> Duration {
        let records = sources.kernel.as_ref().map_or(0, |kernel| kernel.last_records);
        let now = Instant::now();
        if records as u128 > FLOOD_RECORDS_PER_MS * self.pause.as_millis() {
            self.brisk_until = now + STAYS_BRISK;
        }
        if sources.is_pressing() || now < self.brisk_until {
            BRISK
        } else if sources.sink.recorder.mode == Mode::Limited
            || sources.has_uprobes()
            || records > LIVELY_RECORDS
        {
            EASY
        } else if sources.sink.catalogue.pids().next().is_some() {
            Duration::from_millis(250)
        } else {
            Duration::from_secs(1)
        }
    }
}
