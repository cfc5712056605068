//! Who is blamed, and for how much, where the right answer is known.

use super::*;
use crate::cpu_list::CpuSet;
use crate::diagnosis::{self, Diagnosed, Finding, Severity};
use crate::topology::Topology;
use crate::trace::{
    CollectiveKind, Ending, Launcher, Leave, ProxyOp, Quota, Standing, Surroundings,
};

const US: u64 = 1000;
const MS: u64 = 1000 * US;

/// Ranks 0 to 2 are threads 1 to 3, each on its own CPU and sending to the next.
struct Ring {
    script: Script,
    hops: [(QpId, QpId); 3],
    sent: u64,
    now: u64,
}

impl Ring {
    fn new(change: impl Fn(&mut QueuePair)) -> Self {
        let mut script = Script::new();
        for pid in 1..=3 {
            script.notes.push(Note::Process(Process {
                pid,
                rank: Some(pid - 1),
                ..Process::default()
            }));
            script.at(1, pid, What::Found { runnable: true });
        }
        let hops = [1, 2, 3].map(|pid| {
            let own_queues = |number| {
                let change = &change;
                move |qp: &mut QueuePair| {
                    (qp.send_cq, qp.recv_cq, qp.device) =
                        (Some(number), Some(number), Some(format!("mlx5_{pid}")));
                    change(qp);
                }
            };
            let (out, into) = (pid * 10, pid * 10 + 1);
            (
                script.queue_pair(pid, (out, into), own_queues(out)),
                script.queue_pair(pid % 3 + 1, (into, out), own_queues(into)),
            )
        });
        Self { script, hops, sent: 0, now: 10 * US }
    }

    /// Each rank starts at its time from now, and a transfer from each takes its flight. In the second
    /// round each passes on what it got. `away` is the time for which each rank is not polling.
    fn all_gather(&mut self, starts: [u64; 3], flights: [u64; 3], away: [(u64, u64); 3]) {
        let mut ready = starts.map(|start| self.now + start);
        let away = away.map(|(from, to)| self.now + from..self.now + to);
        for _ in 0..2 {
            let posts = ready;
            for (rank, (out, into)) in self.hops.into_iter().enumerate() {
                let (next, arrival) = ((rank + 1) % 3, posts[rank] + flights[rank]);
                self.script.post(rank as u32 + 1, posts[rank], write(out, self.sent, 512));
                self.script.found(rank as u32 + 1, arrival + 200, ack(out, self.sent));
                let (drained, seen) = if away[next].contains(&arrival) {
                    (away[next].start, away[next].end + 50)
                } else {
                    (arrival - 50, arrival + 50)
                };
                self.script.at(
                    seen,
                    next as u32 + 1,
                    What::Completion(Completion { drained, ..receipt(into, self.sent, 512) }),
                );
                ready[next] = seen.max(posts[next] + 3 * US) + 500;
            }
            self.sent += 1;
        }
        self.now = ready.into_iter().max().unwrap() + 100 * US;
    }

    fn starting(&mut self, starts: [u64; 3]) {
        self.all_gather(starts, [2 * US; 3], [(0, 0); 3]);
    }

    fn warm_up(change: impl Fn(&mut QueuePair)) -> Self {
        let mut ring = Self::new(change);
        (0..50).for_each(|_| ring.starting([0, 300, 600]));
        ring
    }

    /// The thread leaves its CPU to another task for a while, from `from` after now.
    fn leave(&mut self, tid: u32, from: u64, length: u64, (next, leave): (u32, Leave)) {
        let (cpu, start) = (tid as u16 - 1, self.now + from);
        self.script.on(cpu, start, tid, What::Switch { next, leave });
        if leave == Leave::Slept {
            self.script.on(cpu, start + length - 1, tid, What::Wake { throttled: false });
        }
        self.script.on(
            cpu,
            start + length,
            next,
            What::Switch { next: tid, leave: Leave::Preempted },
        );
    }

    /// The trace goes on for this long, and then each thread is in its state.
    fn end(&mut self, after: u64, states: &str) {
        self.script.on(3, self.now + after, HOG, What::Switch { next: 0, leave: Leave::Slept });
        for (state, pid) in states.chars().zip(1..) {
            self.script.notes.push(Note::Standing(Standing {
                pid,
                tid: pid,
                state,
                waits_in: Some("futex_wait".to_owned()),
            }));
        }
    }

    fn diagnosed(self) -> Diagnosed {
        diagnosis::diagnose(self.script.run().0)
    }

    #[track_caller]
    fn only_finding(self, cause: &str, rank: u32) -> Finding {
        let mut findings = self.diagnosed().findings;
        let found: Vec<_> =
            findings.iter().map(|finding| (finding.cause.to_string(), finding.rank)).collect();
        assert_eq!(found, [(cause.to_owned(), Some(rank))], "{findings:#?}");
        findings.remove(0)
    }

    #[track_caller]
    fn assert_healthy(self) {
        let diagnosed = self.diagnosed();
        assert_eq!(diagnosed.verdict.healthy, Some(true), "{:#?}", diagnosed.findings);
    }
}

#[track_caller]
fn assert_costs(finding: &Finding, ms: u64) {
    assert!(finding.cost_ns.unwrap().abs_diff(ms * MS) < ms * MS / 50, "{finding:#?}");
}

fn victims(finding: &Finding) -> &[u32] {
    &finding.price.as_ref().unwrap().victims
}

#[test]
fn a_starved_proxy_is_blamed_and_not_called_late() {
    let mut ring = Ring::warm_up(|_| ());
    ring.script.notes.push(Note::Surroundings(Surroundings {
        pid: 2,
        launchers: vec![Launcher::Srun],
        ..Surroundings::default()
    }));
    for _ in 0..10 {
        ring.leave(2, 0, 3 * MS, (HOG, Leave::Preempted));
        ring.all_gather([0, 3 * MS + 100, 0], [2 * US; 3], [(0, 0), (0, 3 * MS), (0, 0)]);
    }
    let finding = ring.only_finding("cpu-contention", 1);
    assert_costs(&finding, 30);
    assert_eq!(
        (finding.culprit.as_deref(), finding.tid, victims(&finding)),
        (Some("hog"), Some(2), &[0, 2][..])
    );
    assert!(
        finding.evidence.contains("10 times") && finding.evidence.contains("Cost 30.0 ms"),
        "{}",
        finding.evidence
    );
    assert!(
        finding.fix.contains("`commprobe pin -p 2 --apply`") && finding.fix.contains("`srun "),
        "{}",
        finding.fix
    );
    assert_eq!(finding.price.unwrap().steps.len(), 3);
}

#[test]
fn a_stall_with_nothing_to_do_costs_nothing() {
    let mut ring = Ring::warm_up(|_| ());
    for _ in 0..10 {
        ring.leave(2, 0, 3 * MS, (HOG, Leave::Preempted));
        ring.leave(2, 3 * MS + US, US, (HOG, Leave::Yielded));
        ring.now += 4 * MS;
        ring.starting([0; 3]);
    }
    ring.assert_healthy();
}

#[test]
fn commprobes_own_interference_is_no_finding() {
    let mut ring = Ring::warm_up(|_| ());
    ring.leave(2, 0, 9 * MS, (TRACER, Leave::Preempted));
    ring.all_gather([0, 9 * MS + 100, 0], [2 * US; 3], [(0, 0), (0, 9 * MS), (0, 0)]);
    let Diagnosed { findings, verdict, .. } = ring.diagnosed();
    assert_eq!((findings.len(), verdict.tracer_interference_ns), (0, Some(9 * MS)));
    assert!(verdict.remarks[0].starts_with("commprobe itself"));
}

#[test]
fn a_stall_costs_only_what_outlasts_the_ports_backlog() {
    let mut script = Script::new();
    let qp = script.queue_pair(SENDER, (1, 2), |qp| qp.bytes_per_second = Some(1_000_000_000));
    script.at(1, SENDER, What::Found { runnable: true });
    (0..32).for_each(|number| script.post(SENDER, US + number * 200, write(qp, number, 125_000)));
    script.on(0, 10 * US, SENDER, What::Switch { next: HOG, leave: Leave::Preempted });
    script.on(0, 10 * MS, HOG, What::Switch { next: SENDER, leave: Leave::Preempted });
    (0..32).for_each(|number| {
        script.at(
            10 * MS + US,
            SENDER,
            What::Completion(Completion { drained: 9 * US, ..ack(qp, number) }),
        )
    });
    assert_costs(&diagnosis::diagnose(script.run().0).findings[0], 10 - 4);
}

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
            && finding.fix.contains("gc.disable"),
        "{finding:#?}"
    );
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
fn one_quota_is_one_finding_and_counts_its_time_once() {
    let mut ring = Ring::warm_up(|_| ());
    let quota = Quota {
        file: "/sys/fs/cgroup/a b/cpu.max".to_owned(),
        quota_us: 20_000,
        period_us: 100_000,
    };
    for pid in 1..=3 {
        ring.script.notes.push(Note::Surroundings(Surroundings {
            pid,
            quota: Some(quota.clone()),
            ..Surroundings::default()
        }));
        ring.leave(pid, u64::from(pid) * MS, 80 * MS, (0, Leave::Throttled));
    }
    ring.starting([84 * MS; 3]);
    let findings = ring.diagnosed().findings;
    assert_eq!(
        (findings.len(), findings[0].affected.len(), findings[0].cost_ns),
        (1, 3, Some(82 * MS))
    );
    assert!(
        findings[0].fix.contains("`echo max | sudo tee '/sys/fs/cgroup/a b/cpu.max'`"),
        "{}",
        findings[0].fix
    );
}

#[test]
fn a_rank_that_no_longer_answers_is_named_with_what_it_owes() {
    let mut ring = Ring::warm_up(|_| ());
    ring.script.on(1, ring.now - US, 2, What::Switch { next: 0, leave: Leave::Slept });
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
            ring.script.notes.push(Note::Ending(Ending { pid, time: ring.now + after, status }));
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
    ring.script.notes.push(Note::Ending(Ending { pid: 2, time: ring.now + US, status: 6 }));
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

#[test]
fn a_busy_sibling_is_reported_without_a_price() {
    let mut ring = Ring::warm_up(|_| ());
    let cores = ["0,2", "1,3"].map(|cpus| CpuSet::from_list(cpus).unwrap()).into();
    ring.script.notes.push(Note::Topology(Box::new(Topology { cores, ..Topology::default() })));
    let findings = ring.diagnosed().findings;
    let found: Vec<_> = findings
        .iter()
        .map(|finding| (finding.rank, finding.culprit.as_deref(), finding.cost_ns))
        .collect();
    assert_eq!(found, [(Some(0), Some("third"), None), (Some(2), Some("sender"), None)]);
}

#[test]
fn a_trace_without_the_scheduler_is_not_called_healthy() {
    let mut ring = Ring::warm_up(|_| ());
    ring.script.notes.push(Source::note(Source::SCHED, State::Off, ""));
    let verdict = ring.diagnosed().verdict;
    assert!(verdict.healthy.is_none() && verdict.text.contains("the scheduler"), "{verdict:?}");
}

#[test]
fn after_a_late_start_nccls_names_tell_a_late_rank_from_one_that_computes() {
    let findings = |late_ns: u64| {
        let mut script = Script::new();
        let late_start = |cq| {
            move |qp: &mut QueuePair| {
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
            script.at(start - US, SENDER, What::Collective { id, kind: 0, sequence });
            script.at(
                start - US,
                SENDER,
                What::ProxyOp(ProxyOp { op, collective: id, channel: 0, rank: 0, peer: 1 }),
            );
            for (step, arrival) in [(0, start), (1, posted + 900 * US)] {
                script.at(start - 500, SENDER, What::Label { qp: into, op, step });
                script.at(
                    start - 500,
                    SENDER,
                    What::PostRecv { qp: into, wr_id: id + u64::from(step), buffers: 0 },
                );
                script.found(SENDER, arrival, receipt(into, id + u64::from(step), 512));
            }
            script.at(posted, SENDER, What::Label { qp: out, op, step: 0 });
            script.post(SENDER, posted, write(out, id, 512));
            script.found(SENDER, posted + 3 * US, ack(out, id));
        }
        diagnosis::diagnose(script.run().0).findings
    };
    assert_eq!(findings(0), []);
    let finding = findings(5 * MS).remove(0);
    assert_costs(&finding, 30);
    assert!(
        finding.severity == Severity::Info && finding.evidence.contains("No peer was traced"),
        "{finding:#?}"
    );
}
