//! Which calls make a step, and of which hop.

use commprobe_abi::verbs::{WR_RDMA_READ, WR_RDMA_WRITE};
use commprobe_report::{Basis, Phase};
use commprobe_trace::{Pid, Timestamp};

use super::*;

fn counts(script: Script) -> Vec<(Basis, u64, u64)> {
    script.run().0.hops.iter().map(|hop| (hop.basis, hop.steps, hop.bytes)).collect()
}

fn plain_write(qp: ConnectionId, bytes: u32) -> Post {
    Post { opcode: WR_RDMA_WRITE as u8, signalled: false, ..write(qp, 0, bytes) }
}

fn clear_to_send(script: &mut Script, time: u64, qp: ConnectionId) {
    script.at(time, RECEIVER, EventKind::PostRecv { qp, wr_id: 0, buffers: 0 });
    script.post(RECEIVER, time, plain_write(qp, 64));
}

#[test]
fn a_lone_64_byte_write_is_control_only_on_a_connection_that_awaits_notifications() {
    let mut script = Script::new();
    let (out, into) = script.connection(|_| ());
    clear_to_send(&mut script, 1000, into);
    script.post(SENDER, 5000, plain_write(out, 64));
    assert_eq!(counts(script), [(Basis::SenderAck, 1, 64)]);
}

#[test]
fn a_chain_that_ends_in_a_write_with_immediate_is_one_transfer() {
    for (writes, last, bytes) in [(1, 0, 9000), (3, 12, 27_000)] {
        let mut script = Script::new();
        let (out, into) = script.connection(|_| ());
        (0..writes).for_each(|_| {
            script.post(SENDER, 1000, Post { chained: true, ..plain_write(out, 9000) })
        });
        script.post(SENDER, 1000, write(out, 0, last));
        script.found(RECEIVER, 9000, receipt(into, 0, last));
        assert_eq!(counts(script), [(Basis::OneWay, 1, bytes)]);
    }
}

#[test]
fn unsignalled_writes_have_bytes_and_no_flight() {
    let mut script = Script::new();
    let (out, _) = script.connection(|_| ());
    for number in 0..20 {
        script.post(
            SENDER,
            1000,
            Post { chained: number < 19, signalled: number == 19, ..plain_write(out, 10) },
        );
    }
    script.found(SENDER, 9000, ack(out, 0));
    let hop = &script.run().0.hops[0];
    assert_eq!((hop.steps, hop.bytes, hop.timed_steps), (20, 200, 1));
}

#[test]
fn empty_transfers_are_counted_and_not_timed() {
    let mut script = Script::new();
    let (out, into) = script.connection(|_| ());
    script.post(SENDER, 1000, write(out, 0, 0));
    script.found(RECEIVER, 3000, receipt(into, 0, 0));
    let hop = &script.run().0.hops[0];
    assert_eq!((hop.steps, hop.empty_steps, hop.alpha_ns.p50), (1, 1, None));
}

#[test]
fn a_flush_read_is_a_phase_of_the_step_before_it() {
    let mut script = Script::new();
    let (out, into) = script.connection(|_| ());
    let looped = script.queue_pair(RECEIVER, (7, 7), |_| ());
    script.post(SENDER, 1000, write(out, 0, 64));
    script.found(RECEIVER, 3000, receipt(into, 0, 64));
    script.post(RECEIVER, 3200, Post { opcode: WR_RDMA_READ as u8, ..write(looped, 1, 1) });
    script.found(RECEIVER, 4650, ack(looped, 1));
    let steps = script.run().1;
    assert_eq!((steps.len(), steps[0].phases[Phase::Flush as usize]), (1, Some(1500)));
}

#[test]
fn a_flush_belongs_to_the_last_receive_and_not_to_one_that_needed_none() {
    let mut script = Script::new();
    let (out, into) = script.connection(|_| ());
    let looped = script.queue_pair(RECEIVER, (7, 7), |_| ());
    for (number, start) in [(0, 1000), (1, 11_000)] {
        script.post(SENDER, start, write(out, number, 64));
        script.found(RECEIVER, start + 2000, receipt(into, number, 64));
    }
    script.post(RECEIVER, 13_200, Post { opcode: WR_RDMA_READ as u8, ..write(looped, 1, 1) });
    script.found(RECEIVER, 14_650, ack(looped, 1));
    let steps = script.run().1;
    let flushes = steps.iter().map(|step| step.phases[Phase::Flush as usize]);
    assert_eq!(Vec::from_iter(flushes), [None, Some(1500)]);
}

#[test]
fn receives_that_are_never_flushed_are_soon_booked_as_they_come() {
    let mut script = Script::new();
    let into = script.queue_pair(RECEIVER, (1, 2), |_| ());
    script.queue_pair(RECEIVER, (7, 7), |_| ());
    let out =
        script.queue_pair(RECEIVER, (3, 4), |qp| (qp.send_cq, qp.recv_cq) = (Some(9), Some(9)));
    for number in 1..=30 {
        script.found(RECEIVER, number * 10_000, receipt(into, number, 64));
        script.post(RECEIVER, number * 10_000 + 1000, write(out, number, 64));
        script.found(RECEIVER, number * 10_000 + 3000, ack(out, number));
    }
    let steps = script.run().1;
    assert!(steps.len() == 60 && steps[20..].is_sorted_by_key(|step| step.end));
}

#[test]
fn a_merged_devices_immediate_is_not_its_own_size() {
    let mut script = Script::new();
    let into = script.queue_pair(RECEIVER, (1, 2), |_| ());
    clear_to_send(&mut script, 1000, into);
    script.found(RECEIVER, 5000, Completion { immediate: 100, ..receipt(into, 0, 100) });
    script.at(10_000, RECEIVER, EventKind::PostRecv { qp: into, wr_id: 0, buffers: 0 });
    clear_to_send(&mut script, 11_000, into);
    for time in [15_000, 16_000] {
        script.found(RECEIVER, time, Completion { immediate: 1 << 16, ..receipt(into, 0, 0) });
    }
    let hop = &script.run().0.hops[0];
    assert_eq!((hop.steps, hop.unsized_steps, hop.bytes), (3, 2, 100));
}

#[test]
fn a_send_that_is_overtaken_on_efa_keeps_its_time() {
    let mut script = Script::new();
    let out = script.queue_pair(SENDER, (1, 2), |qp| {
        (qp.peer_number, qp.device) = (None, Some("rdmap16s27".to_owned()));
    });
    (1..=2).for_each(|number| script.post(SENDER, number * 1000, write(out, number, 8)));
    script.found(SENDER, 9000, ack(out, 2));
    script.found(SENDER, 90_000, ack(out, 1));
    let steps = script.run().1;
    assert!(
        steps.len() == 2 && steps[0].end < Timestamp(10_000) && steps[1].end >= Timestamp(90_000)
    );
}

#[test]
fn pieces_on_several_queue_pairs_are_one_step_but_a_rotation_is_not() {
    for (acks_between, steps) in [(false, 1), (true, 2)] {
        let mut script = Script::new();
        for (index, (out, into)) in
            (0..).zip([script.connection(|_| ()), script.connection(|_| ())])
        {
            let start = 1000 + index * if acks_between { 10_000 } else { 200 };
            script.post(SENDER, start, write(out, 0, 128));
            script.found(RECEIVER, start + 2000, receipt(into, 0, 128));
            script.found(SENDER, start + 4000, ack(out, 0));
        }
        assert_eq!(counts(script), [(Basis::OneWay, steps, 256)]);
    }
}

#[test]
fn hosts_that_number_their_queue_pairs_alike_are_not_confused() {
    let mut script = Script::new();
    let (out, into) = script.connection(|qp| {
        (qp.address, qp.peer_address) = (Some("lid:1".to_owned()), Some("lid:2".to_owned()));
    });
    script.post(SENDER, 1000, write(out, 0, 8));
    script.found(SENDER, 5000, ack(out, 0));
    script.found(RECEIVER, 3000, receipt(into, 0, 16));
    assert_eq!(counts(script), [(Basis::ReceiverOnly, 1, 16), (Basis::SenderAck, 1, 8)]);
}

#[test]
fn a_lone_receiver_reads_sizes_in_either_byte_order_and_admits_what_it_cannot() {
    for order in [u32::to_le, u32::to_be] {
        let mut script = Script::new();
        let into = script.queue_pair(RECEIVER, (1, 2), |_| ());
        // 64 KiB reads as 256 B in the other order, until a transfer of 100 B settles it.
        for (time, length, size) in [(10_000, 0, 1 << 16), (20_000, 100, 100), (30_000, 0, 1 << 16)]
        {
            clear_to_send(&mut script, time, into);
            script.found(
                RECEIVER,
                time + 5000,
                Completion { immediate: order(size), ..receipt(into, 0, length) },
            );
        }
        let hop = &script.run().0.hops[0];
        assert_eq!((hop.steps, hop.unsized_steps, hop.bytes), (3, 1, 65_636));
    }
}

#[test]
fn a_late_start_in_a_full_pipeline_never_pairs_a_post_with_anothers_receipt() {
    let mut script = Script::new();
    let (out, into) = script.connection(|qp| qp.from_start = false);
    // Three transfers are in flight at any time. The posts of the first three were not traced.
    for number in 0..30 {
        let start = 100_000 + number * 10_000;
        if number >= 3 {
            script.post(SENDER, start, write(out, number % 8, 64));
        }
        script.found(RECEIVER, start + 35_100, receipt(into, number % 8, 64));
        script.found(SENDER, start + 37_100, ack(out, number % 8));
    }
    let (report, steps) = script.run();
    assert_eq!(steps.len(), 27);
    let one_way: Vec<_> =
        steps.iter().filter(|step| step.end.since(step.start.unwrap()) == 35_150).collect();
    let hop = report.hops.iter().find(|hop| hop.basis == Basis::OneWay).unwrap();
    assert_eq!((one_way.len(), hop.steps), (26, 26));
}

#[test]
fn steps_inside_a_gap_are_counted_and_not_timed() {
    let mut script = Script::new();
    let out = script.queue_pair(SENDER, (1, 2), |_| ());
    script.at(15_000, SENDER, EventKind::CallGap { pid: Pid(SENDER), until: Timestamp(35_000) });
    for number in 1..=5 {
        script.post(SENDER, number * 10_000, write(out, number, 8));
        script.found(SENDER, number * 10_000 + 2000, ack(out, number));
    }
    let hop = &script.run().0.hops[0];
    assert_eq!((hop.steps, hop.timed_steps), (5, 3));
}

#[test]
fn nothing_from_before_a_window_is_charged_to_a_step_inside_it() {
    let mut script = Script::new();
    script.notes.push(Note::Windows(Default::default()));
    let into = script.queue_pair(RECEIVER, (1, 2), |qp| qp.from_start = false);
    script.found(RECEIVER, 900_000, receipt(into, 0, 8));
    script.at(1_000_000, SENDER, EventKind::Window { open: true });
    // The window opens between a receive and its clear-to-send, long after the last poll seen.
    script.post(RECEIVER, 1_001_000, plain_write(into, 64));
    script.at(
        1_002_000,
        RECEIVER,
        EventKind::Completion(Completion { drained: Timestamp(5000), ..receipt(into, 0, 8) }),
    );
    let hops = script.run().0.hops;
    assert_eq!((hops.len(), hops[0].steps, hops[0].alpha_ns.total), (1, 1, None));
}

#[test]
fn a_failed_completion_is_reported() {
    let mut script = Script::new();
    let out = script.queue_pair(SENDER, (1, 2), |_| ());
    script.post(SENDER, 1000, write(out, 0, 8));
    script.found(SENDER, 9000, Completion { status: 12, ..ack(out, 0) });
    let report = script.run().0;
    assert_eq!(
        (report.hops[0].timed_steps, report.notices[0].kind),
        (0, NoticeKind::CompletionError)
    );
}

#[test]
fn queue_pairs_without_posts_are_unseen_and_not_healthy() {
    let mut script = Script::new();
    script.connection(|_| ());
    assert_eq!(script.run().0.notices[0].kind, NoticeKind::NoPosts);
}
