//! Attaching to a running job with eBPF alone.

use std::fs;

use super::command_line::outcome;
use crate::support::Scratch;
use crate::support::driver::{self, Endless, transport};

trials! {
    a_running_job_is_traced_in_windows_within_the_budget [workloads, ebpf],
    a_job_with_its_own_libraries_and_namespaces_is_found_from_its_launcher [workloads, ebpf],
    a_job_that_starts_or_connects_mid_trace_is_found [workloads, ebpf],
    queue_pairs_that_bypass_the_provider_are_called_unseen [workloads, ebpf],
    eight_ranks_with_large_heaps_are_all_in_the_first_windows [workloads, ebpf],
    a_job_that_seldom_posts_is_not_called_idle [workloads, ebpf],
    two_tracers_do_not_blind_each_other [workloads, ebpf],
    a_slurm_job_is_found_by_its_id [workloads, ebpf],
    a_selector_that_matches_nothing_says_so,
}

fn a_running_job_is_traced_in_windows_within_the_budget() {
    let scratch = Scratch::new();
    let job =
        Endless::plain(&scratch, &transport("2.21.5", "--collectives 0 --channels 2 --depth 2"));
    let (report, text) = scratch.record(&mut scratch.tracer(&format!("-p {} -d 2", job.pid())));
    report.assert_whole();
    let windows = report.capture.windows.as_ref().unwrap();
    assert!(
        windows.count >= 1 && windows.coverage_percent > 0.0 && windows.coverage_percent < 3.0,
        "{windows:?}"
    );
    assert!(text.contains("--budget 100%"), "{text}");
    // The mock has no kernel to ask for its peers, so each end is a hop.
    let bases: Vec<_> =
        report.counts().into_iter().map(|(basis, steps, bytes)| (basis, bytes / steps)).collect();
    assert_eq!(
        bases,
        [("receiver-only", 512), ("receiver-only", 512), ("sender-ack", 512), ("sender-ack", 512)]
    );
    job.finish();
}

fn a_job_with_its_own_libraries_and_namespaces_is_found_from_its_launcher() {
    let scratch = Scratch::new();
    fs::create_dir(scratch.path("private")).unwrap();
    let mut container = scratch.program("unshare", "--mount --pid --fork --mount-proc sh -c");
    container.arg("mount -t tmpfs none private; cp $LD_LIBRARY_PATH/lib* private; LD_LIBRARY_PATH=private \"$0\" \"$@\"");
    let job = Endless::start(driver::add_to(&mut container, "", "calls flood --rate 20000"));
    let (report, _) =
        scratch.record(&mut scratch.tracer(&format!("-p {} -d 0.7 --budget 100%", job.pid())));
    let hop = &report.hops[0];
    assert!(
        hop.timed_steps > 1000
            && hop.sender.device.as_deref() == Some("null_0")
            && report.capture.windows.is_none(),
        "{hop:?}"
    );
    job.finish();
}

fn a_job_that_starts_or_connects_mid_trace_is_found() {
    let waiting_launcher = "echo ready; until [ -e go ]; do sleep 0.05; done; \"$0\" \"$@\"";
    for (script, words) in
        [(waiting_launcher, "calls flood --rate 20000"), ("\"$0\" \"$@\"", "calls late")]
    {
        let scratch = Scratch::new();
        let job =
            Endless::start(driver::add_to(scratch.program("sh", "-c").arg(script), "", words));
        let mut tracer = scratch.attach(&format!("-p {} -d 2.5 --budget 100%", job.pid()));
        std::thread::sleep(std::time::Duration::from_millis(500));
        fs::write(scratch.path("go"), "").unwrap();
        assert!(tracer.0.wait().unwrap().success());
        assert!(scratch.report().hops[0].timed_steps > 1000, "{words}");
        job.finish();
    }
}

fn queue_pairs_that_bypass_the_provider_are_called_unseen() {
    let scratch = Scratch::new();
    for job in
        [Endless::plain, Endless::with_dormant_tap].map(|start| start(&scratch, "calls bypass"))
    {
        let (report, text) =
            scratch.record(&mut scratch.tracer(&format!("-p {} -d 0.5 --budget 100%", job.pid())));
        assert!(report.has_notice("no-posts") && text.contains("UCX"), "{text}");
        assert!(report.thread(job.pid()).scheduling.as_ref().unwrap().switches["slept"] > 10);
        job.finish();
    }
}

fn eight_ranks_with_large_heaps_are_all_in_the_first_windows() {
    let scratch = Scratch::new();
    let jobs = [(); 8].map(|()| Endless::plain(&scratch, "calls steady 200us --heap 200"));
    let pids = jobs.each_ref().map(|job| job.pid().to_string()).join(",");
    scratch.record(&mut scratch.tracer(&format!("-p {pids} -d 1.1")));
    let report = scratch.report();
    assert!(
        report.hops.len() == 8 && report.hops.iter().all(|hop| hop.timed_steps > 0),
        "{:?}",
        report.counts()
    );
    let notice = report.notices.iter().find(|notice| notice.kind == "windows").unwrap();
    assert!(
        notice.text.contains("under 100 timed steps") && notice.text.contains("--inject"),
        "{notice:?}"
    );
    jobs.into_iter().for_each(|job| drop(job.finish()));
}

fn a_job_that_seldom_posts_is_not_called_idle() {
    let scratch = Scratch::new();
    let job = Endless::plain(&scratch, "calls steady 310ms");
    let (report, text) = scratch.record(&mut scratch.tracer(&format!("-p {} -d 1.6", job.pid())));
    let says_so = report.notices.iter().any(|notice| notice.text.contains("The job does transfer"));
    assert!((says_so || !report.hops.is_empty()) && !report.has_notice("no-posts"), "{text}");
    job.finish();
}

fn two_tracers_do_not_blind_each_other() {
    let (first, second) = (Scratch::new(), Scratch::new());
    let job = Endless::plain(&first, "calls flood --rate 20000");
    let mut sampling = first.attach(&format!("-p {} -d 2.5", job.pid()));
    std::thread::sleep(std::time::Duration::from_millis(600));
    let (whole, _) =
        second.record(&mut second.tracer(&format!("-p {} -d 1.5 --budget 100%", job.pid())));
    assert!(sampling.0.wait().unwrap().success() && first.report().hops[0].timed_steps > 0);
    assert!(whole.hops[0].steps > 25_000, "{:?}", whole.counts());
    job.finish();
}

fn a_slurm_job_is_found_by_its_id() {
    let (scratch, id) = (Scratch::new(), 4_000_000_000 + std::process::id());
    let start = |id: u32| {
        Endless::start(driver::add_to(
            &mut scratch.program("env", ""),
            &format!("SLURM_JOB_ID={id}"),
            "calls bypass",
        ))
    };
    let [wanted, other] = [id, id + 1].map(start);
    let (report, text) = scratch.record(&mut scratch.tracer(&format!("--job {id} -d 0.2")));
    assert!(text.contains(&format!("\nSlurm job {id}")), "{text}");
    let traced =
        [&wanted, &other].map(|job| report.threads.iter().any(|thread| thread.tid == job.pid()));
    assert_eq!(traced, [true, false]);
    [wanted, other].into_iter().for_each(|job| drop(job.finish()));
}

fn a_selector_that_matches_nothing_says_so() {
    for (flags, what) in
        [("--pod 0000-none", "pod 0000-none"), ("--cgroup /no/such", "cgroup /no/such")]
    {
        let (code, _, stderr) = outcome(&mut Scratch::new().tracer(flags));
        assert!(code == 1 && stderr.contains(what), "{stderr}");
    }
}
