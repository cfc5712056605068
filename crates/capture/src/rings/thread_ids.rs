//! From the ids that a process's threads have in its own pid namespace to those on the host.

use commprobe_host::untrusted;
use procfs::process::Process;
use rustc_hash::FxHashMap;

/// Set in the id of a thread that was gone before its id on the host could be looked up.
const UNTRANSLATED: u32 = 1 << 30;

pub struct ThreadIds {
    pid: u32,
    /// By the id on the host, and the other way round. Absent in the host's own namespace.
    known: Option<[FxHashMap<u32, u32>; 2]>,
}

fn innermost(tid: u32) -> Option<u32> {
    Some(*untrusted::status(tid)?.nspid?.get(1..)?.last()? as u32)
}

impl ThreadIds {
    pub fn of(pid: u32) -> Self {
        Self { pid, known: innermost(pid).map(|_| Default::default()) }
    }

    pub fn on_host(&mut self, own_tid: u32) -> u32 {
        let (pid, Some([own_ids, host_ids])) = (self.pid, &mut self.known) else { return own_tid };
        // Each thread asks once, so an id that is reused is looked up afresh.
        host_ids.remove(&own_tid).unwrap_or_else(|| {
            let tasks = Process::new(pid as i32).and_then(|process| process.tasks());
            let tids = tasks.into_iter().flatten().flatten().map(|task| task.tid as u32);
            let own_id = |tid| own_ids.get(&tid).copied().or_else(|| innermost(tid));
            *own_ids = tids.filter_map(|tid| Some((tid, own_id(tid)?))).collect();
            *host_ids = own_ids.iter().map(|(host, own)| (*own, *host)).collect();
            host_ids.remove(&own_tid).unwrap_or(UNTRANSLATED | pid.wrapping_add(own_tid))
        })
    }
}
