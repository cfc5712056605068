//! Programs that commprobe did not write, on Soft-RoCE.

use std::sync::atomic::{AtomicU16, Ordering};

use libtest_mimic::Trial;

use crate::support::needs::{self, WITNESS, built};
use crate::support::{Report, Scratch, commprobe};

const PROBES: [&str; 2] = ["uprobe", "tap"];

/// A program that runs as a server and its client, and each hop that they should show.
struct Pair {
    name: &'static str,
    command: &'static str,
    hops: &'static [(&'static str, u64, u64)],
}

const PING_PONG: &[(&str, u64, u64)] = &[("one-way", 40, 40 * 1000); 2];
const PAIRS: [Pair; 7] = [
    Pair { name: "pingpong", command: "ibv_rc_pingpong -g 1 -n 40 -s 1000", hops: PING_PONG },
    Pair {
        name: "pingpong_new_api",
        command: "ibv_rc_pingpong -g 1 -n 40 -s 1000 -N",
        hops: PING_PONG,
    },
    Pair {
        name: "pingpong_events",
        command: "ibv_rc_pingpong -g 1 -n 40 -s 1000 -e",
        hops: PING_PONG,
    },
    Pair {
        name: "ib_write_lat",
        command: "ib_write_lat -x 1 -F -n 40 -s 64",
        hops: &[("sender-ack", 40, 40 * 64); 2],
    },
    Pair { name: "ib_send_lat", command: "ib_send_lat -x 1 -F -n 40 -s 1000", hops: PING_PONG },
    Pair {
        name: "ib_write_bw",
        command: "ib_write_bw -x 1 -F -n 300 -s 4096",
        hops: &[("sender-ack", 300, 300 * 4096)],
    },
    Pair {
        name: "ib_write_bw_chains",
        command: "ib_write_bw -x 1 -F -n 320 -s 64 -l 32 -q 2",
        hops: &[("sender-ack", 320, 320 * 64); 2],
    },
];

pub fn all() -> Vec<Trial> {
    let mut trials = Vec::new();
    for probe in PROBES {
        let mut add = |name: &str, test: Box<dyn Fn() + Send>| {
            trials.push(needs::trial(
                format!("lab::verbs::{name}_by_{probe}"),
                vec![needs::lab],
                test,
            ));
        };
        for pair in PAIRS {
            add(pair.name, Box::new(move || both_ends_are_counted_exactly(&pair, probe)));
        }
        for api in ["classic", "extended"] {
            add(
                &format!("witness_{api}"),
                Box::new(move || the_witness_is_counted_exactly(api, probe)),
            );
        }
    }
    for probe in ["auto", "uprobe"] {
        let name = format!("lab::verbs::built_in_ring_by_{probe}");
        trials
            .push(needs::trial(name, vec![needs::lab], move || the_ring_is_counted_exactly(probe)));
    }
    trials
}

/// A shell script that starts `command` as a server, and then as its client.
pub fn server_and_client(command: &str) -> String {
    static PORT: AtomicU16 = AtomicU16::new(20_000);
    let port = PORT.fetch_add(1, Ordering::Relaxed);
    format!(
        "RANK=0 {command} -p {port} & server=$!
         until grep -q ':{port:04X} .* 0A ' /proc/net/tcp /proc/net/tcp6; do sleep 0.2; done
         RANK=1 {command} -p {port} 127.0.0.1 && wait $server"
    )
}

#[track_caller]
fn assert_complete(report: &Report) {
    report.assert_whole();
    assert!(report.notices.is_empty(), "{:?}", report.notices);
    assert!(
        report.capture.sources.iter().all(|source| source.state != "failed"),
        "{:?}",
        report.capture
    );
    for hop in &report.hops {
        for end in [&hop.sender, &hop.receiver] {
            assert!(end.pid.is_some() && end.device.as_deref() == Some("rxe0"), "{hop:?}");
        }
        assert!(hop.alpha_ns.causes.is_some(), "{hop:?}");
    }
    assert!(report.hops.iter().any(|hop| hop.timed_steps > 0));
}

fn both_ends_are_counted_exactly(pair: &Pair, probe: &str) {
    let scratch = Scratch::new();
    let mut tracer = scratch.tracer(&format!("--probe {probe} -- sh -c"));
    let (report, _) = scratch.record(tracer.arg(server_and_client(pair.command)));
    assert_complete(&report);
    assert_eq!(report.counts(), pair.hops);
    for hop in &report.hops {
        let ends = [&hop.from, &hop.to].map(|name| name.as_deref().unwrap());
        assert!(matches!(ends, ["0", "1"] | ["1", "0"]), "{ends:?}");
    }
}

fn the_witness_is_counted_exactly(api: &str, probe: &str) {
    let scratch = Scratch::new();
    let (report, sent) =
        scratch.record(scratch.tracer(&format!("--probe {probe} --")).arg(built(WITNESS)).arg(api));
    assert_complete(&report);
    assert_eq!(report.totals(), sent);
    let one_way = report.hops.iter().find(|hop| hop.basis == "one-way").unwrap();
    assert_eq!(one_way.timed_steps, if api == "classic" { 20 } else { 60 });
}

fn the_ring_is_counted_exactly(probe: &str) {
    let scratch = Scratch::new();
    let mut tracer = scratch.tracer(&format!("--probe {probe} --"));
    tracer
        .arg(commprobe())
        .args("bench all-reduce --transport verbs --ranks 3 -w 0 -n 10 -b 3K".split(' '));
    let (report, _) = scratch.record(&mut tracer);
    // No job is stopped for its uprobes, so a rank can connect before them. The report must then say so.
    if probe == "uprobe" && report.capture.unrecorded == ["first-steps"] {
        eprint!("a rank connected before its probes ");
        let counts = report.counts();
        let is_a_part = |(_, steps, bytes): &(_, u64, u64)| *steps <= 40 && *bytes == steps * 1024;
        return assert!(!counts.is_empty() && counts.iter().all(is_a_part), "{counts:?}");
    }
    assert_complete(&report);
    assert_eq!(report.counts(), [("one-way", 40, 40 * 1024); 3]);
    let ends: Vec<_> = report
        .hops
        .iter()
        .map(|hop| [&hop.from, &hop.to].map(|end| end.as_deref().unwrap()))
        .collect();
    assert_eq!(ends, [["0", "1"], ["1", "2"], ["2", "0"]]);
    assert_eq!(report.hops[0].alpha_ns.phases.contains_key("handoff"), probe == "auto");
}
