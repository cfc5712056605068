//! What a poller was doing while its completion waited.

use commprobe_report::Cause;
use commprobe_trace::{Leave, Tid, Timestamp};

use super::*;

const IDLE: u32 = 0;
const STOPPER: u32 = 6;

fn switch(next: u32, leave: Leave) -> EventKind {
    EventKind::Switch { next: Tid(next), leave }
}

/// Plays `(cpu, µs, tid, what)` while a completion waits for its poller, from 10 to 110 µs.
fn during_a_late_poll(events: &[(u16, u64, u32, EventKind)]) -> (Report, Vec<(Cause, u64)>) {
    let mut script = Script::new();
    let into = script.queue_pair(RECEIVER, (1, 2), |_| ());
    for (cpu, microseconds, tid, kind) in events {
        script.on(*cpu, microseconds * 1000, *tid, *kind);
    }
    script.at(
        110_000,
        RECEIVER,
        EventKind::Completion(Completion { drained: Timestamp(10_000), ..receipt(into, 0, 8) }),
    );
    let (report, steps) = script.run();
    let causes = Cause::ALL.into_iter().zip(steps[0].causes.unwrap().map(|ns| ns / 1000));
    (report, causes.filter(|(cause, time)| *time > 0 && *cause != Cause::Running).collect())
}

#[test]
fn each_task_that_held_the_cpu_is_named() {
    let (report, causes) = during_a_late_poll(&[
        (1, 20, RECEIVER, switch(HOG, Leave::Yielded)),
        (1, 70, HOG, switch(TRACER, Leave::Preempted)),
        (1, 80, TRACER, switch(RECEIVER, Leave::Slept)),
    ]);
    assert_eq!(causes, [(Cause::Preempted, 50), (Cause::Tracer, 10)]);
    assert_eq!(report.slowest_steps[0].culprit.as_deref(), Some("hog"));
    let times = report.threads[0].scheduling.as_ref().unwrap();
    assert_eq!((times.stalls, times.stalled_ns, times.switches["yielded"]), (1, 60_000, 1));
}

#[test]
fn a_poller_that_slept_was_woken_by_its_completion() {
    let (report, causes) = during_a_late_poll(&[
        (1, 20, RECEIVER, switch(IDLE, Leave::Slept)),
        (1, 60, RECEIVER, EventKind::Wake { throttled: false }),
        (1, 90, IDLE, switch(RECEIVER, Leave::Preempted)),
    ]);
    assert_eq!(causes, [(Cause::Wakeup, 30)]);
    assert_eq!(report.threads[0].scheduling.as_ref().unwrap().stalled_ns, 30_000);
}

#[test]
fn a_quota_is_not_blamed_on_whoever_ran_meanwhile() {
    let events = [
        (1, 20, RECEIVER, switch(HOG, Leave::Throttled)),
        (1, 90, HOG, switch(RECEIVER, Leave::Preempted)),
    ];
    assert_eq!(during_a_late_poll(&events).1, [(Cause::Throttled, 70)]);
}

#[test]
fn a_forced_move_is_migration() {
    let (report, causes) = during_a_late_poll(&[
        (1, 20, RECEIVER, switch(STOPPER, Leave::Preempted)),
        (1, 25, RECEIVER, EventKind::Migrate { to: 2 }),
        (2, 40, IDLE, switch(RECEIVER, Leave::Preempted)),
    ]);
    assert_eq!(causes, [(Cause::Migration, 20)]);
    let thread = &report.threads[0];
    assert_eq!((thread.migrations, thread.cross_node_migrations), (Some(1), Some(1)));
}

#[test]
fn nested_interrupts_count_once_and_the_rest_of_a_hiccup_is_unexplained() {
    let (_, causes) = during_a_late_poll(&[
        (1, 40, RECEIVER, EventKind::Irq { irq: 0, since: Timestamp(35_000) }),
        (1, 50, RECEIVER, EventKind::Irq { irq: 0, since: Timestamp(30_000) }),
        (1, 70, RECEIVER, EventKind::Hiccup { since: Timestamp(20_000) }),
    ]);
    assert_eq!(causes, [(Cause::Irq, 20), (Cause::Unexplained, 30)]);
}

#[test]
fn nobody_is_blamed_where_the_schedulers_events_are_missing() {
    let lost = [
        (1, 1, RECEIVER, EventKind::Found { runnable: true }),
        (1, 20, 0, EventKind::SchedGap { until: Timestamp(50_000) }),
        (1, 30, RECEIVER, switch(HOG, Leave::Preempted)),
    ];
    assert_eq!(during_a_late_poll(&lost).1, [(Cause::Unexplained, 30)]);
    let (report, causes) = during_a_late_poll(&[(1, 30, RECEIVER, switch(HOG, Leave::Preempted))]);
    assert_eq!((causes, &report.slowest_steps[0].culprit), (vec![(Cause::Unexplained, 80)], &None));
}

#[test]
fn a_thread_that_never_gets_its_cpu_back_has_a_stall_without_any_step() {
    let mut script = Script::new();
    script.at(1000, SENDER, switch(HOG, Leave::Preempted));
    script.on(3, 900_000, HOG, EventKind::Exit);
    let report = script.run().0;
    let times = report.threads[0].scheduling.as_ref().unwrap();
    assert_eq!((times.stalled_ns, times.culprits[0].name.as_str()), (899_000, "hog"));
    assert_eq!(report.notices[0].kind, NoticeKind::NoNetworkHop);
}

#[test]
fn the_rest_of_a_wait_whose_switches_were_not_recorded_is_nobodys() {
    let mut events = vec![
        (1, 1, RECEIVER, EventKind::EmptyPolls { count: 1 }),
        (1, 20, RECEIVER, switch(HOG, Leave::Preempted)),
    ];
    // The kernel side sends no more than these.
    let turns = (21..).zip([(HOG, STOPPER), (STOPPER, HOG)].repeat(16));
    events.extend(turns.map(|(time, (from, to))| (1, time, from, switch(to, Leave::Slept))));
    events.push((1, 100, HOG, switch(RECEIVER, Leave::Slept)));
    let (report, causes) = during_a_late_poll(&events);
    assert_eq!(causes, [(Cause::Preempted, 64), (Cause::Migration, 16)]);
    let culprits = &report.threads[0].scheduling.as_ref().unwrap().culprits;
    assert!(culprits.len() == 2 && culprits.iter().all(|culprit| culprit.total_ns == 16_000));
}
