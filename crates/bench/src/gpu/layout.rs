//! The structs of `kernels.cu`. Pointers are addresses on the GPU.

use crate::schedule;
use crate::schedule::Source;

pub const NO_PORT: u32 = u32::MAX;
const FROM_INPUT: u32 = 1;
const FROM_OUTPUT: u32 = 2;
const STORES: u32 = 4;

/// Where an `Account`'s fields are.
pub mod account {
    pub const BYTES: usize = 128;
    pub const BEGAN: usize = 0;
    pub const WAITED: usize = 8;
    pub const COPIED: usize = 16;
    pub const AWAITED_PORT: usize = 24;
    pub const SEQUENCE: usize = 32;
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Step {
    input_at: u64,
    output_at: u64,
    count: u32,
    from: u32,
    to: u32,
    flags: u32,
}

impl From<&schedule::Step> for Step {
    fn from(step: &schedule::Step) -> Self {
        let (source, input_at) = match step.source {
            Some(Source::Input(at)) => (FROM_INPUT, at as u64),
            Some(Source::Output) => (FROM_OUTPUT, 0),
            None => (0, 0),
        };
        let [from, to] = [step.from, step.to].map(|port| port.map_or(NO_PORT, |port| port as u32));
        let (output_at, count) = (step.range.start as u64, step.range.len() as u32);
        let flags = source | if step.stores { STORES } else { 0 };
        Self { input_at, output_at, count, from, to, flags }
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Port {
    pub done: u64,
    pub stamps: u64,
    pub bytes: u64,
    pub allowed: u64,
    pub slots: u64,
    pub stride: u64,
    pub next: u64,
    pub known: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Run {
    pub steps: u64,
    pub first_steps: u64,
    pub ports: u64,
    pub input: u64,
    pub output: u64,
    pub accounts: u64,
    pub cancelled: u64,
    pub timeout_ns: u64,
    pub sequence: u64,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Line {
    pub values: u64,
    pub count: u64,
    pub wrong: u64,
    pub first: u32,
    pub slope: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Echo {
    pub asked: u64,
    pub answer: u64,
    pub tick: u64,
    pub rounds: u64,
    pub timeout_ns: u64,
}

/// The one argument of a kernel.
pub trait Kernel: Copy {
    const INDEX: usize;
}

pub const KERNELS: [&std::ffi::CStr; 3] = [c"run_steps", c"follow_line", c"tell_time"];

impl Kernel for Run {
    const INDEX: usize = 0;
}

impl Kernel for Line {
    const INDEX: usize = 1;
}

impl Kernel for Echo {
    const INDEX: usize = 2;
}

/// Makes the compiler refuse kernels whose structs differ from these.
pub fn assertions() -> String {
    let sizes = [
        ("sizeof(Step)", size_of::<Step>()),
        ("sizeof(Port)", size_of::<Port>()),
        ("sizeof(Account)", account::BYTES),
        ("sizeof(Run)", size_of::<Run>()),
        ("sizeof(Line)", size_of::<Line>()),
        ("sizeof(Echo)", size_of::<Echo>()),
        ("SLOTS", crate::fifo::SLOTS as usize),
    ];
    sizes.map(|(what, value)| format!("static_assert({what} == {value}, \"{what}\");\n")).concat()
}
