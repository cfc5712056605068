//! Changes live threads' masks, and changes them back.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, anyhow, ensure};
use commprobe_host::{affinity, process};
use nix::errno::Errno;
use nix::time::{ClockId, clock_gettime};
use nix::unistd::geteuid;

use super::plan::Move;
use super::record::Record;
use super::store::Store;
use super::task::{self, Task, ticks_to_ns};

/// The stores of the users who own a job's processes.
pub struct Stores(BTreeMap<u32, Store>);

/// For each process, its record before a plan was applied, and a record of that plan alone.
pub struct Applied(Vec<(Record, Record)>);

/// A thread that has ended meanwhile is no failure.
fn set(step: &Move) -> Result<()> {
    let Move { name, tid, to, .. } = step;
    if Task::read(step.pid, *tid).is_none_or(|task| task.started != step.started) {
        return Ok(());
    }
    let why = match affinity::set_mask(*tid, to) {
        Ok(()) | Err(Errno::ESRCH) => return Ok(()),
        Err(Errno::EPERM) => "not permitted. Run this with sudo",
        Err(Errno::EINVAL) => "its cpuset has none of them now",
        Err(other) => other.desc(),
    };
    Err(anyhow!("cannot give {name} (tid {tid}) CPUs {to}: {why}"))
}

/// The moves that take back a record: of its own threads, and of those born since with their masks.
fn reversal(record: &Record, owner: Option<u32>) -> Vec<Move> {
    let family = process::family([record.pid]).into_iter().filter(|pid| task::owner(*pid) == owner);
    let masked: Vec<_> = family
        .flat_map(Task::all_of)
        .filter_map(|it| Some((affinity::mask(it.tid)?, it)))
        .collect();
    // Where an older thread has had a mask all along, a new one may as well have it from there.
    let since = record.changes.first().map_or(0, |change| change.time);
    let untouched = masked.iter().filter(|(_, it)| {
        it.pid == record.pid && it.started < since && record.first_change_of(it).is_none()
    });
    let native: BTreeSet<_> = untouched.map(|(mask, _)| mask).collect();
    let moves = masked.iter().filter_map(|(mask, task)| {
        let own = record.first_change_of(task);
        let inherited = || record.bequest(task.started, mask).filter(|_| !native.contains(mask));
        let (to, from) = (own.or_else(inherited)?.from.clone(), mask.clone());
        let Task { pid, tid, started, name, .. } = task.clone();
        Some(Move {
            pid,
            tid,
            started,
            name,
            is_proxy: own.is_some_and(|it| it.is_proxy),
            from,
            to,
        })
    });
    moves.filter(|step| step.from != step.to).collect()
}

/// Goes on past a failure, so that as much as possible is restored.
fn restore(record: &Record, restored: &mut Vec<Move>) -> Result<()> {
    let mut result = Ok(());
    for step in reversal(record, task::owner(record.pid)) {
        result = result.and(set(&step).map(|()| restored.push(step)));
    }
    result
}

impl Stores {
    pub fn open(pids: impl IntoIterator<Item = u32>, create: bool) -> Result<Self> {
        let mut owners: BTreeSet<_> = pids.into_iter().filter_map(task::owner).collect();
        // A user's own job may have a launcher of root's, as under Slurm.
        if !create && !geteuid().is_root() && owners.contains(&geteuid().as_raw()) {
            owners = [geteuid().as_raw()].into();
        }
        let mut stores = BTreeMap::new();
        for owner in owners {
            stores.extend(Store::open(owner, create)?.map(|store| (owner, store)));
        }
        Ok(Self(stores))
    }

    fn of(&self, pid: u32) -> Option<&Store> {
        self.0.get(&task::owner(pid)?)
    }

    pub fn pinned_proxies(&self) -> BTreeMap<u32, u16> {
        self.0.values().flat_map(Store::pinned_proxies).collect()
    }

    /// Saves the old masks, and then makes all the moves or none.
    pub fn apply(&self, moves: &[Move]) -> Result<Applied> {
        self.0.values().for_each(Store::forget_ended);
        let since_boot = std::time::Duration::from(clock_gettime(ClockId::CLOCK_BOOTTIME)?);
        let now = since_boot.as_nanos() as u64 / ticks_to_ns(1).max(1);
        let mut applied = Applied(Vec::new());
        let mut apply_to = |pid: u32| {
            let (Some(store), Some(mut added)) = (self.of(pid), Record::of(pid)) else {
                return Ok(());
            };
            let earlier = store.read(pid)?.unwrap_or(added.clone());
            let (own, mut whole) = (|| moves.iter().filter(|it| it.pid == pid), earlier.clone());
            own().for_each(|step| added.add(now, step));
            whole.changes.extend(added.changes.clone());
            store.write(&whole)?;
            applied.0.push((earlier, added));
            own().try_for_each(set)
        };
        let pids: BTreeSet<_> = moves.iter().map(|step| step.pid).collect();
        if let Err(error) = pids.into_iter().try_for_each(&mut apply_to) {
            self.take_back(&applied).with_context(|| format!("{error:#}, and then"))?;
            return Err(error);
        }
        Ok(applied)
    }

    /// Leaves earlier plans in force.
    pub fn take_back(&self, applied: &Applied) -> Result<Vec<Move>> {
        let (mut restored, mut result) = (Vec::new(), Ok(()));
        for (earlier, added) in applied.0.iter().filter(|(earlier, _)| earlier.is_current()) {
            let save = |()| self.of(earlier.pid).map_or(Ok(()), |store| store.write(earlier));
            result = result.and(restore(added, &mut restored).and_then(save));
        }
        result.map(|()| restored)
    }

    /// Takes back every plan. A record stays until all its masks are restored.
    pub fn undo(&self, pids: &[u32]) -> Result<Vec<Move>> {
        let (mut restored, mut result, mut has_any) = (Vec::new(), Ok(()), false);
        let mut undo = |pid: u32| {
            let Some(store) = self.of(pid) else { return Ok(()) };
            let Some(mut record) = store.read(pid)? else { return Ok(()) };
            has_any = true;
            restore(&record, &mut restored)?;
            record.changes.clear();
            store.write(&record)
        };
        for pid in pids {
            result = result.and(undo(*pid));
        }
        result?;
        ensure!(
            has_any,
            "nothing to undo: `commprobe pin --apply` has saved no masks for this job"
        );
        Ok(restored)
    }
}

impl Applied {
    pub fn pids(&self) -> impl Iterator<Item = u32> {
        self.0.iter().map(|(record, _)| record.pid)
    }
}
