//! Attaching to perftest when it is already running, as a container's process would be.

use std::collections::BTreeSet;
use std::fs;

use super::verbs::server_and_client;
use crate::support::whole_job::list;
use crate::support::{Background, Report, Scratch, wait_for};

trials! {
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
    wait_for("both ends to connect", || {
        let listing = scratch.program("rdma", "resource show qp").output().unwrap().stdout;
        (String::from_utf8(listing).unwrap().matches("type RC state RTS").count() == 2)
            .then_some(())
    });
    job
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

fn a_job_in_its_own_namespaces_gives_its_hops() {
    let scratch = Scratch::new();
    let job = contained(&scratch, "", &server_and_client("ib_write_lat -x 1 -F -n 1000000 -s 8"));
    // Emulation makes attaching slow, so at 1 % a window would be minutes away.
    let (report, _) =
        scratch.record(&mut scratch.tracer(&format!("-p {} -d 12 --budget 50%", job.pid())));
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
