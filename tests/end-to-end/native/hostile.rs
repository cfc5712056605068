//! Jobs and files at and past the limits. The job is unharmed, and every loss is counted.

use std::fs;
use std::mem::offset_of;
use std::os::unix::fs::{FileExt, MetadataExt};

use commprobe_abi::segment::{self as layout, Cursor, Header};

use super::command_line::outcome;
use super::harmless::is_recording;
use crate::support::driver::{self, Endless, transport};
use crate::support::{Scratch, commprobe, succeeded};

trials! {
    a_thousand_threads_and_ten_thousand_queue_pairs_are_counted [workloads],
    a_fork_storm_beyond_the_descriptor_limit_loses_no_transfer [workloads],
    a_running_job_is_followed_through_exec [workloads],
    a_process_ends_with_its_last_thread [workloads, ebpf],
    forged_cursors_do_not_make_the_recorder_allocate_the_rings [workloads],
    valgrind_finds_no_fault_in_the_tap [workloads, valgrind],
    huge_and_deep_input_is_refused_under_a_memory_cap,
    a_log_at_the_limit_is_read_and_past_it_refused_under_a_memory_cap,
    a_trace_at_the_limit_of_queue_pairs_is_read_under_a_memory_cap [workloads],
}

fn a_thousand_threads_and_ten_thousand_queue_pairs_are_counted() {
    let scratch = Scratch::new();
    let mut tracer = scratch.tracer("--");
    let (report, kilobytes) = scratch.record(driver::add_to(&mut tracer, "", "calls crowd 1000"));
    let steps = report.hops.iter().map(|hop| hop.steps).sum::<u64>();
    report.assert_whole();
    assert_eq!(steps, 10_000);
    assert!(kilobytes.trim().parse::<u32>().unwrap() < 1000 * 16, "{kilobytes}");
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
    scratch.wait_for_steps();
    assert_eq!(tracer.interrupt(), Some(0));
    job.finish();
}

fn a_process_ends_with_its_last_thread() {
    let scratch = Scratch::new();
    assert_eq!(outcome(driver::add_to(&mut scratch.tracer("--"), "", "calls outlive")).0, 7);
    let dump = outcome(&mut scratch.command("internal dump job.trace")).1;
    let endings = Vec::from_iter(dump.lines().filter(|line| line.starts_with("ExitStatus")));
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
        let cursor = offset_of!(Header, cursors) + ring * size_of::<Cursor>();
        // How much is written, and the first chunk.
        forge(cursor + 16, (ring as u64 * 16) << 32);
        forge(cursor, 1 << 40);
        forge(offset_of!(Header, rings) + ring / 64 * 8, u64::MAX);
    }
    forge(offset_of!(Header, last_serial), u64::MAX);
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

fn in_512_mib(scratch: &Scratch, words: &str) -> (i32, String, String) {
    outcome(&mut scratch.program("prlimit", &format!("--as=536870912 {} {words}", commprobe())))
}

fn a_log_at_the_limit_is_read_and_past_it_refused_under_a_memory_cap() {
    let scratch = Scratch::new();
    let nics = String::from_iter((0..8).map(|nic| format!(" [{nic}]mlx5_{nic}:1/IB")));
    let start_of = |rank: usize, hca: &str| {
        let (host, gpu) = (rank / 8, rank % 8);
        let messages = [
            format!("NCCL_IB_HCA set to {hca}"),
            format!("NET/IB : Using{nics} [RO]; OOB eth0:192.0.2.1<0>"),
            format!("Setting affinity for GPU {gpu} to {}-{}", gpu * 14, gpu * 14 + 13),
            format!("Channel 00/0 : {rank}[{gpu}] -> 0[0] [send] via NET/IB/{gpu}/GDRDMA"),
        ];
        messages
            .map(|text| format!("node{host}:{0}:{0} [{gpu}] NCCL INFO {text}\n", 100 + gpu))
            .concat()
    };
    let full = String::from_iter((0..1 << 17).map(|rank| start_of(rank, "mlx5")));
    let unlike =
        String::from_iter((0..1 << 17).map(|rank| start_of(rank, &format!("{rank:0>2000}"))));
    for (name, text) in
        [("full", full.clone()), ("more", full + &start_of(1 << 17, "mlx5")), ("unlike", unlike)]
    {
        fs::write(scratch.path(name), text).unwrap();
        let (code, _, said) = in_512_mib(&scratch, &format!("doctor --log {name} --json"));
        assert_eq!(
            (code, said.contains("past the limit")),
            if name == "full" { (0, false) } else { (1, true) },
            "{said}"
        );
    }
}

fn a_trace_at_the_limit_of_queue_pairs_is_read_under_a_memory_cap() {
    let scratch = Scratch::new();
    succeeded(
        driver::add_to(&mut scratch.tracer("--probe tap --"), "", "calls churn 65564")
            .output()
            .unwrap(),
    );
    let (code, report, said) = in_512_mib(&scratch, "report job.trace --details");
    let headline = report.lines().find(|line| line.contains("events lost")).unwrap_or_default();
    assert!(
        code == 0 && headline.contains("65,535 steps") && headline.ends_with(" 56 events lost"),
        "{headline} {said}"
    );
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
