//! The CPUs that a thread was allowed, over time.

use std::collections::VecDeque;
use std::sync::Arc;

use commprobe_report::AllowedCpus;
use commprobe_topology::cpu_list::CpuSet;
use commprobe_trace::Timestamp;
use rustc_hash::FxHashMap;

const MAX_CHANGES: usize = 64;
/// Summed over all sets.
const MAX_CPUS_HELD: usize = 1 << 21;

#[derive(Default)]
pub struct CpuSets {
    by_id: FxHashMap<u32, Arc<CpuSet>>,
    cpus_held: usize,
}

impl CpuSets {
    pub fn add(&mut self, id: u32, list: &str) {
        if self.cpus_held < MAX_CPUS_HELD
            && let Some(cpus) = CpuSet::from_list(list)
        {
            self.cpus_held += cpus.len() + 16;
            self.by_id.insert(id, cpus.into());
        }
    }

    pub fn get(&self, id: u32) -> Option<&Arc<CpuSet>> {
        self.by_id.get(&id)
    }
}

struct Change {
    from: Timestamp,
    cpus: Arc<CpuSet>,
    exact: bool,
}

#[derive(Default)]
pub struct Allowed {
    latest: VecDeque<Change>,
    pub changes: u64,
}

impl Allowed {
    pub fn change(&mut self, time: Timestamp, cpus: &Arc<CpuSet>, exact: bool) {
        match self.latest.back() {
            Some(last) if Arc::ptr_eq(&last.cpus, cpus) => return,
            last => self.changes += u64::from(last.is_some()),
        }
        if self.latest.len() == MAX_CHANGES {
            self.latest.pop_front();
        }
        self.latest.push_back(Change { from: time, cpus: cpus.clone(), exact });
    }

    pub fn since(&self, start: Timestamp) -> Vec<AllowedCpus> {
        let shifted = |set: &Change| AllowedCpus {
            from_ns: set.from.since(start),
            cpus: set.cpus.clone(),
            exact: set.exact,
        };
        self.latest.iter().map(shifted).collect()
    }
}
