//! NCCL's calls without its profiler, from its enqueues and its traffic on TCP.
//!
//! A host that keeps step with its GPU has one collective's reads between two enqueues, and so the
//! same number of bytes each time. The collective's first send is the rank's arrival.

use commprobe_trace::{Backend, ConnectionId, Event, Pid, Tcp, TcpStage, Timestamp};
use rustc_hash::FxHashMap;

use super::{Approach, Call, Caller, Calls, Kind, MAX_KINDS};

/// From one enqueue to the next.
struct Round {
    caller: Caller,
    kind: Kind,
    enqueued: Timestamp,
    read_bytes: u64,
    /// The first and the last.
    reads: Option<[Timestamp; 2]>,
    /// It may hold several collectives or a part of one, or have had to hear from an unseen rank.
    is_doubtful: bool,
    call: Option<Call>,
}

#[derive(Default)]
pub struct Rounds {
    /// A proxy may make a collective's last sends after its host has enqueued the next.
    previous: Option<Round>,
    current: Option<Round>,
    last_read_bytes: FxHashMap<Kind, u64>,
    read_up_to: FxHashMap<ConnectionId, u32>,
}

impl Rounds {
    fn begin(&mut self, caller: Caller, kind: Kind, enqueued: Timestamp) {
        if self.last_read_bytes.len() == MAX_KINDS {
            self.last_read_bytes.clear();
        }
        if let Some(ended) = &mut self.current {
            let before = self.last_read_bytes.insert(ended.kind, ended.read_bytes);
            ended.is_doubtful |= ended.read_bytes == 0 || before != Some(ended.read_bytes);
        }
        let runs_ahead = self.current.as_ref().is_none_or(|ended| ended.read_bytes == 0);
        let is_doubtful = runs_ahead || !kind.operation.synchronises();
        let next =
            Round { caller, kind, enqueued, read_bytes: 0, reads: None, is_doubtful, call: None };
        self.previous = self.current.replace(next);
    }

    /// Whether a send that begins `now` is one that `receiver` awaits in the collective before.
    fn belongs_to_previous(&self, receiver: &Self, now: Timestamp) -> Option<bool> {
        let ([first_read, _], theirs) =
            (self.previous.as_ref()?.reads?, receiver.current.as_ref()?);
        // A read can end before its send has returned.
        let is_awaited = theirs.read_bytes < *receiver.last_read_bytes.get(&theirs.kind)?
            || theirs.reads.is_some_and(|[_, last]| last > now);
        Some(theirs.enqueued < first_read && is_awaited)
    }
}

/// A collective's last send may still have passed for an arrival at the next. It then comes before
/// its receiver has left.
pub fn may_be_misplaced(first: &Call, all: &[Call]) -> bool {
    let had_left =
        |call: &Call| call.approach.ns > 0 && call.arrived - call.approach.ns <= first.arrived;
    first.kind.backend == Backend::Nccl && first.sequence.is_none() && !all.iter().all(had_left)
}

impl Calls {
    pub(super) fn begin_round(&mut self, caller: Caller, kind: Kind, now: Timestamp) {
        if self.participants.contains_key(&caller) {
            self.finish_round(caller.pid);
            self.rounds.entry(caller.pid).or_default().begin(caller, kind, now);
        }
    }

    fn finish_round(&mut self, pid: Pid) -> Option<()> {
        let round = self.rounds.get_mut(&pid)?.previous.take()?;
        let participant = self.participants.get_mut(&round.caller)?;
        match round.call.filter(|_| !round.is_doubtful) {
            Some(call) => {
                participant.synchronised += 1;
                self.done.push_back(Call { blocked_ns: call.inside_ns(), ..call });
            }
            // It may have waited for another rank in that round.
            None => participant.freed = None,
        }
        Some(())
    }

    #[inline]
    pub fn tcp(&mut self, event: &Event, pid: Pid, tcp: &Tcp, peer: Option<Pid>) -> Option<()> {
        let own = self.rounds.get(&pid)?;
        if tcp.stage == TcpStage::Retransmitted || self.open.contains_key(&event.tid) {
            return None;
        }
        let receiver =
            peer.filter(|_| tcp.stage == TcpStage::Sent).and_then(|it| self.rounds.get(&it));
        let is_tail = receiver.and_then(|it| own.belongs_to_previous(it, tcp.since)) == Some(true);
        if tcp.stage == TcpStage::Sent && !is_tail {
            self.finish_round(pid);
        }
        let Rounds { previous, current, read_up_to, .. } = self.rounds.get_mut(&pid)?;
        let round = if is_tail { previous } else { current }.as_mut()?;
        let Round { caller, kind, enqueued, .. } = *round;
        let (participant, stalls) = (self.participants.get_mut(&caller)?, *self.stalls.get(&pid)?);
        round.is_doubtful |= peer.is_none();
        if tcp.stage == TcpStage::Sent {
            let (arrived, queued_ns) = (tcp.since, tcp.since.since(enqueued));
            round.call.get_or_insert_with(|| Call {
                caller,
                kind,
                sequence: None,
                // Its communicator is unknown, so some of its ranks may always be unseen.
                ranks: None,
                arrived,
                left: arrived,
                is_timed_by_gpu: false,
                blocked_ns: 0,
                approach: Approach { queued_ns, ..participant.approach(arrived, stalls) },
            });
        } else if let Some(before) = peer.and_then(|_| read_up_to.insert(tcp.end, tcp.sequence)) {
            round.reads.get_or_insert([event.time; 2])[1] = event.time;
            round.read_bytes += u64::from(tcp.sequence.wrapping_sub(before));
        }
        round.call.as_mut()?.left = event.time;
        participant.free(event.time, stalls);
        Some(())
    }

    /// Some of the traffic may be missing here.
    pub fn forget_rounds(&mut self) {
        self.rounds.clear();
    }
}
