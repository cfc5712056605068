//! A job under a memory limit, and one in a cgroup that the tracer's own mounts do not show.

use std::fs;

use crate::support::driver::{self, Endless};
use crate::support::{Scratch, commprobe, succeeded};

trials! {
    the_rings_take_a_small_share_of_a_memory_limit [lab, workloads],
    a_quota_is_read_from_a_neighbouring_container [lab, workloads],
}

fn group(name: &str, controller: &str, limit: (&str, &str)) -> String {
    let folder = format!("/sys/fs/cgroup/{name}");
    fs::write("/sys/fs/cgroup/cgroup.subtree_control", format!("+{controller}")).unwrap();
    fs::create_dir(&folder).unwrap();
    fs::write(format!("{folder}/{}", limit.0), limit.1).unwrap();
    folder
}

fn the_rings_take_a_small_share_of_a_memory_limit() {
    let (scratch, folder) = (Scratch::new(), group("tight", "memory", ("memory.max", "32M")));
    // The recorder stands still from when it has seen the job, whose calls would fill 28 MB.
    let script = format!(
        "echo $$ >{folder}/cgroup.procs; (sleep 0.5; kill -STOP $PPID; sleep 1.5) | \"$0\" \"$@\"; \
         kill -CONT $PPID"
    );
    let mut tracer = scratch.tracer("--probe tap -- sh -c");
    driver::add_to(tracer.arg(script), "", "calls flood --rate 200000")
        .env("LD_LIBRARY_PATH", driver::file("mock"));
    let (report, _) = scratch.record(&mut tracer);
    let peak: u64 =
        fs::read_to_string(format!("{folder}/memory.peak")).unwrap().trim().parse().unwrap();
    assert!(
        report.capture.lost_events > 0 && report.hops[0].steps > 0 && peak < 12 << 20,
        "{peak}"
    );
}

/// Each has a cgroup namespace and a mount of its own, as pods have.
fn a_quota_is_read_from_a_neighbouring_container() {
    let scratch = Scratch::new();
    let in_container = |folder: String| {
        let mut shell = scratch.program("sh", "-c");
        let inside = "umount -l /sys/fs/cgroup; mount -t cgroup2 none /sys/fs/cgroup; exec \"$@\"";
        shell.arg(format!("echo $$ >{folder}/cgroup.procs; exec unshare --cgroup --mount sh -c '{inside}' sh \"$@\"")).arg("sh");
        shell
    };
    let mut job = in_container(group("pod", "cpu", ("cpu.max", "30000 100000")));
    driver::add_to(&mut job, "", "calls bypass").env("LD_LIBRARY_PATH", driver::file("mock"));
    let (job, mut tracer) =
        (Endless::start(&mut job), in_container(group("agent", "cpu", ("cpu.max", "max"))));
    let words = format!(
        "{} trace collective --probe sched -d 0.3 -o job.trace -p {}",
        commprobe(),
        job.pid()
    );
    succeeded(tracer.args(words.split(' ')).output().unwrap());
    let notes = succeeded(scratch.command("internal dump job.trace").output().unwrap());
    assert!(notes.contains("quota_us: 30000"), "{notes}");
    job.finish();
}
