//! One look at a process's memory, which reads each page once.

use std::cell::RefCell;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::os::unix::fs::FileExt;

use commprobe_abi::{Memory, Plain};
use rustc_hash::FxHashMap;

const PAGE_BYTES: usize = 4096;
const MAX_PAGES: usize = 1024;
/// The most that [`Memory::read`] takes.
const MAX_VALUE_BYTES: usize = 64;

pub struct Pages<'a> {
    memory: &'a File,
    read: RefCell<FxHashMap<u64, Box<[u8]>>>,
}

impl<'a> Pages<'a> {
    pub fn of(memory: &'a File) -> Self {
        Self { memory, read: RefCell::default() }
    }

    pub fn field<T: Plain>(&self, base: u64, offset: u64) -> Option<T> {
        self.read(base.checked_add(offset)?)
    }

    pub fn bytes(&self, address: u64, count: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; count];
        self.fill(address, &mut bytes).map(|()| bytes)
    }

    fn fill(&self, mut address: u64, mut rest: &mut [u8]) -> Option<()> {
        let mut read = self.read.borrow_mut();
        while !rest.is_empty() {
            let (inside, is_full) = (address as usize % PAGE_BYTES, read.len() == MAX_PAGES);
            let page = match read.entry(address - inside as u64) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(_) if is_full => return None,
                Entry::Vacant(new) => {
                    let mut page = vec![0; PAGE_BYTES];
                    self.memory.read_exact_at(&mut page, *new.key()).ok()?;
                    new.insert(page.into())
                }
            };
            let count = rest.len().min(PAGE_BYTES - inside);
            rest.split_off_mut(..count)?.copy_from_slice(&page[inside..inside + count]);
            address = address.checked_add(count as u64)?;
        }
        Some(())
    }
}

impl Memory for Pages<'_> {
    fn read<T: Plain>(&self, address: u64) -> Option<T> {
        let mut bytes = [0; MAX_VALUE_BYTES];
        self.fill(address, bytes.get_mut(..size_of::<T>())?)?;
        T::from_bytes(&bytes)
    }
}
