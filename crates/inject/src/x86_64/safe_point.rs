//! Where a thread can start another, and then go on as if nothing had happened.

use std::fs;
use std::ops::Range;

use commprobe_abi::Memory;
use commprobe_abi::verbs::Address;
use commprobe_host::{process, untrusted};
use libc::c_long;
use procfs::process::{MMapPath, Status};

use super::libraries::Libraries;
use super::thread::Stopped;
use crate::Request;

/// A wait that starts again lasts longer. A poll's limit only bounds it, and a sleep's is its point.
const MAX_POLL_MS: i32 = 1000;
const MAX_SLEEP_NS: u64 = 10_000_000;
/// For the signal frame, the lazy binding of a symbol, and the allocator.
const STACK_BYTES: u64 = 64 << 10;
const SINGLE_STEPPING: u64 = 1 << 8;

/// Whether it is a wait that may as well start again.
pub fn can_wait_again(call: c_long, arguments: [u64; 4], memory: &impl Memory) -> bool {
    let sleep_can = |time, rest| {
        let is_short = |[seconds, ns]: [u64; 2]| seconds == 0 && ns <= MAX_SLEEP_NS;
        time == rest || memory.read(time).is_some_and(is_short)
    };
    match call {
        libc::SYS_poll => arguments[2] as i32 <= MAX_POLL_MS,
        // The kernel writes back how much time is left.
        libc::SYS_ppoll | libc::SYS_select | libc::SYS_pselect6 => true,
        libc::SYS_nanosleep => sleep_can(arguments[0], arguments[1]),
        libc::SYS_clock_nanosleep => {
            arguments[1] as i32 & libc::TIMER_ABSTIME != 0 || sleep_can(arguments[2], arguments[3])
        }
        _ => false,
    }
}

fn is_made_without_locks(call: c_long, libraries: &Libraries) -> bool {
    match call {
        libc::SYS_poll | libc::SYS_ppoll | libc::SYS_select | libc::SYS_pselect6 => true,
        libc::SYS_epoll_wait | libc::SYS_epoll_pwait => true,
        libc::SYS_nanosleep | libc::SYS_clock_nanosleep | libc::SYS_sched_yield => {
            !libraries.has_other_allocator
        }
        _ => false,
    }
}

/// The threads that an interruption does not disturb, with those first that the job misses least.
/// One in `epoll_wait` or in a socket's timed read would get EINTR.
pub fn candidates(request: &Request, libraries: &Libraries, memory: &impl Memory) -> Vec<u32> {
    let pid = request.pid;
    let each = process::tids(pid).filter_map(|tid| {
        let line = fs::read_to_string(format!("/proc/{pid}/task/{tid}/syscall")).ok()?;
        let is_waiting = || {
            let mut words = line.split(' ');
            let call = words.next()?.parse().ok()?;
            let mut next = || u64::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok();
            let arguments = [next()?, next()?, next()?, next()?];
            Some(is_made_without_locks(call, libraries) && can_wait_again(call, arguments, memory))
        };
        let is_running = line.starts_with("running");
        (is_running || is_waiting()?).then_some((
            is_running,
            Some(tid) == request.proxy,
            tid == pid,
            tid,
        ))
    });
    let mut all = Vec::from_iter(each);
    all.sort_unstable();
    all.into_iter().map(|(.., tid)| tid).collect()
}

/// The mappings that can hold a thread's own stack, each with whether it grows.
pub struct Stacks(Vec<(Range<Address>, bool)>);

impl Stacks {
    pub fn of(pid: u32) -> Option<Self> {
        let maps = untrusted::maps(pid)?.into_iter().filter(|map| map.inode == 0);
        Some(Self(
            maps.map(|it| (it.address.0..it.address.1, it.pathname == MMapPath::Stack)).collect(),
        ))
    }

    /// A coroutine's stack may have no room. glibc puts a thread's own just below its descriptor.
    fn have_room(&self, pointer: Address, descriptor: Address) -> bool {
        let Some((stack, grows)) = self.0.iter().find(|it| it.0.contains(&pointer)) else {
            return false;
        };
        let needed = if *grows { STACK_BYTES / 4 } else { STACK_BYTES };
        pointer - stack.start >= needed && (*grows || (pointer..stack.end).contains(&descriptor))
    }
}

pub fn is_at_one(
    thread: &Stopped,
    status: &Status,
    libraries: &Libraries,
    stacks: &Stacks,
) -> bool {
    let registers = &thread.registers;
    let holds_no_lock = match registers.orig_rax as c_long {
        ..0 => libraries.is_ordinary(registers.rip),
        call => is_made_without_locks(call, libraries) && !thread.is_bound_to_its_wait(),
    };
    // A handler runs with its signal blocked, and may have interrupted anything.
    let is_in_handler = thread.blocked_signals & status.sigcgt != 0;
    holds_no_lock
        && !is_in_handler
        && registers.eflags & SINGLE_STEPPING == 0
        && stacks.have_room(registers.rsp, registers.fs_base)
}

#[cfg(test)]
mod tests {
    use commprobe_host::heap::ProcessMemory;

    use super::*;

    #[test]
    fn only_a_wait_that_keeps_its_end_or_is_short_starts_again() {
        let memory = ProcessMemory::open(std::process::id()).unwrap();
        let times = std::hint::black_box([[0u64, 1000], [600, 0]]);
        let [short, long] = times.each_ref().map(|time| time.as_ptr() as u64);
        for (call, arguments, can) in [
            (libc::SYS_poll, [0, 0, u64::from(u32::MAX), 0], true),
            (libc::SYS_poll, [0, 0, 500, 0], true),
            (libc::SYS_poll, [0, 0, 3_600_000, 0], false),
            (libc::SYS_nanosleep, [short, 0, 0, 0], true),
            (libc::SYS_nanosleep, [long, 0, 0, 0], false),
            (libc::SYS_clock_nanosleep, [1, 0, long, long], true),
            (libc::SYS_clock_nanosleep, [1, 1, long, 0], true),
            (libc::SYS_clock_nanosleep, [1, 0, long, 0], false),
            (libc::SYS_epoll_wait, [0; 4], false),
            (libc::SYS_futex, [0; 4], false),
        ] {
            assert_eq!(can_wait_again(call, arguments, &memory), can, "{call} {arguments:?}");
        }
    }

    #[test]
    fn a_stack_that_is_not_the_threads_own_or_is_nearly_full_is_left_alone() {
        let stacks = Stacks(vec![(0x10_0000..0x20_0000, false), (0x40_0000..0x42_0000, true)]);
        let descriptor = 0x1f_f000;
        assert!(stacks.have_room(0x1f_0000, descriptor) && stacks.have_room(0x41_0000, descriptor));
        assert!(!stacks.have_room(0x10_1000, descriptor));
        assert!(
            !stacks.have_room(0x1f_0000, 0x30_0000) && !stacks.have_room(0x30_0000, descriptor)
        );
    }
}
