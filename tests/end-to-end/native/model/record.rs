//! Keeping measurements, and their medians.

use std::fs;
use std::process::Stdio;

use super::{assert_exact, assert_refused, bench_json, json, ring_sweep, save, text};
use crate::support::Scratch;

trials! {
    medians_within_and_between_hosts_feed_a_prediction,
    a_run_on_several_hosts_gives_the_networks_share,
    hosts_and_labels_are_kept_apart,
    a_version_1_file_opens_and_keeps_what_it_holds,
    a_file_that_cannot_be_read_is_left_alone,
    records_made_at_once_are_all_kept,
}

const VERSION_1: &str = include_str!("../../../fixtures/measurements-v1.json");

fn save_run(
    scratch: &Scratch,
    name: &str,
    [ranks, hosts]: [u32; 2],
    latency_us: f64,
    beta_gb_s: f64,
) {
    save(
        scratch,
        name,
        bench_json(ranks, hosts, &ring_sweep(ranks, latency_us, beta_gb_s)).to_string(),
    );
}

fn medians_within_and_between_hosts_feed_a_prediction() {
    let scratch = Scratch::new();
    assert_refused(&scratch, "export", "has no measurements");
    for (hosts, alpha_us, beta_gb_s) in
        [(1, 1.0, 300.0), (1, 2.0, 200.0), (1, 30.0, 9.0), (2, 6.0, 50.0), (1, 30.0, 9.0)]
    {
        save_run(&scratch, "run", [2, hosts], 2.0 * alpha_us, beta_gb_s);
        text(&scratch, "record run");
    }
    assert!(scratch.path("data/commprobe/measurements.json").exists());
    let medians = json(&scratch, "export");
    assert_eq!(medians["measurements"], 4, "the repeat must not count");
    assert_exact(&medians["intra"]["alpha_us"], 2.0);
    assert_exact(&medians["inter"]["beta_gb_s"], 50.0);
    save(&scratch, "cluster", medians.to_string());
    let prediction = json(
        &scratch,
        "predict all-reduce --ranks 16 --hosts 2 --rails 8 --bytes 1GB --fit cluster",
    );
    assert_exact(&prediction["time_us"], 28.0 * 2.0 + 2.0 * 6.0 + 1.875e6 / 200.0);
}

fn a_run_on_several_hosts_gives_the_networks_share() {
    let scratch = Scratch::new();
    save_run(&scratch, "two", [8, 2], 12.0 * 1.5 + 2.0 * 7.0, 100.0);
    save_run(&scratch, "one", [4, 1], 6.0 * 1.5, 300.0);
    text(&scratch, "record two --rails 4");
    assert!(json(&scratch, "export")["inter"]["alpha_us"].is_null());
    text(&scratch, "record one");
    let between = &json(&scratch, "export")["inter"];
    assert_exact(&between["alpha_us"], 7.0);
    assert_exact(&between["beta_gb_s"], 25.0);
}

fn hosts_and_labels_are_kept_apart() {
    let scratch = Scratch::new();
    save(&scratch, "kept", VERSION_1);
    for (choice, count) in
        [("--host node01", 3), ("--host node01 --label cuda", 1), ("--all-hosts", 4)]
    {
        assert_eq!(json(&scratch, &format!("export --store kept {choice}"))["measurements"], count);
    }
    assert_refused(&scratch, "export --store kept --host other", "node01 (cuda), node02");
}

fn a_version_1_file_opens_and_keeps_what_it_holds() {
    let scratch = Scratch::new();
    save(&scratch, "kept", VERSION_1.replace("\"tool\"", "\"rack\": 7, \"tool\""));
    std::os::unix::fs::symlink("kept", scratch.path("link")).unwrap();
    save_run(&scratch, "run", [2, 1], 1.0, 9.0);
    text(&scratch, "record run --store link --host node03");
    let medians = json(&scratch, "export --store kept --host node01");
    for (pointer, value) in [
        ("/intra/alpha_us", 2.5),
        ("/intra/beta_gb_s", 236.0),
        ("/inter/alpha_us", 1.4),
        ("/inter/beta_gb_s", 24.2),
    ] {
        assert_exact(medians.pointer(pointer).unwrap(), value);
    }
    let kept = fs::read_to_string(scratch.path("kept")).unwrap();
    assert!(kept.matches("\"rack\"").count() == 4 && kept.contains("node03"), "{kept}");
}

fn a_file_that_cannot_be_read_is_left_alone() {
    let scratch = Scratch::new();
    save_run(&scratch, "run", [2, 1], 1.0, 9.0);
    let newer = VERSION_1.replace("\"version\": 1", "\"version\": 2");
    for (contents, cause) in
        [(&VERSION_1[..200], "damaged"), (&newer, "newer"), ("{}", "no file of measurements")]
    {
        save(&scratch, "kept", contents);
        assert_refused(&scratch, "record run --store kept", cause);
        assert_eq!(fs::read_to_string(scratch.path("kept")).unwrap(), contents);
    }
    let mut failed = bench_json(2, 1, &ring_sweep(2, 1.0, 9.0));
    failed["rows"][3]["wrong"] = 1.into();
    save(&scratch, "run", failed.to_string());
    assert_refused(&scratch, "record run", "the run failed");
}

fn records_made_at_once_are_all_kept() {
    let scratch = Scratch::new();
    save_run(&scratch, "run", [2, 1], 1.0, 9.0);
    let start = |host| {
        let words = format!("model record run --store kept --host node{host}");
        scratch.command(&words).stdout(Stdio::null()).spawn().unwrap()
    };
    for mut recorder in (0..8).map(start).collect::<Vec<_>>() {
        assert!(recorder.wait().unwrap().success());
    }
    assert_eq!(json(&scratch, "export --store kept --all-hosts")["measurements"], 8);
}
