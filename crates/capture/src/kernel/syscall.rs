//! The `bpf` system call, for what aya cannot do.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{FromRawFd, OwnedFd};

use aya_obj::generated::{bpf_attr, bpf_cmd};

/// Takes the descriptor that a system call has just made.
pub fn owned(result: libc::c_long) -> io::Result<OwnedFd> {
    // SAFETY: a call that succeeds gives a new descriptor.
    (result >= 0)
        .then(|| unsafe { OwnedFd::from_raw_fd(result as i32) })
        .ok_or_else(io::Error::last_os_error)
}

/// What `fill` points to must outlive this call.
pub fn call(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> libc::c_long {
    // SAFETY: the union is all integers, and the kernel checks the pointers among them.
    unsafe {
        let mut attributes: bpf_attr = std::mem::zeroed();
        fill(&mut attributes);
        libc::syscall(libc::SYS_bpf, command as u32, &raw mut attributes, size_of::<bpf_attr>())
    }
}

/// A call that gives a descriptor.
pub fn bpf(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> io::Result<OwnedFd> {
    owned(call(command, fill))
}
