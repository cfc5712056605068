//! Every view of the stored traces, pinned. After a change that is meant, run
//! `INSTA_UPDATE=always cargo test --test snapshots` and read the difference in git.

#![allow(clippy::unwrap_used, reason = "a failure here is the test's failure")]

use std::path::Path;
use std::process::Command;

/// Of a longer output, only the beginning is kept to be read. The checksum pins the rest.
const MAX_LINES: usize = 250;
const MAX_STEPS: usize = 20;

fn output(words: &str) -> Vec<u8> {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures");
    let mut command = Command::new(env!("CARGO_BIN_EXE_commprobe"));
    let output = command.args(words.split(' ')).current_dir(fixtures).env_clear().output().unwrap();
    assert!(output.status.success(), "{words}: {}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

fn text(words: &str) -> String {
    String::from_utf8(output(words)).unwrap()
}

fn checksum(bytes: &[u8]) -> String {
    format!("{} bytes, CRC-32 {:08x}", bytes.len(), crc32fast::hash(bytes))
}

fn abridged(text: &str, lines: usize) -> String {
    let beginning = String::from_iter(text.split_inclusive('\n').take(lines));
    if beginning == text {
        beginning
    } else {
        format!("{beginning}… {}", checksum(text.as_bytes()))
    }
}

/// A line for each key, and for each entry of a list.
fn in_lines(json: &str) -> String {
    let report: serde_json::Map<_, _> = serde_json::from_str(json).unwrap();
    let lines = report.iter().flat_map(|(key, value)| match value.as_array() {
        Some(all) => Vec::from_iter(all.iter().map(|entry| format!("{key}[]: {entry}\n"))),
        None => vec![format!("{key}: {value}\n")],
    });
    lines.collect()
}

fn pin(name: &str, views: &[(&str, String)]) {
    let mut settings = insta::Settings::clone_current();
    settings.set_snapshot_path("pinned");
    settings.set_prepend_module_to_snapshot(false);
    settings.set_omit_expression(true);
    for (view, shown) in views {
        settings.bind(|| insta::assert_snapshot!(format!("{name}.{view}"), shown));
    }
}

fn pin_report(name: &str, path: &str) {
    let (report, with_steps) =
        (text(&format!("report {path}")), text(&format!("report {path} --steps")));
    let steps = abridged(with_steps.strip_prefix(&report).unwrap(), MAX_STEPS);
    assert!(
        report.lines().count() <= 30 && report.lines().all(|it| it.chars().count() <= 100),
        "{report}"
    );
    let json_steps = checksum(&output(&format!("report {path} --json --steps")));
    pin(
        name,
        &[
            ("text", text(&format!("report {path} --details"))),
            ("brief", report),
            ("json", in_lines(&text(&format!("report {path} --json")))),
            ("steps", format!("{steps}\nas JSON: {json_steps}")),
        ],
    );
}

fn pin_trace(name: &str) {
    let path = format!("{name}.trace");
    pin_report(name, &path);
    let export = |format| format!("export {path} --format {format} -o -");
    let binary = ["hdr", "perfetto"].map(|it| format!("{it}: {}", checksum(&output(&export(it)))));
    let exports = format!("{}\n{}", abridged(&text(&export("csv")), MAX_STEPS), binary.join("\n"));
    pin(name, &[("exports", exports), ("top", abridged(&text(&format!("top {path}")), MAX_LINES))]);
}

#[test]
fn the_built_in_ring_in_format_1() {
    pin_trace("v1-ring");
}

#[test]
fn nccls_transport_in_format_1() {
    pin_trace("v1-nccl");
}

#[test]
fn a_rank_on_the_far_node_in_format_2() {
    pin_trace("v2-far-rank");
}

#[test]
fn a_whole_job_on_sockets_in_formats_2_and_3() {
    pin_trace("v2-sockets");
    pin_trace("v3-sockets");
}

#[test]
fn a_whole_job_on_verbs_with_a_busy_task() {
    pin_trace("v3-busy-task");
}

#[test]
fn the_built_in_ring_on_tcp_in_formats_3_and_4() {
    pin_trace("v3-ring-tcp");
    pin_trace("v4-ring-tcp");
}

/// Two ranks of PyTorch's DDP share one H100, and take 6.6 ms for an iteration. In the second trace,
/// rank 1 sleeps for 20 ms in each of 130.
#[test]
fn a_real_gpu_with_and_without_a_late_rank() {
    assert!(!text("report v4-h100-healthy.trace").contains("late-rank"));
    pin_trace("v4-h100-late-rank");
}

/// The same sleep, before each replay of a graph that was captured before the attach.
#[test]
fn a_real_gpus_untimed_graph_is_not_called_healthy() {
    let report = text("report v4-h100-untimed-graph.trace");
    let report = report.replace('\n', " ");
    assert!(report.contains("leaves out when most of NCCL's collectives began"), "{report}");
}

#[test]
fn a_whole_job_with_a_trace_for_each_rank() {
    pin_report("v3-ranks", "v3-ranks");
}

#[test]
fn a_simulated_cluster_with_a_starved_rank() {
    pin_report("v3-simulated", "v3-simulated");
}

#[test]
fn a_comparison() {
    pin("diff", &[("text", text("diff v1-ring.trace v3-ring-tcp.trace"))]);
}

/// Two ranks of Python call Open MPI. Rank 1 collects garbage in one iteration of four, and in the
/// second trace it sleeps for good.
#[test]
fn the_stacks_of_a_late_rank_and_of_a_hung_one() {
    pin_trace("v4-garbage");
    pin_report("v4-hung", "v4-hung.trace");
}

/// NCCL's transport on the in-memory verbs library, with a deadline that was moved into the past.
#[test]
fn summed_steps() {
    pin_report("v5-summed", "v5-summed.trace");
}
