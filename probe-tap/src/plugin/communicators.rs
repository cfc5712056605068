//! This process's communicators, and which of the job's ranks each one is.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::env;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Mutex, OnceLock};

use commprobe_abi::launcher;
use commprobe_abi::nccl::member;
use commprobe_abi::segment::{COMMUNICATORS, NO_RANK};

use super::forward::MAX_PLUGINS;
use super::{Introduction, handle};
use crate::segment::Segment;

/// A context is a place here, counted from 1. Places are used again, and never freed.
static TABLE: [OnceLock<Box<Communicator>>; COMMUNICATORS] = [const { OnceLock::new() }; _];
static WORLD: Mutex<World> = Mutex::new(World { hash: 0, ranks: 0, rank: 0, members: 0 });

thread_local! {
    /// The rank that this thread acts for in the widest communicator, or `NO_RANK` if it acts for several.
    static THREADS_RANK: Cell<Option<u32>> = const { Cell::new(None) };
}

/// The first of the widest communicators, whose ranks are the job's unless a launcher says otherwise.
#[derive(Clone, Copy)]
struct World {
    hash: u64,
    ranks: u32,
    rank: u32,
    /// How many of its ranks are in this process.
    members: u32,
}

#[derive(Default)]
pub struct Communicator {
    pub context: u64,
    is_live: AtomicBool,
    pub is_unused: AtomicBool,
    hash: AtomicU64,
    /// The rank in the job, and the flags of [`member`] above it.
    identity: AtomicU64,
    /// With 0 standing for unknown, as is so before version 4.
    ranks: AtomicU32,
    rank: AtomicU32,
    /// By peer, and whether this rank sends.
    transfers: Mutex<BTreeMap<(u32, bool), u32>>,
    /// The other plugins' contexts, of those whose bits are set in `accepted`.
    pub contexts: [AtomicU64; MAX_PLUGINS],
    pub accepted: AtomicU32,
}

#[inline]
pub fn get(context: u64) -> Option<&'static Communicator> {
    let communicator = TABLE.get((context as usize).wrapping_sub(1))?.get()?;
    communicator.is_live.load(Acquire).then_some(communicator)
}

fn all() -> impl Iterator<Item = &'static Communicator> {
    let used = TABLE.iter().map_while(|place| Some(&**place.get()?));
    used.filter(|communicator| communicator.is_live.load(Acquire))
}

/// Under PXN the context is another process's. A proxy's own process is always a member too.
#[inline]
pub fn of_collective(context: u64, collective: u64) -> Option<&'static Communicator> {
    let is_it = |it: &&Communicator| handle::is_of_communicator(collective, it.hash());
    get(context).filter(is_it).or_else(|| all().find(is_it))
}

pub fn add(introduction: &Introduction) -> Option<&'static Communicator> {
    let mut places = TABLE.iter().zip(1..).map(|(place, context)| {
        &**place.get_or_init(|| Box::new(Communicator { context, ..Communicator::default() }))
    });
    let new = places.find(|it| !it.is_live.swap(true, Acquire))?;
    let Introduction { hash, nodes, ranks, rank, .. } = *introduction;
    new.hash.store(0, Relaxed);
    new.ranks.store(ranks, Relaxed);
    new.accepted.store(0, Relaxed);
    new.is_unused.store(true, Relaxed);
    new.transfers.lock().ok()?.clear();
    let flags = if nodes > 1 { member::SPANS_HOSTS } else { 0 };
    new.identity.store(flags | u64::from(NO_RANK), Relaxed);
    if hash != 0 {
        new.join(hash, rank);
    }
    Some(new)
}

/// The rank that a launcher gave the process, and the job's size if it gave that too.
fn from_launcher() -> Option<(u32, Option<u32>)> {
    let number = |name: &str| env::var(name).ok()?.parse().ok();
    launcher::rank(number).map(|(launcher, rank)| (rank, launcher.ranks.and_then(number)))
}

impl Communicator {
    #[inline]
    pub fn hash(&self) -> u64 {
        self.hash.load(Relaxed)
    }

    pub fn rank(&self) -> u32 {
        self.rank.load(Relaxed)
    }

    pub fn ranks(&self) -> u32 {
        self.ranks.load(Relaxed)
    }

    pub fn remove(&self) {
        self.is_live.store(false, Release);
    }

    /// Before version 4, only its first collective tells the hash and the rank.
    pub fn join(&self, hash: u64, rank: u32) -> Option<()> {
        let (mut world, ranks) = (WORLD.lock().ok()?, self.ranks.load(Relaxed));
        self.rank.store(rank, Relaxed);
        self.hash.store(hash, Relaxed);
        if ranks > world.ranks || world.members == 0 {
            *world = World { hash, ranks, rank, members: 0 };
        }
        world.members += u32::from(hash == world.hash);
        let launched = from_launcher();
        all().filter(|it| it.hash() != 0).for_each(|it| it.identify(*world, launched));
        Segment::get()?.header.publish_member(hash, rank);
        Some(())
    }

    fn identify(&self, world: World, launched: Option<(u32, Option<u32>)>) {
        let (rank, is_world) = (self.rank.load(Relaxed), self.hash() == world.hash);
        let (job_rank, numbers_as_job) = match launched {
            // A launcher's number is then the process's, and no rank's.
            _ if world.members > 1 => (if is_world { rank } else { NO_RANK }, is_world),
            None => (world.rank, is_world),
            Some((own, size)) => {
                let is_whole = world.ranks > 0 && size.is_none_or(|size| size == world.ranks);
                (own, is_world && is_whole && own == rank)
            }
        };
        let flags = self.identity.load(Relaxed) & member::SPANS_HOSTS
            | if numbers_as_job { member::NUMBERS_AS_JOB } else { 0 }
            | if world.members > 1 { member::SHARES_PROCESS } else { 0 };
        self.identity.store(flags | u64::from(job_rank), Relaxed);
    }

    /// Where a process has several ranks, a thread that acts for one of them tells which this is.
    #[inline]
    pub fn identity_on_this_thread(&self) -> u64 {
        let identity = self.identity.load(Relaxed);
        if identity & member::SHARES_PROCESS == 0 {
            return identity;
        }
        let (own, threads) = (identity as u32, THREADS_RANK.get());
        if identity & member::NUMBERS_AS_JOB != 0 {
            THREADS_RANK.set(Some(if threads.is_none_or(|it| it == own) { own } else { NO_RANK }));
            return identity;
        }
        identity & !u64::from(u32::MAX) | u64::from(threads.unwrap_or(NO_RANK))
    }

    /// NCCL does not number sends and receives, but the n-th to a peer is the n-th that it receives.
    pub fn number_transfer(&self, peer: u32, sends: bool) -> Option<u32> {
        let mut transfers = self.transfers.lock().ok()?;
        let count = transfers.entry((peer, sends)).or_default();
        Some(std::mem::replace(count, count.wrapping_add(1)))
    }
}
