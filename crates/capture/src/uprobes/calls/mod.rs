//! Finds the collective libraries in the traced processes, and counts their calls against the budget.

mod garbage;
mod libraries;

use std::collections::{HashMap, HashSet};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::{io, thread};

use commprobe_host::code::{CALL_LIBRARIES, Code};

use self::garbage::Garbage;
use super::sites::Site;
use crate::budget::Budget;

/// A new process is looked at in each of this many upkeeps, since it may soon load a library.
const EARLY_LOOKS: u32 = 16;
/// Until it has been measured.
const USUAL_CALL_NS: u64 = 5000;

pub struct Calls {
    /// A large library may take long to read, so that is done on a thread.
    searches: Sender<(u32, &'static str)>,
    /// Each search's sites: those of the calls, and those of Python's collector.
    found: Receiver<(u32, Vec<Vec<Site>>)>,
    unanswered: usize,
    searched: HashSet<(u32, &'static str)>,
    looks_left: HashMap<u32, u32>,
    pub budget: Budget,
    pub garbage: Garbage,
    pub has_found_any: bool,
    /// The first process's probes are in place.
    pub is_ready: bool,
}

impl Calls {
    pub fn start(budget: f64, uses_tap: bool, times_garbage: bool) -> io::Result<Self> {
        let ((searches, queue), (results, found)) = (channel::<(u32, &str)>(), channel());
        thread::Builder::new().spawn(move || {
            let search = |pid, library| {
                let code = Code::of(pid)?;
                let collector = times_garbage.then(|| garbage::sites(&code)).flatten();
                let both = [libraries::sites(&code, library, uses_tap), collector];
                Some(both.into_iter().flatten().filter(|sites| !sites.is_empty()).collect())
            };
            queue.into_iter().try_for_each(|(pid, library)| {
                results.send((pid, search(pid, library).unwrap_or_default()))
            })
        })?;
        Ok(Self {
            searches,
            found,
            unanswered: 0,
            searched: HashSet::new(),
            looks_left: HashMap::new(),
            budget: Budget::new(budget, USUAL_CALL_NS),
            garbage: Garbage::new(budget, USUAL_CALL_NS),
            has_found_any: false,
            is_ready: false,
        })
    }

    pub fn inspect(&mut self, code: &Code) {
        for library in CALL_LIBRARIES.into_iter().filter(|name| code.library(name).is_some()) {
            if self.searched.insert((code.pid, library)) {
                self.looks_left.remove(&code.pid);
                self.unanswered += usize::from(self.searches.send((code.pid, library)).is_ok());
            }
        }
    }

    pub fn take_found(&mut self) -> Vec<(u32, Vec<Site>)> {
        let answers = self.found.try_iter().inspect(|_| self.unanswered -= 1);
        answers.flat_map(|(pid, all)| all.into_iter().map(move |sites| (pid, sites))).collect()
    }

    pub fn is_searching(&self) -> bool {
        self.unanswered > 0
    }

    pub fn started(&mut self, pid: u32) {
        self.forget(pid);
        self.looks_left.insert(pid, EARLY_LOOKS);
    }

    pub fn forget(&mut self, pid: u32) {
        CALL_LIBRARIES.into_iter().for_each(|library| _ = self.searched.remove(&(pid, library)));
        self.looks_left.remove(&pid);
    }

    pub fn inspect_new_processes(&mut self) {
        self.looks_left.retain(|_, left| left.checked_sub(1).map(|fewer| *left = fewer).is_some());
        let pids = Vec::from_iter(self.looks_left.keys().copied());
        pids.into_iter().filter_map(Code::of).for_each(|code| self.inspect(&code));
    }
}
