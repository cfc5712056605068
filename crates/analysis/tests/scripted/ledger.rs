//! Where a step's time goes.

use commprobe_report::{Basis, Cause, Phase};
use commprobe_trace::{Cost, Timestamp, Windows};

use super::*;

fn phase(step: &Step, phase: Phase) -> Option<u64> {
    step.phases[phase as usize]
}

/// A one-way hop that has had a few undisturbed steps with a flight of 2 µs, all before 100 µs.
fn warmed_up() -> (Script, ConnectionId, ConnectionId) {
    let mut script = Script::new();
    let (out, into) = script.connection(|_| ());
    for start in (1..=5).map(|number| number * 10_000) {
        script.post(SENDER, start, write(out, 0, 64));
        script.found(RECEIVER, start + 2100, receipt(into, 0, 64));
    }
    (script, out, into)
}

#[test]
fn verbs_calls_show_three_phases_and_leave_the_others_absent() {
    let (report, steps) = warmed_up().0.run();
    assert_eq!(steps[0].phases, [None, Some(100), Some(2000), Some(50), None, None]);
    assert!(!steps[0].estimated && steps[0].perturbed);
    assert_eq!((report.hops[0].basis, report.hops[0].alpha_ns.p50), (Basis::OneWay, Some(2150)));
}

#[test]
fn a_wide_bracket_is_split_at_the_usual_flight_and_marked() {
    let (mut script, out, into) = warmed_up();
    script.post(SENDER, 100_000, write(out, 0, 64));
    let late = Completion { drained: Timestamp(100_200), ..receipt(into, 0, 64) };
    script.at(5_100_000, RECEIVER, EventKind::Completion(late));
    let step = script.run().1[5];
    assert_eq!(
        (phase(&step, Phase::Flight), phase(&step, Phase::Poll)),
        (Some(2000), Some(4_997_900))
    );
    assert!(step.estimated);
}

#[test]
fn a_bracket_with_nothing_to_split_it_at_has_no_flight() {
    let mut script = Script::new();
    let (out, into) = script.connection(|_| ());
    script.post(SENDER, 1000, write(out, 0, 64));
    script.at(51_100, RECEIVER, EventKind::Completion(receipt(into, 0, 64)));
    let step = script.run().1[0];
    assert_eq!((phase(&step, Phase::Flight), phase(&step, Phase::Poll)), (None, Some(50_000)));
}

#[test]
fn large_transfers_in_a_pipeline_add_size_and_queueing_but_no_alpha() {
    let (mut script, out, into) = warmed_up();
    for number in 0..4 {
        script.post(SENDER, 100_000 + number * 200, write(out, number, 1 << 20));
        script.found(RECEIVER, 102_100 + (number + 1) * 40_000, receipt(into, number, 1 << 20));
    }
    let (report, steps) = script.run();
    assert!(steps.iter().all(|step| step.alpha() == 2150));
    assert_eq!((steps[5].size_ns, steps[5].queued_ns), (40_000, 0));
    assert_eq!((steps[8].size_ns, steps[8].queued_ns), (40_000, 119_400));
    // The port was busy once, not four times over.
    assert!((159_000..=160_000).contains(&report.proxy_time.unwrap().bytes_ns));
}

#[test]
fn a_hop_with_only_large_transfers_is_bandwidth_bound() {
    let mut script = Script::new();
    let (out, into) = script.connection(|_| ());
    script.post(SENDER, 1000, write(out, 0, 1 << 20));
    script.found(RECEIVER, 43_100, receipt(into, 0, 1 << 20));
    let (report, steps) = script.run();
    assert_eq!((phase(&steps[0], Phase::Flight), steps[0].size_ns), (None, 42_000));
    assert!(report.hops[0].bandwidth_bound);
}

#[test]
fn a_slow_small_transfer_in_a_pipeline_is_flight_and_those_behind_it_queue() {
    let (mut script, out, into) = warmed_up();
    for (number, arrival) in [(0, 102_100), (1, 600_000), (2, 600_200)] {
        script.post(SENDER, 100_000 + number * 200, write(out, number, 64));
        script.found(RECEIVER, arrival, receipt(into, number, 64));
    }
    let steps = script.run().1;
    assert_eq!(phase(&steps[6], Phase::Flight), Some(497_900));
    let flight = phase(&steps[7], Phase::Flight).unwrap();
    assert!(flight.abs_diff(2000) <= 50 && flight + steps[7].queued_ns == 499_700, "{flight}");
}

#[test]
fn data_that_arrives_during_the_post_call_ends_the_doorbell() {
    let mut script = Script::new();
    let (out, into) = script.connection(|_| ());
    script.at(9000, SENDER, EventKind::Post(Post { since: Timestamp(1000), ..write(out, 0, 64) }));
    script.found(RECEIVER, 3950, receipt(into, 0, 64));
    assert_eq!(script.run().1[0].phases, [None, Some(3000), Some(0), Some(0), None, None]);
}

#[test]
fn the_probes_cost_is_booked_to_the_tracer() {
    let (mut script, ..) = warmed_up();
    script
        .notes
        .push(Note::Cost { probe: Probe::Uprobe, cost: Cost { call_ns: 80, ..Cost::default() } });
    let causes = script.run().1[0].causes.unwrap();
    assert_eq!((causes[Cause::Tracer as usize], causes[Cause::Running as usize]), (130, 2020));
}

#[test]
fn a_window_costs_what_the_calls_in_it_do_and_at_most_its_length() {
    let percent = |empty_polls, staging_calls| {
        let mut script = Script::new();
        let out = script.queue_pair(SENDER, (1, 2), |_| ());
        let cost = Cost { call_ns: 0, point_ns: 500, empty_poll_ns: 1000 };
        let (open_ns, charged_ns) = (100_000_000, 110_000_000);
        let windows =
            Windows { budget_percent: 20.0, count: 10, open_ns, charged_ns, staging_calls };
        script.notes.extend([Note::Cost { probe: Probe::Uprobe, cost }, Note::Windows(windows)]);
        script.at(1000, SENDER, EventKind::Window { open: true });
        script.post(SENDER, 2000, write(out, 0, 8));
        script.at(1_000_000_000, SENDER, EventKind::EmptyPolls { count: empty_polls });
        script.run().0.capture.overhead_percent.unwrap()
    };
    assert_eq!([percent(0, 0), percent(30_000, 0), percent(0, 20_000)], [2.0, 5.0, 3.0]);
    assert_eq!(percent(1_000_000, 0), 11.0);
}

#[test]
fn without_the_scheduler_causes_are_absent() {
    let (mut script, ..) = warmed_up();
    script.notes.push(Source::note(Source::SCHED, State::Off, ""));
    let report = script.run().0;
    assert!(report.hops[0].alpha_ns.causes.is_none() && report.threads[0].migrations.is_none());
}
