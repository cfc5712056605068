//! Measures what a uprobe costs on this host, by probing a function that does nothing.

#![allow(unsafe_code)]

use std::arch::naked_asm;
use std::hint::black_box;
use std::time::Instant;

use anyhow::{Context, Result};
use commprobe_abi::Plain;
use commprobe_abi::verbs::Wc;
use commprobe_host::code::Code;
use commprobe_trace::Cost;

use super::bpf::Edge;
use super::links::{Attacher, Links};
use super::sites::{Function, Site};

const CALLS: u32 = 50;
const ROUNDS: usize = 9;

/// Shaped like `poll_cq`, and told what to return.
type Poll = extern "C" fn(&u64, i32, &Wc, i32) -> i32;

macro_rules! poll {
    ($name:ident, $($instruction:literal),*) => {
        // SAFETY: it returns its last argument, and leaves the stack and the saved registers as they were.
        #[unsafe(naked)]
        extern "C" fn $name(_cq: &u64, _room: i32, _completion: &Wc, _found: i32) -> i32 {
            naked_asm!($($instruction),*)
        }
    };
}

#[cfg(target_arch = "x86_64")]
poll!(emulated, "push rbp", "mov eax, ecx", "pop rbp", "ret");
#[cfg(target_arch = "x86_64")]
poll!(stepped, "mov eax, ecx", "ret");
#[cfg(target_arch = "aarch64")]
poll!(emulated, "nop", "mov w0, w3", "ret");
#[cfg(target_arch = "aarch64")]
poll!(stepped, "mov w0, w3", "ret");

/// The median over a few rounds, in nanoseconds a call.
fn time(poll: Poll, found: i32) -> u64 {
    let mut rounds = [(); ROUNDS].map(|()| {
        let start = Instant::now();
        (0..CALLS).for_each(|_| _ = black_box(poll)(&0, 2, &Wc::zeroed(), found));
        (start.elapsed() / CALLS).as_nanos() as u64
    });
    rounds.sort_unstable();
    rounds[ROUNDS / 2]
}

/// The probes stay in `links`, because closing them now would delay the job's.
pub fn measure(attacher: &mut Attacher, is_emulated: bool, links: &mut Links) -> Result<Cost> {
    let (poll, pid): (Poll, _) = (if is_emulated { emulated } else { stepped }, std::process::id());
    let address = poll as usize as u64;
    let site = Code::of(pid).and_then(|code| Site::in_any_file(&code, Function::PollCq, address));
    let (site, _) = site.context("cannot find commprobe's own code")?;
    attacher.attach_program(pid, "call_entry", Edge::Entry, &[&site], links)?;
    let point_ns = time(poll, 0);
    attacher.attach_program(pid, "poll_cq", Edge::Return, &[&site], links)?;
    Ok(Cost { call_ns: time(poll, 1), point_ns, empty_poll_ns: time(poll, 0) })
}
