//! NVIDIA's own transport over the mock: N transfers give N steps, whatever their shape.

use libtest_mimic::Trial;

use crate::support::driver::{NCCL_VERSIONS, traced, transport};
use crate::support::{Scratch, needs};

/// A name, NCCL's settings and the driver's flags.
pub const SHAPES: [(&str, &str, &str); 6] = [
    ("plain", "NCCL_IB_ADAPTIVE_ROUTING=0", "--sizes 8,64,0,512,20000"),
    ("adaptive_routing", "NCCL_IB_ADAPTIVE_ROUTING=1", "--sizes 100,0,20000"),
    (
        "rotating_queue_pairs",
        "NCCL_IB_QPS_PER_CONNECTION=3 NCCL_IB_SPLIT_DATA_ON_QPS=0",
        "--sizes 100,0,20000",
    ),
    (
        "split_queue_pairs",
        "NCCL_IB_QPS_PER_CONNECTION=3 NCCL_IB_SPLIT_DATA_ON_QPS=1",
        "--sizes 100,0,20000",
    ),
    ("grouped_receives", "", "--sizes 64,0,1000 --group 3"),
    ("flushed", "", "--sizes 64,0,20000 --flush"),
];

pub fn all() -> Vec<Trial> {
    let mut trials = Vec::new();
    for version in NCCL_VERSIONS {
        let mut add = |name: &str, needs, test: Box<dyn Fn() + Send>| {
            trials.push(needs::trial(format!("native::nccl::{name}_in_{version}"), needs, test));
        };
        add(
            "every_shape_by_tap",
            vec![needs::workloads],
            Box::new(move || every_shape(version, "tap")),
        );
        add(
            "every_shape_by_uprobe",
            vec![needs::workloads, needs::ebpf],
            Box::new(move || every_shape(version, "uprobe")),
        );
        add(
            "a_lone_receiver_is_told_its_sizes",
            vec![needs::workloads],
            Box::new(move || a_lone_receiver_is_told_its_sizes(version)),
        );
        add("each_end_alone", vec![needs::workloads], Box::new(move || each_end_alone(version)));
    }
    trials
}

fn every_shape(version: &str, probe: &str) {
    let scratch = Scratch::new();
    for (name, settings, flags) in SHAPES {
        for (channels, depth) in [(1, 1), (4, 4)] {
            let words = transport(
                version,
                &format!("{flags} --collectives 30 --channels {channels} --depth {depth}"),
            );
            let (report, sent) = traced(&scratch, &format!("--probe {probe}"), settings, &words);
            let case = format!("{name}, {channels} channels: {:?}", report.counts());
            assert_eq!((report.totals(), report.hops.len()), (sent, channels), "{case}");
            assert!(report.notices.is_empty(), "{case} {:?}", report.notices);
            for hop in &report.hops {
                assert_eq!(
                    (hop.basis.as_str(), hop.alpha_ns.phases.contains_key("flush")),
                    ("one-way", name == "flushed"),
                    "{case}"
                );
            }
        }
    }
}

/// One host's trace of a real job has one end of each connection.
fn each_end_alone(version: &str) {
    let scratch = Scratch::new();
    for (name, settings, flags) in SHAPES {
        for (hidden, basis) in [("mock_1", "sender-ack"), ("mock_0", "receiver-only")] {
            let words = transport(
                version,
                &format!("{flags} --collectives 30 --channels 2 --depth 4 --receiver-device 1"),
            );
            let (report, sent) =
                traced(&scratch, "", &format!("{settings} MOCK_HIDDEN={hidden}"), &words);
            let (steps, bytes) = sent.trim().split_once(' ').unwrap();
            // The completion of a grouped receive does not hold its size.
            let bytes = if (name, basis) == ("grouped_receives", "receiver-only") {
                0
            } else {
                bytes.parse().unwrap()
            };
            assert_eq!(
                report.counts(),
                [(basis, steps.parse::<u64>().unwrap() / 2, bytes / 2); 2],
                "{name}"
            );
        }
    }
}

/// 16,384 is a plausible size in either byte order.
fn a_lone_receiver_is_told_its_sizes(version: &str) {
    for settings in
        ["NCCL_IB_QPS_PER_CONNECTION=1", "NCCL_IB_QPS_PER_CONNECTION=3 NCCL_IB_SPLIT_DATA_ON_QPS=1"]
    {
        let words = transport(version, "--sizes 16384 --depth 4 --receiver-device 1 --plugin 4");
        let settings = format!("{settings} NCCL_IB_ADAPTIVE_ROUTING=1 MOCK_HIDDEN=mock_0");
        let (report, sent) = traced(&Scratch::new(), "", &settings, &words);
        assert_eq!(
            (report.totals(), report.hops[0].basis.as_str()),
            (sent, "receiver-only"),
            "{settings}"
        );
    }
}
