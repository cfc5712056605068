//! The tap's ledger against the mock's true times.

use std::fs;
use std::time::Instant;

use crate::support::driver::{traced, transport};
use crate::support::{Scratch, median};

trials! {
    delays_land_in_their_phase_one_way [workloads, two_cpus],
    delays_land_in_their_phase_at_the_sender [workloads, two_cpus],
    delays_land_in_their_phase_at_the_receiver [workloads, two_cpus],
    alpha_stays_flat_as_messages_grow_and_the_pipeline_deepens [workloads, two_cpus],
}

fn delays_land_in_their_phase_one_way() {
    delays_land_in_their_phase("one-way", "none");
}

fn delays_land_in_their_phase_at_the_sender() {
    delays_land_in_their_phase("sender-ack", "mock_1");
}

fn delays_land_in_their_phase_at_the_receiver() {
    delays_land_in_their_phase("receiver-only", "mock_0");
}

/// An arrival can be placed no finer than the job polls, and on some hosts a yield takes a microsecond.
fn pace() -> &'static str {
    let yield_ns = (0..1001).map(|_| {
        let start = Instant::now();
        std::thread::yield_now();
        start.elapsed().as_nanos() as u64
    });
    if median(yield_ns) > 400 { "--spin" } else { "" }
}

fn delays_land_in_their_phase(basis: &str, hidden: &str) {
    let scratch = Scratch::new();
    let (device, pace) = (u8::from(basis != "one-way"), pace());
    for delay_ns in [2_000, 20_000, 300_000, 5_000_000] {
        // A pause that starts at the post delays the poll only once the flight is over.
        let pause = format!("--poll-delay {}ns", delay_ns + 2500);
        for (delayed, setting, flag) in [
            ("flight", format!("MOCK_FLIGHT_DELAY_NS={delay_ns}"), ""),
            ("poll", String::new(), &pause),
        ] {
            let words = transport(
                "2.27.5",
                &format!("--sizes 64 --collectives 41 --receiver-device {device} {flag} {pace}"),
            );
            traced(
                &scratch,
                "--probe tap",
                &format!("{setting} MOCK_HIDDEN={hidden} MOCK_TRUTH=truth"),
                &words,
            );
            let report = scratch.report_with("--steps");
            assert_eq!(report.counts(), [(basis, 410, 410 * 64)]);
            let truth = fs::read_to_string(scratch.path("truth")).unwrap();
            let truth: Vec<Vec<u64>> = truth
                .lines()
                .map(|line| line.split(' ').map(|ns| ns.parse().unwrap()).collect())
                .collect();
            let hit = || report.steps.iter().zip(&truth).skip(9).step_by(10);
            for (column, phase) in
                (if basis == "sender-ack" { 2.. } else { 0.. }).zip(["flight", "poll"])
            {
                if (basis, phase) == ("receiver-only", "flight") {
                    assert!(
                        hit().all(|(step, _)| !step.phases.contains_key(phase)),
                        "a lone receiver sees no flight"
                    );
                    continue;
                }
                let true_ns = median(hit().map(|(_, truth)| truth[column]));
                let error =
                    median(hit().map(|(step, truth)| step.phases[phase].abs_diff(truth[column])));
                assert!(phase != delayed || true_ns >= delay_ns);
                // No more than a tenth of the delay may be missing from its phase, or leak into the other.
                assert!(
                    error <= (true_ns.max(delay_ns) / 10).max(500),
                    "{delayed} delayed by {delay_ns} ns: {phase} is {true_ns} ns, and off by {error} ns"
                );
            }
        }
    }
}

fn alpha_stays_flat_as_messages_grow_and_the_pipeline_deepens() {
    const SIZES: [u64; 4] = [64, 64 << 10, 512 << 10, 2 << 20];
    let scratch = Scratch::new();
    for (channels, depth) in [(1, 1), (1, 4), (4, 4)] {
        let sizes = SIZES.map(|size| size.to_string()).join(",");
        let words = transport(
            "2.27.5",
            &format!(
                "--sizes {sizes} --collectives 60 --channels {channels} --depth {depth} {}",
                pace()
            ),
        );
        traced(&scratch, "--probe tap", "", &words);
        let steps = scratch.report_with("--steps").steps;
        for size in SIZES {
            let sized = || steps.iter().filter(|step| step.bytes == Some(size));
            let flight = median(sized().map(|step| step.phase("flight")));
            // The largest transfers take 168 µs each, and queue for up to 2.5 ms. None of that is α,
            // but a proxy that is busy with small ones does take longer to get round to each queue.
            let (alpha, limit) = (
                median(sized().map(|step| step.alpha_ns.unwrap())),
                if size == 64 { 10_000 } else { 5000 },
            );
            // A proxy with 16 transfers under way polls each queue microseconds apart. No step then
            // measures its flight, and the estimate may be low, but must say that it is one.
            let is_estimate =
                channels == 4 && median(sized().map(|step| step.estimated.into())) == 1;
            assert!(
                (flight > 750 || is_estimate) && flight < 2250 && alpha < limit,
                "{channels} × {depth} × {size} B: flight {flight}, α {alpha}"
            );
        }
    }
}
