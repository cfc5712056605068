//! One thread of the job under ptrace. If this process dies at any point, the thread carries on.

#![allow(unsafe_code)]

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use commprobe_abi::Memory;
use commprobe_abi::verbs::Address;
use libc::{c_long, c_uint, user_regs_struct};
use nix::errno::Errno;
use nix::sys::uio::{RemoteIoVec, process_vm_writev};
use nix::unistd::Pid;

use super::frame::Frame;
use super::libraries::Libraries;
use super::safe_point::can_wait_again;
use super::seccomp::Filter;

const INTERRUPTED: i32 = libc::PTRACE_EVENT_STOP << 8 | libc::SIGTRAP;
/// No signal has this number, so none is sent if the tracer dies at such a stop.
const AT_SYSCALL: i32 = 0x80 | libc::SIGTRAP;
const GET_FILTER: c_uint = 0x420c;
const XSAVE_AREA: usize = 0x202;
const MAX_XSAVE_BYTES: usize = 1 << 15;
const BACKWARDS: u64 = 1 << 10;
/// glibc's `setuid` waits until every thread has answered this one.
const SET_IDS_SIGNAL: u64 = 1 << 32;

/// The kernel's own results for a call that starts again, unless a handler runs first.
const RESTARTS: std::ops::RangeInclusive<i64> = -514..=-512;
const RESTART_UNLESS_HANDLED: i64 = -514;
/// It goes on from a state that the kernel keeps, and drops at the return from a signal.
const CONTINUES: i64 = -516;

/// While a thread is held, this process should not wait for a CPU.
pub fn take_precedence() {
    let (policy, lowest) =
        (libc::SCHED_FIFO | libc::SCHED_RESET_ON_FORK, libc::sched_param { sched_priority: 1 });
    // SAFETY: the parameter outlives the call.
    unsafe { libc::sched_setscheduler(0, policy, &lowest) };
}

pub struct Stopped {
    tid: i32,
    /// One that it was about to take, and gets as it is let go.
    signal: i32,
    pub registers: user_regs_struct,
    pub blocked_signals: u64,
    pub since: SystemTime,
}

impl Stopped {
    /// # Safety
    /// `data` must lead to as much room as the request reads or fills.
    unsafe fn ptrace(&self, request: c_uint, address: usize, data: usize) -> nix::Result<c_long> {
        // SAFETY: the caller vouches for the memory.
        Errno::result(unsafe { libc::ptrace(request, self.tid, address, data) })
    }

    /// For the requests that take a number.
    fn tell(&self, request: c_uint, number: i32) -> nix::Result<()> {
        // SAFETY: they touch no memory of this process.
        unsafe { self.ptrace(request, 0, number as usize) }.map(drop)
    }

    /// It leaves the stop unconsumed, so that a signal survives this process's death.
    fn wait(&mut self) -> Result<i32> {
        let how = libc::WSTOPPED | libc::WEXITED | libc::WNOWAIT | libc::__WALL;
        let mut found = MaybeUninit::<libc::siginfo_t>::zeroed();
        // SAFETY: zeros are a valid value, and the call fills in a child's state.
        let (code, status) = unsafe {
            Errno::result(libc::waitid(libc::P_PID, self.tid as u32, found.as_mut_ptr(), how))?;
            (found.assume_init().si_code, found.assume_init().si_status())
        };
        ensure!(code == libc::CLD_TRAPPED, "a thread of it ended as it was borrowed");
        self.signal = if status < 0x80 { status } else { 0 };
        Ok(status)
    }

    fn read_registers(&self) -> nix::Result<user_regs_struct> {
        nix::sys::ptrace::getregs(Pid::from_raw(self.tid))
    }

    fn write_registers(&self, registers: user_regs_struct) -> nix::Result<()> {
        nix::sys::ptrace::setregs(Pid::from_raw(self.tid), registers)
    }

    /// Absent if the thread has gone, or if a signal stopped it first.
    pub fn interrupt(pid: u32, tid: u32, memory: &impl Memory) -> Result<Option<Self>> {
        // SAFETY: the struct is all integers.
        let registers = unsafe { std::mem::zeroed() };
        let (tid, since) = (tid as i32, SystemTime::UNIX_EPOCH);
        let mut thread = Self { tid, signal: 0, registers, blocked_signals: 0, since };
        match thread.tell(libc::PTRACE_SEIZE, libc::PTRACE_O_TRACESYSGOOD) {
            Err(Errno::ESRCH) => return Ok(None),
            seized => seized.context("ptrace is refused")?,
        }
        thread.tell(libc::PTRACE_INTERRUPT, 0)?;
        let stop = thread.wait()?;
        (thread.since, thread.registers) = (SystemTime::now(), thread.read_registers()?);
        thread.hide_interruption(memory)?;
        // SAFETY: the kernel's set of signals is one word.
        unsafe {
            let mask = &raw mut thread.blocked_signals as usize;
            thread.ptrace(libc::PTRACE_GETSIGMASK, 8, mask)?;
        }
        let is_its_thread = Path::new(&format!("/proc/{pid}/task/{tid}")).exists();
        Ok((stop == INTERRUPTED && is_its_thread).then_some(thread))
    }

    /// A thread that was running may have just begun a call that fails with EINTR at any stop.
    fn hide_interruption(&mut self, memory: &impl Memory) -> nix::Result<()> {
        let user_regs_struct { orig_rax, rax, rdi, rsi, rdx, r10, .. } = self.registers;
        let starts_again = match (orig_rax as c_long, rax as i64) {
            (..0 | libc::SYS_close, _) => false,
            (call, CONTINUES) => can_wait_again(call, [rdi, rsi, rdx, r10], memory),
            (_, result) => result == -i64::from(libc::EINTR),
        };
        if starts_again {
            self.registers.rax = RESTART_UNLESS_HANDLED as u64;
            self.write_registers(self.registers)?;
        }
        Ok(())
    }

    /// Whether it is in a wait that only the kernel can take up again.
    pub fn is_bound_to_its_wait(&self) -> bool {
        self.registers.rax as i64 == CONTINUES
    }

    /// Its seccomp filters, the oldest first.
    pub fn filters(&self) -> Result<Vec<Filter>> {
        const MAX_INSTRUCTIONS: usize = 4096;
        let mut all = Vec::new();
        loop {
            let mut filter = vec![0u64; MAX_INSTRUCTIONS];
            // SAFETY: no filter is longer.
            match unsafe { self.ptrace(GET_FILTER, all.len(), filter.as_mut_ptr() as usize) } {
                Err(Errno::ENOENT) => return Ok(all),
                length => {
                    filter.truncate(length.context("its seccomp filters cannot be read")? as usize)
                }
            }
            all.push(filter);
        }
    }

    fn xsave_area(&self) -> nix::Result<Vec<u8>> {
        let mut area = vec![0; MAX_XSAVE_BYTES];
        let mut room = libc::iovec { iov_base: area.as_mut_ptr().cast(), iov_len: area.len() };
        // SAFETY: the kernel fills at most that room, and says how much.
        unsafe { self.ptrace(libc::PTRACE_GETREGSET, XSAVE_AREA, &raw mut room as usize) }?;
        area.truncate(room.iov_len);
        Ok(area)
    }

    pub fn borrow(self, libraries: &Libraries) -> Result<Borrowed> {
        let mut resumed = self.registers;
        if resumed.orig_rax as i64 >= 0 && RESTARTS.contains(&(resumed.rax as i64)) {
            const SYSCALL_BYTES: u64 = 2;
            (resumed.rax, resumed.rip) = (resumed.orig_rax, resumed.rip - SYSCALL_BYTES);
        }
        let area = self.xsave_area().context("its registers cannot be saved")?;
        let frame = Frame::new(&resumed, area, self.blocked_signals, libraries.return_from_signal);
        let Frame { address, bytes } = frame.context("its registers cannot be saved")?;
        let thread =
            Borrowed { thread: self, frame: address, gadget: libraries.syscall_and_return };
        thread.write(address, &bytes)?;
        // From here on its way back is through the frame, which also has its own mask.
        thread.aim(libraries.return_from_signal, |registers| registers.rsp += 8)?;
        let all = !SET_IDS_SIGNAL;
        // SAFETY: the kernel's set of signals is one word.
        unsafe { thread.thread.ptrace(libc::PTRACE_SETSIGMASK, 8, &raw const all as usize) }?;
        Ok(thread)
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        let _ = self.tell(libc::PTRACE_DETACH, self.signal);
    }
}

/// Wherever it is sent, it next returns through its frame.
pub struct Borrowed {
    thread: Stopped,
    frame: Address,
    gadget: Address,
}

impl Borrowed {
    pub fn write(&self, address: Address, bytes: &[u8]) -> Result<()> {
        let there = RemoteIoVec { base: address as usize, len: bytes.len() };
        let written =
            process_vm_writev(Pid::from_raw(self.thread.tid), &[IoSlice::new(bytes)], &[there]);
        ensure!(written == Ok(bytes.len()), "its memory cannot be written");
        Ok(())
    }

    fn aim(&self, code: Address, fill: impl FnOnce(&mut user_regs_struct)) -> nix::Result<()> {
        let own = self.thread.registers;
        let (rip, rsp, eflags) = (code, self.frame, own.eflags & !BACKWARDS);
        let mut registers = user_regs_struct { rip, rsp, eflags, orig_rax: u64::MAX, ..own };
        fill(&mut registers);
        self.thread.write_registers(registers)
    }

    /// Has it make a system call, which leaves its `errno` alone.
    pub fn call(&mut self, number: c_long, arguments: [u64; 6]) -> Result<u64> {
        ensure!(self.thread.signal == 0, "a signal came as its thread was borrowed");
        self.aim(self.gadget, |it| {
            it.rax = number as u64;
            [it.rdi, it.rsi, it.rdx, it.r10, it.r8, it.r9] = arguments;
        })?;
        for _entry_and_exit in 0..2 {
            self.thread.tell(libc::PTRACE_SYSCALL, 0)?;
            if self.thread.wait()? != AT_SYSCALL {
                bail!("a signal came as its thread was borrowed");
            }
        }
        match self.thread.read_registers()?.rax as i64 {
            error @ -4095..0 => Err(io::Error::from_raw_os_error(-error as i32).into()),
            result => Ok(result as u64),
        }
    }

    /// Lets it go, by way of this function.
    pub fn release_into(self, function: Address) -> Result<()> {
        Ok(self.aim(function, |_| ())?)
    }
}
