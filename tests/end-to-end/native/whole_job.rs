//! Whole jobs of real NCCL, on sockets and on the in-memory verbs library.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::support::whole_job::{SHAPES, Traced, add_to, list, traffic, truth};
use crate::support::{Scratch, driver, succeeded};

trials! {
    every_shape_is_exact_on_sockets [workloads],
    every_shape_is_exact_on_verbs [workloads],
    an_attach_gives_the_hops_of_a_launch [workloads],
    a_tracer_for_each_rank_gives_the_same_traffic [workloads],
    pxn_hops_are_between_the_ranks_whose_data_it_is [workloads],
    a_hop_to_an_untraced_peer_never_mixes_two_numberings [workloads],
    each_proxy_of_one_process_has_its_rank [workloads],
    sockets_have_no_flush_and_no_queue_pairs [workloads],
    waiting_for_a_late_receiver_is_no_latency [workloads],
    a_graph_from_before_an_attach_is_said_to_be_hidden [workloads],
    an_nccl_without_a_profiler_is_counted_by_its_verbs [workloads],
    the_plugin_works_in_every_version_that_this_nccl_loads [workloads],
    the_users_plugin_of_any_version_sees_what_it_would_have_seen_alone [workloads],
    the_users_plugins_are_found_in_nccl_conf_and_in_lists [workloads],
}

/// Debian's NCCL speaks these.
const VERSIONS: std::ops::RangeInclusive<u32> = 1..=6;

/// Some releases tell no profiler of a broadcast, and on sockets nothing else shows one.
fn hides_broadcasts(job: &Traced) -> bool {
    job.notice("hidden-collectives").is_some_and(|text| text.contains("NCCL_ALLGATHERV_ENABLE=0"))
}

fn every_shape_is_exact_on_sockets() {
    for shape in SHAPES {
        let words = format!("{shape} --rounds 20");
        let mut job = Traced::launched(&Scratch::new(), "", &words);
        if hides_broadcasts(&job) {
            assert!(
                shape.starts_with("broadcast")
                    && job.notice("hidden-collectives").unwrap().contains("60 broadcasts")
            );
            job = Traced::launched(&Scratch::new(), "NCCL_ALLGATHERV_ENABLE=0", &words);
        }
        job.assert_exact(shape);
        assert_eq!(job.report["notices"], json!([]), "{shape}");
    }
}

fn every_shape_is_exact_on_verbs() {
    for shape in SHAPES {
        Traced::launched(&Scratch::new(), "", &format!("{shape} --net mock --rounds 20"))
            .assert_exact(shape);
    }
}

fn an_attach_gives_the_hops_of_a_launch() {
    for words in [
        "--ranks 3",
        "all-to-all --ranks 3",
        "--ranks 4 --split",
        "--net mock --ranks 3",
        "--net mock all-to-all",
    ] {
        let words = format!("{words} --rounds 200");
        let hops = |job: &Traced| {
            let place =
                |hop: &Value| ["from", "to", "basis", "channel"].map(|key| hop[key].to_string());
            // The barrier, which a dormant plugin misses, may have connections of its own.
            let busy = job
                .hops()
                .iter()
                .filter(|hop| hop["bytes"].as_u64() > Some(64) || hop["basis"] != "one-way");
            Vec::from_iter(busy.map(place))
        };
        let attached = Traced::attached(&Scratch::new(), &words);
        assert_eq!(
            hops(&attached),
            hops(&Traced::launched(&Scratch::new(), "", &words)),
            "{words}"
        );
        attached.assert_exact_but_for_the_barrier(&words);
    }
}

fn a_tracer_for_each_rank_gives_the_same_traffic() {
    for words in
        ["--ranks 3", "all-to-all --ranks 3", "--ranks 4 --split", "all-to-all --ranks 4 --net pxn"]
    {
        let job = Traced::rank_by_rank(&Scratch::new(), "", &format!("{words} --rounds 20"));
        job.assert_exact_at_both_ends(words);
        for link in list(&job.report["cluster"], "links") {
            assert!(link["paired"] == link["sent"] && link["arrived_before_sent"] == 0, "{link}");
        }
    }
}

fn pxn_hops_are_between_the_ranks_whose_data_it_is() {
    let job = Traced::launched(&Scratch::new(), "", "all-to-all --ranks 4 --net pxn --rounds 20");
    job.assert_exact("PXN");
    let carriers =
        job.hops().iter().filter(|hop| hop["from"] == "0").map(|hop| hop["sender"]["pid"].as_u64());
    assert_eq!(BTreeSet::from_iter(carriers).len(), 2, "rank 0 sends through both proxies");
}

fn a_hop_to_an_untraced_peer_never_mixes_two_numberings() {
    let scratch = Scratch::new();
    Traced::rank_by_rank(&scratch, "", "--ranks 4 --split --rounds 20");
    let alone = crate::support::cluster::Merged::of(&scratch, "run/2.trace").0;
    let sent = list(&alone, "hops").iter().filter(|hop| hop["basis"] == "sender-ack");
    let names = BTreeSet::from_iter(sent.map(|hop| {
        let to = hop["to"].as_str().unwrap();
        let suffix = to.split_once('@').map(|(_, suffix)| suffix);
        assert!(
            suffix.is_none_or(|suffix| hop["communicator"].as_str().unwrap().ends_with(suffix))
        );
        (hop["from"].as_str().unwrap(), to.split_inclusive('@').next().unwrap())
    }));
    // Among the even ranks in reverse, rank 2 is number 0, and its peer number 1.
    assert_eq!(names, [("2", "3"), ("2", "1@")].into());
}

fn each_proxy_of_one_process_has_its_rank() {
    // A launcher's number is then the process's.
    let job = Traced::launched(&Scratch::new(), "RANK=7", "--threads --ranks 3 --rounds 20");
    job.assert_exact("threads");
    let ranked = list(&job.report, "threads").iter().filter(|thread| !thread["rank"].is_null());
    let ranked = Vec::from_iter(ranked.map(|thread| json!([thread["role"], thread["rank"]])));
    assert_eq!(ranked, [0, 1, 2].map(|rank| json!(["proxy", rank])));
}

fn sockets_have_no_flush_and_no_queue_pairs() {
    for hop in Traced::launched(&Scratch::new(), "", "--rounds 20").hops() {
        let phases = hop["alpha_ns"]["phases"].as_object().unwrap();
        assert_eq!(Vec::from_iter(phases.keys()), ["doorbell", "flight"]);
        assert!(
            ["sender", "receiver"].iter().all(|end| hop[end]["queue_pairs"] == json!([])),
            "{hop}"
        );
    }
}

fn waiting_for_a_late_receiver_is_no_latency() {
    for lateness in ["--rounds 20 --late-by 50ms", "--rounds 200 --late-by 1s --late-in 0"] {
        let job = Traced::launched(&Scratch::new(), "", &format!("--late 1 {lateness}"));
        job.assert_exact(lateness);
        for hop in job.hops() {
            let usual = hop["alpha_ns"]["p50"].as_u64().unwrap();
            assert!((1000..10_000_000).contains(&usual), "{hop}");
            assert!(hop["alpha_ns"]["total"].as_u64() < Some(500_000_000), "{hop}");
        }
        let findings = list(&job.report, "findings");
        assert!(findings.iter().all(|finding| finding["cause"] != "slow-link"), "{findings:?}");
    }
}

fn a_graph_from_before_an_attach_is_said_to_be_hidden() {
    let job = Traced::attached(&Scratch::new(), "--graph --rounds 50");
    assert!(job.notice("hidden-collectives").unwrap().contains("CUDA graph"));
    assert_eq!(job.notice("no-network-hop"), None);
}

fn an_nccl_without_a_profiler_is_counted_by_its_verbs() {
    let sum = |all: &mut dyn Iterator<Item = (u64, u64)>| {
        all.fold((0, 0), |sum, one| (sum.0 + one.0, sum.1 + one.1))
    };
    for probe in ["tap", "uprobe --budget 100%"]
        .iter()
        .take(1 + usize::from(crate::support::needs::ebpf().is_ok()))
    {
        let scratch = Scratch::new();
        let mut tracer = scratch.tracer(&format!("--probe {probe} --"));
        // The tracer looks for providers before the job starts.
        tracer
            .env("LD_LIBRARY_PATH", driver::file("mock"))
            .env("SYSFS_PATH", driver::file("mock/sys"));
        let (_, printed) = scratch.record(add_to(&mut tracer, "--stable --net mock --rounds 20"));
        let report = scratch.json();
        let seen = sum(&mut traffic(list(&report, "hops")).into_values());
        assert_eq!(
            (seen, &report["collectives"]),
            (sum(&mut truth(&printed).into_values()), &json!([])),
            "{probe}"
        );
    }
}

fn profiler(version: u32) -> String {
    driver::file(&format!("profilers/libnccl-profiler-v{version}.so")).display().to_string()
}

fn the_plugin_works_in_every_version_that_this_nccl_loads() {
    for (version, operation) in
        VERSIONS.flat_map(|version| [(version, "all-reduce"), (version, "all-to-all")])
    {
        let scratch = Scratch::new();
        let script =
            r#"MOCK_PROFILER_RELAY=$NCCL_PROFILER_PLUGIN NCCL_PROFILER_PLUGIN=$0 exec "$@""#;
        let mut tracer = scratch.tracer("-- sh -c");
        add_to(tracer.args([script, &profiler(version)]), &format!("{operation} --rounds 10"));
        let truth = truth(&scratch.record(&mut tracer).1);
        let job = Traced { report: scratch.json(), truth };
        let functions =
            list(&job.report, "collectives").iter().map(|kind| kind["function"].as_str());
        let expected = if operation == "all-reduce" {
            &["AllReduce"][..]
        } else {
            &["AllReduce", "Recv", "Send"]
        };
        assert_eq!(
            BTreeSet::from_iter(functions.flatten()),
            expected.iter().copied().collect(),
            "version {version}"
        );
        // Only the NCCL of their time tells the older versions of steps.
        if version >= 4 {
            job.assert_exact(&format!("version {version}"));
        }
    }
}

/// What the user's plugins print, alone or under the tap.
fn summaries(scratch: &Scratch, is_traced: bool, settings: &str, words: &str) -> Vec<String> {
    let mut command = if is_traced { scratch.tracer("--") } else { scratch.program("env", "") };
    command.envs(settings.split(' ').map(|setting| setting.split_once('=').unwrap()));
    let printed = succeeded(add_to(&mut command, &format!("{words} --rounds 5")).output().unwrap());
    if is_traced {
        Traced { report: scratch.json(), truth: truth(&printed) }.assert_exact(settings);
    }
    let mut own = Vec::from_iter(
        printed.lines().filter(|line| line.starts_with("own plugin")).map(str::to_owned),
    );
    own.sort();
    own
}

fn the_users_plugin_of_any_version_sees_what_it_would_have_seen_alone() {
    // Steps, which imply their operations, collectives and groups.
    let cases = VERSIONS.map(|version| (version, 16, "all-to-all"));
    for (version, mask, words) in
        cases.chain([(4, 2, ""), (6, 16, "all-to-all --ranks 4 --net pxn")])
    {
        let (scratch, plugin) = (Scratch::new(), profiler(version));
        let settings = format!("NCCL_PROFILER_PLUGIN={plugin} MOCK_PROFILER_MASK={mask}");
        let alone = summaries(&scratch, false, &settings, words);
        let names = if version == 1 { "\"4 1 0\"" } else { "\"AllReduce RING LL\"" };
        assert!(alone.len() >= 2 && alone[0].contains(names), "{alone:?}");
        assert_eq!(summaries(&scratch, true, &settings, words), alone, "{settings}");
    }
}

fn the_users_plugins_are_found_in_nccl_conf_and_in_lists() {
    let scratch = Scratch::new();
    let named = |value: &str| format!("MOCK_PROFILER_MASK=16 NCCL_PROFILER_PLUGIN={value}");
    let [old, new] =
        [3, 5].map(|version| summaries(&scratch, false, &named(&profiler(version)), ""));
    let listed = named(&format!("{},{}", profiler(3), profiler(5)));
    assert_eq!(summaries(&scratch, true, &listed, ""), [old, new.clone()].concat());

    std::fs::write(scratch.path("nccl.conf"), "# The cluster's.\nNCCL_PROFILER_PLUGIN=v5\n")
        .unwrap();
    let folder = driver::file("profilers");
    let settings = format!(
        "MOCK_PROFILER_MASK=16 NCCL_CONF_FILE=nccl.conf LD_LIBRARY_PATH={}",
        folder.display()
    );
    for is_traced in [false, true] {
        assert_eq!(summaries(&scratch, is_traced, &settings, ""), new);
    }
}
