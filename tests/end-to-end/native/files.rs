//! Trace files: old, cut, damaged, foreign, and in the way.

use std::fs;
use std::process::Stdio;

use super::command_line::outcome;
use crate::support::Scratch;
use crate::support::needs::{WITNESS, built};

trials! {
    every_released_format_still_reads_whole,
    a_cut_or_damaged_trace_reads_up_to_there_and_says_so,
    another_kind_of_file_is_refused_by_name,
    an_existing_file_is_never_silently_overwritten,
    a_closed_pipe_is_no_error,
    the_verbs_structs_match_the_systems_headers [witness],
}

/// The built-in ring, recorded by the first release of format 1.
const VERSION_1: &[u8] = include_bytes!("../../fixtures/v1-ring.trace");

/// NCCL's transport on Soft-RoCE, with the tap and the plugin.
const VERSION_1_NCCL: &[u8] = include_bytes!("../../fixtures/v1-nccl.trace");

/// Two `ibv_rc_pingpong` on Soft-RoCE, with rank 1 on the node that has no NIC.
const VERSION_2: &[u8] = include_bytes!("../../fixtures/v2-far-rank.trace");

/// Two ranks of NCCL 2.29.7 on sockets, with the plugin. Format 2 has made-up queue pairs for them.
const SOCKETS: [&[u8]; 2] = [
    include_bytes!("../../fixtures/v2-sockets.trace"),
    include_bytes!("../../fixtures/v3-sockets.trace"),
];

fn holding(trace: &[u8]) -> Scratch {
    let scratch = Scratch::new();
    fs::write(scratch.path(Scratch::TRACE), trace).unwrap();
    scratch
}

fn every_released_format_still_reads_whole() {
    let report = holding(VERSION_1).report();
    report.assert_whole();
    assert_eq!(report.counts(), [("one-way", 1200, 1200 * 512); 2]);
    let report = holding(VERSION_1_NCCL).report();
    report.assert_whole();
    assert_eq!(report.counts(), [("one-way", 40, 40 * 512); 2]);
    assert_eq!((report.collectives[0].calls, report.collectives[0].steps), (8, 80));
    for trace in SOCKETS {
        let report = holding(trace).report();
        report.assert_whole();
        assert_eq!(report.counts(), [("one-way", 22, 81_936); 2]);
        assert!(
            report.hops.iter().all(|hop| hop.timed_steps == 21 && hop.alpha_ns.phases.len() == 2)
        );
    }
    let scratch = holding(VERSION_2);
    scratch.report().assert_whole();
    assert_eq!(scratch.report().counts(), [("one-way", 100, 100 * 4096); 2]);
    let json = scratch.json();
    let mut findings = json["findings"].as_array().unwrap().iter();
    assert!(findings.any(|finding| finding["cause"] == "remote-numa-cpu" && finding["rank"] == 1));
    assert_eq!(json["placement"]["activity"]["registrations"]["count"], 2);
}

fn a_cut_or_damaged_trace_reads_up_to_there_and_says_so() {
    let at = VERSION_1.len() * 3 / 4;
    let mut damaged = VERSION_1.to_vec();
    damaged[at] ^= 1;
    for (trace, word) in [(&VERSION_1[..at], "cut off"), (&damaged, "damaged")] {
        let report = holding(trace).report();
        assert!(
            report.capture.truncated && report.notices[0].text.contains(word),
            "{:?}",
            report.notices
        );
        assert!((1..1200).contains(&report.hops[0].steps));
    }
}

fn another_kind_of_file_is_refused_by_name() {
    let mut newer = VERSION_1.to_vec();
    newer[12] = 99;
    for (file, words) in
        [(newer.as_slice(), "version 99"), (b"NCCL INFO", "a text file"), (b"", "empty")]
    {
        let (code, stdout, stderr) = outcome(&mut holding(file).command("report job.trace"));
        assert!(
            code == 1
                && stdout.is_empty()
                && stderr.contains(words)
                && stderr.contains("job.trace"),
            "{stderr}"
        );
    }
}

fn an_existing_file_is_never_silently_overwritten() {
    let scratch = holding(b"precious");
    let (code, _, stderr) = outcome(&mut scratch.command("trace collective -o job.trace -- true"));
    assert!(code == 1 && stderr.contains("--force"), "{stderr}");
    assert_eq!(outcome(&mut scratch.tracer("-- no-such-program")).0, 127);
    assert_eq!(fs::read(scratch.path(Scratch::TRACE)).unwrap(), b"precious");
    (0..2).for_each(|_| assert_eq!(outcome(&mut scratch.command("trace collective -- true")).0, 0));
    let files =
        fs::read_dir(scratch.path("")).unwrap().flatten().filter(|entry| entry.path().is_file());
    assert_eq!(files.count(), 3);
}

fn a_closed_pipe_is_no_error() {
    let scratch = holding(VERSION_1);
    for flags in ["--steps", "--steps --json"] {
        let mut command = scratch.command(&format!("report job.trace {flags}"));
        let mut report = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        drop(report.stdout.take());
        let output = report.wait_with_output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    }
}

fn the_verbs_structs_match_the_systems_headers() {
    let (code, checked, stderr) = outcome(&mut Scratch::new().program(built(WITNESS), "layout"));
    assert!(code == 0 && checked.trim().parse::<u32>().unwrap() > 100, "{stderr}");
}
