//! Turns libfabric's records into marks. Its completions name only a context, so they are matched here.

use std::collections::VecDeque;

use commprobe_abi::call::{Call, flag};
use commprobe_trace::{
    Connection, ConnectionId, EventKind, Mark, MarkKind, NetEnd, Pid, Probe, Released, Timestamp,
};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Caller, Sink};

const DEVICE: &str = "libfabric";
const MAX_AWAITED: usize = 1 << 16;

#[derive(Default)]
pub struct Fabric {
    /// By pid, endpoint and the peer's address, each with how many transfers it has had.
    ends: FxHashMap<(u32, u64, u32), (ConnectionId, u64)>,
    /// By pid and context, which several transfers may share.
    awaited: FxHashMap<(u32, u64), VecDeque<(ConnectionId, u64)>>,
    awaited_count: usize,
    pub pids: FxHashSet<u32>,
}

impl Fabric {
    pub fn release(&mut self, released: &Released) {
        self.pids.retain(|pid| !released.pids.contains(&Pid(*pid)));
        self.ends.retain(|key, _| self.pids.contains(&key.0));
    }
}

impl Sink {
    pub(super) fn fabric_post(&mut self, caller: Caller, call: &Call) -> Option<EventKind> {
        let (Caller { pid, from_start, .. }, fabric) = (caller, &mut self.fabric);
        let key = (pid, call.queue, call.immediate);
        if !fabric.ends.contains_key(&key) {
            let note = Connection {
                pid: Pid(pid),
                probe: Probe::Tap,
                device: Some(DEVICE.to_owned()),
                net: Some(NetEnd {
                    connection: format!("{DEVICE}/{pid}/{}", fabric.ends.len()),
                    sends: true,
                }),
                from_start,
                ..Connection::default()
            };
            fabric.ends.insert(key, (self.catalogue.net_end(&mut self.recorder, note)?, 0));
            fabric.pids.insert(pid);
        }
        let (end, count) = fabric.ends.get_mut(&key)?;
        let (end, number) = (*end, std::mem::replace(count, *count + 1));
        let mut kind = MarkKind::Sent;
        if call.flags & flag::SIGNALLED != 0 {
            // An endpoint may count its completions, and never queue them.
            if fabric.awaited_count == MAX_AWAITED {
                (fabric.awaited, fabric.awaited_count) = Default::default();
            }
            fabric.awaited.entry((pid, call.id)).or_default().push_back((end, number));
            (kind, fabric.awaited_count) = (MarkKind::SentWithAck, fabric.awaited_count + 1);
        }
        Some(EventKind::Mark(Mark {
            end,
            kind,
            number,
            bytes: call.bytes,
            since: Timestamp(call.since),
        }))
    }

    /// That of a receive matches nothing.
    pub(super) fn fabric_completion(&mut self, caller: Caller, call: &Call) -> Option<()> {
        let (key, fabric) = ((caller.pid, call.id), &mut self.fabric);
        let awaited = fabric.awaited.get_mut(&key)?;
        let (end, number) = awaited.pop_front()?;
        if awaited.is_empty() {
            fabric.awaited.remove(&key);
        }
        fabric.awaited_count -= 1;
        let (kind, since) = (MarkKind::Acknowledged, Timestamp(call.since));
        self.emit(caller, call, EventKind::Mark(Mark { end, kind, number, bytes: 0, since }));
        Some(())
    }
}
