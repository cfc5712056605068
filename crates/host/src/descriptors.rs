//! File descriptors: how many this process may have, and getting one of another process.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};

use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};

/// The kernel's `SCM_MAX_FD`. With less room, descriptors could arrive unseen and stay open.
const MAX_DESCRIPTORS: usize = 253;

/// Takes all that the hard limit allows, and gives how many that is.
pub fn raise_limit() -> u64 {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap_or((1024, 1024));
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard).map_or(soft, |()| hard)
}

/// A copy of another process's descriptor, with no more access than that has.
pub fn copy_from(pid: u32, fd: RawFd) -> io::Result<File> {
    // SAFETY: a call that succeeds gives a new descriptor.
    let owned = |fd| Errno::result(fd).map(|fd| unsafe { File::from_raw_fd(fd as RawFd) });
    // SAFETY: the call takes integers.
    let process = owned(unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) })?;
    // SAFETY: as above.
    Ok(owned(unsafe { libc::syscall(libc::SYS_pidfd_getfd, process.as_raw_fd(), fd, 0) })?)
}

pub struct FdMessage {
    /// Its first 64 bytes.
    pub text: Vec<u8>,
    /// Absent unless exactly one came.
    pub file: Option<File>,
}

pub fn receive(socket: &impl AsRawFd) -> io::Result<FdMessage> {
    let mut text = [0; 64];
    let mut parts = [IoSliceMut::new(&mut text)];
    let mut control = nix::cmsg_space!([RawFd; MAX_DESCRIPTORS]);
    let flags = MsgFlags::MSG_CMSG_CLOEXEC;
    let message = recvmsg::<()>(socket.as_raw_fd(), &mut parts, Some(&mut control), flags)?;
    let mut files = Vec::new();
    for part in message.cmsgs().into_iter().flatten() {
        if let ControlMessageOwned::ScmRights(new) = part {
            // SAFETY: the kernel has just made these descriptors for this process.
            files.extend(new.into_iter().map(|fd| unsafe { File::from_raw_fd(fd) }));
        }
    }
    let length = message.bytes;
    let file = files.pop().filter(|_| files.is_empty());
    Ok(FdMessage { text: text.into_iter().take(length).collect(), file })
}
