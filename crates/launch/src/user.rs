//! The user behind `sudo`, who runs the launched command and owns the trace.

use std::ffi::{CString, OsStr};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::{env, io};

use nix::unistd::{self, Gid, Uid, User};

#[derive(Clone)]
pub struct Invoker {
    uid: Uid,
    gid: Gid,
    groups: Vec<Gid>,
    account: Option<User>,
}

impl Invoker {
    /// Absent unless another user started this process through `sudo`.
    pub fn find() -> Option<Self> {
        let id = |name| env::var(name).ok()?.parse().ok();
        let (uid, gid) = (Uid::from_raw(id("SUDO_UID")?), Gid::from_raw(id("SUDO_GID")?));
        if !Uid::effective().is_root() || uid.is_root() {
            return None;
        }
        let account = User::from_uid(uid).ok().flatten();
        let name = account.as_ref().and_then(|user| CString::new(user.name.as_str()).ok());
        let groups = name.and_then(|name| unistd::getgrouplist(&name, gid).ok());
        Some(Self { uid, gid, groups: groups.unwrap_or_else(|| vec![gid]), account })
    }

    pub fn uid(&self) -> Uid {
        self.uid
    }

    pub fn home(&self) -> Option<PathBuf> {
        Some(self.account.as_ref()?.dir.clone())
    }

    /// Those that sudo sets to root's.
    pub fn variables(&self) -> impl Iterator<Item = (&'static str, &OsStr)> {
        self.account.iter().flat_map(|user| {
            let name = OsStr::new(&user.name);
            [("HOME", user.dir.as_os_str()), ("USER", name), ("LOGNAME", name)]
        })
    }

    #[allow(unsafe_code)]
    pub fn apply_to(&self, command: &mut Command) {
        let Self { uid, gid, groups, .. } = self.clone();
        let become_user = move || {
            unistd::setgroups(&groups)?;
            unistd::setgid(gid)?;
            Ok(unistd::setuid(uid)?)
        };
        // SAFETY: the closure only makes system calls, which is safe after a fork.
        unsafe { command.pre_exec(become_user) };
    }

    /// Runs `work` with this user's access to files. Network file systems often refuse root.
    fn access_files<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let own_groups = unistd::getgroups()?;
        unistd::setgroups(&self.groups)?;
        let (own_gid, own_uid) = (unistd::setfsgid(self.gid), unistd::setfsuid(self.uid));
        let result = work();
        unistd::setfsuid(own_uid);
        unistd::setfsgid(own_gid);
        unistd::setgroups(&own_groups)?;
        result
    }
}

/// Runs `work` with the invoking user's access to files.
pub fn as_invoker<T>(work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    match Invoker::find() {
        Some(invoker) => invoker.access_files(work),
        None => work(),
    }
}
