//! Ranks that hang or die, and completions that fail.

use commprobe_trace::{Pid, Tid, Timestamp};

use super::*;

#[test]
fn a_rank_that_no_longer_answers_is_named_with_what_it_owes() {
    let mut ring = Ring::warm_up(|_| ());
    ring.script.on(1, ring.now - US, 2, EventKind::Switch { next: Tid(0), leave: Leave::Slept });
    ring.script.post(1, ring.now, write(ring.hops[0].0, ring.sent, 512));
    ring.end(900 * MS, "RSR");
    let finding = ring.only_finding("stalled-rank", 1);
    assert_costs(&finding, 900);
    for words in [
        "Its last step was",
        "1 transfer sent to it and not taken",
        "asleep in futex_wait",
        "Ranks 0 and 2 only waited",
    ] {
        assert!(finding.evidence.contains(words), "{}", finding.evidence);
    }
}

#[test]
fn only_the_first_death_is_blamed_and_an_orderly_end_is_none() {
    let ended = |statuses: [u32; 3]| {
        let mut ring = Ring::warm_up(|_| ());
        for ((status, pid), after) in statuses.into_iter().zip(1..).zip([2 * MS, 3 * MS, MS]) {
            ring.script.notes.push(Note::ExitStatus(ExitStatus {
                pid: Pid(pid),
                time: Timestamp(ring.now + after),
                status,
            }));
        }
        ring.end(4 * MS, "");
        ring
    };
    assert!(
        ended([9, 9, 11]).only_finding("stalled-rank", 2).evidence.contains("killed by SIGSEGV")
    );
    ended([0; 3]).assert_healthy();
    ended([15; 3]).assert_healthy();
}

#[test]
fn a_failed_completion_is_decoded_and_has_both_ends() {
    let mut ring = Ring::warm_up(|_| ());
    for (tid, qp, status) in
        [(2, ring.hops[1].0, 12), (2, ring.hops[1].0, 5), (3, ring.hops[1].1, 5)]
    {
        ring.now += US;
        ring.script.found(tid, ring.now, Completion { status, ..ack(qp, 0) });
    }
    ring.script.notes.push(Note::ExitStatus(ExitStatus {
        pid: Pid(2),
        time: Timestamp(ring.now + US),
        status: 6,
    }));
    let finding = ring.only_finding("completion-error", 1);
    assert_eq!(finding.severity, Severity::Critical);
    for words in [
        "rank 1 (mlx5_2, queue pair 20) had 2 failed",
        "to rank 2 (mlx5_2, queue pair 21)",
        "status 12, IBV_WC_RETRY_EXC_ERR",
    ] {
        assert!(finding.evidence.contains(words), "{}", finding.evidence);
    }
}
