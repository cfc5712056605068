//! A report's "Fix now" and "At launch", run as they are printed, on NCCL's transport and on Open MPI.

use std::collections::BTreeSet;

use crate::support::driver::{self, Endless, transport};
use crate::support::late_job::{LateJob, Program};
use crate::support::needs::allowed_cpus;
use crate::support::whole_job::list;
use crate::support::{Scratch, succeeded};
use crate::workloads;

trials! {
    a_busy_task_is_escaped_in_a_shell [workloads, ebpf, two_cpus],
    a_busy_task_is_escaped_under_mpirun [workloads, mpirun, ebpf, two_cpus],
    a_busy_task_is_escaped_under_torchrun [workloads, torchrun, ebpf, two_cpus],
    a_rank_without_a_proxy_is_moved_whole [late_jobs, ebpf, two_cpus],
    a_launch_that_has_ended_names_no_process_to_fix [workloads, ebpf, two_cpus],
}

/// The command after a label of the default report.
#[track_caller]
pub fn printed(report: &str, label: &str) -> String {
    let line = report.lines().find_map(|line| line.trim_start().strip_prefix(label));
    line.unwrap_or_else(|| panic!("{report}")).trim().to_owned()
}

/// A fault, and the job that has it.
pub struct Patient<'a> {
    pub cause: &'a str,
    /// Runs first in the shell that starts the job, as a way into a cgroup does.
    pub setting: &'a str,
    /// What stands before the job's `arguments`, and binds it badly.
    pub launcher: &'a str,
    pub arguments: &'a str,
    pub seconds: f64,
}

/// The causes of its warnings. A virtual CPU may truly be slow to wake at any time, and the host's own
/// tasks may truly take one.
pub fn warnings(scratch: &Scratch, pid: u32, seconds: f64) -> BTreeSet<String> {
    scratch.record(&mut scratch.tracer(&format!("-p {pid} -d {seconds}")));
    let report = scratch.json();
    let grave = list(&report, "findings").iter().filter(|it| {
        let is_the_hosts = it["cause"] == "cpu-contention"
            && !["hog", "nccl-driver"].iter().any(|name| it["culprit"] == *name);
        it["severity"] != "info" && it["cause"] != "wakeup-latency" && !is_the_hosts
    });
    grave.map(|finding| finding["cause"].as_str().unwrap().to_owned()).collect()
}

impl Patient<'_> {
    pub fn start(&self, scratch: &Scratch, line: &str) -> Endless {
        let mut shell = scratch.shell(&format!("{}\n{line}", self.setting));
        shell.envs(scratch.tap_environment());
        shell.envs(
            ["OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"].map(|name| (name, "1")),
        );
        Endless::start(driver::prepare(&mut shell, ""))
    }

    /// Gives the report that it followed.
    #[track_caller]
    pub fn cure(&self, scratch: &Scratch) -> String {
        let job = self.start(scratch, &format!("{} {}", self.launcher, self.arguments));
        let mut before = warnings(scratch, job.pid(), self.seconds);
        let report = scratch.brief();
        assert!(report.lines().next().unwrap().contains(self.cause), "{report}");
        before.remove(self.cause);
        let assert_cured = |job: Endless, by: &str| {
            let after = warnings(scratch, job.pid(), self.seconds);
            assert!(after.is_subset(&before), "{report}\nafter {by}:\n{}", scratch.text());
            job.finish();
        };
        let now = printed(&report, "Fix now:");
        assert_cured(job, &succeeded(scratch.shell(&now).output().unwrap()));
        let at_launch = printed(&report, "At launch:");
        let line =
            at_launch.replace("ARGUMENTS", self.arguments).replace("COMMAND", self.arguments);
        assert_cured(self.start(scratch, &line), &at_launch);
        report
    }
}

pub fn endless_transport() -> String {
    format!("nccl-driver {}", transport("2.27.5", "--collectives 0 --spin"))
}

/// The launcher puts the job on the first CPU, where a busy task is.
fn escapes(launcher: &str, arguments: &str, expected: &str) {
    let (scratch, cpu) = (Scratch::new(), allowed_cpus()[0]);
    let _hog = workloads::spinner(&scratch, "hog", cpu);
    let (launcher, arguments) = (
        &launcher.replace("CPU", &cpu.to_string()),
        &format!("{arguments} {}", endless_transport()),
    );
    let report =
        Patient { cause: "cpu-contention", setting: "", launcher, arguments, seconds: 0.7 }
            .cure(&scratch);
    assert!(printed(&report, "At launch:").ends_with(expected), "{report}");
}

fn a_busy_task_is_escaped_in_a_shell() {
    escapes("taskset -c CPU", "", "COMMAND");
}

fn a_busy_task_is_escaped_under_mpirun() {
    escapes("taskset -c CPU mpirun --bind-to core", "-n 1", "mpirun --bind-to none ARGUMENTS");
}

fn a_busy_task_is_escaped_under_torchrun() {
    escapes(
        "taskset -c CPU torchrun",
        "--standalone --local-addr 127.0.0.1 --no-python",
        "torchrun ARGUMENTS",
    );
}

fn a_rank_without_a_proxy_is_moved_whole() {
    let cpu = allowed_cpus()[0];
    let job = LateJob::start_on(Program::OpenMpi(1000), 1, &[cpu]);
    let (scratch, pid) = (&job.scratch, job.group.pid());
    let _hog = workloads::spinner(scratch, "hog", cpu);
    assert_eq!(warnings(scratch, pid, 0.7), ["cpu-contention".to_owned()].into());
    let report = scratch.brief();
    assert!(!report.contains("NCCL") && !report.contains("proxy"), "{report}");
    succeeded(scratch.shell(&printed(&report, "Fix now:")).output().unwrap());
    assert_eq!(warnings(scratch, pid, 0.7), [].into(), "{report}");
}

fn a_launch_that_has_ended_names_no_process_to_fix() {
    let (scratch, cpu) = (Scratch::new(), allowed_cpus()[0]);
    let _hog = workloads::spinner(&scratch, "hog", cpu);
    let words = transport("2.27.5", "--collectives 3000 --spin");
    scratch.record(driver::add_to(
        &mut scratch.tracer(&format!("-- taskset -c {cpu}")),
        "",
        &words,
    ));
    let report = scratch.brief();
    assert!(
        printed(&report, "At launch:").starts_with("taskset") && !report.contains("Fix now"),
        "{report}"
    );
}
