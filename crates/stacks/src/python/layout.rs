//! Where each release of CPython keeps its frames, in bytes, on 64 bits and with the GIL.

use crate::memory::Pages;

#[derive(Clone, Copy)]
pub struct Layout {
    pub minor: u8,
    /// In `_PyRuntime`.
    pub main_interpreter: u64,
    /// In an interpreter.
    pub threads: u64,
    pub collecting: u64,
    /// In a thread's state. In 3.11 and 3.12 a second pointer leads on to the frame.
    pub pthread: u64,
    pub frame: (u64, Option<u64>),
    /// In a frame.
    pub caller: u64,
    pub code: u64,
    pub instruction: u64,
    pub owner: Option<u64>,
    /// In a code object.
    pub file: u64,
    pub name: u64,
    pub first_line: u64,
    pub lines: u64,
    /// Without it, a frame has its instruction's index and not its address.
    pub bytecode: Option<u64>,
    /// Where a string's characters begin, if they are ASCII and if not.
    pub text: [u64; 2],
}

const V9: Layout = Layout {
    minor: 9,
    main_interpreter: 40,
    threads: 8,
    collecting: 816,
    pthread: 176,
    frame: (24, None),
    caller: 24,
    code: 32,
    instruction: 104,
    owner: None,
    file: 104,
    name: 112,
    first_line: 40,
    lines: 120,
    bytecode: None,
    text: [48, 72],
};
const V10: Layout = Layout { minor: 10, instruction: 96, ..V9 };
const V11: Layout = Layout {
    minor: 11,
    main_interpreter: 48,
    threads: 16,
    collecting: 848,
    pthread: 152,
    frame: (56, Some(8)),
    caller: 48,
    instruction: 56,
    file: 112,
    name: 128,
    first_line: 72,
    lines: 136,
    bytecode: Some(184),
    ..V10
};
const V12: Layout = Layout {
    minor: 12,
    threads: 72,
    collecting: 312,
    pthread: 136,
    frame: (56, Some(0)),
    caller: 8,
    code: 0,
    owner: Some(70),
    first_line: 68,
    bytecode: Some(192),
    text: [40, 56],
    ..V11
};
const V13: Layout =
    Layout { minor: 13, pthread: 152, frame: (72, None), bytecode: Some(200), ..V12 };
const V14: Layout = Layout { minor: 14, owner: Some(74), bytecode: Some(208), ..V13 };

impl Layout {
    pub fn of(minor: u8, memory: &Pages, runtime: u64) -> Option<Self> {
        let fixed = [V9, V10, V11, V12, V13, V14].into_iter().find(|it| it.minor == minor)?;
        // From 3.13 the runtime begins with the offsets that a patch release may move.
        let [collector, collecting] = match minor {
            13 => [80, 576],
            14 => [88, 656],
            _ => return Some(fixed),
        };
        let stated = |at| memory.field::<u64>(runtime, at).filter(|offset| *offset < 1 << 20);
        let is_free_threaded = stated(16)? != 0;
        (!is_free_threaded).then_some(Self {
            main_interpreter: stated(40)? + 8,
            threads: stated(72)?,
            collecting: stated(collector)? + stated(collecting)?,
            ..fixed
        })
    }
}
