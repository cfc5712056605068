//! A signal frame on a thread's stack. By returning through it, the thread gets back all its
//! registers and its signal mask, whether or not its tracer is still there.

use std::arch::x86_64::__cpuid_count;

use commprobe_abi::Plain;
use commprobe_abi::verbs::Address;
use libc::user_regs_struct;

use crate::bytes_of;

const RED_ZONE: u64 = 128;
/// The return address, the kernel's `ucontext` and a `siginfo`.
const FRAME_BYTES: u64 = 440;
const HAS_EXTENDED_STATE_AND_STACK_SEGMENT: u64 = 7;

/// In the XSAVE area: the words that are left to software, and the features that are in use.
const DESCRIPTION_AT: usize = 464;
const IN_USE_AT: usize = 512;
const HEADER_END: u32 = 576;
/// Without these around the area, the kernel would restore only the x87 and SSE registers.
const MAGIC: [u32; 2] = [0x4650_5853, 0x4650_5845];
const X87_AND_SSE: u64 = 3;
/// AMX's tiles, for which the kernel gives a thread room only once it uses them.
const TILES: u64 = 1 << 18;

pub struct Frame {
    /// The stack pointer with which a `ret` goes through it.
    pub address: Address,
    pub bytes: Vec<u8>,
}

fn size_with(features: u64) -> u32 {
    let parts = (2..64).filter(|bit| features >> bit & 1 == 1).map(|bit| __cpuid_count(0xd, bit));
    parts.map(|part| part.ebx + part.eax).fold(HEADER_END, u32::max)
}

/// Turns the area that ptrace gives into the one of a signal frame.
fn extended_state(mut area: Vec<u8>) -> Option<Vec<u8>> {
    let [enabled, in_use] = [DESCRIPTION_AT, IN_USE_AT].map(|at| u64::from_bytes(area.get(at..)?));
    let features = enabled? & (in_use? | !TILES) | X87_AND_SSE;
    let (size, whole) = (size_with(features), area.len());
    let description =
        [MAGIC[0], size + 4, features as u32, (features >> 32) as u32, size, 0, 0, 0, 0, 0, 0, 0];
    area[DESCRIPTION_AT..IN_USE_AT].copy_from_slice(bytes_of(&description));
    area.resize(whole + 4, 0);
    // Some kernels look for it after all the room that the thread has.
    for end in [size as usize, whole] {
        area.get_mut(end..end + 4)?.copy_from_slice(&MAGIC[1].to_ne_bytes());
    }
    Some(area)
}

impl Frame {
    pub fn new(
        resumed: &user_regs_struct,
        xsave_area: Vec<u8>,
        blocked_signals: u64,
        return_from_signal: Address,
    ) -> Option<Self> {
        let state = extended_state(xsave_area)?;
        let state_at = resumed.rsp.checked_sub(RED_ZONE + state.len() as u64)? / 64 * 64;
        // As on entry to a function.
        let address = (state_at.checked_sub(FRAME_BYTES)? / 16 * 16).checked_sub(8)?;
        let user_regs_struct { r8, r9, r10, r11, r12, r13, r14, r15, .. } = *resumed;
        let user_regs_struct {
            rdi, rsi, rbp, rbx, rdx, rax, rcx, rsp, rip, eflags, cs, ss, ..
        } = *resumed;
        // The kernel refuses an alternate stack of no size, and so keeps the thread's own.
        let head = [return_from_signal, HAS_EXTENDED_STATE_AND_STACK_SEGMENT, 0, 0, 0, 0];
        let words = [
            &head[..],
            &[r8, r9, r10, r11, r12, r13, r14, r15, rdi, rsi, rbp, rbx, rdx, rax, rcx, rsp, rip],
            &[eflags, cs | ss << 48, 0, 0, 0, 0, state_at],
            &[0; 8],
            &[blocked_signals],
        ];
        let mut bytes = bytes_of(&words.concat()).to_vec();
        bytes.resize((state_at - address) as usize, 0);
        bytes.extend(state);
        Some(Self { address, bytes })
    }
}
