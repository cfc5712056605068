//! How far each process's rings may grow.

use commprobe_abi::segment::{CHUNK_BYTES, CHUNKS};
use rustc_hash::FxHashMap;

use super::segment::Segment;
use crate::Mode;
use crate::headroom::MemoryLimits;

/// Together, the rings under one memory limit get this fraction of what it leaves.
const SHARES: u64 = 16;
/// Nobody divides the share among processes that the recorder has yet to see.
const UNSEEN_SHARES: u64 = 4;
const MAX_UNSEEN_CHUNKS: u64 = 4096;
/// What the agent reads counts as its own memory too.
const MAX_LASTING_CHUNKS: u64 = 4096;
const FEWEST_CHUNKS: u64 = 32;

fn chunks_left(limits: &MemoryLimits) -> u64 {
    limits.bytes_left() / CHUNK_BYTES as u64
}

/// For a process under these limits, until the next [`update`].
pub fn first(limits: &MemoryLimits) -> u32 {
    let share = chunks_left(limits) / SHARES;
    (share / UNSEEN_SHARES).clamp(FEWEST_CHUNKS, MAX_UNSEEN_CHUNKS) as u32
}

/// Each keeps what it has while the share lasts, and gets an equal part of the rest.
fn divide(chunks_left: u64, held: &[u64]) -> impl Iterator<Item = u64> {
    let all_held: u64 = held.iter().sum();
    let share = (chunks_left + all_held) / SHARES;
    held.iter().map(move |own| match share.checked_sub(all_held) {
        Some(spare) => own + spare / held.len() as u64,
        None => own * share / all_held,
    })
}

pub fn update<'a>(segments: impl Iterator<Item = &'a Segment>, mode: Mode) {
    let most = if mode == Mode::Continuous { MAX_LASTING_CHUNKS } else { CHUNKS as u64 };
    let mut by_limits = FxHashMap::<_, Vec<_>>::default();
    segments.for_each(|segment| by_limits.entry(&segment.limits).or_default().push(segment));
    for (limits, segments) in by_limits {
        let held = Vec::from_iter(segments.iter().map(|segment| segment.chunks_touched() as u64));
        for (segment, chunks) in segments.iter().zip(divide(chunks_left(limits), &held)) {
            segment.allow(chunks.clamp(FEWEST_CHUNKS, most) as u32);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::divide;

    #[test]
    fn the_rings_together_stay_within_the_share() {
        assert_eq!(Vec::from_iter(divide(15_600, &[400, 0])), [700, 300]);
        assert_eq!(Vec::from_iter(divide(1200, &[300, 100])), [75, 25]);
    }
}
