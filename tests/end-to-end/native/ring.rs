//! The built-in ring, and the ledger of its marks.

use crate::support::{Report, Scratch, commprobe, median};

trials! {
    the_default_trace_shows_every_phase_of_every_hop [ebpf],
    without_privileges_the_marks_still_give_a_ledger,
    every_step_is_counted_with_a_proxy_thread_too,
    a_known_delay_shows_in_its_phase_and_hop [ebpf, two_cpus],
}

const PHASES: [&str; 6] = ["pickup", "doorbell", "flight", "poll", "flush", "handoff"];

fn traced_bench(scratch: &Scratch, flags: &str) -> Report {
    let mut tracer = scratch.tracer("--");
    tracer
        .arg(commprobe())
        .args(format!("bench all-reduce --transport shm -w 0 {flags}").split(' '));
    scratch.record(&mut tracer).0
}

fn the_default_trace_shows_every_phase_of_every_hop() {
    let scratch = Scratch::new();
    let (report, text) = scratch.record(&mut scratch.tracer("-d 0.5 --details"));
    report.assert_whole();
    assert!(text.contains("\nall-reduce, ring · ") && text.contains("\nproxy time: "), "{text}");
    assert!(["sched", "irq", "marks"].iter().all(|name| report.source(name).state == "on"));
    assert!(report.hops.len() >= 2 && report.capture.overhead_percent.is_some());
    for (rank, hop) in report.hops.iter().enumerate() {
        let next = (rank + 1) % report.hops.len();
        assert_eq!((&hop.from, &hop.to), (&Some(rank.to_string()), &Some(next.to_string())));
        assert_eq!((hop.steps, hop.timed_steps), (report.hops[0].steps, hop.steps));
        assert!(PHASES.iter().all(|phase| hop.alpha_ns.phases.contains_key(*phase)));
    }
}

fn without_privileges_the_marks_still_give_a_ledger() {
    let scratch = Scratch::new();
    let (report, text) =
        scratch.record(&mut scratch.unprivileged("trace collective -d 0.2 -o job.trace"));
    assert_eq!(report.source("sched").state, "off");
    assert!(report.source("sched").detail.contains("sudo") && text.contains("sudo"), "{text}");
    let alpha = &report.hops[0].alpha_ns;
    assert!(alpha.p50.is_some() && alpha.phases.len() == PHASES.len() && alpha.causes.is_none());
}

fn every_step_is_counted_with_a_proxy_thread_too() {
    let report = traced_bench(&Scratch::new(), "--ranks 3 --proxy thread -n 50 -b 3K");
    report.assert_whole();
    assert_eq!(report.counts(), [("one-way", 200, 200 * 1024); 3]);
    let proxies = report.threads.iter().filter(|thread| thread.role == "proxy");
    let names: Vec<_> = proxies.map(|thread| thread.name.as_deref().unwrap()).collect();
    assert_eq!(names, ["rank0-proxy", "rank1-proxy", "rank2-proxy"]);
}

fn a_known_delay_shows_in_its_phase_and_hop() {
    const DELAY_NS: u64 = 200_000;
    let scratch = Scratch::new();
    for delayed in PHASES {
        traced_bench(
            &scratch,
            &format!(
                "--ranks 2 --proxy inline -b 1K -n 1000 --compute 20us --delay {delayed}=200us@1"
            ),
        );
        let report = scratch.report_with("--steps");
        report.assert_whole();
        // Rank 1 sends on one hop and receives on the other. Medians ignore the machine's noise.
        let (own, other) =
            if matches!(delayed, "pickup" | "doorbell") { ("1", "0") } else { ("0", "1") };
        let steps = |from: &'static str| {
            report.steps.iter().filter(move |step| step.from.as_deref() == Some(from))
        };
        let hit = || steps(own).skip(9).step_by(10);
        assert_eq!(hit().count(), 200);
        for phase in PHASES {
            let (found, expected) = (
                median(hit().map(|step| step.phase(phase))),
                if phase == delayed { DELAY_NS } else { 0 },
            );
            assert!(
                found.abs_diff(expected) < DELAY_NS / 10,
                "{delayed} delayed, {phase} took {found} ns"
            );
        }
        assert!(
            median(hit().map(|step| step.causes.as_ref().unwrap()["unexplained"])) < DELAY_NS / 20
        );
        assert!(
            median(steps(own).skip(5).step_by(10).map(|step| step.phase(delayed))) < DELAY_NS / 10
        );
        // A proxy that is held up polls late on its other hop too, but no other phase may grow.
        let elsewhere = median(steps(other).skip(9).step_by(10).map(|step| step.phase(delayed)));
        assert!(elsewhere < DELAY_NS / 10, "{delayed} took {elsewhere} ns on the other hop");
    }
}
