//! Small made-up inputs in the shapes that people post, each with its right answer. The answers are model-labelled.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::support::doctor::Examination;
use crate::support::{Scratch, succeeded};

trials! {
    each_log_gives_its_finding,
    each_log_gives_its_facts,
    dumps_are_compared_in_a_folder_with_other_files,
    each_topology_is_read,
    each_benchmark_is_fitted,
}

fn case(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/cases").join(name)
}

fn examined(name: &str) -> Examination {
    Examination::of(Scratch::new().command("doctor --log").arg(case(name)))
}

fn json_of(words: &str, name: &str) -> Value {
    serde_json::from_str(&succeeded(
        Scratch::new().command(words).arg(case(name)).output().unwrap(),
    ))
    .unwrap()
}

/// A file, all its findings, and what the first one's evidence and fix say.
#[rustfmt::skip]
const LOGS: [(&str, &str, &[&str]); 29] = [
    ("completion-12.log", "completion-error critical", &["on gpu-a1", "10.20.0.12", "retries ran out", "GID index"]),
    ("completion-4.log", "completion-error critical", &["on gpu-a2", "LOC_PROT_ERR", "ACS"]),
    ("shm-full.log", "shm-full critical", &["--shm-size", "emptyDir"]),
    ("wrong-interface.log", "connect-failed critical", &["on gpu-a2", "172.17.0.1, which gpu-a1 took from docker0", "NCCL_SOCKET_IFNAME"]),
    ("modify-qp.log", "connect-failed critical", &["queue pair", "GID index"]),
    ("duplicate-gpu.log", "duplicate-gpu critical", &["rank 0, rank 1", "LOCAL_RANK"]),
    ("mnnvl-imex.log", "network-setup critical", &["IMEX"]),
    ("size-mismatch.log", "call-mismatch critical", &["Rank 0 on gpu-a1 and 10.20.0.12", "size"]),
    ("other-fatal-warn.log", "network-setup critical", &["on gpu-a1", "network AWS Libfabric not found"]),
    ("abort-line-ghost-gpu.log", "", &[]),
    ("socket-no-libibverbs.log", "no-gdr warning", &["libibverbs could not be opened", "install"]),
    ("socket-before-channels.log", "no-gdr warning", &["TCP", "no RDMA device"]),
    ("gdr-disabled-line.log", "no-gdr warning", &["off for every NIC"]),
    ("mixed-versions.log", "host-mismatch warning", &["gpu-a2: it runs NCCL 2.23.4, against 2.26.2 on gpu-a1"]),
    ("mixed-networks.log", "host-mismatch critical", &["gpu-a2: NCCL chose the network Socket, against IB on gpu-a1"]),
    ("ray-repeated.log", "no-gdr warning", &["TCP"]),
    ("rccl-channel-suffix.log", "no-gdr warning", &["GDRDMA"]),
    ("json-fields-after.jsonl", "no-gdr warning", &["TCP"]),
    ("port-error-new-wording.log", "port-down warning", &["mlx5_1 on gpu-a2"]),
    ("rccl-host-warnings.log", "iommu-translation warning", &["gpu-a1: ", "iommu=pt"]),
    ("redacted-host.log", "no-gdr warning", &["TCP"]),
    ("no-prefix.log", "no-gdr warning", &["TCP"]),
    ("torch-last-error.log", "duplicate-gpu critical", &["rank 1: "]),
    ("torch-watchdog.log", "stalled-rank critical", &["rank 2: it never entered collective 812"]),
    ("ras-report.txt", "stalled-rank warning", &["rank 6 on 10.20.0.12: it is 1 all-reduce behind"]),
    ("ras-report.json", "stalled-rank warning", &["rank 1 on 127.0.0.1: it is 1 all-reduce behind"]),
    ("dumps", "stalled-rank critical", &["rank 1: it never entered collective 12"]),
    ("torn-host-name.log", "", &[]),
    ("plugin-nics.log", "", &[]),
];

fn each_log_gives_its_finding() {
    for (name, summary, phrases) in LOGS {
        let examination = examined(name);
        let said = examination.findings().first().map(Value::to_string).unwrap_or_default();
        let code = if summary.ends_with("critical") { 3 } else { 0 };
        assert_eq!((&*examination.summary(), examination.code), (summary, Some(code)), "{name}");
        assert!(
            phrases.iter().all(|it| said.contains(it)) && !said.contains("IB_DISABLE"),
            "{name}: {said}"
        );
    }
}

fn each_log_gives_its_facts() {
    let log = |name| examined(name).json["log"].take();
    for name in ["ray-repeated.log", "json-fields-after.jsonl", "no-prefix.log"] {
        assert_eq!(
            json!([log(name)["networks"], log(name)["lines"]["torn"]]),
            json!([["Socket"], 0]),
            "{name}"
        );
    }
    assert_eq!(log("rccl-channel-suffix.log")["lines"]["torn"], 0);
    assert_eq!(log("rccl-host-warnings.log")["versions"], json!(["2.20.5+hip6.2"]));
    for name in ["abort-line-ghost-gpu.log", "torn-host-name.log", "plugin-nics.log"] {
        let log = log(name);
        let hosts = log["hosts"].as_array().unwrap().iter();
        let nics = hosts
            .map(|host| host["gpus"].as_array().unwrap().iter().map(|gpu| &gpu["nics"]).collect());
        let each = [["mlx5_0"], ["mlx5_1"]];
        assert_eq!(
            json!([log["processes"], nics.collect::<Vec<Vec<_>>>()]),
            json!([4, [each, each]]),
            "{name}"
        );
    }
}

fn dumps_are_compared_in_a_folder_with_other_files() {
    let scratch = Scratch::new();
    let first_of = |changed: fn(usize, String) -> Option<String>| {
        for rank in 0..3 {
            let (dump, path) = (
                fs::read_to_string(case("dumps/trace_0")).unwrap(),
                scratch.path(&format!("job7_rank{rank}.json")),
            );
            let _ = fs::remove_file(&path);
            changed(rank, dump).into_iter().for_each(|dump| fs::write(&path, dump).unwrap());
        }
        fs::write(scratch.path("core"), [0; 999]).unwrap();
        let examination = Examination::of(&mut scratch.command("doctor --log ."));
        assert_eq!(examination.json["log"]["skipped_files"], json!(["./core"]));
        json!([examination.findings()[0]["cause"], examination.findings()[0]["rank"]])
    };
    assert_eq!(first_of(|_, dump| Some(dump)), json!(["stalled-rank", null]));
    assert_eq!(first_of(|rank, dump| (rank != 2).then_some(dump)), json!(["stalled-rank", 2]));
    let larger =
        |rank, dump: String| Some(if rank == 1 { dump.replace("[[64]]", "[[65]]") } else { dump });
    assert_eq!(first_of(larger), json!(["call-mismatch", 1]));
}

fn each_topology_is_read() {
    for (name, nics, nodes, cpus) in [
        ("blank-affinity.txt", 2, json!([null, null]), Value::Null),
        ("grace-numa-list.txt", 2, json!([0, 0, 1, 1]), json!("0-71")),
        ("cut-cpu-list.txt", 1, json!([0, 0]), Value::Null),
        ("fused-cells.txt", 3, json!([0, 0]), json!("0-31")),
        ("matrix-in-json.json", 1, json!([0, 0]), json!("0-31")),
        ("mnnvl-dump.xml", 0, json!([0]), json!("0-71")),
    ] {
        let host = json_of("topo --json --from", name)["topology"].take();
        let own_nodes =
            Vec::from_iter(host["gpus"].as_array().unwrap().iter().map(|gpu| &gpu["numa_node"]));
        let seen =
            json!([host["nics"].as_array().unwrap().len(), own_nodes, host["gpus"][0]["cpus"]]);
        assert_eq!(seen, json!([nics, nodes, cpus]), "{name}");
    }
    let shown = |name| Scratch::new().command("topo --from").arg(case(name)).output().unwrap();
    assert!(succeeded(shown("mnnvl-dump.xml")).contains("the first of the file's 2 hosts"));
    assert!(
        String::from_utf8_lossy(&shown("second-host-ignored.txt").stderr)
            .contains("line 10: a matrix of another host")
    );
}

fn each_benchmark_is_fitted() {
    #[rustfmt::skip]
    let all: [(&str, &[(&str, f64)]); 7] = [
        ("per-iteration-columns.txt", &[("points", 11.0), ("beta_gb_s", 22.0)]),
        ("nccl-tests-json.json", &[("ranks", 4.0), ("points", 11.0), ("latency_us", 20.0), ("alpha_us", 3.33), ("beta_gb_s", 22.0)]),
        ("cputime-column.txt", &[("beta_gb_s", 22.0)]),
        ("rank-tag-inside-rows.txt", &[("points", 11.0), ("beta_gb_s", 22.0)]),
        ("hung-run-then-rerun.txt", &[("ranks", 2.0), ("hosts", 2.0), ("alpha_us", 10.0)]),
        ("osu.txt", &[("latency_us", 1.8), ("beta_gb_s", 24.0)]),
        ("perftest-json.json", &[("beta_gb_s", 24.4)]),
    ];
    for (name, figures) in all {
        let fit = json_of("model fit --json", name)["fits"][0].take();
        let is_near = |(key, value): &(&str, f64)| {
            fit[key].as_f64().is_some_and(|own| (own / value - 1.0).abs() < 0.01)
        };
        assert!(figures.iter().all(is_near) && fit["failure"].is_null(), "{name}: {fit}");
    }
    let flat = json_of("model fit --json --ranks 512", "flat-last-segment.txt");
    assert!(
        flat["beta_gb_s"].is_null() && flat["notes"].to_string().contains("at least 23."),
        "{flat}"
    );
}
