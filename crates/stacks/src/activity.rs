//! What a thread does, by its state and its system call.

use commprobe_abi::snapshot::Snapshot;
use commprobe_trace::Activity;
use libc::*;

const UNINTERRUPTIBLE: u32 = 2;
const STOPPED_OR_TRACED: u32 = 4 | 8;

/// Calls that only the older architectures have.
#[cfg(target_arch = "x86_64")]
const OLD: (&[c_long], &[c_long]) = (
    &[SYS_open, SYS_stat, SYS_lstat, SYS_rename, SYS_unlink],
    &[SYS_select, SYS_poll, SYS_epoll_wait],
);
#[cfg(not(target_arch = "x86_64"))]
const OLD: (&[c_long], &[c_long]) = (&[], &[]);

/// On a CPU too, these move a file's bytes.
const FILES: [c_long; 16] = [
    SYS_read,
    SYS_write,
    SYS_readv,
    SYS_writev,
    SYS_pread64,
    SYS_pwrite64,
    SYS_preadv,
    SYS_pwritev,
    SYS_openat,
    SYS_close,
    SYS_fsync,
    SYS_fdatasync,
    SYS_newfstatat,
    SYS_statx,
    SYS_getdents64,
    SYS_copy_file_range,
];
const SOCKETS: [c_long; 7] = [
    SYS_recvfrom,
    SYS_recvmsg,
    SYS_sendto,
    SYS_sendmsg,
    SYS_connect,
    SYS_accept4,
    SYS_io_getevents,
];
/// Without descriptors they only sleep, as Python's `time.sleep` did before 3.11.
const POLLS: [c_long; 3] = [SYS_pselect6, SYS_ppoll, SYS_epoll_pwait];
const SLEEPS: [c_long; 2] = [SYS_nanosleep, SYS_clock_nanosleep];
const LOCKS: [c_long; 4] = [SYS_futex, SYS_flock, SYS_fcntl, SYS_semtimedop];

pub fn of(thread: &Snapshot) -> Activity {
    let is_in = |calls: &[c_long]| calls.contains(&thread.syscall.into());
    let is_polling = is_in(&POLLS) || is_in(OLD.1);
    match thread.state {
        state if state & STOPPED_OR_TRACED != 0 => Activity::Stopped,
        _ if is_in(&FILES) || is_in(OLD.0) => Activity::Io,
        // One that has been woken is still in its call.
        _ if is_in(&SLEEPS) || is_polling && thread.has_null_argument != 0 => Activity::Sleeping,
        0 => Activity::Running,
        _ if is_in(&LOCKS) => Activity::Locked,
        _ if is_polling || is_in(&SOCKETS) => Activity::Io,
        // A page fault on a mapped file.
        state if state & UNINTERRUPTIBLE != 0 && thread.syscall < 0 => Activity::Io,
        _ => Activity::Blocked,
    }
}
