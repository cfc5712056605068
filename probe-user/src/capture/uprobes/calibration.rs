//! Measures what a uprobe costs on this host, by probing a function that does nothing.

#![allow(unsafe_code)]

use std::arch::naked_asm;
use std::hint::black_box;
use std::time::Instant;

use anyhow::{Context, Result};

use super::bpf::Edge;
use super::links::{Attacher, Links};
use super::sites::Function;
use crate::capture::code::Code;
use crate::trace::Cost;

const CALLS: u32 = 50;
const ROUNDS: usize = 9;

type EmptyPoll = extern "C" fn(u64, u64, u64) -> i32;

macro_rules! empty_poll {
    ($name:ident, $($instruction:literal),*) => {
        // SAFETY: it returns 0, and leaves the stack and the saved registers as they were.
        #[unsafe(naked)]
        extern "C" fn $name(_cq: u64, _room: u64, _completions: u64) -> i32 {
            naked_asm!($($instruction),*)
        }
    };
}

#[cfg(target_arch = "x86_64")]
empty_poll!(emulated, "push rbp", "xor eax, eax", "pop rbp", "ret");
#[cfg(target_arch = "x86_64")]
empty_poll!(stepped, "xor eax, eax", "ret");
#[cfg(target_arch = "aarch64")]
empty_poll!(emulated, "nop", "mov w0, 0", "ret");
#[cfg(target_arch = "aarch64")]
empty_poll!(stepped, "mov w0, 0", "ret");

/// The median over a few rounds, in nanoseconds a call.
fn time(poll: EmptyPoll) -> u64 {
    let mut rounds = [(); ROUNDS].map(|()| {
        let start = Instant::now();
        (0..CALLS).for_each(|_| _ = black_box(poll)(0, 1, 0));
        (start.elapsed() / CALLS).as_nanos() as u64
    });
    rounds.sort_unstable();
    rounds[ROUNDS / 2]
}

/// The probes stay in `links`, because closing them now would delay the job's.
pub fn measure(attacher: &mut Attacher, is_emulated: bool, links: &mut Links) -> Result<Cost> {
    let (poll, pid): (EmptyPoll, _) =
        (if is_emulated { emulated } else { stepped }, std::process::id());
    let site = Code::of(pid).and_then(|code| code.site(Function::PollCq, poll as usize as u64));
    let site = site.context("cannot find commprobe's own code")?;
    attacher.attach_program(pid, "call_entry", Edge::Entry, &[&site], links)?;
    let point_ns = time(poll);
    attacher.attach_program(pid, "poll_cq", Edge::Return, &[&site], links)?;
    let call_ns = time(poll);
    Ok(Cost { call_ns, point_ns, empty_poll_ns: call_ns })
}
