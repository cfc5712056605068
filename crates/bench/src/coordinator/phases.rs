//! Puts the ranks' latest marks through the ledger, host by host, as only those share a clock.

use std::collections::BTreeMap;

use commprobe_abi::call::Call;
use commprobe_analysis::ledger::Step;
use commprobe_analysis::pairing::Transfer;
use commprobe_analysis::{Analyser, Observer};
use commprobe_report::{Basis, Phase};
use commprobe_trace::{
    Block, Connection, ConnectionId, Event, EventKind, NetEnd, Note, Pid, Probe, Tid, Timestamp,
    UNKNOWN_CPU,
};
use serde::Serialize;

use crate::rendezvous::protocol::{End, Mark, Measured, Session};

/// The median of each phase, in nanoseconds.
pub type Phases = BTreeMap<Phase, u64>;

#[derive(Debug, Default, Serialize)]
pub struct Explanation {
    pub within_hosts: Phases,
    /// Its flight runs to the sender's completion, and TCP has none.
    pub between_hosts: Phases,
}

pub fn explain(sessions: &[Session], measured: &[Measured], rates: &[Option<f64>]) -> Explanation {
    let Some(Session { members, within_host, between_hosts, .. }) = sessions.first() else {
        return Explanation::default();
    };
    // The hops that leave a host are kept apart from those inside it.
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (end, marks) in measured.iter().flat_map(|rank| &rank.marks) {
        let hosts =
            [*end, end.opposite()].map(|end| members.get(end.position()).map(|member| member.host));
        groups.entry((hosts[0] != hosts[1], hosts[0])).or_default().push((*end, marks));
    }
    let mut samples = <[Samples; 2]>::default();
    for ((is_remote, _), ends) in groups {
        let mut block = Block::default();
        for ((end, marks), id) in ends.iter().zip(ConnectionId::first(ends.len())) {
            let (position, transport) =
                (end.position(), if is_remote { between_hosts } else { within_host });
            block.notes.push(Note::Connection(Connection {
                id,
                pid: Pid(position as u32 + 1),
                probe: Probe::Marks,
                net: Some(NetEnd { connection: format!("{:?}", end.edge), sends: end.sends }),
                in_memory: transport.is_in_memory(),
                bytes_per_second: rates
                    .get(position)
                    .copied()
                    .flatten()
                    .map(|gb_s| (gb_s * 1e9) as u64),
                // Ranks on one NIC queue behind one another.
                port: sessions
                    .iter()
                    .position(|other| {
                        sessions.get(position).is_some_and(|own| own.seat.nic == other.seat.nic)
                    })
                    .map(|first| first as u8),
                ..Connection::default()
            }));
            block.events.extend(marks.iter().filter_map(|mark| event(*mark, *end, id)));
        }
        block.events.sort_by_key(|event| event.time);
        let (mut analyser, observer) = (Analyser::default(), &mut samples[usize::from(is_remote)]);
        if analyser.feed(&block, observer).is_ok() {
            analyser.close(observer);
        }
    }
    let [within_hosts, between_hosts] = samples.map(Samples::medians);
    Explanation { within_hosts, between_hosts }
}

#[derive(Default)]
struct Samples(BTreeMap<Phase, Vec<u64>>);

impl Observer for Samples {
    fn step(&mut self, _: &Analyser, step: &Step, transfer: &Transfer) {
        for (phase, ns) in Phase::ALL.into_iter().zip(step.phases) {
            // A sender's wait for its acknowledgement delays no data.
            if let Some(ns) =
                ns.filter(|_| (transfer.basis, phase) != (Basis::SenderAck, Phase::Poll))
            {
                self.0.entry(phase).or_default().push(ns);
            }
        }
    }
}

impl Samples {
    fn medians(self) -> Phases {
        let each = self.0.into_iter().map(|(phase, mut times)| {
            let middle = times.len() / 2;
            (phase, *times.select_nth_unstable(middle).1)
        });
        each.collect()
    }
}

fn event(
    Mark(kind, id, since, time, bytes, flags): Mark,
    end: End,
    qp: ConnectionId,
) -> Option<Event> {
    let call = Call { id, bytes, flags, ..Call::new(kind, 0, since, time) };
    Some(Event {
        time: Timestamp(time),
        tid: Tid(end.position() as u32 + 1),
        cpu: UNKNOWN_CPU,
        kind: EventKind::of_mark(qp, &call)?,
    })
}
