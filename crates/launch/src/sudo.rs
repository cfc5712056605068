//! What `sudo` has kept from the command: the invoking user's variables, limits and umask.
//!
//! Even `sudo -E` drops `LD_LIBRARY_PATH`, without which NCCL may not find its net plugin. But sudo
//! waits for its command, and the kernel shows root what it was started with.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use commprobe_host::{process, untrusted};
use nix::sys::stat::{Mode, umask};
use process::parent_of;

use super::environment::Environment;

/// Linux has this many kinds of limit.
const RESOURCES: u32 = 16;

pub struct Sudo {
    pid: u32,
    /// The command that it ran: this process, or an ancestor.
    child: u32,
}

/// Those of the process that started sudo.
#[derive(Default)]
pub struct Limits {
    resources: Vec<(u32, libc::rlimit)>,
    umask: Option<u32>,
}

fn program_of(pid: u32) -> PathBuf {
    format!("/proc/{pid}/exe").into()
}

fn is_sudo(pid: u32) -> bool {
    let path = fs::read_link(program_of(pid)).unwrap_or_default();
    path.file_name().is_some_and(|name| name.as_bytes().starts_with(b"sudo"))
        && fs::metadata(program_of(pid))
            .is_ok_and(|it| it.uid() == 0 && it.mode() & libc::S_ISUID != 0)
}

fn ancestors(pid: u32) -> impl Iterator<Item = u32> {
    std::iter::successors(Some(pid), |pid| parent_of(*pid))
}

impl Sudo {
    /// The nearest above this process.
    pub fn find() -> Option<Self> {
        std::env::var_os("SUDO_UID")?;
        let mut pairs = ancestors(std::process::id()).zip(ancestors(std::process::id()).skip(1));
        pairs.find(|(_, pid)| is_sudo(*pid)).map(|(child, pid)| Self { pid, child })
    }

    pub fn program(&self) -> PathBuf {
        program_of(self.pid)
    }

    pub fn environment(&self) -> Option<Environment> {
        let read = |pid: u32, file| {
            Some(Environment::parse(&fs::read(format!("/proc/{pid}/{file}")).ok()?))
        };
        let (invokers, given) = (read(self.pid, "environ")?, read(self.child, "environ")?);
        Some(with_later_settings(
            invokers,
            &given,
            &read(self.pid, "cmdline")?,
            &Environment::own(),
        ))
    }

    /// sudo has changed its own by now.
    #[allow(unsafe_code)]
    pub fn limits(&self) -> Limits {
        let Some(caller) = ancestors(self.pid).find(|pid| !is_sudo(*pid)) else {
            return Limits::default();
        };
        let resources = (0..RESOURCES).filter_map(|resource| {
            let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
            // SAFETY: it only fills the struct.
            let code =
                unsafe { libc::prlimit(caller as i32, resource, std::ptr::null(), &mut limit) };
            (code == 0).then_some((resource, limit))
        });
        Limits {
            resources: resources.collect(),
            umask: untrusted::status(caller).and_then(|it| it.umask),
        }
    }
}

/// Adds what sudo's command line sets, and what has been set since sudo `gave` its own variables.
fn with_later_settings(
    mut invokers: Environment,
    gave: &Environment,
    arguments: &Environment,
    own: &Environment,
) -> Environment {
    for pair in own.iter() {
        if arguments.iter().any(|it| it == pair) || gave.iter().all(|it| it != pair) {
            invokers.set(&pair.0, &pair.1);
        }
    }
    invokers
}

impl Limits {
    /// It makes only system calls.
    #[allow(unsafe_code)]
    pub fn apply(&self) {
        for (resource, limit) in &self.resources {
            let mut highest = *limit;
            // SAFETY: the calls only read or fill the structs.
            unsafe {
                // In a container even root may be unable to raise a hard limit again.
                if libc::setrlimit(*resource, limit) != 0
                    && libc::getrlimit(*resource, &mut highest) == 0
                {
                    highest.rlim_cur = limit.rlim_cur.min(highest.rlim_max);
                    libc::setrlimit(*resource, &highest);
                }
            }
        }
        self.umask.map(|mask| umask(Mode::from_bits_truncate(mask)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_the_user_asked_for_changes_their_variables() {
        let of = |words: &str| Environment::parse(words.replace(' ', "\0").as_bytes());
        let gave = "PATH=/sbin SUDO_UID=7 A=2";
        let found = with_later_settings(
            of("LD_LIBRARY_PATH=/x A=1 PATH=/mine"),
            &of(gave),
            &of("sudo A=2 ./script -- env PATH=/later"),
            &of(&format!("{gave} EXPORTED=1")),
        );
        assert_eq!(found, of("LD_LIBRARY_PATH=/x A=2 PATH=/mine EXPORTED=1"));
    }
}
