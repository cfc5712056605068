//! When a continuous recording looks at each process again. A job shows itself early in its life, so
//! an old process is looked at seldom, and an idle host costs next to nothing.

use std::fs;
use std::time::{Duration, Instant};

use nix::time::ClockId;
use procfs::process::{Process, Stat, StatFlags};
use rustc_hash::FxHashMap;

use super::{Selector, target};

const MAX_PAUSE: Duration = Duration::from_secs(10);
/// A pause is this fraction of the process's age.
const PAUSES_PER_LIFE: u32 = 16;

#[derive(Clone, Copy)]
struct Seen {
    /// Absent for one of the kernel's threads.
    due: Option<Instant>,
    address_space: u64,
}

#[derive(Default)]
pub struct RescanSchedule(FxHashMap<u32, Seen>);

fn pause(stat: &Stat) -> Duration {
    let uptime = ClockId::CLOCK_BOOTTIME.now().map_or(Duration::ZERO, Duration::from);
    let born = Duration::from_secs(stat.starttime / procfs::ticks_per_second().max(1));
    (uptime.saturating_sub(born) / PAUSES_PER_LIFE).min(MAX_PAUSE)
}

impl RescanSchedule {
    /// Those of `pids` whose turn has come. Any other process is forgotten.
    pub fn due(&mut self, pids: Vec<u32>) -> Vec<u32> {
        let mut due = Vec::new();
        self.visit(pids.into_iter(), |process, _| due.push(process.pid as u32));
        due
    }

    /// Like `target::select`, among the processes whose turn has come.
    pub fn select(&mut self, selectors: &[Selector]) -> Vec<u32> {
        let mut picked = Vec::new();
        if selectors.is_empty() {
            return picked;
        }
        let goes_by_libraries = matches!(selectors, [Selector::All]);
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        self.visit(pids, |process, may_have_loaded| {
            if may_have_loaded || !goes_by_libraries {
                picked.extend(target::select_among([process].into_iter(), selectors));
            }
        });
        picked
    }

    /// `visit` is also told whether the size of the address space has changed.
    fn visit(&mut self, pids: impl Iterator<Item = u32>, mut visit: impl FnMut(Process, bool)) {
        let now = Instant::now();
        let seen = pids.filter_map(|pid| {
            let before = self.0.get(&pid).copied();
            if let Some(before) = before.filter(|seen| seen.due.is_none_or(|due| now < due)) {
                return Some((pid, before));
            }
            let process = Process::new(pid as i32).ok()?;
            let stat = process.stat().ok()?;
            let is_kernels = stat.flags & StatFlags::PF_KTHREAD.bits() != 0;
            let due = (!is_kernels).then(|| now + pause(&stat));
            visit(process, before.is_none_or(|seen| seen.address_space != stat.vsize));
            Some((pid, Seen { due, address_space: stat.vsize }))
        });
        self.0 = seen.collect();
    }
}
