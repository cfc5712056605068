//! Steps on a connection that only NCCL's profiler shows.

use commprobe_report::{Cause, Phase};
use commprobe_testing::strategies::seeded;
use commprobe_trace::{Leave, Tid};
use proptest::prelude::*;

use super::*;

/// The times at which a message is sent, has left, is expected and is received.
fn exchange(
    script: &mut Script,
    (out, into): (ConnectionId, ConnectionId),
    number: u32,
    times: [u64; 4],
) {
    let [sent, left, expected, received] = times;
    let (sending, receiving) = (2 * number + 1, 2 * number + 2);
    script.operation(sent - 200, SENDER, (sending, number), "LL");
    script.operation(expected - 200, RECEIVER, (receiving, number), "LL");
    script.message(sent, SENDER, (out, sending), Stage::Sent);
    script.message(left, SENDER, (out, sending), Stage::Left);
    script.message(expected, RECEIVER, (into, receiving), Stage::Expected);
    script.message(received, RECEIVER, (into, receiving), Stage::Received);
}

#[test]
fn the_wait_for_a_receiver_that_has_not_asked_is_no_latency() {
    let mut script = Script::new();
    let socket = script.socket();
    exchange(&mut script, socket, 0, [1000, 9000, 50_000_000, 50_020_000]);
    let step = script.run().1[0];
    assert_eq!((step.phases[Phase::Flight as usize], step.alpha()), (Some(20_000), 20_100));
}

#[test]
fn a_flight_is_the_senders_until_the_message_has_left_and_then_the_receivers() {
    let mut script = Script::new();
    let socket = script.socket();
    exchange(&mut script, socket, 0, [1000, 4_000_000, 900, 9_000_000]);
    for (tid, from, to) in [
        (SENDER, 2000, 3_002_000),
        (SENDER, 5_000_000, 6_000_000),
        (RECEIVER, 6_000_000, 8_000_000),
    ] {
        script.on(
            tid as u16 - 1,
            from,
            tid,
            EventKind::Switch { next: Tid(HOG), leave: Leave::Preempted },
        );
        script.on(
            tid as u16 - 1,
            to,
            HOG,
            EventKind::Switch { next: Tid(tid), leave: Leave::Slept },
        );
    }
    let (report, steps) = script.run();
    assert_eq!(steps[0].causes.unwrap()[Cause::Preempted as usize], 5_000_000);
    assert_eq!(report.slowest_steps[0].culprit.as_deref(), Some("hog"));
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn a_missed_or_extra_event_costs_at_most_its_own_step(at: prop::sample::Index, is_missed: bool) {
        let mut script = Script::new();
        let socket = script.socket();
        // Two are always under way.
        for (number, start) in (0..20).zip((10_000..).step_by(10_000)) {
            exchange(&mut script, socket, number, [start, start + 2000, start - 500, start + 15_000]);
        }
        let messages = (0..script.events.len()).filter(|at| matches!(script.events[*at].kind, EventKind::Message(_)));
        let at = *at.get(&Vec::from_iter(messages));
        if is_missed { _ = script.events.remove(at) } else { script.events.push(script.events[at]) }
        let steps = script.run().1;
        let spans = steps.iter().filter(|step| step.complete).map(|step| step.end.since(step.start.unwrap()));
        let spans = Vec::from_iter(spans);
        prop_assert!(spans.len() >= 19 && spans.iter().all(|ns| *ns == 15_100), "{:?}", spans);
    }
}
