//! What this process was started with, and a launched command would have been but for it.

#![allow(unsafe_code)]

use std::fs::{self, File};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::FileTypeExt;
use std::sync::OnceLock;
use std::{io, ptr};

use nix::sys::resource::{Resource, getrlimit, setrlimit};

const LAST_SIGNAL: i32 = 64;
/// The limits that commprobe raises for itself.
const RAISED: [Resource; 3] =
    [Resource::RLIMIT_FSIZE, Resource::RLIMIT_NOFILE, Resource::RLIMIT_MEMLOCK];

#[derive(Clone, Copy, Default)]
pub struct Inheritance {
    /// A bit for each signal, from 1 on.
    ignored: u64,
    blocked: u64,
    closed_streams: [bool; 3],
    /// Neither of these two passes through a fork.
    pub parent_death_signal: i32,
    is_subreaper: i32,
    limits: [(u64, u64); RAISED.len()],
}

static INHERITANCE: OnceLock<Inheritance> = OnceLock::new();

/// Before `main`, since Rust's runtime ignores SIGPIPE and opens closed streams.
#[used]
#[unsafe(link_section = ".init_array")]
static AT_START: extern "C" fn() = {
    extern "C" fn take_stock() {
        Inheritance::get();
    }
    take_stock
};

/// The C library would refuse the two signals that it keeps for itself, which can be inherited too.
fn swap_disposition(signal: i32, new: Option<usize>) -> usize {
    let (new, mut old) = (new.map(|handler| [handler, 0, 0, 0]), [0usize; 4]);
    let new = new.as_ref().map_or(ptr::null(), ptr::from_ref);
    // SAFETY: the arrays have the layout of the kernel's `sigaction`, and no handler is installed.
    unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, new, &mut old, 8) };
    old[0]
}

pub fn set_ignored(signal: i32, is_ignored: bool) {
    swap_disposition(signal, Some(if is_ignored { libc::SIG_IGN } else { libc::SIG_DFL }));
}

fn change_mask(how: i32, signals: u64) -> u64 {
    let mut old = 0u64;
    // SAFETY: the kernel's set of signals is one word.
    unsafe { libc::syscall(libc::SYS_rt_sigprocmask, how, &signals, &mut old, 8) };
    old
}

/// For the calling thread.
pub fn set_parent_death_signal(signal: i32) {
    // SAFETY: it takes no pointer.
    unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, signal as libc::c_ulong) };
}

impl Inheritance {
    pub fn get() -> Self {
        *INHERITANCE.get_or_init(|| {
            let ignored =
                (1..=LAST_SIGNAL).filter(|it| swap_disposition(*it, None) == libc::SIG_IGN);
            let mut found = Self {
                ignored: ignored.map(|signal| 1 << (signal - 1)).sum(),
                blocked: change_mask(libc::SIG_BLOCK, 0),
                limits: RAISED.map(|resource| getrlimit(resource).unwrap_or_default()),
                ..Self::default()
            };
            // SAFETY: the first call only asks, and the others each fill an integer.
            unsafe {
                found.closed_streams = [0, 1, 2].map(|fd| libc::fcntl(fd, libc::F_GETFD) < 0);
                libc::prctl(libc::PR_GET_PDEATHSIG, &mut found.parent_death_signal);
                libc::prctl(libc::PR_GET_CHILD_SUBREAPER, &mut found.is_subreaper);
            }
            found
        })
    }

    pub fn ignores(&self, signal: i32) -> bool {
        self.ignored >> (signal - 1) & 1 == 1
    }

    /// It makes only system calls, as do the next two.
    pub fn restore_limits(&self) {
        for (resource, (soft, hard)) in RAISED.into_iter().zip(self.limits) {
            let _ = setrlimit(resource, soft, hard);
        }
    }

    /// The last step before `exec`, since waiting signals then arrive.
    pub fn restore(&self, descriptors: &Descriptors) {
        descriptors.close_on_exec(false);
        for fd in (0..).zip(self.closed_streams).filter(|it| it.1).map(|it| it.0) {
            // SAFETY: it is the runtime's stand-in, which nothing uses once the program is replaced.
            unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) };
        }
        set_parent_death_signal(self.parent_death_signal);
        // SAFETY: it takes no pointer.
        unsafe { libc::prctl(libc::PR_SET_CHILD_SUBREAPER, self.is_subreaper as libc::c_ulong) };
        // Setting one that is already right would discard it if it waits.
        for signal in 1..=LAST_SIGNAL {
            let wanted = if self.ignores(signal) { libc::SIG_IGN } else { libc::SIG_DFL };
            if swap_disposition(signal, None) != wanted {
                swap_disposition(signal, Some(wanted));
            }
        }
        change_mask(libc::SIG_SETMASK, self.blocked);
    }
}

/// The inherited descriptors beyond the three streams, which are the command's and no helper's.
pub struct Descriptors(Vec<RawFd>);

impl Descriptors {
    /// The first call must come before any helper is started.
    pub fn get() -> &'static Self {
        static INHERITED: OnceLock<Descriptors> = OnceLock::new();
        INHERITED.get_or_init(|| {
            let entries = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
            let all = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
            // SAFETY: it only asks. All that this process opens closes on exec.
            let is_inherited =
                |fd: &RawFd| *fd > 2 && unsafe { libc::fcntl(*fd, libc::F_GETFD) } == 0;
            let inherited = Self(all.filter(is_inherited).collect());
            inherited.close_on_exec(true);
            inherited
        })
    }

    fn close_on_exec(&self, closes: bool) {
        for fd in &self.0 {
            // SAFETY: it changes only a flag.
            unsafe { libc::fcntl(*fd, libc::F_SETFD, if closes { libc::FD_CLOEXEC } else { 0 }) };
        }
    }

    /// Lets go of these and of `streams`, so that whoever is at the other end of a pipe or a socket
    /// sees it close when the command closes it.
    pub fn leave_to_command(&self, streams: &[RawFd]) -> io::Result<()> {
        let null = File::options().read(true).write(true).open("/dev/null")?;
        for fd in self.0.iter().chain(streams) {
            let kind = fs::metadata(format!("/proc/self/fd/{fd}")).map(|it| it.file_type());
            if kind.is_ok_and(|kind| kind.is_fifo() || kind.is_socket()) {
                // SAFETY: nothing here owns the descriptor, and its number stays taken.
                unsafe {
                    libc::dup3(null.as_raw_fd(), *fd, if *fd > 2 { libc::O_CLOEXEC } else { 0 })
                };
            }
        }
        Ok(())
    }
}

/// A write past the limit that remains then fails, and does not kill this process.
pub fn lift_file_size_limit() {
    if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_FSIZE) {
        let _ = setrlimit(Resource::RLIMIT_FSIZE, hard, hard);
    }
    set_ignored(libc::SIGXFSZ, true);
}
