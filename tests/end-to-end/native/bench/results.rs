//! Local ranks: their results, columns and traces.

use std::process::Stdio;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::support::bench::{AWKWARD_SIZES, COLLECTIVES, assert_exact, json};
use crate::support::{Scratch, succeeded};

trials! {
    every_collective_is_exact_for_one_to_eight_ranks,
    large_messages_are_exact,
    the_columns_are_those_of_nccl_tests,
    the_model_reads_what_bench_prints,
    a_delay_shows_in_the_tail [two_cpus],
    a_trace_holds_every_step,
    a_short_trace_of_many_ranks_misses_none,
    ctrl_c_keeps_the_sizes_so_far,
    mistakes_are_explained,
}

fn every_collective_is_exact_for_one_to_eight_ranks() {
    let scratch = Scratch::new();
    for (index, collective) in COLLECTIVES.iter().enumerate() {
        for (transport, ranks) in
            ["shm", "tcp"].into_iter().flat_map(|way| (1..=8).map(move |ranks| (way, ranks)))
        {
            let proxy = ["inline", "thread"][(index + ranks as usize) % 2];
            let words = format!(
                "bench {collective} --ranks {ranks} --transport {transport} --proxy {proxy} {AWKWARD_SIZES}"
            );
            assert_exact(&json(&mut scratch.command(&words)), transport, ranks);
        }
    }
}

/// These fill a socket's buffer, so that writes are partial.
fn large_messages_are_exact() {
    let scratch = Scratch::new();
    for (collective, transport) in
        COLLECTIVES.iter().flat_map(|collective| ["shm", "tcp"].map(|way| (collective, way)))
    {
        let words =
            format!("bench {collective} --ranks 4 --transport {transport} -b 20000004 -n 1 -w 0");
        let row = &json(&mut scratch.command(&words))["rows"][0];
        assert!(row["size"] == 20_000_004 && row["wrong"] == 0, "{words}: {row}");
    }
}

fn the_columns_are_those_of_nccl_tests() {
    let scratch = Scratch::new();
    for (collective, count, factor) in
        [("all-reduce", 1024, 1.5), ("all-gather", 256, 0.75), ("broadcast", 1024, 1.0)]
    {
        let sweep = json(
            &mut scratch
                .command(&format!("bench {collective} --ranks 4 --transport shm -b 4K -n 7 -g 1")),
        );
        let figure = |name: &str| sweep["rows"][0][name].as_f64().unwrap();
        assert_eq!([figure("count"), figure("iterations")], [f64::from(count), 7.0]);
        assert!((figure("algbw_gb_s") * figure("time_us") - 4.096).abs() < 1e-6);
        assert!((figure("busbw_gb_s") / figure("algbw_gb_s") - factor).abs() < 1e-9);
        assert!(figure("p99_us") >= figure("p50_us"));
    }
    let text = succeeded(
        scratch
            .command("bench all-reduce --ranks 2 --transport shm -b 8 -e 32 -i 12 -n 9")
            .output()
            .unwrap(),
    );
    let lines: Vec<Vec<_>> = text.lines().map(|line| line.split_whitespace().collect()).collect();
    assert!(text.starts_with("all-reduce, ring · 2 ranks · shm · cpu · 1 channel\n"), "{text}");
    assert_eq!(
        lines[2].join(" "),
        "size (B) count time (µs) algbw (GB/s) busbw (GB/s) wrong p99 (µs) pickup doorbell flight poll flush handoff"
    );
    assert!(
        lines[3..6].iter().map(|row| (row[0], row[1], row.len())).eq([
            ("8", "2", 13),
            ("20", "5", 13),
            ("32", "8", 13)
        ]),
        "{text}"
    );
}

fn the_model_reads_what_bench_prints() {
    let scratch = Scratch::new();
    let words = "bench all-reduce --ranks 2 --transport shm -e 4M -f 4 -n 30";
    let sweep = json(&mut scratch.command(words));
    std::fs::write(scratch.path("sweep.json"), sweep.to_string()).unwrap();
    std::fs::write(scratch.path("sweep.txt"), succeeded(scratch.command(words).output().unwrap()))
        .unwrap();
    let [from_json, from_text] =
        ["json", "txt"].map(|kind| json(&mut scratch.command(&format!("model fit sweep.{kind}"))));
    assert!(
        from_json["points"] == 10 && from_text["points"] == 10 && from_text["beta_gb_s"].is_f64(),
        "{from_text}"
    );
    let [own, read] = [&sweep["fit"], &from_json].map(|fit| fit["beta_gb_s"].as_f64().unwrap());
    assert!((own / read - 1.0).abs() < 1e-6, "{own} against {read}");
}

/// Only a tenth of the steps are delayed, which moves the tail and leaves the medians.
fn a_delay_shows_in_the_tail() {
    let words = "bench ping-pong --transport shm --proxy inline -b 8 -n 2000 --delay poll=400us@1";
    let row = &json(&mut Scratch::new().command(words))["rows"][0];
    // A busy host can only lengthen the tail.
    assert!(row["p99_us"].as_f64() >= Some(200.0) && row["p50_us"].as_f64() < Some(20.0), "{row}");
    let phases = row["phases_ns"]["within_hosts"].as_object().unwrap();
    let alpha_us = phases.values().map(|ns| ns.as_f64().unwrap()).sum::<f64>() / 1e3;
    let share = alpha_us / row["p50_us"].as_f64().unwrap();
    assert!(phases.len() == 6 && (0.4..1.2).contains(&share), "{row}");
}

fn a_trace_holds_every_step() {
    let scratch = Scratch::new();
    for (collective, hops, steps, bytes) in [
        ("all-reduce --channels 2 --transport shm", 4, 2, 4096),
        ("all-reduce --algo tree --transport tcp", 2, 1, 16_384),
        ("broadcast --transport shm", 1, 1, 16_384),
        ("ping-pong --transport tcp", 2, 1, 16_384),
    ] {
        let words = format!(
            "bench {collective} --ranks 2 -b 16K -n 500 -w 0 --compute 50us -o {} --force",
            Scratch::TRACE
        );
        let (report, text) = scratch.record(&mut scratch.command(&words));
        assert!(text.contains("500 iterations"), "{text}");
        assert_eq!(
            report.counts(),
            vec![("one-way", steps * 500, steps * 500 * bytes); hops],
            "{collective}"
        );
        let findings = scratch.json()["findings"].to_string();
        assert!(!findings.contains("stalled-rank"), "{collective}: {findings}");
    }
}

fn a_short_trace_of_many_ranks_misses_none() {
    let scratch = Scratch::new();
    let words = "bench all-gather --ranks 32 --transport shm -b 128 -n 1 -w 0 -o job.trace";
    assert_eq!(scratch.record(&mut scratch.command(words)).0.counts(), [("one-way", 31, 124); 32]);
}

fn ctrl_c_keeps_the_sizes_so_far() {
    let scratch = Scratch::new();
    let mut command = scratch.command("bench all-reduce --ranks 2 --transport shm -d 1h --json");
    let bench = command.stdout(Stdio::piped()).spawn().unwrap();
    super::launched::await_work(bench.id(), "rank1");
    kill(Pid::from_raw(bench.id() as i32), Signal::SIGINT).unwrap();
    let sweep: serde_json::Value =
        serde_json::from_str(&succeeded(bench.wait_with_output().unwrap())).unwrap();
    assert!(sweep["rows"].as_array().unwrap().iter().map(|row| &row["size"]).eq(&[8]), "{sweep}");
}

fn mistakes_are_explained() {
    let scratch = Scratch::new();
    for (words, explanation) in [
        ("broadcast --algo tree", "only all-reduce"),
        ("all-reduce --ranks 4 --algo hierarchical --group 3", "does not divide"),
        ("all-reduce --transport p2p", "--device cuda"),
        ("all-reduce -g 8", "--ranks N"),
        ("all-reduce -b 1M -e 8", "swap them"),
        ("all-reduce -e 1G -i 4", "a larger -i"),
        ("all-reduce --ranks 64 -b 64G", "lower -e"),
        ("all-reduce --transport tcp --nic nothing0", "these work: "),
        ("all-reduce --ranks 2 --proxy-cpu 1001,1002", "may not run on CPU 1001"),
        ("all-reduce --meet 127.0.0.1", "a launcher"),
        ("--pairs", "several hosts"),
    ] {
        let output = scratch.command(&format!("bench {words}")).output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(
            output.status.code() == Some(1)
                && said.contains(explanation)
                && said.lines().count() == 1,
            "{words}: {said}"
        );
    }
}
