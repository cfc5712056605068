//! Rule 1, for any stream of events.

use commprobe_testing::strategies::{event, seeded};
use commprobe_trace::{Cost, Mark, MarkKind, Timestamp};
use proptest::prelude::*;

use super::*;

/// Two sibling connections, a marked one, a flush loop, and a cost for the tracer.
fn stage() -> Script {
    let mut script = Script::new();
    script.connection(|_| ());
    script.connection(|qp| (qp.from_start, qp.bytes_per_second) = (false, Some(1 << 30)));
    script.connection(|qp| (qp.probe, qp.send_cq, qp.recv_cq) = (Probe::Marks, None, None));
    script.queue_pair(RECEIVER, (7, 7), |_| ());
    script
        .notes
        .push(Note::Cost { probe: Probe::Uprobe, cost: Cost { call_ns: 70, ..Cost::default() } });
    script
}

fn check_sums(script: &Script) -> Result<usize, TestCaseError> {
    let (report, steps) = script.in_given_order();
    for step in &steps {
        prop_assert_eq!(step.causes.unwrap_or_default().iter().sum::<u64>(), step.alpha());
        let span = step.start.map_or(0, |start| step.end.since(start));
        prop_assert!(step.alpha() + step.size_ns + step.queued_ns <= span, "{:?}", step);
    }
    let total = |parts: &mut dyn Iterator<Item = &u64>| parts.copied().reduce(u64::saturating_add);
    for alpha in report.hops.iter().map(|hop| &hop.alpha_ns) {
        prop_assert_eq!(total(&mut alpha.phases.values()), alpha.total);
        prop_assert_eq!(
            total(&mut alpha.causes.iter().flat_map(|causes| causes.values())),
            alpha.total
        );
    }
    let recorded = report.hops.iter().map(|hop| hop.steps - hop.summed_steps);
    prop_assert_eq!(recorded.sum::<u64>(), steps.len() as u64);
    let diagnosed = commprobe_diagnosis::diagnose(report);
    prop_assert!(diagnosed.findings.is_sorted_by(|a, b| a.cost_ns >= b.cost_ns));
    commprobe_views::text::brief::write(&mut Vec::new(), &diagnosed).unwrap();
    commprobe_views::text::write_diagnosed(&mut Vec::new(), &diagnosed).unwrap();
    Ok(steps.len())
}

#[derive(Clone, Debug)]
enum Mishap {
    Drop,
    Repeat,
    Swap(prop::sample::Index),
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn both_splits_sum_to_alpha_for_arbitrary_events(
        events in prop::collection::vec(event(), 0..400),
        sorted: bool,
        on_sockets: bool,
    ) {
        let mut script = if on_sockets { Script::new() } else { stage() };
        (0..3).for_each(|_| _ = script.socket());
        script.events = events;
        if sorted {
            script.events.sort_by_key(|event| event.time);
        }
        check_sums(&script)?;
    }

    #[test]
    fn both_splits_sum_to_alpha_when_real_events_are_reordered_repeated_or_missing(
        noise in prop::collection::vec(event(), 0..60),
        mishaps in prop::collection::vec(
            (any::<prop::sample::Index>(), prop_oneof![
                Just(Mishap::Drop), Just(Mishap::Repeat), any::<prop::sample::Index>().prop_map(Mishap::Swap),
            ]),
            0..30,
        ),
    ) {
        let mut script = stage();
        for number in 0..40 {
            let (start, [out, into]) = (1000 + number * 2400, [[0, 1], [4, 5]][number as usize % 2].map(ConnectionId));
            script.at(start + 100, SENDER, EventKind::Ready { qp: out, since: Timestamp(start - 200) });
            let mark = |end, kind, since| EventKind::Mark(Mark { end, kind, number, bytes: 512, since });
            if out == ConnectionId(0) {
                script.post(SENDER, start, write(out, number, 512));
                script.found(RECEIVER, start + 1500, receipt(into, number, 512));
                script.found(SENDER, start + 2000, ack(out, number));
            } else {
                script.at(start + 100, SENDER, mark(out, MarkKind::SentWithAck, Timestamp(start)));
                script.at(start + 1550, RECEIVER, mark(into, MarkKind::Received, Timestamp(start + 1450)));
                script.at(start + 2050, SENDER, mark(out, MarkKind::Acknowledged, Timestamp(start + 1950)));
            }
            script.at(start + 1700, RECEIVER, EventKind::Flush { qp: into, since: Timestamp(start + 1550) });
            script.at(start + 1900, 3, EventKind::Handoff { qp: into });
        }
        let is_scheduling = |event: &Event| !matches!(event.kind, EventKind::Post(_) | EventKind::Completion(_) | EventKind::BareCompletion { .. } | EventKind::Message(_) | EventKind::Mark(_));
        script.events.extend(noise.into_iter().filter(is_scheduling));
        script.events.sort_by_key(|event| event.time);
        for (at, mishap) in &mishaps {
            let (length, events) = (script.events.len(), &mut script.events);
            match (at.index(length), mishap) {
                (at, Mishap::Drop) => drop(events.remove(at)),
                (at, Mishap::Repeat) => events.insert(at, events[at]),
                (at, Mishap::Swap(other)) => events.swap(at, other.index(length)),
            }
        }
        // Each post makes exactly one step, whatever became of its other events.
        let posts = script.events.iter().filter(|event| matches!(event.kind, EventKind::Post(_) | EventKind::Mark(Mark { kind: MarkKind::SentWithAck, .. }))).count();
        prop_assert_eq!(check_sums(&script)?, posts);
    }
}
