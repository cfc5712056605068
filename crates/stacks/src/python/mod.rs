//! Reads CPython's frames from its memory.

mod layout;
mod lines;

use std::rc::Rc;

use commprobe_abi::Memory;
use commprobe_abi::snapshot::Snapshot;
use commprobe_trace::{Frame, Origin};
use rustc_hash::FxHashMap;

use self::layout::Layout;
use crate::MAX_NAME_CHARS;
use crate::memory::Pages;

/// A longer chain is a loop.
const MAX_CHAIN: usize = 4096;
const MAX_FRAMES: usize = 192;
const MAX_NAMED: usize = 1 << 12;
const MAX_TABLE_BYTES: u64 = 256 << 10;
/// A thread's `pthread_t` is the address of a struct of less than this size.
const PTHREAD_BYTES: u64 = 4096;
/// Frames of these owners only mark where C has called Python.
const FIRST_SHIM_OWNER: u8 = 3;

/// The same in every release.
mod offset {
    pub const NEXT_THREAD: u64 = 8;
    pub const TYPE: u64 = 8;
    pub const TYPE_NAME: u64 = 24;
    pub const LENGTH: u64 = 16;
    pub const STRING_FLAGS: u64 = 32;
    pub const BYTES: u64 = 32;
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Position {
    code: u64,
    /// Of the instruction.
    index: i64,
}

pub struct Interpreter {
    layout: Layout,
    runtime: u64,
    /// The state that was last found, which is mostly the main thread's.
    last_state: u64,
    named: FxHashMap<Position, Rc<Frame>>,
}

/// The part of two walks that held throughout. The innermost of its frames may have moved on.
pub fn lasting<'a>(first: &'a [Position], second: &[Position]) -> &'a [Position] {
    let same = first.iter().zip(second).take_while(|(one, other)| one == other).count();
    let moved = first.get(same).zip(second.get(same)).filter(|(one, other)| one.code == other.code);
    &first[..same + usize::from(moved.is_some())]
}

impl Interpreter {
    /// `address` gives that of one of its exported symbols.
    pub fn find(memory: &Pages, address: impl Fn(&str) -> Option<u64>) -> Option<Self> {
        let runtime = address("_PyRuntime")?;
        let minor = match address("Py_Version") {
            Some(version) => (memory.read::<u32>(version)? >> 16) as u8,
            None if address("Py_NewRef").is_some() => 10,
            None => address("PyCMethod_New").map(|_| 9)?,
        };
        let layout = Layout::of(minor, memory, runtime)?;
        Some(Self { layout, runtime, last_state: 0, named: FxHashMap::default() })
    }

    /// A code object's address is used again once it is freed, so names must not be kept for long.
    pub fn forget_names(&mut self) {
        self.named.clear();
    }

    pub fn is_collecting(&self, memory: &Pages) -> bool {
        let interpreter = memory.field(self.runtime, self.layout.main_interpreter);
        interpreter.and_then(|it| memory.field::<u32>(it, self.layout.collecting)) == Some(1)
    }

    /// Absent for a thread that runs no Python.
    pub fn state_of(&mut self, memory: &Pages, thread: &Snapshot, is_main: bool) -> Option<u64> {
        let is_its = |state: &u64| {
            let pthread = memory.field::<u64>(*state, self.layout.pthread);
            pthread.is_some_and(|it| thread.tid_address.wrapping_sub(it) < PTHREAD_BYTES)
        };
        if is_its(&self.last_state) {
            return Some(self.last_state);
        }
        let interpreter = memory.field(self.runtime, self.layout.main_interpreter)?;
        let follow = |base, offset| memory.field::<u64>(base, offset).filter(|next| *next != 0);
        let first = follow(interpreter, self.layout.threads);
        let all = std::iter::successors(first, |state| follow(*state, offset::NEXT_THREAD));
        let all = all.take(MAX_CHAIN);
        // musl keeps a thread's id elsewhere. The oldest state comes last.
        self.last_state = all.clone().find(is_its).or_else(|| all.last().filter(|_| is_main))?;
        Some(self.last_state)
    }

    /// The outermost first. Absent if the chain broke while it was read.
    pub fn walk(&self, memory: &Pages, state: u64) -> Option<Vec<Position>> {
        let Layout { frame: (outer, inner), caller, owner, .. } = self.layout;
        let (mut frame, mut all): (u64, _) = (memory.field(state, outer)?, Vec::new());
        if let Some(inner) = inner {
            frame = memory.field(frame, inner)?;
        }
        for _ in 0..MAX_CHAIN {
            if frame == 0 {
                all.reverse();
                return Some(all);
            }
            if owner.map_or(Some(0), |owner| memory.field::<u8>(frame, owner))? < FIRST_SHIM_OWNER {
                all.push(self.position(memory, frame)?);
            }
            frame = memory.field(frame, caller)?;
        }
        None
    }

    fn position(&self, memory: &Pages, frame: u64) -> Option<Position> {
        // From 3.14 the lowest bits are tags.
        let code = memory.field::<u64>(frame, self.layout.code)? & !7;
        let index = match self.layout.bytecode {
            Some(start) => {
                let address: u64 = memory.field(frame, self.layout.instruction)?;
                address.wrapping_sub(code).wrapping_sub(start) as i64 / 2
            }
            None => memory.field::<i32>(frame, self.layout.instruction)?.into(),
        };
        Some(Position { code, index })
    }

    /// Of a very deep stack, the innermost part.
    pub fn frames(&mut self, memory: &Pages, positions: &[Position]) -> Option<Vec<Rc<Frame>>> {
        if self.named.len() > MAX_NAMED {
            self.forget_names();
        }
        let mut frames = Vec::new();
        for position in &positions[positions.len().saturating_sub(MAX_FRAMES)..] {
            if !self.named.contains_key(position) {
                self.named.insert(*position, self.name(memory, *position)?.into());
            }
            // From 3.13 a frame without a source cleans up after `__init__`.
            frames.extend(self.named.get(position).filter(|it| it.path() != "__init__").cloned());
        }
        Some(frames)
    }

    fn name(&self, memory: &Pages, Position { code, index }: Position) -> Option<Frame> {
        // A torn pointer must never make some variable's text pass for a name.
        let type_name = memory.field(memory.field(code, offset::TYPE)?, offset::TYPE_NAME)?;
        memory.read::<[u8; 5]>(type_name).filter(|name| name == b"code\0")?;
        let text = |field| self.text(memory, memory.field(code, field)?);
        let line = || {
            let table = memory.field(code, self.layout.lines)?;
            let length = memory.field::<u64>(table, offset::LENGTH)?.min(MAX_TABLE_BYTES);
            let table = memory.bytes(table.checked_add(offset::BYTES)?, length as usize)?;
            let first = memory.field::<i32>(code, self.layout.first_line)?;
            let line = i64::from(first) + lines::past_first(self.layout.minor, &table, index)?;
            u32::try_from(line).ok().filter(|line| *line > 0)
        };
        let (function, file) = (Some(text(self.layout.name)?), Some(text(self.layout.file)?));
        Some(Frame { function, file, line: line(), origin: Origin::Python })
    }

    /// Of a long one, its end.
    fn text(&self, memory: &Pages, string: u64) -> Option<String> {
        let flags: u8 = memory.field(string, offset::STRING_FLAGS)?;
        let (width, is_compact, is_ascii) = (flags >> 2 & 7, flags & 32 != 0, flags & 64 != 0);
        let length = memory.field::<u32>(string, offset::LENGTH)? as usize;
        let (width, kept) = (usize::from(width), length.min(MAX_NAME_CHARS));
        (is_compact && [1, 2, 4].contains(&width)).then_some(())?;
        let start = self.layout.text[usize::from(!is_ascii)] + ((length - kept) * width) as u64;
        let bytes = memory.bytes(string.checked_add(start)?, kept * width)?;
        let each = bytes.chunks(width).map(|unit| {
            let code = unit.iter().rev().fold(0, |code, byte| code << 8 | u32::from(*byte));
            char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER)
        });
        Some(each.collect())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use commprobe_abi::Plain;
    use commprobe_testing::strategies::seeded;
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn only_what_both_walks_saw_is_kept() {
        let walk = |all: &[(u64, i64)]| {
            Vec::from_iter(all.iter().map(|&(code, index)| Position { code, index }))
        };
        let first = walk(&[(1, 5), (2, 7), (3, 1)]);
        let kept = |second: &[(u64, i64)]| lasting(&first, &walk(second)).len();
        assert_eq!(kept(&[(1, 5), (2, 7), (3, 9), (4, 0)]), 3);
        assert_eq!(kept(&[(1, 5), (2, 8), (3, 1)]), 2);
        assert_eq!(kept(&[(1, 5), (9, 7)]), 1);
        assert_eq!(kept(&[(9, 5)]), 0);
    }

    /// Mostly pointers into the same page, so that chains loop and strings overlap.
    fn word() -> impl Strategy<Value = u64> {
        let code = u64::from_le_bytes(*b"code\0\0\0\0");
        prop_oneof![20 => (0..480u64).prop_map(|at| at * 8), 2 => Just(0), 6 => Just(code), 1 => any::<u64>()]
    }

    proptest! {
        #![proptest_config(seeded(200))]

        #[test]
        fn any_memory_gives_bounded_frames(minor in 9..15u8, words in vec(word(), 512)) {
            let mut file = tempfile::tempfile().unwrap();
            file.write_all(&Vec::from_iter(words.iter().flat_map(|it| it.to_le_bytes()))).unwrap();
            let memory = Pages::of(&file);
            let layout = Layout::of(minor, &memory, 0).or(Layout::of(12, &memory, 0)).unwrap();
            let mut python = Interpreter { layout, runtime: 0, last_state: 0, named: FxHashMap::default() };
            python.is_collecting(&memory);
            python.state_of(&memory, &Snapshot::zeroed(), true);
            for at in words.into_iter().take(32) {
                let walked = python.walk(&memory, at).unwrap_or(vec![Position { code: at, index: 3 }]);
                prop_assert!(python.frames(&memory, &walked).is_none_or(|it| it.len() <= MAX_FRAMES));
                prop_assert!(python.text(&memory, at).is_none_or(|it| it.chars().count() <= MAX_NAME_CHARS));
            }
        }

        #[test]
        fn any_table_has_a_line_or_none(minor in 9..15u8, table: Vec<u8>, index: i64) {
            prop_assert!(lines::past_first(minor, &table, index).is_none_or(|it| it.abs() < 1 << 43));
        }
    }
}
