//! When the timing of kernels may be turned on or off.
//!
//! NCCL reads the process's one mask at each send and receive of a group. The GPU then goes by the
//! receive's, and the proxy by each one's own. If the two differ, the proxy waits for a time that
//! never comes, and the communicator cannot be destroyed.

use std::cell::Cell;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicUsize};

use commprobe_abi::nccl::event;

const NOBODY: usize = 0;
const SEVERAL: usize = 1;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Allowed {
    Nothing,
    /// Another thread sends, and could be about to. It may also never call NCCL again.
    TurningOffAtTheEnd,
    /// Several threads send, so the mask changes one last time.
    TurningOffForGood,
    Anything,
}

struct Groups {
    /// The thread that sends and receives, by the address of its flag.
    sender: AtomicUsize,
    /// How many threads are in a group that has a send or a receive.
    open: AtomicU32,
}

static GROUPS: Groups = Groups { sender: AtomicUsize::new(NOBODY), open: AtomicU32::new(0) };

thread_local! {
    static IS_IN_GROUP: Cell<bool> = const { Cell::new(false) };
}

impl Groups {
    #[inline]
    fn follow(&self, is_in_group: &Cell<bool>, version: u32, kind: u32) {
        // Before version 5, NCCL tells of a send only as its group ends.
        if kind == if version >= 5 { event::P2P_API } else { event::P2P } {
            let own = is_in_group.as_ptr().addr();
            let before = self.sender.compare_exchange(NOBODY, own, SeqCst, SeqCst);
            if before.is_err_and(|sender| sender != own) {
                self.sender.store(SEVERAL, SeqCst);
            }
        }
        match kind {
            event::P2P_API if !is_in_group.replace(true) => _ = self.open.fetch_add(1, SeqCst),
            // Another thread may end a group, and then only the next one's start shows it.
            event::GROUP | event::GROUP_API if is_in_group.replace(false) => {
                self.open.fetch_sub(1, SeqCst);
            }
            _ => {}
        }
    }

    #[inline]
    fn allowed(&self, is_in_group: &Cell<bool>) -> Allowed {
        match self.sender.load(SeqCst) {
            NOBODY => Allowed::Anything,
            _ if self.open.load(SeqCst) > 0 => Allowed::Nothing,
            SEVERAL => Allowed::TurningOffForGood,
            sender if sender == is_in_group.as_ptr().addr() => Allowed::Anything,
            _ => Allowed::TurningOffAtTheEnd,
        }
    }
}

#[inline]
pub fn follow(version: u32, kind: u32) {
    if kind & (event::GROUP | event::P2P | event::GROUP_API | event::P2P_API) != 0 {
        IS_IN_GROUP.with(|flag| GROUPS.follow(flag, version, kind));
    }
}

#[inline]
pub fn allowed() -> Allowed {
    IS_IN_GROUP.with(|flag| GROUPS.allowed(flag))
}

#[cfg(test)]
mod tests {
    use super::Allowed::*;
    use super::*;

    #[test]
    fn the_mask_stays_as_it_is_between_a_send_and_its_receive() {
        let groups = Groups { sender: AtomicUsize::new(NOBODY), open: AtomicU32::new(0) };
        let threads = [Cell::new(false), Cell::new(false)];
        for (thread, kind, expected) in [
            (0, event::GROUP_API, [Anything; 2]),
            (0, event::P2P_API, [Nothing; 2]),
            (0, event::P2P_API, [Nothing; 2]),
            (1, event::GROUP, [Nothing; 2]),
            (0, event::GROUP, [Anything, TurningOffAtTheEnd]),
            (1, event::P2P_API, [Nothing; 2]),
            (1, event::GROUP_API, [TurningOffForGood; 2]),
        ] {
            groups.follow(&threads[thread], 6, kind);
            assert_eq!(threads.each_ref().map(|flag| groups.allowed(flag)), expected);
        }
    }
}
