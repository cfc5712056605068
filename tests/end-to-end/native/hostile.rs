//! Jobs and files at and past the limits. The job is unharmed, and every loss is counted.

use std::fs;
use std::mem::offset_of;
use std::os::unix::fs::{FileExt, MetadataExt};

use commprobe_abi::segment::{self as layout, Cursor, Header};

use super::command_line::outcome;
use super::harmless::is_recording;
use crate::support::driver::{self, Endless, transport};
use crate::support::{Scratch, commprobe, wait_for};

trials! {
    a_thousand_threads_and_ten_thousand_queue_pairs_are_counted [workloads],
    a_fork_storm_beyond_the_descriptor_limit_loses_no_transfer [workloads],
    a_running_job_is_followed_through_exec [workloads],
    a_process_ends_with_its_last_thread [workloads, ebpf],
    forged_cursors_do_not_make_the_recorder_allocate_the_rings [workloads],
    valgrind_finds_no_fault_in_the_tap [workloads, valgrind],
    huge_and_deep_input_is_refused_under_a_memory_cap,
}

fn a_thousand_threads_and_ten_thousand_queue_pairs_are_counted() {
    let scratch = Scratch::new();
    let mut tracer = scratch.tracer("--");
    let (report, megabytes) = scratch.record(driver::add_to(&mut tracer, "", "calls crowd 1000"));
    let steps = report.hops.iter().map(|hop| hop.steps).sum::<u64>();
    // Each step is two records, and only so many threads get a ring.
    assert_eq!((steps, report.capture.lost_events), (2560, 2 * (10_000 - 2560)));
    assert!(megabytes.trim().parse::<u32>().unwrap() < 400, "{megabytes}");
}

fn a_fork_storm_beyond_the_descriptor_limit_loses_no_transfer() {
    let scratch = Scratch::new();
    let mut limited = scratch.program("prlimit", "--nofile=256");
    limited.arg(commprobe()).args("trace collective -o job.trace -- sh -c".split(' '));
    limited.arg("kill -STOP $PPID; \"$0\" \"$@\"; kill -CONT $PPID");
    let (report, _) = scratch.record(driver::add_to(&mut limited, "", "calls storm 300"));
    assert_eq!((report.hops.len(), report.totals().as_str()), (300, "3000 24000\n"));
}

fn a_running_job_is_followed_through_exec() {
    let scratch = Scratch::new();
    let job = Endless::with_dormant_tap(&scratch, "calls exec");
    let tracer = scratch.attach(&format!("-p {} -d 100", job.pid()));
    fs::write(scratch.path("go"), "").unwrap();
    wait_for("the new program's steps", || {
        std::thread::sleep(std::time::Duration::from_millis(200));
        scratch.report().hops.first().filter(|hop| hop.steps > 0).map(drop)
    });
    assert_eq!(tracer.interrupt(), Some(0));
    job.finish();
}

fn a_process_ends_with_its_last_thread() {
    let scratch = Scratch::new();
    assert_eq!(outcome(driver::add_to(&mut scratch.tracer("--"), "", "calls outlive")).0, 7);
    let dump = outcome(&mut scratch.command("internal dump job.trace")).1;
    let endings = Vec::from_iter(dump.lines().filter(|line| line.starts_with("Ending")));
    assert!(endings.len() == 1 && endings[0].contains("status: 1792"), "{endings:?}");
}

fn forged_cursors_do_not_make_the_recorder_allocate_the_rings() {
    let scratch = Scratch::new();
    let job = Endless::with_dormant_tap(&scratch, "calls bypass");
    let (tracer, rings) =
        (scratch.attach(&format!("-p {}", job.pid())), driver::rings_of(job.pid()));
    assert!(is_recording(job.pid()));
    let forge =
        |at: usize, value: u64| rings.write_all_at(&value.to_le_bytes(), at as u64).unwrap();
    for ring in 0..layout::RINGS {
        forge(
            offset_of!(Header, cursors) + ring * size_of::<Cursor>(),
            layout::RING_RECORDS as u64,
        );
    }
    forge(offset_of!(Header, last_serial), u64::MAX);
    forge(offset_of!(Header, rings_used), u32::MAX.into());
    assert_eq!(tracer.interrupt(), Some(0));
    let report = scratch.report();
    assert!(report.notices.iter().any(|notice| notice.text.contains("damaged one of its rings")));
    assert!(rings.metadata().unwrap().blocks() * 512 < 32 << 20);
    job.finish();
}

/// The tap has the kernel read memory that may not be there, on purpose.
const SUPPRESSION: &str = "{\nprobe\nMemcheck:Param\nwrite(buf)\n...\nobj:*libcommprobe-tap*\n}\n";

fn valgrind_finds_no_fault_in_the_tap() {
    let scratch = Scratch::new();
    fs::write(scratch.path("known"), SUPPRESSION).unwrap();
    let flags = "--probe tap -- valgrind -q --fair-sched=yes --trace-children=yes --log-file=log-%p --suppressions=known";
    let nccl = transport("2.27.5", "--collectives 20 --channels 2 --flush --plugin 4");
    for words in ["calls lifecycle", &nccl] {
        let mut tracer = scratch.tracer(flags);
        let (report, _) = scratch.record(driver::add_to(&mut tracer, "", words));
        assert!(report.hops.iter().any(|hop| hop.steps > 0), "{words}");
    }
    let logs = fs::read_dir(scratch.path("")).unwrap().flatten();
    let logs = logs.filter(|entry| entry.file_name().to_string_lossy().starts_with("log-"));
    let logs = Vec::from_iter(logs.map(|entry| fs::read_to_string(entry.path()).unwrap()));
    // NCCL has complaints of its own.
    assert!(logs.len() >= 3 && !logs.concat().contains("libcommprobe-tap"), "{}", logs.concat());
}

fn huge_and_deep_input_is_refused_under_a_memory_cap() {
    let scratch = Scratch::new();
    let entities =
        (1..12).map(|n| format!("<!ENTITY e{n} \"{}\">", format!("&e{};", n - 1).repeat(10)));
    let laughs = format!("<!DOCTYPE system [<!ENTITY e0 \"ha\">{}]>", String::from_iter(entities));
    let files = [
        ("deep.xml", format!("<system>{}", "<pci>".repeat(1 << 20))),
        ("wide.xml", format!("<system>{}</system>", "<cpu/>".repeat(1 << 20))),
        ("laughs.xml", laughs + "<system version=\"&e11;\"/>"),
        ("deep.json", format!("{{\"schema\": 1, \"topology\": {}", "{\"a\": [".repeat(1 << 19))),
    ];
    files.iter().for_each(|(name, text)| fs::write(scratch.path(name), text).unwrap());
    fs::File::create(scratch.path("huge")).unwrap().set_len(1 << 40).unwrap();
    for file in files.iter().map(|file| file.0).chain(["huge", "/dev/zero"]) {
        for words in ["topo --from", "doctor --log", "model fit", "report"] {
            let mut capped = scratch.program("prlimit", "--data=536870912 --cpu=20");
            let (code, _, said) = outcome(capped.arg(commprobe()).args(words.split(' ')).arg(file));
            assert!(
                code == 1 && said.contains(file) && said.len() < 1000,
                "{words} {file}: {said}"
            );
        }
    }
}
