//! What each source needs, and what another user cannot do.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown, symlink};

use super::command_line::outcome;
use super::harmless::is_recording;
use crate::support::driver::{self, Endless};
use crate::support::{NOBODY, Scratch, commprobe};

trials! {
    each_source_needs_its_capabilities_and_no_others [workloads, ebpf],
    another_user_reads_neither_a_jobs_rings_nor_its_trace [workloads, root],
    planted_links_and_folders_are_not_written_through [root],
}

fn each_source_needs_its_capabilities_and_no_others() {
    for (capabilities, expected) in [
        ("", [false, false]),
        (",+bpf", [false, false]),
        (",+perfmon", [false, false]),
        (",+bpf,+perfmon", [true, false]),
        (",+sys_admin", [true, true]),
    ] {
        let scratch = Scratch::new();
        let mut tracer = scratch.program("setpriv", &format!("--bounding-set -all{capabilities}"));
        tracer.arg(commprobe()).args("trace collective -o job.trace --probe uprobe --".split(' '));
        let (code, _, said) = outcome(driver::add_to(&mut tracer, "", "calls count 10"));
        assert_eq!(code, 0, "{capabilities}: {said}");
        let report = scratch.report();
        let found = [report.source("sched").state == "on", report.totals() == "10 80\n"];
        assert_eq!(found, expected, "{capabilities}: {said}");
    }
}

fn another_user_reads_neither_a_jobs_rings_nor_its_trace() {
    let scratch = Scratch::new();
    let job = Endless::with_dormant_tap(&scratch, "calls flood --rate 1000");
    let attach = format!("trace collective -d 0.1 -p {}", job.pid());
    assert_eq!(outcome(&mut scratch.unprivileged(&attach)).0, 1);
    assert!(!is_recording(job.pid()));
    scratch.record(&mut scratch.tracer(&format!("-d 0.1 -p {}", job.pid())));
    let (code, _, said) = outcome(&mut scratch.unprivileged("report job.trace"));
    assert!(code == 1 && said.contains("Permission denied"), "{said}");
    job.finish();
}

fn planted_links_and_folders_are_not_written_through() {
    let scratch = Scratch::new();
    fs::create_dir(scratch.path("private")).unwrap();
    symlink("private/file", scratch.path(Scratch::TRACE)).unwrap();
    let (code, _, said) = outcome(&mut scratch.tracer("-- true"));
    assert!(code == 1 && said.contains("not a regular file"), "{said}");

    // These are the two places for the tap's library.
    symlink("private", scratch.path("commprobe")).unwrap();
    fs::create_dir(scratch.path("commprobe-0")).unwrap();
    chown(scratch.path("commprobe-0"), Some(NOBODY), None).unwrap();
    let (code, lines, said) = outcome(&mut scratch.command("env"));
    assert!(code == 1 && lines.is_empty() && said.contains("another user can write"), "{said}");
    for folder in ["private", "commprobe-0"] {
        assert_eq!(fs::read_dir(scratch.path(folder)).unwrap().count(), 0);
    }
    assert_eq!(fs::metadata(scratch.path("commprobe-0")).unwrap().uid(), NOBODY);
}
