//! Who is blamed, and for how much, where the right answer is known.

mod answer;
mod calls;
mod failures;
mod fixes;
mod lateness;
mod links;
mod numa;
mod stacks;
mod stalls;

use commprobe_testing::script::*;
use commprobe_topology::Topology;
use commprobe_topology::cpu_list::CpuSet;
use commprobe_topology::limits::{Cpuset, Quota};
use commprobe_trace::{
    ExitStatus, LaunchContext, Launcher, Leave, Pid, ThreadState, Tid, Timestamp, *,
};

use crate::{Diagnosed, Finding, Severity};

const US: u64 = 1000;
const MS: u64 = 1000 * US;

/// Ranks 0 to 2 are threads 1 to 3, each on its own CPU and sending to the next.
struct Ring {
    script: Script,
    hops: [(ConnectionId, ConnectionId); 3],
    sent: u64,
    now: u64,
}

impl Ring {
    fn new(change: impl Fn(&mut Connection)) -> Self {
        let mut script = Script::new();
        for pid in 1..=3 {
            script.notes.push(Note::Process(Process {
                pid: Pid(pid),
                rank: Some(pid - 1),
                ..Process::default()
            }));
            script.at(1, pid, EventKind::Found { runnable: true });
        }
        let hops = [1, 2, 3].map(|pid| {
            let own_queues = |number| {
                let change = &change;
                move |qp: &mut Connection| {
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
                    EventKind::Completion(Completion {
                        drained: Timestamp(drained),
                        ..receipt(into, self.sent, 512)
                    }),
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

    fn warm_up(change: impl Fn(&mut Connection)) -> Self {
        let mut ring = Self::new(change);
        (0..50).for_each(|_| ring.starting([0, 300, 600]));
        ring
    }

    /// The thread leaves its CPU to another task for a while, from `from` after now.
    fn leave(&mut self, tid: u32, from: u64, length: u64, (next, leave): (u32, Leave)) {
        let (cpu, start) = (tid as u16 - 1, self.now + from);
        self.script.on(cpu, start, tid, EventKind::Switch { next: Tid(next), leave });
        if leave == Leave::Slept {
            self.script.on(cpu, start + length - 1, tid, EventKind::Wake { throttled: false });
        }
        self.script.on(
            cpu,
            start + length,
            next,
            EventKind::Switch { next: Tid(tid), leave: Leave::Preempted },
        );
    }

    /// The trace goes on for this long, and then each thread is in its state.
    fn end(&mut self, after: u64, states: &str) {
        self.script.on(
            3,
            self.now + after,
            HOG,
            EventKind::Switch { next: Tid(0), leave: Leave::Slept },
        );
        for (state, pid) in states.chars().zip(1..) {
            self.script.notes.push(Note::ThreadState(ThreadState {
                pid: Pid(pid),
                tid: Tid(pid),
                state,
                waits_in: Some("futex_wait".to_owned()),
            }));
        }
    }

    /// Rank 1's proxy loses its CPU to `HOG` ten times, for 3 ms.
    fn starve(&mut self) {
        for _ in 0..10 {
            self.leave(2, 0, 3 * MS, (HOG, Leave::Preempted));
            self.all_gather([0, 3 * MS + 100, 0], [2 * US; 3], [(0, 0), (0, 3 * MS), (0, 0)]);
        }
    }

    fn diagnosed(self) -> Diagnosed {
        crate::diagnose(self.script.run().0)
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
        assert_eq!(diagnosed.verdict.outcome.is_healthy(), Some(true), "{:#?}", diagnosed.findings);
    }
}

#[track_caller]
fn assert_costs(finding: &Finding, ms: u64) {
    assert!(finding.cost_ns.unwrap().abs_diff(ms * MS) < ms * MS / 50, "{finding:#?}");
}

fn victims(finding: &Finding) -> &[u32] {
    &finding.price.as_ref().unwrap().victims
}
