//! Perfetto's format, through its published schema.

use std::collections::BTreeSet;
use std::fs;

use serde::Deserialize;
use serde_json::Value;

use super::{FAR_RANK, NCCL, RING, export, holding, list, number, on_host, read_with, reported};
use crate::support::Scratch;

trials! {
    steps_hold_their_phases_and_give_the_reports_figures [export_readers],
    overlapping_steps_nest_in_their_collectives [export_readers],
    a_finding_points_at_its_steps_and_the_cpu_shows_the_culprit [export_readers],
    a_range_cuts_several_hosts_alike [export_readers],
}

#[derive(Debug, Deserialize)]
pub struct Slice {
    track: u64,
    pub row: Vec<String>,
    pub category: String,
    pub name: String,
    start: u64,
    end: u64,
    parent: Option<usize>,
    pub arguments: Value,
    arrows_from: Vec<usize>,
}

#[track_caller]
pub fn drawn(scratch: &Scratch, words: &str) -> Vec<Slice> {
    export(scratch, &format!("{words} -o out.pftrace"));
    read_with(scratch, "timeline.py", &["out.pftrace"])
}

fn of<'a>(slices: &'a [Slice], category: &'a str) -> impl Iterator<Item = &'a Slice> {
    slices.iter().filter(move |slice| slice.category == category)
}

fn assert_matches_report(slices: &[Slice], report: &Value) {
    let mut phase_ns = vec![0; slices.len()];
    of(slices, "phase")
        .for_each(|phase| phase_ns[phase.parent.unwrap()] += phase.end - phase.start);
    for (slice, ns) in slices.iter().zip(phase_ns).filter(|(slice, _)| slice.category == "step") {
        assert_eq!(slice.arguments["alpha_ns"], ns, "{slice:?}");
    }
    for hop in list(&report["hops"]) {
        let is_own = |step: &Slice| step.arguments["hop"] == hop["id"];
        let timed =
            of(slices, "step").filter(|step| is_own(step) && step.arguments["timed"] == true);
        let mut alphas: Vec<_> = timed.map(|step| number(&step.arguments["alpha_ns"])).collect();
        alphas.sort_unstable();
        assert_eq!(hop["timed_steps"], alphas.len());
        for (key, percent) in [("p50", 50), ("p99", 99), ("max", 100)] {
            let exact = alphas[(alphas.len() * percent).div_ceil(100) - 1];
            assert!(
                (exact..=exact + exact / 100).contains(&number(&hop["alpha_ns"][key])),
                "{key}"
            );
        }
        for (name, total) in hop["alpha_ns"]["phases"].as_object().unwrap() {
            let phases = of(slices, "phase")
                .filter(|phase| phase.name == *name && is_own(&slices[phase.parent.unwrap()]));
            assert_eq!(phases.map(|phase| phase.end - phase.start).sum::<u64>(), number(total));
        }
    }
}

fn steps_hold_their_phases_and_give_the_reports_figures() {
    let scratch = holding(RING);
    let slices = drawn(&scratch, "job.trace");
    assert_matches_report(&slices, &scratch.json());
    for step in of(&slices, "step") {
        let sender = step.row[1].strip_prefix("rank ").unwrap();
        assert!(step.parent.is_none() && step.row[2].starts_with(&sender[..2]), "{step:?}");
    }
    let receives: Vec<_> = of(&slices, "call").filter(|call| call.name == "receive").collect();
    assert_eq!(receives.len(), 2400);
    for receive in receives {
        let post = &slices[receive.arrows_from[0]];
        assert!(post.name == "post" && post.row[1] != receive.row[1], "{post:?} {receive:?}");
        assert!([post, receive].iter().all(|call| call.row[2].starts_with("proxy rank")));
    }
    for category in ["job", "interrupt", "on-cpu"] {
        assert!(of(&slices, category).count() > 0, "{category}");
    }
}

fn overlapping_steps_nest_in_their_collectives() {
    let scratch = holding(NCCL);
    let (slices, report) = (drawn(&scratch, "job.trace"), reported(&scratch));
    assert_matches_report(&slices, &report);
    let lanes: BTreeSet<_> = of(&slices, "step").map(|step| step.track).collect();
    assert!(lanes.len() > list(&report["hops"]).len(), "no steps overlap");
    for step in of(&slices, "step") {
        let is_same = |listed: &&Value| {
            listed["start_ns"] == step.start && listed["hop"] == step.arguments["hop"]
        };
        let label = &list(&report["steps"]).iter().find(is_same).unwrap()["nccl"];
        let part = &slices[step.parent.unwrap()];
        assert!(part.name == "AllReduce" && part.arguments["sequence"] == label["sequence"]);
        assert!(of(&slices, "collective").any(|whole| {
            whole.arguments["sequence"] == label["sequence"]
                && (whole.start <= part.start && part.end <= whole.end)
        }));
    }
    let steps: u64 = of(&slices, "collective").map(|whole| number(&whole.arguments["steps"])).sum();
    assert_eq!(report["collectives"][0]["steps"], steps);
}

fn a_finding_points_at_its_steps_and_the_cpu_shows_the_culprit() {
    let scratch = holding(FAR_RANK);
    let (slices, report) = (drawn(&scratch, "job.trace"), scratch.json());
    let findings = list(&report["findings"]);
    assert_eq!(of(&slices, "finding").count(), findings.len());
    let contention = findings.iter().find(|found| found["cause"] == "cpu-contention").unwrap();
    assert!(!list(&contention["steps"]).is_empty());
    for named in list(&contention["steps"]) {
        let step = of(&slices, "step").find(|step| named["start_ns"] == step.start).unwrap();
        assert!(slices[step.arrows_from[0]].name.starts_with("cpu-contention on rank"));
        assert!(of(&slices, "other-task").any(|turn| {
            step.arguments["culprit"] == turn.name && turn.start < step.end && step.start < turn.end
        }));
    }
}

fn a_range_cuts_several_hosts_alike() {
    const LATER_NS: u64 = 20_000_000;
    let scratch = holding(FAR_RANK);
    fs::write(scratch.path("later.trace"), on_host(FAR_RANK, "node08", LATER_NS)).unwrap();
    let report = reported(&scratch);
    let starts: BTreeSet<_> =
        list(&report["steps"]).iter().map(|step| number(&step["start_ns"])).collect();
    let range = *starts.iter().nth(50).unwrap()..*starts.iter().nth(150).unwrap();
    let words = format!("later.trace job.trace --from {}ns --to {}ns", range.start, range.end);
    let slices = drawn(&scratch, &words);
    for (host, offset) in [("lab (job.trace)", 0), ("node08 (later.trace)", LATER_NS)] {
        let found = of(&slices, "step").filter(|step| step.row[0] == host).map(|step| step.start);
        let wanted = starts.iter().map(|start| start + offset).filter(|at| range.contains(at));
        let found: Vec<_> = found.collect();
        assert!(!found.is_empty() && wanted.eq(found), "{host}");
    }
    assert!(slices.iter().all(|slice| slice.start >= range.start));
    assert!(of(&slices, "job").all(|turn| turn.end <= range.end));
}
