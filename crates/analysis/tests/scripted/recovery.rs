//! Pairing on verbs finds its place again after an event that was missed, or came twice.

use commprobe_abi::verbs::{WC_RECV, WR_SEND};
use commprobe_testing::strategies::seeded;
use proptest::prelude::*;

use super::*;

fn spans(steps: &[Step]) -> Vec<u64> {
    let timed = steps.iter().filter(|step| step.complete);
    timed.map(|step| step.end.since(step.start.unwrap())).collect()
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn the_bursts_after_a_mishap_are_paired_right(
        at: prop::sample::Index,
        is_missed: bool,
        depth in 1..4u64,
        sees_receiver: bool,
    ) {
        let mut script = Script::new();
        let (out, into) = match sees_receiver {
            true => script.connection(|_| ()),
            false => (script.queue_pair(SENDER, (1, 2), |_| ()), ConnectionId(99)),
        };
        // As NCCL does, it uses the lowest id that is free.
        for (burst, wr_id) in (0..60).flat_map(|burst| (0..depth).map(move |id| (burst, id))) {
            let start = 100_000 * (burst + 1) + 1000 * wr_id;
            script.at(start - 5000, RECEIVER, EventKind::PostRecv { qp: into, wr_id, buffers: 1 });
            script.post(SENDER, start, write(out, wr_id, 64));
            script.found(RECEIVER, start + 8000, receipt(into, wr_id, 64));
            script.found(SENDER, start + 9000, ack(out, wr_id));
        }
        let each = script.events.len() / 60;
        let at = 40 * each + at.index(each);
        if is_missed { _ = script.events.remove(at) } else { script.events.push(script.events[at]) }
        let spans = spans(&script.run().1);
        let later = &spans[spans.len() - 18 * depth as usize..];
        let right = if sees_receiver { 8050 } else { 9050 };
        prop_assert!(later.iter().all(|ns| *ns == right), "{:?}", later);
    }
}

/// As libfabric and UCX play it. The receiver's probes came later than the sender's.
#[test]
fn an_unsignalled_ping_pong_is_timed_after_a_late_start() {
    let mut script = Script::new();
    let (out, into) = script.connection(|qp| qp.from_start = false);
    for (number, start) in (0..200).zip((10_000..).step_by(10_000)) {
        script.post(
            SENDER,
            start,
            Post { opcode: WR_SEND as u8, signalled: false, ..write(out, 0, 64) },
        );
        if number >= 100 {
            script.found(
                RECEIVER,
                start + 3000,
                Completion { opcode: WC_RECV as u8, ..receipt(into, 0, 64) },
            );
        }
    }
    let steps = script.run().1;
    assert_eq!((steps.len(), spans(&steps)), (200, vec![3050; 95]));
}

#[test]
fn numbers_that_mirror_another_hosts_pair_nothing_without_an_address() {
    let mut script = Script::new();
    let (out, into) = script.connection(|qp| qp.peer_address = Some("lid:2".to_owned()));
    script.post(SENDER, 1000, write(out, 0, 8));
    script.found(RECEIVER, 3000, receipt(into, 0, 16));
    let hops = script.run().0.hops;
    assert!(
        hops.len() == 2
            && hops.iter().all(|hop| hop.sender.pid.is_some() != hop.receiver.pid.is_some())
    );
}
