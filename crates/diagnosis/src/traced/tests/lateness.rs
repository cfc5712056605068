//! Who kept the others waiting.

use commprobe_trace::{Tid, Windows};

use super::*;

#[test]
fn a_late_gpu_is_traced_back_through_the_ring() {
    let mut ring = Ring::warm_up(|_| ());
    (0..10).for_each(|_| ring.starting([0, 0, 2 * MS]));
    let finding = ring.only_finding("late-rank", 2);
    assert_costs(&finding, 20);
    assert!(
        victims(&finding) == [0, 1] && finding.evidence.contains("its GPU or its main thread"),
        "{finding:#?}"
    );
}

#[test]
fn ranks_that_pause_in_turn_are_one_finding() {
    let mut ring = Ring::warm_up(|_| ());
    for starts in [[4 * MS, 0, 0], [0, 5 * MS, 0], [0, 0, 3 * MS]] {
        (0..3).for_each(|_| ring.starting(starts));
    }
    let finding = ring.only_finding("late-rank", 1);
    assert_costs(&finding, 36);
    assert!(
        finding.evidence.contains("Ranks 0, 1 and 2 pause in turn")
            && finding.fix.to_string().contains("gc.disable"),
        "{finding:#?}"
    );
}

#[test]
fn where_every_step_is_slow_only_the_rank_that_stops_polling_is_late() {
    let mut ring = Ring::new(|_| ());
    for round in 0..50 {
        let mut away = [(550 * US, 900 * US); 3];
        away[1].1 += if round % 16 == 15 { 10 * MS } else { 0 };
        ring.all_gather([0; 3], [300 * US; 3], away);
    }
    let finding = ring.diagnosed().findings.remove(0);
    assert_eq!(Vec::from_iter(finding.affected.iter().map(|it| it.rank)), [Some(1)]);
}

#[test]
fn long_computation_on_all_ranks_is_no_lateness() {
    let mut ring = Ring::warm_up(|_| ());
    for _ in 0..10 {
        (1..=3).for_each(|tid| ring.leave(tid, 0, MS, (0, Leave::Slept)));
        ring.starting([50 * MS, 50 * MS + 30 * US, 50 * MS + 10 * US]);
    }
    ring.assert_healthy();
}

#[test]
fn a_slow_link_is_not_blamed_on_the_rank_behind_it() {
    let mut ring = Ring::new(|_| ());
    (0..100).for_each(|_| ring.all_gather([0; 3], [2 * US, 300 * US, 2 * US], [(0, 0); 3]));
    let finding = ring.only_finding("slow-link", 1);
    assert!(
        finding.evidence.starts_with("from rank 1 (mlx5_2, queue pair 20) to rank 2"),
        "{}",
        finding.evidence
    );
}

#[test]
fn after_a_late_start_nccls_names_tell_a_late_rank_from_one_that_computes() {
    let findings = |late_ns: u64| {
        let mut script = Script::new();
        let late_start = |cq| {
            move |qp: &mut Connection| {
                (qp.from_start, qp.send_cq, qp.recv_cq) = (false, Some(cq), Some(cq))
            }
        };
        let [out, into] = [1, 2]
            .map(|number| script.queue_pair(SENDER, (number, number + 10), late_start(number)));
        script.notes.push(Note::CollectiveKind(CollectiveKind::default()));
        for sequence in 1..=30 {
            let (start, id, op) =
                (u64::from(sequence) * 10 * MS, u64::from(sequence) * 2, sequence);
            let posted = start + 10 * US + if sequence % 5 == 0 { late_ns } else { 0 };
            script.at(
                start - US,
                SENDER,
                EventKind::Collective(Collective { id, kind: 0, sequence, member: None }),
            );
            script.at(
                start - US,
                SENDER,
                EventKind::ProxyOp(ProxyOp { op, collective: id, peer: 1, ..ProxyOp::default() }),
            );
            for (step, arrival) in [(0, start), (1, posted + 900 * US)] {
                script.at(start - 500, SENDER, EventKind::Label { qp: into, op, step });
                script.at(
                    start - 500,
                    SENDER,
                    EventKind::PostRecv { qp: into, wr_id: id + u64::from(step), buffers: 0 },
                );
                script.found(SENDER, arrival, receipt(into, id + u64::from(step), 512));
            }
            script.at(posted, SENDER, EventKind::Label { qp: out, op, step: 0 });
            script.post(SENDER, posted, write(out, id, 512));
            script.found(SENDER, posted + 3 * US, ack(out, id));
        }
        crate::diagnose(script.run().0).findings
    };
    assert_eq!(findings(0), []);
    let finding = findings(5 * MS).remove(0);
    assert_costs(&finding, 30);
    assert!(
        finding.severity == Severity::Info && finding.evidence.contains("No peer was traced"),
        "{finding:#?}"
    );
}

#[test]
fn a_port_at_half_its_rate_is_found_in_a_window_and_one_near_it_is_not() {
    let findings = |transfer_ns: u64| {
        let mut script = Script::new();
        let qp = script.queue_pair(SENDER, (1, 2), |qp| qp.bytes_per_second = Some(10_000_000_000));
        script.notes.push(Note::Windows(Windows {
            count: 1,
            open_ns: 10 * MS,
            ..Windows::default()
        }));
        script.on(0, US, 0, EventKind::Window { open: true });
        for number in 0..40 {
            let start = 10 * US + number * 250 * US;
            script.post(SENDER, start, write(qp, number, 1_000_000));
            script.found(SENDER, start + transfer_ns, ack(qp, number));
        }
        script.on(0, 10 * MS + US, 0, EventKind::Window { open: false });
        script.on(3, 1000 * MS, HOG, EventKind::Switch { next: Tid(0), leave: Leave::Slept });
        crate::diagnose(script.run().0).findings
    };
    assert_eq!(findings(110 * US), []);
    let finding = findings(200 * US).remove(0);
    // Without a small transfer to show the flight, 20 µs of each are taken to be one.
    assert_costs(&finding, 320);
    assert!(
        finding.evidence.contains("against its nominal 10.0 GB/s")
            && finding.evidence.contains("estimated"),
        "{finding:#?}"
    );
}

#[test]
fn a_slow_start_is_no_lateness() {
    let mut ring = Ring::new(|_| ());
    ring.starting([0, 0, 50 * MS]);
    (0..50).for_each(|_| ring.starting([0, 300, 600]));
    ring.assert_healthy();
}

#[test]
fn one_broadcast_does_not_make_all_later_computing_late() {
    let mut script = Script::new();
    let [out, into] = [1, 2].map(|number| {
        script.queue_pair(SENDER, (number, number + 10), |qp| {
            (qp.send_cq, qp.recv_cq) = (Some(number), Some(number))
        })
    });
    for round in 0..100 {
        let start = (round + 1) * 10 * MS;
        script.at(start, SENDER, EventKind::PostRecv { qp: into, wr_id: round, buffers: 0 });
        if round > 0 {
            script.post(SENDER, start + US, write(out, round, 512));
            script.found(SENDER, start + 4 * US, ack(out, round));
        }
        script.found(SENDER, start + 5 * US, receipt(into, round, 512));
    }
    assert_eq!(crate::diagnose(script.run().0).findings, []);
}
