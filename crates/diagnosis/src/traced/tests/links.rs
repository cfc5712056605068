//! When a port counts as slow.

use super::*;

/// Rounds in which a 400 Gb/s port sends 128 KiB to each peer at once, and all end together.
fn rounds(peers: u32, picoseconds_per_byte: u64) -> Vec<Finding> {
    const BYTES: u32 = 128 << 10;
    let mut script = Script::new();
    let qps = Vec::from_iter((0..peers).map(|peer| {
        script.queue_pair(SENDER, (peer, 100 + peer), |qp| {
            (qp.send_cq, qp.recv_cq, qp.bytes_per_second) =
                (Some(peer), Some(peer), Some(50_000_000_000));
            qp.peer_address = Some(format!("lid:{peer}"));
        })
    }));
    let round = 4 * US + u64::from(peers * BYTES) * picoseconds_per_byte / 1000;
    for (number, start) in (0..3000).zip((US..).step_by((round + US) as usize)) {
        for (qp, turn) in qps.iter().zip(0..) {
            script.post(SENDER, start + turn * 100, write(*qp, number, BYTES));
            script.found(SENDER, start + round + turn * 10, ack(*qp, number));
        }
    }
    crate::diagnose(script.run().0).findings
}

#[test]
fn a_round_trip_or_a_turn_taken_for_another_peer_is_no_slowness() {
    for peers in [1, 7] {
        assert_eq!(rounds(peers, 20).len(), 0, "{peers} peers");
    }
}

#[test]
fn a_port_that_is_slow_towards_all_its_peers_is_one_finding() {
    let [finding] = &rounds(7, 80)[..] else { panic!() };
    assert!(finding.cause.to_string() == "slow-link" && finding.evidence.contains("its 7 peers"));
}
