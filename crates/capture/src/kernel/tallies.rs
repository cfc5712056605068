//! Turns the sums that the kernel keeps for each thread into events.

use std::path::Path;

use aya::maps::{HashMap, MapData};
use commprobe_abi::placement::{Tally, TallyKey};
use commprobe_trace::{Event, EventKind, Summed, Tid, Timestamp, UNKNOWN_CPU};
use rustc_hash::FxHashMap;

use crate::clock;
use crate::recorder::Stream;
use crate::sink::Sink;

/// The fields of a `TallyKey` and of a `Tally`, as types that aya can copy.
type Key = [u32; size_of::<TallyKey>() / 4];
type Sums = [u64; size_of::<Tally>() / 8];

pub struct Tallies {
    map: HashMap<MapData, Key, Sums>,
    reported: FxHashMap<Key, Sums>,
}

impl Tallies {
    pub fn new(map: HashMap<MapData, Key, Sums>) -> Self {
        Self { map, reported: FxHashMap::default() }
    }

    /// Records what each sum has grown by.
    pub fn read(&mut self, sink: &mut Sink) {
        let (time, mut ended) = (clock::now(), Vec::new());
        for (key @ [pid, tid, kind], sums) in self.map.iter().map_while(Result::ok) {
            let before = self.reported.insert(key, sums).unwrap_or_default();
            let [count, amount, ns] = [0, 1, 2].map(|at| sums[at].saturating_sub(before[at]));
            if count == 0 && amount == 0 {
                let is_gone = pid != 0 && !Path::new(&format!("/proc/{pid}/task/{tid}")).exists();
                ended.extend(is_gone.then_some(key));
            } else if let Some(&kind) = Summed::ALL.get(kind as usize) {
                sink.catalogue.thread(&mut sink.recorder, pid, tid);
                let kind = EventKind::Sum { kind, count, amount, ns };
                sink.recorder.event(
                    Stream::Placement,
                    Event { time: Timestamp(time), tid: Tid(tid), cpu: UNKNOWN_CPU, kind },
                );
            }
        }
        for key in ended {
            self.reported.remove(&key);
            let _ = self.map.remove(&key);
        }
    }
}
