//! A job records only while it has a lease, so a stopped or killed recorder soon costs it nothing.
//!
//! The recording thread can block for seconds on a job's memory map, or be starved of CPU time. A
//! second thread extends the leases meanwhile, and the records wait in the rings.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use super::memory::Mapping;
use super::reader::JobClock;
use crate::clock;
use crate::clock::{CycleClock, SECOND};

pub const LEASE_NS: u64 = 2 * SECOND;
/// A recording thread that is blocked for longer than this may never come back.
const MAX_BLOCKED_NS: u64 = 30 * SECOND;

pub struct Lease {
    mapping: Arc<Mapping>,
    clock: JobClock,
    /// When the recording thread last renewed it.
    renewed: AtomicU64,
}

impl Lease {
    pub fn new(mapping: Arc<Mapping>, clock: JobClock) -> Arc<Self> {
        Arc::new(Self { mapping, clock, renewed: AtomicU64::new(0) })
    }

    /// Seldom, since each renewal takes the lease's cache line from the job's threads.
    pub fn is_due(&self) -> bool {
        clock::now() >= self.renewed.load(Relaxed) + LEASE_NS / 4
    }

    /// Gives whether it had run out.
    pub fn renew(&self, cycles: &CycleClock) -> bool {
        let now = clock::now();
        self.renewed.store(now, Relaxed);
        self.mapping.header().lease.swap(self.clock.stamp(now + LEASE_NS, cycles), Acquire) == 0
    }

    /// One that has run out stays so, for the recording thread to note the gap.
    fn extend_if_neglected(&self, cycles: &CycleClock) {
        let now = clock::now();
        if (LEASE_NS / 2..MAX_BLOCKED_NS).contains(&now.saturating_sub(self.renewed.load(Relaxed)))
        {
            let until = self.clock.stamp(now + LEASE_NS, cycles);
            let lease = &self.mapping.header().lease;
            let _ = lease.fetch_update(Relaxed, Relaxed, |old| (old != 0).then_some(until));
        }
    }
}

/// The second thread.
pub struct Keeper(Sender<Weak<Lease>>);

impl Keeper {
    pub fn start(cycles: CycleClock) -> Self {
        let (sender, new) = channel();
        if let Err(error) = thread::Builder::new().spawn(move || keep(&new, cycles)) {
            log::info!("leases are renewed by the recording thread alone: {error}");
        }
        Self(sender)
    }

    pub fn add(&self, lease: &Arc<Lease>) {
        let _ = self.0.send(Arc::downgrade(lease));
    }
}

fn keep(new: &Receiver<Weak<Lease>>, mut cycles: CycleClock) {
    // Without a lease it does not wake.
    while let Ok(first) = new.recv() {
        let mut leases = vec![first];
        while !leases.is_empty() {
            thread::sleep(Duration::from_nanos(LEASE_NS / 8));
            cycles.follow();
            leases.extend(new.try_iter());
            leases
                .retain(|it| it.upgrade().inspect(|it| it.extend_if_neglected(&cycles)).is_some());
        }
    }
}
