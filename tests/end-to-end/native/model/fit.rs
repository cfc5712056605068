//! Fitting made-up output, whose α and β are known.

use serde_json::Value;

use super::{assert_exact, assert_near, assert_refused, bench_json, json, ring_sweep, save, text};
use crate::support::{Scratch, succeeded};

trials! {
    bench_json_gives_a_steps_alpha_apart_from_the_latency,
    bench_text_reads_like_its_json,
    a_switch_and_an_outlier_are_named,
    a_bare_table_tells_its_collective_or_asks,
    saved_and_pasted_forms_read_alike,
    repeats_are_pooled_and_unlike_runs_are_not,
    a_failed_or_torn_run_says_so,
    latency_and_bandwidth_tests_complete_each_other,
    beta_is_held_against_the_link,
    a_trace_gives_a_steps_alpha,
    a_trace_gives_beta_only_where_size_takes_time [two_cpus],
    wrong_files_are_named,
}

/// A table without its preamble. `factor` is busbw over algbw.
fn nccl_table(sweep: &[(u64, f64)], reduction: &str, factor: f64) -> String {
    let row = |(size, time): &(u64, f64)| {
        let algbw = *size as f64 / time / 1e3;
        let half = format!("{time:8.2} {algbw:7.2} {:7.2} 0", algbw * factor);
        format!("{size:12} {:12} float {reduction} {half} {half}\n", size / 4)
    };
    sweep.iter().map(row).collect::<String>() + "# Avg bus bandwidth : 1\n"
}

fn all_reduce_table(latency_us: f64, beta_gb_s: f64) -> String {
    nccl_table(&ring_sweep(8, latency_us, beta_gb_s), "sum -1", 1.75)
}

fn fit_of(contents: impl AsRef<[u8]>, flags: &str) -> Value {
    let scratch = Scratch::new();
    save(&scratch, "run", contents);
    json(&scratch, &format!("fit run {flags}"))
}

fn bench_json_gives_a_steps_alpha_apart_from_the_latency() {
    let fit = fit_of(format!("$ bench\n{:#}\n$", bench_json(4, 1, &ring_sweep(4, 12.0, 20.0))), "");
    assert!(fit["schema"] == 1 && fit["points"] == 28 && fit["steps"] == 6, "{fit}");
    for (key, value) in [("latency_us", 12.0), ("alpha_us", 2.0), ("beta_gb_s", 20.0)] {
        assert_exact(&fit[key], value);
    }
    assert!(fit["holdout_median_error_percent"].as_f64().unwrap() < 0.01);
}

fn bench_text_reads_like_its_json() {
    let mut printed =
        "all-reduce, tree · 8 ranks on 2 hosts · verbs · cpu · 2 channels\nNIC mlx5_0\n".to_owned();
    printed += "size (B)  count  time (µs)  algbw (GB/s)  busbw (GB/s)  wrong  p99\n";
    for (size, time) in ring_sweep(8, 12.0, 17.5) {
        let algbw = size as f64 / time / 1e3;
        printed += &format!("{size} {} {time:.2} {algbw:.2} {:.2} 0 -\n", size / 4, algbw * 1.75);
    }
    let fit = fit_of(printed + "\nα 2 µs\n", "");
    assert!(
        fit["points"] == 28
            && fit["fits"][0]["algorithm"] == "tree"
            && fit["fits"][0]["hosts"] == 2,
        "{fit}"
    );
    assert_near(&fit["alpha_us"], 2.0, 0.1);
    assert_near(&fit["beta_gb_s"], 20.0, 0.1);
}

fn a_switch_and_an_outlier_are_named() {
    let scratch = Scratch::new();
    let mut sweep = [&ring_sweep(8, 28.0, 10.0)[..17], &ring_sweep(8, 280.0, 40.0)[17..]].concat();
    sweep[4].1 *= 9.0;
    save(&scratch, "run", nccl_table(&sweep, "sum -1", 1.75));
    let printed = text(&scratch, "fit run");
    let says = [
        "α 2.00 µs",
        "β 40.0 GB/s",
        "28.0 µs in 14 steps",
        "changes at 1 MiB",
        "outliers at 128 B",
    ];
    assert!(says.iter().all(|words| printed.contains(words)), "{printed}");
}

fn a_bare_table_tells_its_collective_or_asks() {
    let sweep = ring_sweep(8, 28.0, 50.0);
    let told = [
        ("sum -1", 1.75, "all-reduce"),
        ("sum", 0.875, "reduce-scatter"),
        ("", 0.875, "all-gather"),
    ];
    for (reduction, factor, operation) in told {
        let run = &fit_of(nccl_table(&sweep, reduction, factor), "")["fits"][0];
        assert!(run["operation"] == operation && run["ranks"] == 8, "{run}");
    }
    let broadcast = nccl_table(&sweep, "none 0", 1.0);
    let fit = fit_of(&broadcast, "");
    assert!(fit["alpha_us"].is_null() && fit["notes"].to_string().contains("--ranks"), "{fit}");
    assert_near(&fit["latency_us"], 28.0, 0.1);
    assert_near(&fit_of(&broadcast, "--op broadcast --ranks 8")["alpha_us"], 4.0, 0.1);
}

fn saved_and_pasted_forms_read_alike() {
    let table = all_reduce_table(28.0, 50.0);
    let each_line = |prefix: &str, end: &str| {
        table.lines().map(|line| format!("{prefix}{line}{end}")).collect::<String>()
    };
    let utf16 = format!("\u{feff}{}", each_line("", "\r\n"))
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    let prefixed = ["[1,0]<stdout>:", " 0: ", "2025-01-02 03:04:05 \x1b[32m", "> "]
        .map(|prefix| each_line(prefix, "\n").into_bytes());
    let plain = fit_of(&table, "");
    for form in prefixed.into_iter().chain([utf16]) {
        assert_eq!(fit_of(form, ""), plain);
    }
}

fn repeats_are_pooled_and_unlike_runs_are_not() {
    let runs =
        [all_reduce_table(28.0, 50.0), all_reduce_table(29.0, 51.0), all_reduce_table(90.0, 5.0)];
    let fit = fit_of(runs.concat(), "");
    assert!(fit["points"] == 84 && fit["fits"][0]["points"] == 56, "{fit}");
    assert_near(&fit["fits"][0]["beta_gb_s"], 50.5, 0.1);
    assert_near(&fit["fits"][1]["beta_gb_s"], 5.0, 0.1);
}

fn a_failed_or_torn_run_says_so() {
    let (scratch, table) = (Scratch::new(), all_reduce_table(28.0, 50.0));
    let start: String = table.split_inclusive('\n').take(20).collect();
    save(
        &scratch,
        "failed",
        format!("{start}4194304 1048576 float sum -1 17\nnode: Test NCCL failure \x07\n"),
    );
    let printed = text(&scratch, "fit failed");
    let says = ["20 points", "FAILED", "Test NCCL failure \\u{7}", "line 21"];
    assert!(says.iter().all(|words| printed.contains(words)), "{printed}");
    assert!(fit_of(&start, "")["notes"].to_string().contains("cut short"));
    assert_eq!(
        fit_of(table.replacen(" 0\n", " 3\n", 1), "")["fits"][0]["failure"],
        "wrong results at 8 B"
    );
}

fn latency_and_bandwidth_tests_complete_each_other() {
    let latency = "RDMA_Write Latency Test\n#bytes #iterations t_min[usec] t_max[usec] t_typical[usec]\n2 1000 1.10 9.00 1.25\n";
    let bandwidth = |title: &str, unit: &str, rate: f64| {
        format!(
            "RDMA_Write {title} Test\n#bytes #iterations BW peak[{unit}] BW average[{unit}] MsgRate[Mpps]\n1048576 5000 {rate:.2} {rate:.2} 0.020000\n"
        )
    };
    let forms = [
        ("BW", "MB/sec", 20_000.0, 20.97),
        ("BW", "Gb/sec", 167.77, 20.97),
        ("Bidirectional BW", "MiB/sec", 20_000.0, 10.49),
    ];
    for (title, unit, rate, gb_s) in forms {
        let fit = fit_of(latency.to_owned() + &bandwidth(title, unit, rate), "");
        assert!(
            fit["fits"][0]["beta_gb_s"].is_null() && fit["fits"][1]["alpha_us"].is_null(),
            "{fit}"
        );
        assert_exact(&fit["alpha_us"], 1.25);
        assert_near(&fit["beta_gb_s"], gb_s, 0.1);
    }
}

fn beta_is_held_against_the_link() {
    let table = all_reduce_table(28.0, 47.0);
    let links = [
        ("ndr", "healthy"),
        ("400Gb/s", "healthy"),
        ("pcie5", "below"),
        ("hdr", "above-nominal"),
        ("hdr --rails 2", "healthy"),
    ];
    for (link, verdict) in links {
        assert_eq!(
            fit_of(&table, &format!("--link {link}"))["fits"][0]["link"]["verdict"],
            verdict,
            "{link}"
        );
    }
    let mut own = bench_json(2, 2, &ring_sweep(2, 12.0, 12.5));
    own["link_gb_s"] = 50.into();
    assert_exact(&fit_of(own.to_string(), "")["fits"][0]["link"]["percent_of_nominal"], 25.0);
}

fn a_trace_gives_a_steps_alpha() {
    let scratch = Scratch::new();
    save(&scratch, Scratch::TRACE, include_bytes!("../../../fixtures/v1-ring.trace"));
    let (fit, report) = (json(&scratch, &format!("fit {}", Scratch::TRACE)), scratch.json());
    let medians =
        report["hops"].as_array().unwrap().iter().filter_map(|hop| hop["alpha_ns"]["p50"].as_f64());
    let (low, high) = (medians.clone().fold(f64::MAX, f64::min), medians.fold(0.0, f64::max));
    let alpha_ns = fit["alpha_us"].as_f64().unwrap() * 1e3;
    assert!((low * 0.99..=high * 1.01).contains(&alpha_ns), "{alpha_ns} against {low} to {high}");
    assert!(
        fit["beta_gb_s"].is_null() && fit["notes"].to_string().contains("of one size"),
        "{fit}"
    );
}

fn a_trace_gives_beta_only_where_size_takes_time() {
    let scratch = Scratch::new();
    for transport in ["tcp", "shm"] {
        let sweep = format!(
            "bench ping-pong --transport {transport} -b 64 -e 1M --slot-size 1M -f 2 -n 200 -o {} --force",
            Scratch::TRACE
        );
        succeeded(scratch.command(&sweep).output().unwrap());
        let fit = json(&scratch, &format!("fit {}", Scratch::TRACE));
        assert!(
            fit["alpha_us"].is_f64() && fit["beta_gb_s"].is_f64() == (transport == "tcp"),
            "{fit}"
        );
    }
}

fn wrong_files_are_named() {
    let scratch = Scratch::new();
    let cases: [(&[u8], &str); 7] = [
        (b"", "it is empty"),
        (&[0; 999], "not text"),
        (b"a:1:1 [0] NCCL INFO Bootstrap", "NCCL log without a table"),
        (b"Couldn't connect to 192.0.2.1:18515", "failed before its first result"),
        (b"\n{\"schema\": 1, \"rows\": [", "line 2: the JSON is broken"),
        (b"{\"schema\": 2}", "newer commprobe"),
        (b"{\"schema\": 1, \"hops\": []}", "no measured times"),
    ];
    for (contents, cause) in cases {
        save(&scratch, "wrong", contents);
        assert_refused(&scratch, "fit wrong", cause);
    }
    assert_refused(&scratch, "fit gone", "cannot read gone");
    assert_refused(&scratch, "fit /dev/zero", "limit of 64 MiB");
}
