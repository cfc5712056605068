//! What is advised for a starved proxy, by where its job runs. The host has CPUs 0 to 3.

use super::*;

fn fix_with(context: LaunchContext, more: Option<Note>) -> String {
    let mut ring = Ring::warm_up(|_| ());
    ring.script.notes.push(Note::LaunchContext(LaunchContext { pid: Pid(2), ..context }));
    ring.starve();
    ring.script.notes.extend(more);
    ring.only_finding("cpu-contention", 1).fix.to_string()
}

#[test]
fn the_next_launch_is_in_the_terms_of_the_launcher_that_decides() {
    use Launcher::*;
    for (launchers, command) in [
        (vec![], "`taskset -c 0,2-3 COMMAND`"),
        (vec![Torchrun], "`taskset -c 0,2-3 torchrun ARGUMENTS`"),
        (vec![Srun, Mpirun], "`taskset -c 0,2-3 mpirun --bind-to none ARGUMENTS`"),
        (vec![Torchrun, Srun], "`srun --exclusive --cpus-per-task=4 ARGUMENTS`"),
        (vec![Torchrun, Kubernetes], "static CPU manager policy: 4 or more"),
    ] {
        let fix = fix_with(LaunchContext { launchers, ..LaunchContext::default() }, None);
        assert!(fix.starts_with("Fix now: `commprobe pin -p 2 --thread 2 --apply`"), "{fix}");
        assert!(fix.contains(command) && !fix.contains("NCCL"), "{fix}");
    }
    let fix = fix_with(LaunchContext { binds_openmp: true, ..LaunchContext::default() }, None);
    assert!(fix.contains("`OMP_PROC_BIND=false "), "{fix}");
}

#[test]
fn a_cpuset_without_room_names_who_can_help() {
    let file = Some("/sys/fs/cgroup/job/cpuset.cpus".to_owned());
    let cpuset = Some(Cpuset { cpus: CpuSet::from_list("1").unwrap(), file });
    let fix = fix_with(LaunchContext { cpuset, ..LaunchContext::default() }, None);
    assert!(!fix.contains('`') && fix.contains("The owner of hog"), "{fix}");
    assert!(fix.contains("Root can give it more, in /sys/fs/cgroup/job/cpuset.cpus"), "{fix}");
}

#[test]
fn no_move_is_advised_to_cpus_that_others_keep_busy() {
    let busy_ms = Vec::from_iter((0..4).map(|cpu| (cpu, 1000)));
    let fix = fix_with(LaunchContext::default(), Some(Note::CpuLoad { busy_ms }));
    assert!(fix.starts_with("Fix now: none: no CPU is free on this host"), "{fix}");
}

#[test]
fn a_job_that_has_ended_has_only_its_next_launch() {
    let ending = Note::ExitStatus(ExitStatus { pid: Pid(2), time: Timestamp(40 * MS), status: 0 });
    let fix = fix_with(LaunchContext::default(), Some(ending));
    assert!(fix.starts_with("At launch:") && fix.lines().count() == 1, "{fix}");
}

#[test]
fn nobody_is_told_to_stop_a_thread_of_the_kernels() {
    let cpuset = Some(Cpuset { cpus: CpuSet::from_list("1").unwrap(), file: None });
    let worker = Note::Task { tid: Tid(4), pid: Pid(4), name: "kworker/1:2".to_owned() };
    let fix = fix_with(LaunchContext { cpuset, ..LaunchContext::default() }, Some(worker));
    assert!(!fix.contains("can stop") && fix.contains("administrator can give it more"), "{fix}");
}

#[test]
fn a_cpu_that_is_slightly_disturbed_is_given_up_only_if_enough_are_left() {
    let fix_within = |cpus| {
        let cpuset = Some(Cpuset { cpus: CpuSet::from_list(cpus).unwrap(), file: None });
        let context = LaunchContext { pid: Pid(2), cpuset, ..LaunchContext::default() };
        let mut ring = Ring::warm_up(|_| ());
        ring.script.notes.push(Note::LaunchContext(context));
        ring.starve();
        ring.leave(1, 0, MS, (HOG, Leave::Preempted));
        ring.all_gather([MS + 100, 0, 0], [2 * US; 3], [(0, MS), (0, 0), (0, 0)]);
        ring.diagnosed().findings[0].fix.to_string()
    };
    for (cpus, command) in [("0-3", "`taskset -c 0,2-3 "), ("0-4", "`taskset -c 2-4 ")] {
        assert!(fix_within(cpus).contains(command), "{}", fix_within(cpus));
    }
}
