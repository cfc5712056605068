//! The interval log, in Python's HdrHistogram.

use std::fs;

use serde_json::Value;

use super::{FAR_RANK, NCCL, RING, export, holding, list, number, on_host, read_with, reported};

trials! {
    each_tag_gives_its_hops_percentiles [export_readers],
    several_hosts_intervals_come_in_order_and_inside_the_range [export_readers],
}

fn each_tag_gives_its_hops_percentiles() {
    for trace in [RING, NCCL, FAR_RANK] {
        let scratch = holding(trace);
        export(&scratch, "job.trace -o out.hlog");
        let text = fs::read_to_string(scratch.path("out.hlog")).unwrap();
        let (log, report): (Value, _) =
            (read_with(&scratch, "intervals.py", &["out.hlog"]), scratch.json());
        assert_eq!(log["tags"].as_object().unwrap().len(), list(&report["hops"]).len());
        for hop in list(&report["hops"]) {
            let ending = format!(" is hop {} of job.trace", hop["id"].as_str().unwrap());
            let tag = text.lines().find_map(|line| line.strip_prefix("# ")?.strip_suffix(&ending));
            let found = &log["tags"][tag.unwrap()];
            assert_eq!(found["timed"], hop["timed_steps"]);
            for key in ["p50", "p99", "max"] {
                let bucket = number(&found[key][0])..=number(&found[key][1]);
                assert!(bucket.contains(&number(&hop["alpha_ns"][key])), "{key}: {found} {hop}");
            }
        }
    }
}

fn several_hosts_intervals_come_in_order_and_inside_the_range() {
    const LATER_NS: u64 = 1_000_000_000;
    let scratch = holding(FAR_RANK);
    fs::write(scratch.path("later.trace"), on_host(FAR_RANK, "node08", LATER_NS)).unwrap();
    let report = reported(&scratch);
    let steps = list(&report["steps"]);
    let from = number(&steps[100]["start_ns"]);
    let range = from..from + LATER_NS;
    let words = format!("later.trace job.trace -o out.hlog --from {from}ns --to {}ns", range.end);
    export(&scratch, &words);
    let log: Value = read_with(&scratch, "intervals.py", &["out.hlog"]);
    for (host, offset) in [("lab", 0), ("node08", LATER_NS)] {
        let inside = |step: &&Value| range.contains(&(number(&step["start_ns"]) + offset));
        let count = |ends| number(&log["tags"][format!("{host}/{ends}/one-way")]["timed"]);
        assert_eq!(count("0>1") + count("1>0"), steps.iter().filter(inside).count() as u64);
    }
    let started_ms = number(&report["capture"]["started_unix_ns"]) as f64 / 1e6;
    let edges = |side: usize| -> Vec<f64> {
        let intervals = list(&log["intervals_unix_ms"]).iter();
        intervals.map(|interval| interval[side].as_f64().unwrap() - started_ms).collect()
    };
    let (starts, ends) = (edges(0), edges(1));
    assert!(starts.is_sorted(), "{starts:?}");
    assert!((starts[0] - range.start as f64 / 1e6).abs() < 2.0, "{starts:?}");
    assert!((ends.last().unwrap() - range.end as f64 / 1e6).abs() < 2.0, "{ends:?}");
}
