//! NCCL's count of each communicator's collectives, from its memory.
//!
//! Its layout changes with each release, so the offsets are taken from the code that uses them.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::fs::FileExt;

use commprobe_abi::Plain;
use commprobe_trace::Communicator;

use crate::native::Binary;

/// A communicator begins with it.
const MAGIC: u64 = 0x0280_0280_0280_0280;
const MAX_COMMUNICATORS: usize = 256;
/// Its channels come first, and it is smaller than 16 MiB.
const OFFSETS: std::ops::Range<u32> = 1 << 12..1 << 24;
const COUNTS_COLLECTIVES: &str = "_Z27ncclProfilerStartTaskEventsP14ncclKernelPlan";

#[derive(Debug, PartialEq)]
pub struct Layout {
    /// The addresses of RAS's list of communicators, and of its length.
    list: [u64; 2],
    /// The hash comes just before it, and the number of ranks just after.
    rank: u64,
    counts: u64,
}

/// The one offset that `decode` finds in this code.
fn only(code: &[u8], decode: impl Fn(&[u8]) -> Option<u32>) -> Option<u64> {
    let all = (0..code.len().min(1 << 16)).filter_map(|at| decode(&code[at..]));
    let all = BTreeSet::from_iter(all.filter(|offset| OFFSETS.contains(offset)));
    all.first().filter(|_| all.len() == 1).map(|offset| u64::from(*offset))
}

/// `mov offset(%base), %register`
fn loaded(code: &[u8]) -> Option<u32> {
    match code {
        [0x8b, mode, 0x24, rest @ ..] if mode & 0xc7 == 0x84 => u32::from_bytes(rest),
        [0x8b, mode, rest @ ..] if mode >> 6 == 2 && mode & 7 != 4 => u32::from_bytes(rest),
        _ => None,
    }
}

/// `add $words, %rax`, and then `lock addq $1, (%base, %rax, 8)`
fn counted(code: &[u8]) -> Option<u32> {
    match code {
        [0x48, 0x05, a, b, c, d, 0xf0, 0x48 | 0x49, 0x83, 0x04, 0xc0..=0xc7, 1, ..] => {
            u32::from_le_bytes([*a, *b, *c, *d]).checked_mul(8)
        }
        _ => None,
    }
}

impl Layout {
    pub fn of(binary: &Binary, bias: u64) -> Option<Self> {
        cfg!(target_arch = "x86_64").then_some(())?;
        let address = |name| Some(binary.symbol(name)?.0.wrapping_add(bias));
        let field = |getter| only(binary.code_of(getter)?, loaded);
        let rank =
            field("pncclCommUserRank").filter(|rank| field("pncclCommCount") == Some(rank + 4))?;
        let counts = only(binary.code_of(COUNTS_COLLECTIVES)?, counted)?;
        Some(Self { list: [address("ncclComms")?, address("nNcclComms")?], rank, counts })
    }

    pub fn communicators(&self, memory: &File) -> Option<Vec<Communicator>> {
        let length = (read::<u32>(memory, self.list[1], 0)? as usize).min(MAX_COMMUNICATORS);
        let mut list = vec![0; 8 * length];
        memory.read_exact_at(&mut list, read(memory, self.list[0], 0)?).ok()?;
        let each =
            list.chunks(8).filter_map(u64::from_bytes).filter(|it| *it != 0).filter_map(|it| {
                read::<u64>(memory, it, 0).filter(|magic| *magic == MAGIC)?;
                let [hash, both]: [u64; 2] = read(memory, it, self.rank - 8)?;
                let (rank, ranks, enqueued) =
                    (both as u32, (both >> 32) as u32, read(memory, it, self.counts)?);
                (rank < ranks).then_some(Communicator { hash, rank, ranks, enqueued })
            });
        Some(each.collect())
    }
}

fn read<T: Plain>(memory: &File, base: u64, offset: u64) -> Option<T> {
    let mut bytes = vec![0; size_of::<T>()];
    memory.read_exact_at(&mut bytes, base.checked_add(offset)?).ok()?;
    T::from_bytes(&bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_offset_counts_only_if_it_is_the_only_one() {
        let load = [0x41, 0x8b, 0x84, 0x24, 0xb8, 0x44, 0x10, 0];
        let other = [0x41, 0x8b, 0x85, 0x28, 0x0f, 0x12, 0];
        assert_eq!(only(&[load, load].concat(), loaded), Some(0x1044b8));
        assert_eq!(only(&other, loaded), Some(0x120f28));
        assert_eq!(only(&[&load[..], &other].concat(), loaded), None);
        let count = [0x48, 0x05, 0xaa, 0x0c, 0x02, 0, 0xf0, 0x48, 0x83, 0x04, 0xc2, 1];
        assert_eq!(only(&count, counted), Some(0x106550));
    }
}
