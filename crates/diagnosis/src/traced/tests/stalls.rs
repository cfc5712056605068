//! What stalls cost, and whose they are.

use commprobe_trace::{Pid, Tid, Timestamp, Windows};

use super::*;

#[test]
fn a_starved_proxy_is_blamed_and_not_called_late() {
    let mut ring = Ring::warm_up(|_| ());
    ring.starve();
    let finding = ring.only_finding("cpu-contention", 1);
    assert_costs(&finding, 30);
    assert_eq!(
        (finding.culprit.as_deref(), finding.tid, victims(&finding)),
        (Some("hog"), Some(Tid(2)), &[0, 2][..])
    );
    assert!(
        finding.evidence.contains("10 times") && finding.evidence.contains("Cost 30.0 ms"),
        "{}",
        finding.evidence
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
    script.at(1, SENDER, EventKind::Found { runnable: true });
    (0..32).for_each(|number| script.post(SENDER, US + number * 200, write(qp, number, 125_000)));
    script.on(0, 10 * US, SENDER, EventKind::Switch { next: Tid(HOG), leave: Leave::Preempted });
    script.on(0, 10 * MS, HOG, EventKind::Switch { next: Tid(SENDER), leave: Leave::Preempted });
    (0..32).for_each(|number| {
        script.at(
            10 * MS + US,
            SENDER,
            EventKind::Completion(Completion { drained: Timestamp(9 * US), ..ack(qp, number) }),
        )
    });
    assert_costs(&crate::diagnose(script.run().0).findings[0], 10 - 4);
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
        ring.script.notes.push(Note::LaunchContext(LaunchContext {
            pid: Pid(pid),
            quota: Some(quota.clone()),
            ..LaunchContext::default()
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
        findings[0].fix.to_string().contains("`echo max | sudo tee '/sys/fs/cgroup/a b/cpu.max'`"),
        "{}",
        findings[0].fix
    );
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
    assert!(
        verdict.outcome.is_healthy().is_none()
            && verdict.outcome.to_string().contains("the scheduler"),
        "{verdict:?}"
    );
}

/// What the findings cost, if this thread waits for 9 ms in each of ten rounds of 20 ms. `then` adds
/// what follows each wait.
fn cost_of_waits(mut script: Script, leave: Leave, then: impl Fn(&mut Script, u64)) -> u64 {
    for start in (1..=10).map(|round| round * 20 * MS) {
        script.on(1, start, RECEIVER, EventKind::Switch { next: Tid(HOG), leave });
        script.on(
            1,
            start + 9 * MS,
            HOG,
            EventKind::Switch { next: Tid(RECEIVER), leave: Leave::Slept },
        );
        then(&mut script, start + 9 * MS);
    }
    let findings = crate::diagnose(script.run().0).findings;
    findings.iter().filter_map(|finding| finding.cost_ns).sum::<u64>() / MS
}

#[test]
fn a_yield_costs_only_if_work_follows_at_once() {
    for (pause, cost) in [(10 * US, 90), (8 * MS, 0)] {
        let mut script = Script::new();
        let out = script.queue_pair(RECEIVER, (1, 2), |_| ());
        let post =
            |script: &mut Script, time| script.post(RECEIVER, time + pause, write(out, 0, 8));
        assert_eq!(cost_of_waits(script, Leave::Yielded, post), cost);
    }
}

#[test]
fn yields_between_windows_cost_only_if_the_windows_saw_work() {
    for (is_working, cost) in [(true, 90), (false, 0)] {
        let mut script = Script::new();
        let out = script.queue_pair(RECEIVER, (1, 2), |_| ());
        script.notes.push(Note::Windows(Windows { count: 10, ..Windows::default() }));
        let window = |script: &mut Script, time| {
            script.at(time + MS, RECEIVER, EventKind::Window { open: true });
            if is_working {
                script.post(RECEIVER, time + 2 * MS, write(out, 0, 8));
            }
            script.at(time + 3 * MS, RECEIVER, EventKind::Window { open: false });
        };
        assert_eq!(cost_of_waits(script, Leave::Yielded, window), cost);
    }
}

#[test]
fn a_receiver_under_ll_holds_nothing_up() {
    for (protocol, cost) in [("SIMPLE", 90), ("LL", 0), ("LL128", 0)] {
        let mut script = Script::new();
        let into = script.queue_pair(RECEIVER, (1, 2), |_| ());
        script.operation(1, RECEIVER, (1, 0), protocol);
        script.at(2, RECEIVER, EventKind::Label { qp: into, op: 1, step: 0 });
        let receive = |script: &mut Script, time| {
            let late = Completion { drained: Timestamp(time - 9 * MS), ..receipt(into, 0, 8) };
            script.at(time + US, RECEIVER, EventKind::Completion(late));
            script.on(
                1,
                time + 2 * US,
                RECEIVER,
                EventKind::Switch { next: Tid(0), leave: Leave::Slept },
            );
            script.on(1, time + MS, RECEIVER, EventKind::Wake { throttled: false });
            script.on(
                1,
                time + MS,
                0,
                EventKind::Switch { next: Tid(RECEIVER), leave: Leave::Preempted },
            );
        };
        assert_eq!(cost_of_waits(script, Leave::Preempted, receive), cost, "{protocol}");
    }
}

#[test]
fn the_soft_interrupts_of_a_sockets_own_sends_are_no_interference() {
    for (is_led_by_a_hard_one, findings) in [(false, 0), (true, 1)] {
        let mut script = Script::new();
        let (out, _) = script.socket();
        script.notes.push(Note::Irq { irq: 1, name: "soft NET_RX".to_owned() });
        for time in (1..1000).map(|round| round * 100 * US) {
            if is_led_by_a_hard_one {
                script.at(time, SENDER, EventKind::Irq { irq: 0, since: Timestamp(time - US) });
            }
            script.at(time + 20 * US, SENDER, EventKind::Irq { irq: 1, since: Timestamp(time) });
            script.message(time + 30 * US, SENDER, (out, 1), Stage::Sent);
        }
        assert_eq!(crate::diagnose(script.run().0).findings.len(), findings);
    }
}
