//! The tap inside jobs that fork, exec, unload libraries and hide in namespaces.

use std::fs;
use std::os::unix::process::CommandExt;

use super::command_line::outcome;
use crate::support::driver::{self, Endless, traced, transport};
use crate::support::{NOBODY, Scratch};

trials! {
    it_survives_fork_dlclose_threads_and_exec [workloads],
    it_is_switched_on_and_off_by_later_recordings [workloads],
    it_needs_no_root [workloads, root],
    it_lands_on_the_kernels_clock_inside_time_and_pid_namespaces [workloads, ebpf],
    a_second_recorder_leaves_it_to_the_first [workloads],
    a_full_ring_drops_and_counts_and_never_blocks [workloads],
    many_short_processes_wait_for_a_recorder_that_is_held_up [workloads],
    env_keeps_the_users_libraries_and_plugin,
    env_refuses_a_folder_that_ld_preload_cannot_hold,
}

fn it_survives_fork_dlclose_threads_and_exec() {
    let (report, _) = traced(&Scratch::new(), "", "", "calls lifecycle");
    let mut steps = Vec::from_iter(report.counts().into_iter().map(|hop| hop.1));
    steps.sort_unstable();
    assert_eq!(steps, [7, 100, 100, 100, 100, 100]);
}

fn it_is_switched_on_and_off_by_later_recordings() {
    let scratch = Scratch::new();
    let job = Endless::with_dormant_tap(
        &scratch,
        &transport("2.32.7", "--collectives 0 --channels 2 --depth 4 --sizes 64,200000"),
    );
    for _ in 0..2 {
        let (report, _) = scratch.record(&mut scratch.tracer(&format!("-p {} -d 0.3", job.pid())));
        report.assert_whole();
        assert_eq!(
            (report.source("tap").state.as_str(), report.source("uprobe").state.as_str()),
            ("on", "off")
        );
        // Both ends are paired again after the first few steps.
        let steps = |basis| {
            report.hops.iter().filter(|hop| hop.basis == basis).map(|hop| hop.steps).sum::<u64>()
        };
        assert!(
            steps("one-way") > 1000 && steps("sender-ack") <= 16 && steps("receiver-only") == 0,
            "{:?}",
            report.counts()
        );
    }
    job.finish();
}

fn it_needs_no_root() {
    let scratch = Scratch::new();
    for name in ["nccl-driver", "mock/libibverbs.so.1"] {
        fs::copy(driver::file(name), scratch.path(name.trim_start_matches("mock/"))).unwrap();
    }
    let mut command = scratch.program(scratch.path("nccl-driver"), "calls flood --rate 10000");
    let job = Endless::start(
        command
            .envs(scratch.tap_environment())
            .env("LD_LIBRARY_PATH", scratch.path(""))
            .uid(NOBODY)
            .gid(NOBODY),
    );
    let (report, _) = scratch.record(
        &mut scratch
            .unprivileged(&format!("trace collective -o job.trace -d 0.3 -p {}", job.pid())),
    );
    assert!(
        report.source("sched").state == "off" && report.hops[0].timed_steps > 100,
        "{:?}",
        report.counts()
    );
    job.finish();
}

pub fn it_lands_on_the_kernels_clock_inside_time_and_pid_namespaces() {
    let scratch = Scratch::new();
    let mut tracer =
        scratch.tracer("-- unshare --time --monotonic 86400 --pid --fork --mount-proc");
    let words = transport("2.27.5", "--collectives 3 --poll-delay 100ms");
    let (report, sent) = scratch.record(driver::add_to(&mut tracer, "", &words));
    report.assert_whole();
    assert_eq!(report.totals(), sent);
    // The scheduler's events and the tap's meet in one thread, on one clock.
    let proxy = &report.threads[0];
    assert!(
        proxy.role == "proxy" && proxy.scheduling.as_ref().unwrap().lost_ns["irq"] > 0,
        "{proxy:?}"
    );
    assert!(report.hops[0].alpha_ns.causes.as_ref().unwrap()["irq"] > 0);
    assert!(
        scratch
            .report_with("--steps")
            .steps
            .iter()
            .all(|step| step.start_ns.unwrap() < 600_000_000_000)
    );
}

fn a_second_recorder_leaves_it_to_the_first() {
    let (scratch, other) = (Scratch::new(), Scratch::new());
    let job = Endless::with_dormant_tap(&scratch, "calls flood --rate 10000");
    let first = scratch.attach(&format!("-p {}", job.pid()));
    let (second, _) = other.record(&mut other.tracer(&format!("-p {} -d 0.2", job.pid())));
    assert!(
        second.notices[0].text.contains("another commprobe")
            && !second.has_notice("no-network-hop"),
        "{:?}",
        second.notices
    );
    assert_eq!(first.interrupt(), Some(0));
    assert!(scratch.report().notices.is_empty() && scratch.report().hops[0].steps > 100);
    job.finish();
}

fn a_full_ring_drops_and_counts_and_never_blocks() {
    let scratch = Scratch::new();
    let mut tracer = scratch.tracer("-- sh -c");
    tracer.arg("kill -STOP $PPID; \"$0\" \"$@\"; kill -CONT $PPID; sleep 0.1");
    let (report, _) = scratch.record(driver::add_to(&mut tracer, "", "calls count 200000"));
    assert!(report.has_notice("lost-events"));
    let proxy = &scratch.json()["threads"][0];
    let recorded = proxy["posts"].as_u64().unwrap() + proxy["completions"].as_u64().unwrap();
    assert_eq!(recorded + report.capture.lost_events, 400_000);
}

fn many_short_processes_wait_for_a_recorder_that_is_held_up() {
    let scratch = Scratch::new();
    let mut tracer = scratch.tracer("-- sh -c");
    tracer.arg("kill -STOP $PPID; for _ in $(seq 24); do \"$0\" \"$@\"; done; kill -CONT $PPID");
    let (report, _) = scratch.record(driver::add_to(&mut tracer, "", "calls count 10"));
    assert_eq!(report.counts(), [("sender-ack", 10, 80); 24]);
}

fn env_keeps_the_users_libraries_and_plugin() {
    let scratch = Scratch::new();
    let script = "eval \"$($0 env)\"; eval \"$($0 env)\"; echo $LD_PRELOAD $NCCL_PROFILER_PLUGIN $COMMPROBE_NEXT_PROFILER";
    let run = |plugin| {
        let mut shell = scratch.program("sh", "-c");
        shell
            .arg(script)
            .arg(crate::support::commprobe())
            .env("LD_PRELOAD", "libm.so.6")
            .env("NCCL_PROFILER_PLUGIN", plugin);
        outcome(&mut shell).1
    };
    let (kept, disabled) = (run("it's mine"), run("none"));
    let mut files = fs::read_dir(scratch.path("commprobe")).unwrap().flatten().map(|it| it.path());
    let tap = files.find(|path| path.is_file()).unwrap();
    let preloaded = tap.with_file_name("$PLATFORM").join(tap.file_name().unwrap());
    assert_eq!(kept, format!("libm.so.6:{} {} it's mine\n", preloaded.display(), tap.display()));
    assert_eq!(disabled, format!("libm.so.6:{} none\n", preloaded.display()));
}

fn env_refuses_a_folder_that_ld_preload_cannot_hold() {
    let (code, stdout, stderr) = outcome(Scratch::new().command("env --dir").arg("my tools"));
    assert!(code == 1 && stdout.is_empty() && stderr.contains("space or a colon"), "{stderr}");
}
