//! Attaches programs to sites, in one process only.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, ensure};
use commprobe_host::untrusted;
use procfs::process::Process;

use super::bpf::{self, Edge, Linkage, Loader};
use super::sites::{Function, Site};
use crate::host;
use crate::kernel::Shared;

const CLOSING_THREADS: usize = 256;

/// A probe lasts until its descriptor is closed.
#[derive(Default)]
pub struct Links(Vec<OwnedFd>);

impl Links {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn take_from(&mut self, other: &mut Self) {
        self.0.append(&mut other.0);
    }

    /// Closing a link removes its breakpoints and then waits out grace periods. With a thread for
    /// each, no breakpoint stays for another link's wait.
    pub fn close(&mut self) -> Vec<JoinHandle<()>> {
        let threads = self.len().min(CLOSING_THREADS);
        let links = Arc::new(Mutex::new(std::mem::take(&mut self.0).into_iter()));
        let closer = |_| {
            let links = links.clone();
            let next = move || links.lock().ok()?.next();
            thread::Builder::new()
                .stack_size(64 << 10)
                .spawn(move || while next().is_some() {})
                .ok()
        };
        (0..threads).filter_map(closer).collect()
    }
}

pub struct Attacher {
    loader: Loader,
    linkage: Linkage,
    /// By name, and by the cookie that is built in.
    programs: HashMap<(&'static str, u64), OwnedFd>,
}

/// These kernels return from a probed function through a system call that seccomp filters do not
/// know, which kills the process (CVE-2025-21834).
fn return_probes_trip_seccomp(version: [u32; 3]) -> bool {
    let affected = [[6, 11, 0]..=[6, 12, 13], [6, 13, 0]..=[6, 13, 2]];
    cfg!(target_arch = "x86_64") && affected.iter().any(|range| range.contains(&version))
}

fn is_filtered(pid: u32) -> Result<bool> {
    let mut tasks = Process::new(pid as i32)?.tasks()?.flatten();
    Ok(tasks.any(|task| {
        untrusted::status(task.tid as u32).is_some_and(|status| status.seccomp.unwrap_or(0) != 0)
    }))
}

impl Attacher {
    pub fn new(object: &Shared) -> Result<Self> {
        let loader = Loader::new(object)?;
        Ok(Self { linkage: loader.best_linkage(), loader, programs: HashMap::new() })
    }

    /// Takes the verifier's time now, and not inside a window.
    pub fn prepare(&mut self, sites: &[Site]) -> Result<()> {
        sites.iter().try_for_each(|site| {
            attachments(site.function).try_for_each(|(.., name)| self.program(name, site).map(drop))
        })
    }

    fn program(&mut self, name: &'static str, site: &Site) -> Result<&OwnedFd> {
        let cookie = if self.linkage == Linkage::EventOnly { site.function.cookie() } else { 0 };
        Ok(match self.programs.entry((name, cookie)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                new.insert(self.loader.load(name, self.linkage, cookie).context(name)?)
            }
        })
    }

    /// The sites must be in one file.
    pub fn attach_program(
        &mut self,
        pid: u32,
        name: &'static str,
        edge: Edge,
        sites: &[&Site],
        links: &mut Links,
    ) -> Result<()> {
        let linkage = self.linkage;
        for together in sites.chunks(if linkage == Linkage::Multi { usize::MAX } else { 1 }) {
            let (site, program) = (together[0], self.program(name, together[0])?);
            let link = match linkage {
                Linkage::Multi => bpf::multi_link(program, pid, edge, together),
                Linkage::Single => bpf::perf_link(program, pid, edge, site),
                Linkage::EventOnly => bpf::event_with(program, pid, edge, site),
            };
            links.0.push(link.context(name)?);
        }
        Ok(())
    }

    pub fn attach(&mut self, pid: u32, sites: &[Site], links: &mut Links) -> Result<()> {
        self.attach_and(pid, sites, links, || ())
    }

    /// Runs `after_each` as soon as a program is in place.
    pub fn attach_and(
        &mut self,
        pid: u32,
        sites: &[Site],
        links: &mut Links,
        after_each: impl Fn(),
    ) -> Result<()> {
        ensure!(
            !(return_probes_trip_seccomp(host::kernel_version(&host::kernel_release()))
                && is_filtered(pid)?),
            "on this kernel a return probe would kill a process that has a seccomp filter. Upgrade to 6.12.14 or 6.13.3"
        );
        let mut groups = BTreeMap::<_, Vec<&Site>>::new();
        for site in sites {
            for attachment in attachments(site.function) {
                groups.entry((attachment, site.inode)).or_default().push(site);
            }
        }
        groups.iter().try_for_each(|(((_, edge, name), _), sites)| {
            self.attach_program(pid, name, *edge, sites, links).map(|()| after_each())
        })
    }
}

/// The job runs on while its probes are attached one by one, in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Turn {
    /// Only the receive before it tells a clear-to-send from data.
    Receives,
    Entries,
    /// Any sooner, one could take an entry that the last window left behind for its own.
    Returns,
    /// A connection that is seen is one whose calls all are.
    Others,
}

fn attachments(function: Function) -> impl Iterator<Item = (Turn, Edge, &'static str)> {
    let turn = match function {
        Function::PostRecv => Turn::Receives,
        _ if function.is_on_data_path() => Turn::Entries,
        _ => Turn::Others,
    };
    let (entry, exit) = function.programs();
    let exit = exit.map(|exit| (turn.max(Turn::Returns), Edge::Return, exit));
    [(turn, Edge::Entry, entry)].into_iter().chain(exit)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn receives_come_first_then_entries_then_returns_and_connections_last() {
        let functions = [Function::PostRecv, Function::PostSend, Function::ModifyQp];
        assert!(functions.into_iter().flat_map(attachments).is_sorted());
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn the_kernels_with_fatal_return_probes_are_known() {
        let fatal = |release| return_probes_trip_seccomp(host::kernel_version(release));
        assert!(["6.11.0-9-generic", "6.12.13", "6.13.2-arch1"].into_iter().all(fatal));
        assert!(!["5.15.0-91", "6.10.14", "6.12.14", "6.13.3", "7.0"].into_iter().any(fatal));
    }
}
