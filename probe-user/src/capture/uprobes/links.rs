//! Attaches programs to sites, in one process only.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use aya::programs::uprobe::{UProbeAttachPoint, UProbeLink, UProbeScope};
use aya::programs::{ProbeKind, UProbe, loaded_programs};
use procfs::process::Process;

use super::sites::Site;
use crate::capture::host;

const CLOSING_THREADS: usize = 32;

#[derive(Default)]
pub struct Links(Vec<UProbeLink>);

impl Links {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn extend(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    /// Each link waits out grace periods as it closes, and threads let them share those.
    pub fn close(self) {
        let threads = self.len().min(CLOSING_THREADS);
        let links = Mutex::new(self.0.into_iter());
        let next = || links.lock().ok()?.next();
        std::thread::scope(|scope| {
            for _ in 0..threads {
                let _ =
                    std::thread::Builder::new().spawn_scoped(scope, || while next().is_some() {});
            }
        });
    }
}

pub struct Attacher {
    ids: HashMap<String, u32>,
    programs: HashMap<&'static str, UProbe>,
}

/// These kernels return from a probed function through a system call that seccomp filters do not
/// know, which kills the process (CVE-2025-21834).
fn return_probes_trip_seccomp(version: [u32; 3]) -> bool {
    let affected = [[6, 11, 0]..=[6, 12, 13], [6, 13, 0]..=[6, 13, 2]];
    cfg!(target_arch = "x86_64") && affected.iter().any(|range| range.contains(&version))
}

fn is_filtered(pid: u32) -> Result<bool> {
    let mut tasks = Process::new(pid as i32)?.tasks()?.flatten();
    Ok(tasks.any(|task| task.status().is_ok_and(|status| status.seccomp.unwrap_or(0) != 0)))
}

impl Attacher {
    pub fn new(programs: &[(String, u32)]) -> Result<Self> {
        Ok(Self { ids: programs.iter().cloned().collect(), programs: HashMap::new() })
    }

    #[allow(unsafe_code)]
    fn program(&mut self, name: &'static str, kind: ProbeKind) -> Result<&mut UProbe> {
        if !self.programs.contains_key(name) {
            let id = self.ids.get(name).copied();
            let info = loaded_programs().flatten().find(|info| Some(info.id()) == id);
            // SAFETY: the recorder loaded this program as a uprobe of this kind.
            let program =
                unsafe { UProbe::from_program_info(info.context(name)?, name.into(), kind) }?;
            self.programs.insert(name, program);
        }
        self.programs.get_mut(name).context(name)
    }

    pub fn attach_one(
        &mut self,
        pid: u32,
        site: &Site,
        name: &'static str,
        kind: ProbeKind,
        links: &mut Links,
    ) -> Result<()> {
        let scope = UProbeScope::OneProcess(NonZeroU32::new(pid).context("pid 0")?);
        let point = UProbeAttachPoint {
            location: site.offset.into(),
            cookie: Some(site.function.cookie()),
        };
        let program = self.program(name, kind)?;
        let link = program.attach(point, &site.path, scope)?;
        links.0.push(program.take_link(link)?);
        Ok(())
    }

    pub fn attach(&mut self, pid: u32, sites: &[Site], links: &mut Links) -> Result<()> {
        ensure!(
            !(return_probes_trip_seccomp(host::kernel_version(&host::kernel_release()))
                && is_filtered(pid)?),
            "on this kernel a return probe would kill a process that has a seccomp filter. Upgrade to 6.12.14 or 6.13.3"
        );
        for site in sites {
            let (entry, exit) = site.function.programs();
            if let Some(exit) = exit {
                self.attach_one(pid, site, exit, ProbeKind::Return, links)?;
            }
            self.attach_one(pid, site, entry, ProbeKind::Entry, links)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn the_kernels_with_fatal_return_probes_are_known() {
        let fatal = |release| return_probes_trip_seccomp(host::kernel_version(release));
        assert!(["6.11.0-9-generic", "6.12.13", "6.13.2-arch1"].into_iter().all(fatal));
        assert!(!["5.15.0-91", "6.10.14", "6.12.14", "6.13.3", "7.0"].into_iter().any(fatal));
    }
}
