//! A hop's α for steps that were local to their NICs, and for those that were not.

use crate::histogram::{Latencies, MemoryUsed};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Side {
    Local,
    Remote,
    #[default]
    Unknown,
}

/// Most hops keep to one side, and then need no histogram besides their own.
#[derive(Default)]
pub struct Sides {
    first: Side,
    split: Option<Box<[Latencies; 2]>>,
}

impl Sides {
    /// `earlier` holds the hop's steps before this one.
    #[inline]
    pub fn add(&mut self, side: Side, alpha: u64, earlier: &Latencies, memory: &mut MemoryUsed) {
        if earlier.count == 0 {
            self.first = side;
        } else if side != self.first || self.split.is_some() {
            self.add_apart(side, alpha, earlier, memory);
        }
    }

    #[inline(never)]
    fn add_apart(&mut self, side: Side, alpha: u64, earlier: &Latencies, memory: &mut MemoryUsed) {
        let split = self.split.get_or_insert_with(|| {
            let mut split = Box::<[Latencies; 2]>::default();
            if let Some(first) = split.get_mut(self.first as usize) {
                *first = earlier.duplicate(memory);
            }
            split
        });
        split.get_mut(side as usize).into_iter().for_each(|side| side.add(alpha, memory));
    }

    /// Local, then remote.
    pub fn both(&self) -> Option<&[Latencies; 2]> {
        self.split.as_deref().filter(|split| split.iter().all(|side| side.count > 0))
    }
}
