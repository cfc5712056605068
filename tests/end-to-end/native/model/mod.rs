//! `commprobe model`.

mod fit;
mod place;
mod predict;
mod record;
mod samples;

use std::fs;

use serde_json::Value;

use super::command_line::outcome;
use crate::support::{Scratch, succeeded};

pub fn all() -> Vec<libtest_mimic::Trial> {
    [fit::all, samples::all, predict::all, record::all, place::all]
        .into_iter()
        .flat_map(|all| all())
        .collect()
}

#[track_caller]
fn text(scratch: &Scratch, words: &str) -> String {
    succeeded(
        scratch
            .command(&format!("model {words}"))
            .env("XDG_DATA_HOME", scratch.path("data"))
            .output()
            .unwrap(),
    )
}

#[track_caller]
fn json(scratch: &Scratch, words: &str) -> Value {
    serde_json::from_str(&text(scratch, &format!("{words} --json"))).unwrap()
}

#[track_caller]
fn assert_refused(scratch: &Scratch, words: &str, cause: &str) {
    let mut command = scratch.command(&format!("model {words}"));
    let (code, stdout, stderr) = outcome(command.env("XDG_DATA_HOME", scratch.path("data")));
    assert!(
        [1, 2].contains(&code) && stdout.is_empty() && stderr.contains(cause),
        "{words}: {code} {stderr}"
    );
}

#[track_caller]
fn assert_near(found: &Value, expected: f64, percent: f64) {
    let is_near =
        found.as_f64().is_some_and(|found| (found - expected).abs() <= expected * percent / 100.0);
    assert!(is_near, "{found} is not within {percent} % of {expected}");
}

#[track_caller]
fn assert_exact(found: &Value, expected: f64) {
    assert_near(found, expected, 1e-4);
}

fn save(scratch: &Scratch, name: &str, contents: impl AsRef<[u8]>) {
    fs::write(scratch.path(name), contents).unwrap();
}

/// The sizes and times of a ring all-reduce, from 8 B to 1 GiB.
fn ring_sweep(ranks: u32, latency_us: f64, beta_gb_s: f64) -> Vec<(u64, f64)> {
    let factor = 2.0 * f64::from(ranks - 1) / f64::from(ranks);
    (3..=30)
        .map(|power| 1 << power)
        .map(|size| (size, latency_us + factor * size as f64 / beta_gb_s / 1e3))
        .collect()
}

/// As `bench all-reduce --json` prints it.
fn bench_json(ranks: u32, hosts: u32, sweep: &[(u64, f64)]) -> Value {
    let rows: Vec<_> = sweep
        .iter()
        .map(|(size, time)| serde_json::json!({ "size": size, "time_us": time, "wrong": 0 }))
        .collect();
    serde_json::json!({
        "schema": 1, "benchmark": "commprobe", "operation": "all-reduce", "algorithm": "ring",
        "transport": "verbs", "device": "cpu", "ranks": ranks, "hosts": hosts, "link_gb_s": null, "rows": rows,
    })
}
