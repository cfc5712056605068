//! Attaching to real verbs jobs that are already running, some as a container's process would be.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;
use std::time::Duration;

use commprobe_host::process;
use commprobe_trace::{Block, EventKind, Note, Reader, Timestamp};

use super::verbs::server_and_client;
use super::whole_job_verdicts::SoftwareNicAside;
use crate::support::driver::Endless;
use crate::support::injection::{Tally, inject};
use crate::support::needs::{self, WITNESS, built};
use crate::support::whole_job::{Waiting, list};
use crate::support::{Background, Report, Scratch, succeeded, wait_for};

trials! {
    a_default_attach_has_every_hop_and_the_first_finding_of_a_launch [lab, workloads],
    later_connections_are_counted_exactly [lab],
    a_failure_between_windows_is_found [lab],
    perftest_goes_on_with_the_tap_injected [lab],
    a_job_in_its_own_namespaces_gives_its_hops [lab],
    a_pod_is_found_by_its_cgroup_and_its_ends_are_paired_again [lab],
    libfabrics_unsignalled_ping_pong_is_timed [lab],
    ucxs_unsignalled_ping_pong_is_timed [lab],
}

/// Runs both ends in new namespaces, with a copy of libibverbs and its provider that only they see.
fn contained(scratch: &Scratch, prelude: &str, both_ends: &str) -> Background {
    let libraries = "/usr/lib/x86_64-linux-gnu";
    let script = format!(
        "{prelude}
         mkdir own; mount -t tmpfs none own
         cp {libraries}/libibverbs.so.1 {libraries}/libibverbs/librxe-* own
         mount --bind own {libraries}/libibverbs
         export LD_LIBRARY_PATH=$PWD/own
         {both_ends}"
    );
    let job = Background::start(
        scratch.program("unshare", "--mount --pid --fork --mount-proc sh -c").arg(script),
    );
    await_connection(scratch);
    job
}

fn await_connection(scratch: &Scratch) {
    wait_for("both ends to connect", || {
        let listing = scratch.program("rdma", "resource show qp").output().unwrap().stdout;
        (String::from_utf8(listing).unwrap().matches("type RC state RTS").count() == 2)
            .then_some(())
    });
}

fn stop(job: Background, scratch: &Scratch) {
    drop(job);
    wait_for("the queue pairs to go", || {
        let listing = scratch.program("rdma", "resource show qp").output().unwrap().stdout;
        (!String::from_utf8(listing).unwrap().contains("type RC")).then_some(())
    });
}

#[track_caller]
fn assert_both_directions(report: &Report, basis: &str) {
    let hops = report.hops.iter().filter(|hop| hop.basis == basis && hop.timed_steps > 0);
    let ends: Vec<_> =
        hops.map(|hop| [&hop.from, &hop.to].map(|end| end.as_deref().unwrap_or("?"))).collect();
    assert_eq!(
        ends,
        [["0", "1"], ["1", "0"]],
        "{:?} {:?} {:?}",
        report.counts(),
        report.notices,
        report.capture
    );
}

/// Rank 1's proxy has to share one CPU with its GPU, and rank 0's has three.
fn start_narrowly_bound(scratch: &Scratch, mut starter: Command, rounds: u32) -> Waiting {
    let words = format!("--net rxe --cpus 0,1 --bytes 512 --rounds {rounds}");
    let job = Waiting::start_by(&mut starter, &words);
    let mut widen = scratch.program("taskset", &format!("-a -c -p 0,2,3 {}", job.pids[&0]));
    succeeded(widen.output().unwrap());
    job
}

#[track_caller]
fn assert_has_the_fault_and_both_hops(scratch: &Scratch) {
    let report = scratch.json();
    let hops = list(&report, "hops").iter().filter(|hop| hop["alpha_ns"]["p50"].is_u64());
    let ends = hops.clone().map(|hop| ["from", "to"].map(|end| hop[end].as_str().unwrap_or("?")));
    eprint!(
        "{:?} timed steps ",
        Vec::from_iter(hops.filter_map(|hop| hop["timed_steps"].as_u64()))
    );
    assert_eq!(BTreeSet::from_iter(ends), [["0", "1"], ["1", "0"]].into(), "{}", scratch.text());
    let first = &report["findings"][0];
    assert!(first["cause"] == "narrow-binding" && first["rank"] == 1, "{}", scratch.text());
}

/// A thread that waits as the scheduler is last read would seem to wait for the rest of the trace.
#[track_caller]
fn assert_ends_with_the_last_switch(scratch: &Scratch) {
    let mut reader = Reader::open(fs::File::open(scratch.path("job.trace")).unwrap()).unwrap();
    let (mut block, [mut switch, mut end]) = (Block::default(), [Timestamp(0); 2]);
    while reader.next_block(&mut block).unwrap() {
        for event in &block.events {
            end = end.max(event.time);
            if matches!(event.kind, EventKind::Switch { .. }) {
                switch = event.time;
            }
        }
        if let Some(Note::End { time }) = block.notes.last() {
            end = end.max(*time);
        }
    }
    eprint!("ends {} ns after its last switch ", end.since(switch));
    assert!(end.since(switch) < 100_000_000);
}

/// The launch takes minutes, so only `--thorough` has it.
fn a_default_attach_has_every_hop_and_the_first_finding_of_a_launch() {
    let (_nic, scratch) = (SoftwareNicAside::new(), Scratch::new());
    if needs::is_thorough() {
        let scratch = Scratch::new();
        start_narrowly_bound(&scratch, scratch.tracer("--"), 400).finish(&scratch);
        assert_has_the_fault_and_both_hops(&scratch);
    }
    let job = start_narrowly_bound(&scratch, scratch.program("env", ""), 0);
    job.begin(&scratch);
    // The default time gives an emulated hop about five steps, and by chance none.
    let time = if needs::is_thorough() { "" } else { " -d 30" };
    let (report, _) = scratch.record(&mut scratch.tracer(&format!("-p {}{time}", job.group.pid())));
    report.assert_whole();
    assert_ends_with_the_last_switch(&scratch);
    assert_has_the_fault_and_both_hops(&scratch);
    let windows = report.capture.windows.unwrap();
    eprint!("in {} windows of {} ns ", windows.count, scratch.json()["capture"]["duration_ns"]);
    assert!(windows.coverage_percent <= 1.0, "{windows:?}");
}

fn later_connections_are_counted_exactly() {
    for is_injected in [true, false] {
        let scratch = Scratch::new();
        let job = Endless::start(&mut scratch.program(built(WITNESS), "later"));
        let mut tracer = match is_injected {
            true => inject(&scratch, job.pid()),
            false => scratch.attach(&format!("-p {} -d 10m --budget 100%", job.pid())),
        };
        wait_for("the recording to have a step", || {
            std::thread::sleep(Duration::from_millis(500));
            scratch.report().hops.first().map(drop)
        });
        fs::write(scratch.path("go"), "").unwrap();
        let sent = job.finish();
        assert!(tracer.0.wait().unwrap().success());
        let mut report = scratch.report();
        report.hops.retain(|hop| hop.bytes != 7 * hop.steps);
        report.assert_whole();
        assert_eq!(report.totals(), sent, "injected: {is_injected}, {:?}", report.counts());
    }
}

fn a_failure_between_windows_is_found() {
    let scratch = Scratch::new();
    let job = Background::start(&mut scratch.program(built(WITNESS), "failing"));
    await_connection(&scratch);
    let mut tracer = scratch.attach(&format!("-p {} -d 3", job.pid()));
    std::thread::sleep(Duration::from_secs(1));
    fs::write(scratch.path("go"), "").unwrap();
    assert!(tracer.0.wait().unwrap().success());
    scratch.assert_opens_with("completion-error, critical");
    stop(job, &scratch);
}

fn perftest_goes_on_with_the_tap_injected() {
    let mut tally = Tally::new(Duration::from_secs(3));
    for _ in 0..if needs::is_thorough() { 5 } else { 1 } {
        let scratch = Scratch::new();
        let job =
            contained(&scratch, "", &server_and_client("ib_send_lat -x 1 -F -n 1000000 -s 8"));
        let is_perftest =
            |pid: &u32| process::stat(*pid).is_some_and(|it| it.comm == "ib_send_lat");
        let ranks = Vec::from_iter(process::family([job.pid()]).into_iter().filter(is_perftest));
        tally.exercise(&scratch, job.pid(), &ranks);
        let (report, _) = scratch.record(&mut scratch.tracer(&format!("-p {} -d 0.5", job.pid())));
        assert_both_directions(&report, "one-way");
        assert!(ranks.len() == 2 && report.capture.windows.is_none());
        stop(job, &scratch);
    }
    tally.tell("perftest");
}

fn a_job_in_its_own_namespaces_gives_its_hops() {
    let scratch = Scratch::new();
    let job = contained(&scratch, "", &server_and_client("ib_write_lat -x 1 -F -n 1000000 -s 8"));
    // An emulated step takes about as long as all the windows that 1 % buys in this time.
    let words = format!("-p {} -d 3 --budget 20%", job.pid());
    let (report, _) = scratch.record(&mut scratch.tracer(&words));
    assert_both_directions(&report, "sender-ack");
    assert!(report.capture.windows.is_some_and(|windows| windows.count > 0));
    stop(job, &scratch);
}

fn a_pod_is_found_by_its_cgroup_and_its_ends_are_paired_again() {
    let (scratch, cgroup) = (Scratch::new(), "/sys/fs/cgroup/kubepods/pod12-34/container");
    fs::create_dir_all(cgroup).unwrap();
    let job = contained(
        &scratch,
        &format!("echo 0 >{cgroup}/cgroup.procs"),
        &server_and_client("ibv_rc_pingpong -g 1 -n 100000000 -s 64"),
    );
    let (report, _) = scratch.record(&mut scratch.tracer("--pod 12-34 -d 2 --budget 100%"));
    assert_both_directions(&report, "one-way");
    for selector in ["--cgroup /sys/fs/cgroup/kubepods", "--all"] {
        scratch.record(&mut scratch.tracer(&format!("{selector} -d 0.5 --probe sched")));
        let report = scratch.json();
        let ranks = list(&report, "threads").iter().filter_map(|thread| thread["rank"].as_u64());
        assert_eq!(BTreeSet::from_iter(ranks), [0, 1].into(), "{selector}: {report}");
    }
    stop(job, &scratch);
}

fn libfabrics_unsignalled_ping_pong_is_timed() {
    let program = "fi_pingpong -p verbs -e msg -I 10000000 -S 64";
    assert_mostly_timed(&format!("{program} -B 20480"), &format!("{program} -P 20480 10.77.0.1"));
}

fn ucxs_unsignalled_ping_pong_is_timed() {
    let program = "ucx_perftest -t am_lat -d rxe0:1 -x rc_verbs -n 10000000 -f -p 20480";
    assert_mostly_timed(program, &format!("{program} 10.77.0.1"));
}

/// The server listens on port 20480.
fn assert_mostly_timed(server: &str, client: &str) {
    let scratch = Scratch::new();
    let both_ends = format!(
        "RANK=0 {server} &
         until grep -q ':5000 .* 0A ' /proc/net/tcp; do sleep 0.2; done
         RANK=1 {client}"
    );
    let job = contained(&scratch, "", &both_ends);
    let (report, _) =
        scratch.record(&mut scratch.tracer(&format!("-p {} -d 2 --budget 100%", job.pid())));
    assert_both_directions(&report, "one-way");
    let timed: u64 = report.hops.iter().map(|hop| hop.timed_steps).sum();
    let steps: u64 = report.hops.iter().map(|hop| hop.steps).sum();
    eprint!("{timed} of {steps} timed ");
    assert!(timed > steps / 2, "{:?}", report.hops);
    stop(job, &scratch);
}
