//! When each proxy or compute thread of one trace could not run, and who took its time.

use std::collections::BTreeMap;

use commprobe_analysis::Stall;
use commprobe_analysis::names::{CulpritId, Names};
use commprobe_report::Cause;
use commprobe_trace::{Pid, Tid};
use rustc_hash::FxHashMap;

use super::store::{Cursor, List, Stamp, Store};

pub type InterferenceId = u32;

#[derive(Default)]
pub struct Stalls {
    /// By pid and tid. Each stamp has a stall's end, its length and who took it.
    threads: BTreeMap<(Pid, Tid), List>,
    pub interferences: Vec<(Cause, Option<String>)>,
    ids: FxHashMap<(Cause, Option<CulpritId>), InterferenceId>,
}

impl Stalls {
    pub fn add(&mut self, Stall { pid, tid, stretch }: &Stall, names: &Names, store: &Store) {
        let interference = *self.ids.entry((stretch.cause, stretch.culprit)).or_insert_with(|| {
            let name = stretch.culprit.map(|id| names.culprit(id).name.clone());
            self.interferences.push((stretch.cause, name));
            self.interferences.len() as InterferenceId - 1
        });
        let length = u32::try_from(stretch.end.since(stretch.start)).unwrap_or(u32::MAX);
        let list = self.threads.entry((pid.unwrap_or_default(), *tid)).or_default();
        list.push(Stamp { time: stretch.end.0, extras: [length, interference] }, store);
    }

    pub fn of_process<'a>(&'a self, pid: Pid, store: &'a Store) -> ProcessStalls<'a> {
        let own = self.threads.range((pid, Tid(0))..=(pid, Tid(u32::MAX)));
        ProcessStalls(own.map(|(_, list)| (list.cursor(store), list.len())).collect())
    }
}

pub struct ProcessStalls<'a>(Vec<(Cursor<'a>, usize)>);

/// How long a process was stalled, and who took the longest stretch.
#[derive(Clone, Copy, Default)]
pub struct Stalled {
    pub ns: u64,
    pub interference: Option<InterferenceId>,
}

impl ProcessStalls<'_> {
    /// The stalls that lead up to `end`, of the thread that had most. One that ran for `reaction`
    /// without acting had nothing to do, so its earlier stalls held nothing up.
    pub fn leading_to(&mut self, start: u64, end: u64, reaction: u64) -> Stalled {
        let each = self.0.iter_mut().map(|(stalls, count)| {
            let (mut found, mut longest, mut reached) = (Stalled::default(), 0, end);
            for at in (0..(stalls.count_before(end) + 1).min(*count)).rev() {
                let Stamp { time, extras: [length, interference] } = stalls.get(at);
                if time <= start || time.saturating_add(reaction) < reached {
                    break;
                }
                let began = time.saturating_sub(length.into()).max(start);
                let ns = time.min(reached).saturating_sub(began);
                if ns > longest {
                    (longest, found.interference) = (ns, Some(interference));
                }
                (found.ns, reached) = (found.ns + ns, reached.min(began));
            }
            found
        });
        each.max_by_key(|found| found.ns).unwrap_or_default()
    }
}
