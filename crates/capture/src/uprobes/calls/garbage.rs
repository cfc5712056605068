//! Times Python's collections of garbage.

use commprobe_abi::call::{Call, kind};
use commprobe_host::code::Code;
use commprobe_host::elf;
use commprobe_host::reasons::OrLog;
use commprobe_trace::Timestamp;
use rustc_hash::FxHashMap;

use crate::budget::Budget;
use crate::uprobes::sites::{Function, Site};

/// Of the calls' budget, beside it.
const BUDGET_SHARE: f64 = 0.25;
/// The first that a build has is the one that every collection passes through.
const COLLECTORS: [&str; 3] = ["gc_collect_main", "collect", "_PyGC_Collect"];

pub struct Garbage {
    pub budget: Budget,
    /// By pid.
    begun: FxHashMap<u32, u64>,
}

impl Garbage {
    pub fn new(budget: f64, call_ns: u64) -> Self {
        let share = if budget < 1.0 { budget * BUDGET_SHARE } else { budget };
        Self { budget: Budget::new(share, call_ns), begun: FxHashMap::default() }
    }

    /// Gives the collection that this record ends.
    pub fn take(&mut self, pid: u32, record: &Call) -> Option<[Timestamp; 2]> {
        if record.kind == kind::GC_END {
            return Some([self.begun.remove(&pid)?, record.time].map(Timestamp));
        }
        self.budget.count(pid);
        self.begun.insert(pid, record.time);
        None
    }

    /// As [`Budget::charge`]. A collection that began before a pause has ended unseen.
    pub fn charge(&mut self, unix_ns: u64) -> Option<bool> {
        self.budget.charge(unix_ns).inspect(|_| self.begun.clear())
    }
}

/// Debian's Python has static probes and no symbols, and conda's the reverse.
pub fn sites(code: &Code) -> Option<Vec<Site>> {
    let map = code.library("libpython3.").or_else(|| code.library("python3"))?;
    let site = |function, offset| {
        Some(Site::in_any_file(code, function, code.address_of(map.inode, offset)?)?.0)
    };
    let of_probe = |function, name: &[u8]| {
        let [offset, semaphore] = elf::static_probe(code.open(map)?, name)?;
        let mut site = site(function, offset)?;
        site.semaphore = semaphore;
        Some(site)
    };
    let by_probes = || {
        Some(vec![
            of_probe(Function::GcBegin, b"python\0gc__start\0")?,
            of_probe(Function::GcEnd, b"python\0gc__done\0")?,
        ])
    };
    let by_symbol = || {
        // A finaliser may switch greenlets, and a return probe cannot follow that.
        code.library("_greenlet").is_none().then_some(())?;
        let whole = |name: &str| name.trim_end_matches(".lto_priv.0").to_owned();
        let all =
            elf::private_symbols(code.open(map)?, |name| COLLECTORS.contains(&&*whole(name)))?;
        let (_, offset) =
            COLLECTORS.iter().find_map(|it| all.iter().find(|one| whole(&one.0) == *it))?;
        Some(vec![site(Function::Gc, (*offset)?)?])
    };
    by_probes().or_else(by_symbol).or_log(code.pid, "its Python's collections cannot be timed")
}
