//! Long lists of times. They stay in memory up to a limit, and then move to an unnamed file.

use std::io::{self, Read, Seek, SeekFrom, Write};
use std::sync::{Mutex, PoisonError};

use tempfile::SpooledTempFile;

const MEMORY_BYTES: usize = 128 << 20;
const CHUNK: usize = 256;
const STAMP_BYTES: usize = 16;

/// A time and two small numbers, whose meaning depends on the list.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Stamp {
    pub time: u64,
    pub extras: [u32; 2],
}

pub struct Store(Mutex<Shelf>);

struct Shelf {
    file: SpooledTempFile,
    length: u64,
    failure: Option<io::Error>,
}

impl Default for Store {
    fn default() -> Self {
        Self::keeping(MEMORY_BYTES)
    }
}

impl Store {
    fn keeping(memory_bytes: usize) -> Self {
        let file = SpooledTempFile::new(memory_bytes);
        Self(Mutex::new(Shelf { file, length: 0, failure: None }))
    }

    /// A failure is kept for [`Self::check`], so that no user of a list need handle it.
    fn with(&self, work: impl FnOnce(&mut Shelf) -> io::Result<()>) {
        let mut shelf = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if shelf.failure.is_none() {
            shelf.failure = work(&mut shelf).err();
        }
    }

    /// Nothing that was read from the store holds unless this succeeds.
    pub fn check(&self) -> io::Result<()> {
        let failure = self.0.lock().unwrap_or_else(PoisonError::into_inner).failure.take();
        failure.map_or(Ok(()), Err)
    }

    fn put(&self, stamps: &[Stamp]) -> u64 {
        let (mut bytes, mut offset) = ([[0; STAMP_BYTES]; CHUNK], 0);
        for (slot, &Stamp { time, extras: [low, high] }) in bytes.iter_mut().zip(stamps) {
            let extras = u64::from(low) | u64::from(high) << 32;
            *slot = (u128::from(time) | u128::from(extras) << 64).to_le_bytes();
        }
        self.with(|shelf| {
            offset = shelf.file.seek(SeekFrom::Start(shelf.length))?;
            shelf.length += size_of_val(&bytes) as u64;
            shelf.file.write_all(bytes.as_flattened())
        });
        offset
    }

    fn get(&self, offset: u64, stamps: &mut Vec<Stamp>) {
        let mut bytes = [[0; STAMP_BYTES]; CHUNK];
        self.with(|shelf| {
            shelf.file.seek(SeekFrom::Start(offset))?;
            shelf.file.read_exact(bytes.as_flattened_mut())
        });
        stamps.clear();
        stamps.extend(bytes.iter().map(|bytes| {
            let all = u128::from_le_bytes(*bytes);
            Stamp { time: all as u64, extras: [(all >> 64) as u32, (all >> 96) as u32] }
        }));
    }
}

/// In the order of time, or nearly so.
#[derive(Default)]
pub struct List {
    /// Each full chunk's first time, and its place in the store.
    chunks: Vec<(u64, u64)>,
    rest: Vec<Stamp>,
}

impl List {
    #[inline]
    pub fn push(&mut self, stamp: Stamp, store: &Store) {
        self.rest.push(stamp);
        if self.rest.len() == CHUNK {
            self.chunks.push((self.rest[0].time, store.put(&self.rest)));
            self.rest.clear();
        }
    }

    pub fn len(&self) -> usize {
        self.chunks.len() * CHUNK + self.rest.len()
    }

    pub fn cursor<'a>(&'a self, store: &'a Store) -> Cursor<'a> {
        Cursor { list: self, store, chunk: usize::MAX, stamps: Vec::new() }
    }
}

/// Reads a list, quickest near the place of its last read.
pub struct Cursor<'a> {
    list: &'a List,
    store: &'a Store,
    chunk: usize,
    stamps: Vec<Stamp>,
}

impl Cursor<'_> {
    #[inline]
    fn load(&mut self, chunk: usize) -> &[Stamp] {
        let Some((_, offset)) = self.list.chunks.get(chunk) else { return &self.list.rest };
        if std::mem::replace(&mut self.chunk, chunk) != chunk {
            self.store.get(*offset, &mut self.stamps);
        }
        &self.stamps
    }

    #[inline]
    pub fn get(&mut self, index: usize) -> Stamp {
        self.load(index / CHUNK).get(index % CHUNK).copied().unwrap_or_default()
    }

    pub fn count_before(&mut self, time: u64) -> usize {
        let List { chunks, rest } = self.list;
        let begun = chunks.partition_point(|chunk| chunk.0 < time)
            + usize::from(rest.first().is_some_and(|first| first.time < time));
        let Some(last) = begun.checked_sub(1) else { return 0 };
        last * CHUNK + self.load(last).partition_point(|stamp| stamp.time < time)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_read_back_from_memory_and_from_the_file() {
        let stamp = |at: usize| Stamp { time: 10 * at as u64, extras: [at as u32, !(at as u32)] };
        for store in [Store::default(), Store::keeping(10_000)] {
            let mut lists = [List::default(), List::default()];
            (0..2000).for_each(|at| lists[at % 2].push(stamp(at), &store));
            let mut odd = lists[1].cursor(&store);
            assert!((0..1000).rev().all(|at| odd.get(at) == stamp(2 * at + 1)));
            let before = [0, 10, 11, 5130, 5131, 19_990, u64::MAX].map(|at| odd.count_before(at));
            assert_eq!(before, [0, 0, 1, 256, 257, 999, 1000]);
            store.check().unwrap();
        }
    }
}
