//! Steps that pass through no verbs provider: TCP as the kernel sees it, and libfabric.

use std::process::Stdio;

use serde_json::Value;

use crate::support::late_job::{Fault, How, LateJob, Program};
use crate::support::whole_job::{add_to, list, traffic, truth};
use crate::support::{Background, Scratch, needs, wait_for};

trials! {
    gloo_has_steps_on_tcp [ebpf, two_cpus, torchrun, late_jobs],
    retransmits_are_counted [ebpf, two_cpus, late_jobs],
    a_flood_of_sends_is_sampled [ebpf, two_cpus, late_jobs],
    nccl_without_the_tap_has_calls_and_steps [workloads, ebpf, two_cpus],
    nccl_without_a_profiler_has_its_bytes [workloads, ebpf, two_cpus],
    libfabrics_providers_have_every_step_once [late_jobs],
}

fn number(value: &Value, key: &str) -> u64 {
    value[key].as_u64().unwrap_or_else(|| panic!("no {key} in {value}"))
}

/// Each of the two ranks has sent `bytes` for each of its calls, and some headers.
#[track_caller]
pub fn assert_steps_on_tcp(report: &Value, bytes: Option<u64>) {
    let (hops, calls) = (list(report, "hops"), number(&report["ranks"][0], "calls"));
    let all = traffic(hops);
    assert!(
        all.len() == 2 && all.keys().all(|(from, to)| from != to),
        "{all:?} {}",
        report["capture"]
    );
    for ((_, sent), bytes) in all.values().zip([bytes; 2].into_iter().flatten()) {
        assert!(
            (0.9..1.1).contains(&(*sent as f64 / (calls * bytes) as f64)),
            "{calls} calls: {all:?}"
        );
    }
    for hop in hops {
        let alpha = &hop["alpha_ns"];
        let sum = |key: &str| {
            alpha[key].as_object().into_iter().flatten().filter_map(|it| it.1.as_u64()).sum::<u64>()
        };
        assert!(hop["basis"] == "one-way" && hop["sender"]["device"] == "tcp", "{hop}");
        assert_eq!(sum("phases"), sum("causes"), "{hop}");
    }
    let [timed, steps] =
        ["timed_steps", "steps"].map(|key| hops.iter().map(|hop| number(hop, key)).sum::<u64>());
    assert!(timed > steps / 2, "{timed} of {steps}");
}

fn gloo_has_steps_on_tcp() {
    let report = LateJob::start(Program::Ddp(25.0), 2).sample(1.5);
    assert_steps_on_tcp(&report, Some(4 * 4 * (256 * 256 + 256)));
}

fn retransmits_are_counted() {
    let job = LateJob::start(Program::OpenMpiOnTcp(3000), 2);
    let retransmits = |report: &Value| {
        list(report, "hops").iter().map(|hop| number(hop, "retransmits")).sum::<u64>()
    };
    let healthy = job.sample(1.0);
    assert_steps_on_tcp(&healthy, Some(8192));
    job.inflict(Fault { how: How::DropsPackets, victim: Some(1), every: 1, share: 0.0 }, 0.0);
    assert!(retransmits(&job.sample(3.0)) > retransmits(&healthy));
}

fn a_flood_of_sends_is_sampled() {
    let report = LateJob::start(Program::OpenMpiOnTcp(0), 2).sample(2.0);
    assert!(list(&report, "notices").iter().any(|notice| notice["kind"] == "sampled-calls"));
    assert!(list(&report, "hops").iter().all(|hop| hop["bytes_per_second"].is_null()));
}

fn nccl_without_the_tap_has_calls_and_steps() {
    let words = Program::Nccl("all-reduce --bytes 400000").words(2, &needs::allowed_cpus()[..2]);
    let report = LateJob::start_by(|scratch| scratch.program("env", ""), &words).sample(2.0);
    let calls = &report["calls"][0];
    assert!(
        calls["backend"] == "nccl" && calls["bytes"] == 400_000 && calls["timed"] == 0,
        "{calls}"
    );
    assert_eq!(traffic(list(&report, "hops")).len(), 2, "{}", report["hops"]);
    assert!(report["ranks"][0]["iteration_ns"].is_u64() && report["healthy"] != true, "{report}");
}

fn nccl_without_a_profiler_has_its_bytes() {
    let (scratch, words) = (Scratch::new(), "--stable --rounds 600 --bytes 400000 --compute 2ms");
    let truth = truth(&scratch.record(add_to(&mut scratch.tracer("--"), words)).1);
    let seen = traffic(list(&scratch.json(), "hops"));
    for (pair, (_, bytes)) in truth {
        // Its first calls come before the probes.
        assert!((0.5..1.01).contains(&(seen[&pair].1 as f64 / bytes as f64)), "{bytes}: {seen:?}");
    }
}

fn libfabrics_providers_have_every_step_once() {
    const ROUNDS: u64 = 500;
    for (provider, endpoint, size) in [
        ("tcp", "msg", 65536),
        ("tcp;ofi_rxm", "rdm -m tagged", 65536),
        ("sockets", "rdm", 65536),
        ("shm", "rdm", 65536),
        ("shm", "rdm", 64),
    ] {
        let (scratch, port) = (Scratch::new(), free_port());
        let words = format!("-p {provider} -e {endpoint} -S {size} -I {ROUNDS}");
        let mut server = scratch.program("fi_pingpong", &format!("{words} -B {port}"));
        let _server = Background::start(server.stdout(Stdio::null()));
        wait_for("the server", || is_listening(port).then_some(()));
        scratch.record(&mut scratch.tracer(&format!("-- fi_pingpong {words} -P {port} 127.0.0.1")));
        let report = scratch.json();
        let [hop] = list(&report, "hops") else { panic!("{words}: {}", report["hops"]) };
        // It ends with one small message.
        assert!((ROUNDS..=ROUNDS + 1).contains(&number(hop, "steps")), "{words}: {hop}");
        assert!(number(hop, "bytes") - ROUNDS * size < 64, "{words}: {hop}");
        assert!(size == 64 || number(hop, "timed_steps") >= ROUNDS, "{words}: {hop}");
        assert!(list(&report, "findings").iter().all(|it| it["cause"] != "late-rank"), "{report}");
    }
}

fn free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

fn is_listening(port: u16) -> bool {
    let all =
        procfs::net::tcp().unwrap().into_iter().chain(procfs::net::tcp6().unwrap_or_default());
    all.into_iter()
        .any(|it| it.local_address.port() == port && it.state == procfs::net::TcpState::Listen)
}
