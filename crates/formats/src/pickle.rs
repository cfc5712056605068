//! Reads a pickle of plain data. Nothing in it is imported or called.
//!
//! Objects stay in one flat list and refer to one another by position. The pickle crates copy
//! shared objects and recurse into nested ones, so a small file can exhaust them.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

const MAX_OBJECTS: usize = 1 << 22;
const MAX_DEPTH: usize = 6;
const MAX_TEXT: usize = 1 << 20;
const BROKEN: &str = "the pickle is damaged or cut short";

pub type Id = usize;

enum Object<'a> {
    /// Also a float, which no reader needs.
    None,
    Bool(bool),
    Integer(i64),
    Text(&'a [u8]),
    List(Vec<Id>),
    /// Keys and values in turn.
    Dict(Vec<Id>),
}

#[derive(Default)]
pub struct Pickle<'a> {
    objects: Vec<Object<'a>>,
    pub root: Id,
}

pub fn is_pickle(start: &[u8]) -> bool {
    matches!(start, [0x80, 2..=5, ..])
}

#[derive(Default)]
struct Machine<'a> {
    rest: &'a [u8],
    objects: Vec<Object<'a>>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
}

impl<'a> Machine<'a> {
    fn take(&mut self, count: u64) -> Option<&'a [u8]> {
        self.rest.split_off(..usize::try_from(count).ok()?)
    }

    fn number(&mut self, bytes: u64) -> Option<u64> {
        Some(self.take(bytes)?.iter().rev().fold(0, |sum, byte| sum << 8 | u64::from(*byte)))
    }

    fn signed(&mut self, bytes: u64) -> Option<Object<'a>> {
        let (number, unused) = (self.number(bytes)?, 64 - 8 * bytes.clamp(1, 8));
        Some(Object::Integer((number << unused) as i64 >> unused))
    }

    fn text(&mut self, length_bytes: u64) -> Option<Object<'a>> {
        self.number(length_bytes).and_then(|length| self.take(length)).map(Object::Text)
    }

    fn pop(&mut self, count: usize) -> Option<Vec<Id>> {
        Some(self.stack.split_off(self.stack.len().checked_sub(count)?))
    }

    fn pop_to_mark(&mut self) -> Option<Vec<Id>> {
        let count = self.stack.len().checked_sub(self.marks.pop()?)?;
        self.pop(count)
    }

    fn extend(&mut self, items: Vec<Id>) -> Option<()> {
        match &mut self.objects[*self.stack.last()?] {
            Object::List(own) | Object::Dict(own) => own.extend(items),
            _ => return None,
        }
        Some(())
    }

    fn remember(&mut self, key: u64) -> Option<()> {
        self.memo.insert(key, *self.stack.last()?);
        Some(())
    }

    fn recall(&mut self, key: u64) -> Option<()> {
        self.stack.push(*self.memo.get(&key)?);
        Some(())
    }

    /// The opcodes are those of Python's `pickletools`.
    fn step(&mut self, opcode: u8) -> Option<()> {
        let object = match opcode {
            0x80 => return self.take(1).map(drop),
            0x95 => return self.take(8).map(drop),
            b'(' => {
                self.marks.push(self.stack.len());
                return Some(());
            }
            b'a' => return self.pop(1).and_then(|items| self.extend(items)),
            b's' => return self.pop(2).and_then(|items| self.extend(items)),
            b'e' | b'u' => return self.pop_to_mark().and_then(|items| self.extend(items)),
            b'q' => return self.number(1).and_then(|key| self.remember(key)),
            b'r' => return self.number(4).and_then(|key| self.remember(key)),
            0x94 => return self.remember(self.memo.len() as u64),
            b'h' => return self.number(1).and_then(|key| self.recall(key)),
            b'j' => return self.number(4).and_then(|key| self.recall(key)),
            b'N' => Object::None,
            b'G' => self.take(8).map(|_| Object::None)?,
            0x88 | 0x89 => Object::Bool(opcode == 0x88),
            b'K' => Object::Integer(self.number(1)? as i64),
            b'M' => Object::Integer(self.number(2)? as i64),
            b'J' => self.signed(4)?,
            0x8a => self.number(1).and_then(|bytes| self.signed(bytes))?,
            0x8c | b'C' => self.text(1)?,
            b'X' | b'B' => self.text(4)?,
            b']' | b')' => Object::List(Vec::new()),
            b'}' => Object::Dict(Vec::new()),
            b't' => Object::List(self.pop_to_mark()?),
            0x85..=0x87 => Object::List(self.pop(usize::from(opcode - 0x84))?),
            _ => return None,
        };
        self.stack.push(self.objects.len());
        self.objects.push(object);
        Some(())
    }
}

impl<'a> Pickle<'a> {
    pub fn read(bytes: &'a [u8]) -> Result<Self> {
        let mut machine = Machine { rest: bytes, ..Machine::default() };
        loop {
            match machine.take(1).context(BROKEN)?[0] {
                b'.' => {
                    let root = *machine.stack.last().context(BROKEN)?;
                    return Ok(Self { objects: machine.objects, root });
                }
                b'c' | b'i' | 0x93 | 0x82..=0x84 => {
                    bail!(
                        "this pickle holds code, which is never run. Give a flight recorder's dump"
                    )
                }
                opcode => machine.step(opcode).context(BROKEN)?,
            }
            let sizes = [
                machine.objects.len(),
                machine.stack.len(),
                machine.marks.len(),
                machine.memo.len(),
            ];
            ensure!(
                sizes.iter().all(|size| *size <= MAX_OBJECTS),
                "the pickle has more than {MAX_OBJECTS} objects. Lower TORCH_FR_BUFFER_SIZE"
            );
        }
    }

    pub fn get(&self, dict: Id, key: &str) -> Option<Id> {
        let Object::Dict(items) = &self.objects[dict] else { return None };
        let is_key =
            |id: Id| matches!(self.objects[id], Object::Text(own) if own == key.as_bytes());
        items.as_chunks().0.iter().find(|[own, _]| is_key(*own)).map(|[_, value]| *value)
    }

    pub fn items(&self, list: Id) -> &[Id] {
        if let Object::List(items) = &self.objects[list] { items } else { &[] }
    }

    /// Each list is cut to `longest` items. What lies beyond `budget`, in about bytes, is null.
    pub fn json(&self, id: Id, longest: usize, mut budget: usize) -> Value {
        self.nested(id, longest, MAX_DEPTH, &mut budget).unwrap_or_default()
    }

    fn nested(&self, id: Id, longest: usize, depth: usize, budget: &mut usize) -> Option<Value> {
        let depth = depth.checked_sub(1)?;
        *budget = budget.checked_sub(size_of::<Value>())?;
        let mut inner = |id: &Id| self.nested(*id, longest, depth, budget);
        Some(match &self.objects[id] {
            Object::None => Value::Null,
            Object::Bool(value) => (*value).into(),
            Object::Integer(value) => (*value).into(),
            Object::List(items) => items.iter().take(longest).map_while(inner).collect(),
            Object::Dict(items) => {
                let pair = |[key, value]: &[Id; 2]| {
                    Some((inner(key)?.as_str()?.to_owned(), inner(value)?))
                };
                Value::Object(items.as_chunks().0.iter().map_while(pair).collect())
            }
            Object::Text(bytes) => {
                *budget = budget.checked_sub(bytes.len()).filter(|_| bytes.len() <= MAX_TEXT)?;
                String::from_utf8_lossy(bytes).into()
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(bytes: &[u8]) -> Result<Value> {
        Pickle::read(bytes).map(|pickle| pickle.json(pickle.root, 9, 9999))
    }

    #[test]
    fn plain_data_is_read() {
        let bytes =
            b"\x80\x02}(X\x01\0\0\0aq\0](J\xff\xff\xff\xff\x8a\x05\0\0\0\0\x01\x88Nh\0\x85eu.";
        assert_eq!(read(bytes).unwrap(), json!({"a": [-1, 1u64 << 32, true, null, ["a"]]}));
        (0..bytes.len()).for_each(|end| assert!(read(&bytes[..end]).is_err()));
    }

    #[test]
    fn code_is_refused() {
        let error = read(b"\x80\x02cbuiltins\nprint\n)R.").unwrap_err();
        assert!(error.to_string().contains("never run"));
    }

    #[test]
    fn a_list_that_holds_itself_or_nests_without_end_is_cut() {
        assert!(
            read(b"\x80\x02]q\0(h\0h\0h\0h\0h\0h\0h\0h\0h\0e.").unwrap().to_string().len() < 999
        );
        let deep = [&b"\x80\x02N"[..], &[0x85; 1 << 20], b"."].concat();
        assert_eq!(read(&deep).unwrap().to_string(), "[[[[[[]]]]]]");
    }
}
