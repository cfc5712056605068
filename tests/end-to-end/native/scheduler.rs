//! Real contention and real migrations.

use std::thread::sleep;
use std::time::Duration;

use crate::support::needs::allowed_cpus;
use crate::support::{Background, Scratch, pin};
use crate::workloads;

trials! {
    a_busy_loop_on_a_proxys_cpu_is_named [ebpf, two_cpus],
    forced_migrations_are_counted_exactly [ebpf, two_cpus],
    a_job_with_no_network_hop_still_gets_its_stalls [ebpf],
    yields_are_told_from_preemptions [ebpf],
}

/// Two ranks on a CPU each, and the pid of rank 1.
pub fn pinned_ring(scratch: &Scratch) -> (Background, u32) {
    let words =
        "bench all-reduce --transport shm --ranks 2 --proxy inline -b 1K --compute 50us -d 60";
    let ring = Background::start(&mut scratch.command(words));
    let ranks = ["rank0", "rank1"].map(|name| ring.descendant(name));
    sleep(Duration::from_millis(200));
    ranks.into_iter().zip(allowed_cpus()).for_each(|(pid, cpu)| pin(pid, cpu));
    (ring, ranks[1])
}

fn a_busy_loop_on_a_proxys_cpu_is_named() {
    let scratch = Scratch::new();
    let (ring, victim) = pinned_ring(&scratch);
    let _hog = workloads::spinner(&scratch, "data_loader", allowed_cpus()[1]);
    let (report, text) = scratch.record(&mut scratch.tracer(&format!("-p {} -d 1", ring.pid())));
    report.assert_whole();
    let hop = report.hops.iter().find(|hop| hop.to.as_deref() == Some("1")).unwrap();
    let causes = hop.alpha_ns.causes.as_ref().unwrap();
    assert!(causes["preempted"] > hop.alpha_ns.total.unwrap() / 2, "{causes:?}");
    for culprit in
        [&hop.culprits[0], &report.thread(victim).scheduling.as_ref().unwrap().culprits[0]]
    {
        assert_eq!((culprit.name.as_str(), culprit.cause.as_str()), ("data_loader", "preempted"));
    }
    assert!(text.contains("data_loader"), "{text}");
}

fn forced_migrations_are_counted_exactly() {
    let scratch = Scratch::new();
    let (ring, moved) = pinned_ring(&scratch);
    let tracer = scratch.attach(&format!("-p {}", ring.pid()));
    for cpu in allowed_cpus().into_iter().take(2).cycle().take(24) {
        pin(moved, cpu);
        sleep(Duration::from_millis(10));
    }
    assert_eq!(tracer.interrupt(), Some(0));
    let report = scratch.report();
    let migrations = [ring.descendant("rank0"), moved].map(|tid| report.thread(tid).migrations);
    assert_eq!(migrations, [Some(0), Some(24)]);
}

fn a_job_with_no_network_hop_still_gets_its_stalls() {
    let scratch = Scratch::new();
    let [job, _hog] = ["inference", "\x1b[31mhog"]
        .map(|name| workloads::spinner(&scratch, name, allowed_cpus()[0]));
    let (report, text) = scratch.record(&mut scratch.tracer(&format!("-p {} -d 0.5", job.pid())));
    assert!(report.has_notice("no-network-hop") && report.hops.is_empty());
    let thread = report.thread(job.pid());
    assert!(
        thread.migrations == Some(0)
            && thread.scheduling.as_ref().unwrap().stalled_ns > 100_000_000
    );
    assert!(
        scratch.text().contains("No network hop")
            && text.contains("\\u{1b}[31mhog")
            && !text.contains('\x1b'),
        "{text}"
    );
}

fn yields_are_told_from_preemptions() {
    let (scratch, cpu) = (Scratch::new(), allowed_cpus()[0]);
    let yielder = Background::start(workloads::command(&scratch, "yield").arg("yielder"));
    pin(yielder.descendant("yielder"), cpu);
    let spinner = workloads::spinner(&scratch, "spinner", cpu);
    let (report, _) = scratch.record(&mut scratch.tracer(&format!(
        "-p {},{} -d 0.5",
        yielder.pid(),
        spinner.pid()
    )));
    let switches =
        |job: &Background| &report.thread(job.pid()).scheduling.as_ref().unwrap().switches;
    assert!(switches(&yielder)["yielded"] > 10, "{:?}", switches(&yielder));
    assert!(switches(&spinner)["yielded"] == 0 && switches(&spinner)["preempted"] > 10);
}
