//! Long lists of times. They stay in memory up to a limit, and then move to an unnamed file.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use super::packing;
pub use super::packing::Stamp;

const MEMORY_BYTES: u64 = 128 << 20;
const CHUNK: usize = 256;

/// Threads share it without a lock, so that one's wait for the disk does not hold up the others.
pub struct Store {
    memory_bytes: u64,
    packed_bytes: AtomicU64,
    file: OnceLock<io::Result<File>>,
    /// Kept for [`Self::check`], so that no user of a list need handle it.
    failure: OnceLock<io::Error>,
}

enum Chunk {
    InMemory(Box<[u8]>),
    InFile { offset: u64, length: usize },
}

impl Default for Store {
    fn default() -> Self {
        Self::keeping(MEMORY_BYTES)
    }
}

impl Store {
    fn keeping(memory_bytes: u64) -> Self {
        let (packed_bytes, file, failure) = Default::default();
        Self { memory_bytes, packed_bytes, file, failure }
    }

    /// Nothing that was read from the store holds unless this succeeds.
    pub fn check(&self) -> io::Result<()> {
        let failure = self.file.get().and_then(|file| file.as_ref().err()).or(self.failure.get());
        failure.map_or(Ok(()), |error| Err(io::Error::new(error.kind(), error.to_string())))
    }

    fn with_file(&self, work: impl FnOnce(&File) -> io::Result<()>) {
        if let (Ok(file), None) = (self.file.get_or_init(tempfile::tempfile), self.failure.get())
            && let Err(error) = work(file)
        {
            self.failure.get_or_init(|| error);
        }
    }

    fn put(&self, stamps: &[Stamp]) -> Chunk {
        let bytes = packing::pack(stamps);
        let before = self.packed_bytes.fetch_add(bytes.len() as u64, Ordering::Relaxed);
        let Some(offset) = before.checked_sub(self.memory_bytes) else {
            return Chunk::InMemory(bytes.as_slice().into());
        };
        self.with_file(|file| file.write_all_at(&bytes, offset));
        Chunk::InFile { offset, length: bytes.len() }
    }

    fn get(&self, chunk: &Chunk, stamps: &mut Vec<Stamp>) {
        stamps.resize(CHUNK, Stamp::default());
        let unpacked = match *chunk {
            Chunk::InMemory(ref bytes) => packing::unpack(bytes, stamps),
            Chunk::InFile { offset, length } => {
                let mut bytes = vec![0; length];
                self.with_file(|file| file.read_exact_at(&mut bytes, offset));
                packing::unpack(&bytes, stamps)
            }
        };
        if unpacked.is_none() {
            self.failure.get_or_init(|| io::ErrorKind::InvalidData.into());
        }
    }
}

/// In the order of time, or nearly so.
#[derive(Default)]
pub struct List {
    /// Each full chunk's first time, and the chunk.
    chunks: Vec<(u64, Chunk)>,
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
        let Some((_, packed)) = self.list.chunks.get(chunk) else { return &self.list.rest };
        if std::mem::replace(&mut self.chunk, chunk) != chunk {
            self.store.get(packed, &mut self.stamps);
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
        for store in [Store::default(), Store::keeping(3000), Store::keeping(0)] {
            let mut lists = [List::default(), List::default()];
            (0..2000).for_each(|at| lists[at % 2].push(stamp(at), &store));
            let mut odd = lists[1].cursor(&store);
            assert!((0..1000).rev().all(|at| odd.get(at) == stamp(2 * at + 1)));
            let before = [0, 10, 11, 5130, 5131, 19_990, u64::MAX].map(|at| odd.count_before(at));
            assert_eq!(before, [0, 0, 1, 256, 257, 999, 1000]);
            store.check().unwrap();
        }
    }

    #[test]
    fn a_full_disk_fails_the_check() {
        let (store, mut list) = (Store::keeping(0), List::default());
        store.file.get_or_init(|| File::options().write(true).open("/dev/full"));
        (0..CHUNK).for_each(|_| list.push(Stamp::default(), &store));
        assert_eq!(store.check().unwrap_err().kind(), io::ErrorKind::StorageFull);
    }
}
