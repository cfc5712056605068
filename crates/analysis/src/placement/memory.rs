//! How each process's registered buffers and pinned queues divide among the NUMA nodes.

use commprobe_report::{Memory, add};
use commprobe_trace::{Pid, Region, RegionKind};
use rustc_hash::FxHashMap;

const MAX_OWNERS: usize = 1 << 14;
const MAX_NODES: usize = 64;

#[derive(Default)]
pub struct Regions(FxHashMap<(Pid, RegionKind), Memory>);

impl Regions {
    pub fn add(&mut self, region: &Region) {
        let owner = (region.pid, region.kind);
        if self.0.len() == MAX_OWNERS && !self.0.contains_key(&owner) {
            return;
        }
        let memory = self.0.entry(owner).or_default();
        memory.regions += 1;
        add(&mut memory.bytes, region.bytes);
        let mut pages_left = region.pages_asked;
        for &(node, pages) in &region.pages_on_node {
            let pages = pages.min(pages_left);
            let by_node = &mut memory.bytes_by_node;
            if pages > 0 && (by_node.len() < MAX_NODES || by_node.contains_key(&node)) {
                pages_left -= pages;
                let bytes =
                    u128::from(region.bytes) * u128::from(pages) / u128::from(region.pages_asked);
                add(by_node.entry(node).or_default(), bytes as u64);
                memory.estimated |= region.sampled;
            }
        }
    }

    pub fn of(&self, pid: Pid, kind: RegionKind) -> Option<&Memory> {
        self.0.get(&(pid, kind))
    }

    pub fn pids(&self) -> impl Iterator<Item = Pid> {
        self.0.keys().map(|owner| owner.0)
    }

    /// The node with more of the process's located buffers than all the others together.
    pub fn home_of_buffers(&self, pid: Pid) -> Option<u32> {
        let by_node = &self.of(pid, RegionKind::Buffer)?.bytes_by_node;
        let located = by_node.values().copied().fold(0, u64::saturating_add);
        by_node.iter().find(|(_, bytes)| **bytes > located / 2).map(|(node, _)| *node)
    }
}
