//! What a uprobe on a collective library's function is told by its cookie.

use crate::Memory;
use crate::verbs::Address;

/// Stands in a record for a size that could not be read.
pub const NO_SIZE: u64 = u64::MAX;

/// Where a function's arguments have its size.
pub mod layout {
    pub const NONE: u8 = 0;
    /// Gloo's options, which begin with a pointer to its context. Only that is read.
    pub const GLOO: u8 = 1;
    /// Those of its all-reduce, which count the elements.
    pub const GLOO_ELEMENTS: u8 = 2;
    /// Those with an input and an output buffer, of which the cookie's `argument` picks one.
    pub const GLOO_BUFFERS: u8 = 3;
    /// The cookie's `argument` is a count, and the next one a pointer to a datatype.
    pub const OPEN_MPI: u8 = 4;
    /// The next one is a handle, as in MPICH and what is derived from it.
    pub const MPICH: u8 = 5;
    /// The next one is an `ncclDataType_t`.
    pub const NCCL: u8 = 6;
}

/// Set in a cookie's backend if the function only starts its operation.
pub const ONLY_STARTS: u8 = 0x80;

#[derive(Clone, Copy)]
pub struct Cookie {
    /// These two pass into the record as they are.
    pub backend: u8,
    pub operation: u8,
    pub layout: u8,
    pub argument: u8,
}

impl Cookie {
    pub fn pack(self) -> u32 {
        u32::from_le_bytes([self.backend, self.operation, self.layout, self.argument])
    }

    #[inline(always)]
    pub fn unpack(cookie: u32) -> Self {
        let [backend, operation, layout, argument] = cookie.to_le_bytes();
        Self { backend, operation, layout, argument }
    }

    /// `first` is the function's first argument, and the pair are those that the cookie picks.
    #[inline(always)]
    pub fn bytes(
        self,
        memory: &impl Memory,
        first: Address,
        [count, datatype]: [u64; 2],
    ) -> Option<u64> {
        const MPICH_BUILT_IN: u32 = 0x4c00;
        let at = |base: Address, offset: u64| memory.read::<u64>(base.wrapping_add(offset));
        let count = u64::from(count as u32);
        match self.layout {
            layout::GLOO_ELEMENTS => Some(at(first, 80)?.wrapping_mul(at(first, 88)?)),
            layout::GLOO_BUFFERS => at(at(first, 16 + 8 * u64::from(self.argument))?, 16),
            layout::OPEN_MPI => Some(count.wrapping_mul(at(datatype, 24)?)),
            layout::MPICH if datatype as u32 >> 16 == MPICH_BUILT_IN => {
                Some(count * (datatype >> 8 & 0xff))
            }
            // Each digit is the size of one type, from the right.
            layout::NCCL if (datatype as u32) < 12 => {
                Some(count * (0x1128_4288_4411 >> (4 * datatype as u32) & 0xf))
            }
            _ => None,
        }
    }

    /// How many ranks Gloo's context has.
    #[inline(always)]
    pub fn ranks(self, memory: &impl Memory, first: Address) -> Option<u32> {
        if !matches!(self.layout, layout::GLOO..=layout::GLOO_BUFFERS) {
            return None;
        }
        let context: Address = memory.read(first)?;
        let size_at = |at: Address| {
            let rank_and_size: u64 = memory.read(at)?;
            let (rank, size) = (rank_and_size as u32, (rank_and_size >> 32) as u32);
            (rank < size).then_some(size)
        };
        // Older ones begin with a pointer to their virtual functions.
        size_at(context).or_else(|| size_at(context.wrapping_add(8)))
    }
}
