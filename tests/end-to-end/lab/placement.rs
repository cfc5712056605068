//! Local and remote calls and memory. Soft-RoCE's NIC is on node 0, with CPUs 0 and 1.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use serde_json::{Value, json};

use super::verbs::server_and_client;
use crate::support::{Background, Scratch, pin, wait_for};

trials! {
    a_far_proxy_has_only_remote_posts_by_tap [lab],
    a_far_proxy_has_only_remote_posts_by_uprobe [lab],
    buffers_bound_to_the_far_node_are_found [lab],
    far_buffers_are_found_without_privileges [lab],
    a_late_attach_finds_buffers_and_compares_local_with_remote [lab],
}

const PING_PONG: &str = "ibv_rc_pingpong -g 1 -s 20000";

/// A script that runs both ends, each on the CPU and with memory on the node of its rank.
fn placed(scratch: &Scratch, cpus: [u32; 2], nodes: [u32; 2], flags: &str) -> String {
    fs::copy(std::env::current_exe().unwrap(), scratch.path("workload")).unwrap();
    let cases = [0, 1]
        .map(|rank| format!("{rank}) set -- {} taskset -c {} \"$@\";;", nodes[rank], cpus[rank]));
    let script =
        format!("case $RANK in {} esac; WORKLOAD=bind exec ./workload \"$@\"", cases.join(" "));
    fs::write(scratch.path("placed"), script).unwrap();
    server_and_client(&format!("sh placed {PING_PONG} {flags}"))
}

fn proxies(report: &Value) -> [&Value; 2] {
    let threads = report["threads"].as_array().unwrap();
    [0, 1]
        .map(|rank| threads.iter().find(|it| it["role"] == "proxy" && it["rank"] == rank).unwrap())
}

fn remote_shares(calls: &Value) -> [f64; 3] {
    ["nic", "queue", "buffers"].map(|to| {
        let number = |key| calls[to][key].as_f64().unwrap_or_else(|| panic!("{to} in {calls}"));
        number("remote") / number("of")
    })
}

fn a_far_proxy_has_only_remote_posts(probe: &str) {
    let scratch = Scratch::new();
    let mut tracer = scratch.tracer(&format!("--probe {probe} -- sh -c"));
    scratch.record(tracer.arg(placed(&scratch, [0, 2], [0, 1], "-n 40")));
    let (report, text) = (scratch.json(), scratch.text());
    let [near, far] = proxies(&report);
    assert_eq!([&near["posts"], &near["remote_posts"]], [40, 0], "{near}");
    assert_eq!([&far["posts"], &far["remote_posts"]], [40, 40], "{far}");
    for calls in ["doorbells", "polls"] {
        assert_eq!(remote_shares(&near["locality"][calls]), [0.0; 3]);
        assert_eq!(remote_shares(&far["locality"][calls]), [1.0, 0.0, 0.0]);
    }
    assert_eq!(far["allowed_cpus"].as_array().unwrap().last().unwrap()["cpus"], "2");
    let sender = &report["hops"][1]["placement"]["sender"];
    assert!(sender["nic"]["numa_node"] == 0 && sender["queue_pair_node"] == 1, "{sender}");
    assert!(text.contains("placement: 50 % of doorbells"), "{text}");

    let ports = &report["placement"]["nic_counters"];
    let sent = ports[0]["changed"].as_array().unwrap().iter().find(|it| it["name"] == "sent_pkts");
    let [before, after] = ["before", "after"].map(|key| sent.unwrap()[key].as_u64().unwrap());
    assert!(ports[0]["device"] == "rxe0" && after - before >= 80, "{ports}");
}

fn a_far_proxy_has_only_remote_posts_by_tap() {
    a_far_proxy_has_only_remote_posts("tap");
}

fn a_far_proxy_has_only_remote_posts_by_uprobe() {
    a_far_proxy_has_only_remote_posts("uprobe");
}

/// Rank 0's buffer is beside the NIC, and rank 1's is not.
#[track_caller]
fn assert_far_buffer_is_found(report: &Value) {
    for (rank, remote_bytes) in [(0, 0), (1, 20_000)] {
        let expected = json!({
            "regions": 1,
            "bytes": 20_000,
            "bytes_by_node": { rank.to_string(): 20_000 },
            "remote_bytes": remote_bytes,
            "estimated": false,
        });
        assert_eq!(
            report["placement"]["processes"][rank]["buffers"], expected,
            "{}",
            report["placement"]
        );
    }
}

fn buffers_bound_to_the_far_node_are_found() {
    let scratch = Scratch::new();
    let script = placed(&scratch, [0, 1], [0, 1], "-n 40");
    scratch.record(scratch.tracer("-- sh -c").arg(script));
    let (report, text) = (scratch.json(), scratch.text());
    assert_far_buffer_is_found(&report);
    assert_eq!(remote_shares(&proxies(&report)[1]["locality"]["posts"]), [0.0, 1.0, 1.0]);
    let registered = &report["placement"]["activity"]["registrations"];
    assert_eq!([&registered["count"], &registered["bytes"], &registered["failed"]], [2, 40_000, 0]);
    assert!(registered["max_ns"].as_u64() > Some(0), "{registered}");
    assert!(
        text.contains("20.0 kB on node 1") && text.contains("Memory registration: 2 calls"),
        "{text}"
    );
}

fn far_buffers_are_found_without_privileges() {
    let scratch = Scratch::new();
    let mut tracer =
        scratch.unprivileged(&format!("trace collective -o {} -- sh -c", Scratch::TRACE));
    scratch.record(tracer.arg(placed(&scratch, [0, 2], [0, 1], "-n 400")));
    let report = scratch.json();
    assert_far_buffer_is_found(&report);
    assert!(report["placement"]["activity"]["registrations"].is_null());
    let far = proxies(&report)[1];
    let allowed = far["allowed_cpus"].as_array().unwrap().last().unwrap();
    assert!(
        far["remote_posts"] == 400 && allowed["cpus"] == "2" && allowed["exact"] == false,
        "{far}"
    );
}

fn one_way_hops(report: &Value) -> impl Iterator<Item = &Value> {
    report["hops"].as_array().unwrap().iter().filter(|hop| hop["basis"] == "one-way")
}

fn a_late_attach_finds_buffers_and_compares_local_with_remote() {
    let scratch = Scratch::new();
    let script = placed(&scratch, [0, 1], [0, 1], "-n 100000000");
    let job = Background::start(scratch.program("sh", "-c").arg(script));
    let connected = || {
        let listing = scratch.program("rdma", "resource show qp").output().unwrap().stdout;
        String::from_utf8(listing).unwrap().matches("type RC state RTS").count()
    };
    wait_for("both ends to connect", || (connected() == 2).then_some(()));
    let tracer = scratch.attach(&format!("-p {} -d 120 --budget 100%", job.pid()));
    wait_for("both ends to be probed", || {
        sleep(Duration::from_secs(1));
        let report = scratch.json();
        (one_way_hops(&report).filter(|hop| hop["timed_steps"].as_u64() > Some(0)).count() == 2)
            .then_some(())
    });
    pin(job.descendant("ibv_rc_pingpong"), 2);
    sleep(Duration::from_secs(2));
    assert_eq!(tracer.interrupt(), Some(0));
    drop(job);
    wait_for("the queue pairs to go", || (connected() == 0).then_some(()));

    let report = scratch.json();
    assert_far_buffer_is_found(&report);
    assert_eq!(report["placement"]["cross_node_migrations"], 1);
    let sides = one_way_hops(&report).flat_map(|hop| {
        ["local_alpha_ns", "remote_alpha_ns"].map(|side| hop["placement"][side]["steps"].as_u64())
    });
    assert_eq!(sides.filter(|steps| *steps > Some(0)).count(), 4, "{}", scratch.text());
}
