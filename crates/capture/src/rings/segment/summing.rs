//! Tells a process when to sum its transfers in place of recording them, and books the sums.

use std::sync::atomic::Ordering::Relaxed;

use commprobe_abi::segment::{NO_DEADLINE, SUMMING};
use commprobe_trace::{Event, EventKind, Pid, Probe, SummedTransfers, Tid, Timestamp, UNKNOWN_CPU};

use super::{MAX_WAITING_RECORDS, Segment};
use crate::clock::{self, CycleClock};
use crate::sink::Sink;

impl Segment {
    /// The records that it has written since the last call.
    pub fn newly_written(&mut self) -> u64 {
        let header = self.mapping.header();
        let waiting = header.rings.claimed().map(|index| header.cursors[index].waiting());
        let waiting = waiting.fold(0, u64::saturating_add).min(MAX_WAITING_RECORDS);
        let before = std::mem::replace(&mut self.counted, waiting);
        (waiting + std::mem::take(&mut self.taken)).saturating_sub(before)
    }

    /// Has it record in full again, and notes for how long it did not.
    pub fn set_deadline(&mut self, deadline: Option<u64>, sink: &mut Sink, cycles: &CycleClock) {
        let deadline = deadline.filter(|_| self.probe == Some(Probe::Tap));
        let (old, now) = (std::mem::replace(&mut self.deadline, deadline), clock::now());
        let last_look = std::mem::replace(&mut self.last_look, now);
        let stamp = deadline.map_or(NO_DEADLINE, |time| self.clock.stamp(time, cycles));
        // A store would take the lease's cache line from the job's threads.
        let word = &self.mapping.header().in_full_until;
        if word.load(Relaxed) != stamp && word.swap(stamp, Relaxed) == SUMMING {
            let (since, until) = (old.filter(|old| *old < now), Timestamp(clock::now()));
            let summing = EventKind::Summing { pid: Pid(self.pid), until };
            self.emit(since.unwrap_or(last_look), summing, sink);
        }
    }

    fn emit(&self, time: u64, kind: EventKind, sink: &mut Sink) {
        let event = Event { time: Timestamp(time), tid: Tid(self.pid), cpu: UNKNOWN_CPU, kind };
        sink.recorder.event(self.stream(), event);
    }

    pub(super) fn take_sums(&self) -> impl Iterator<Item = (u64, [u64; 3])> {
        let header = self.mapping.header();
        (header.has_summed.load(Relaxed) != 0).then(|| header.sums.take()).into_iter().flatten()
    }

    pub(super) fn book_sums(&self, sink: &mut Sink) {
        for (key, [sent, sent_bytes, received]) in self.take_sums() {
            match sink.catalogue.queue_pair(&mut sink.recorder, (self.pid, Probe::Tap), key) {
                Some(qp) => {
                    let sums = SummedTransfers { qp, sent, sent_bytes, received };
                    self.emit(clock::now(), EventKind::SummedTransfers(sums), sink);
                }
                None => sink.recorder.count_lost(self.stream(), sent.saturating_add(received)),
            }
        }
    }
}
