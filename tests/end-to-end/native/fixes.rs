//! A report's "Fix now" and "At launch", run as they are printed, on NCCL's transport and on Open MPI.

use crate::support::driver::{self, transport};
use crate::support::fixes::{AT_LAUNCH, BOTH, NOW, Patient, endless_transport, printed, warnings};
use crate::support::late_job::{LateJob, Program};
use crate::support::needs::allowed_cpus;
use crate::support::slurm::Slurm;
use crate::support::{Background, Scratch, succeeded, wait_for};
use crate::workloads;

trials! {
    a_busy_task_is_escaped_in_a_shell [workloads, ebpf, two_cpus],
    a_busy_task_is_escaped_under_mpirun [workloads, mpirun, ebpf, two_cpus],
    a_busy_task_is_escaped_under_torchrun [workloads, torchrun, ebpf, two_cpus],
    a_busy_task_is_escaped_under_srun [workloads, slurm, ebpf, two_cpus],
    one_cpu_is_widened_in_a_shell [workloads, ebpf, two_cpus],
    one_cpu_is_widened_under_mpirun [workloads, mpirun, ebpf, two_cpus],
    one_cpu_is_widened_under_torchrun [workloads, torchrun, ebpf, two_cpus],
    one_cpu_is_widened_under_srun [workloads, slurm, ebpf, two_cpus],
    a_slow_port_is_left_out [workloads, ebpf, two_cpus],
    the_readmes_straggler_is_found_and_fixed [late_jobs, torchrun, ebpf, two_cpus],
    a_rank_without_a_proxy_is_moved_whole [late_jobs, ebpf, two_cpus],
    a_launch_that_has_ended_names_no_process_to_fix [workloads, ebpf, two_cpus],
}

/// A launcher that binds its rank to one CPU, and its further arguments.
type Launch = [&'static str; 2];

const SHELL: Launch = ["taskset -c CPU", ""];
const MPIRUN: Launch = ["taskset -c CPU mpirun --bind-to core", "-n 1"];
const TORCHRUN: Launch =
    ["taskset -c CPU torchrun", "--standalone --local-addr 127.0.0.1 --no-python"];
const SRUN: Launch = ["srun", "-n 1"];

/// Gives the command for the next launch.
fn cure(scratch: &Scratch, cause: &str, launch: Launch, flags: &str) -> String {
    let slurm = (launch == SRUN).then(Slurm::start);
    let launcher = launch[0].replace("CPU", &allowed_cpus()[0].to_string());
    let arguments = format!("{} {}", launch[1], endless_transport(flags));
    let setting = slurm.as_ref().map_or("", |slurm| &slurm.setting);
    let patient = Patient { setting, ..Patient::new(cause, &launcher, &arguments) };
    let [_, at_launch] = patient.cure(scratch, BOTH);
    at_launch
}

#[track_caller]
fn escapes(launch: Launch, expected: &str) {
    let scratch = Scratch::new();
    let _hog = workloads::spinner(&scratch, "hog", allowed_cpus()[0]);
    let command = cure(&scratch, "cpu-contention", launch, "");
    assert!(command.ends_with(expected), "{command}");
}

/// The main thread spins beside its proxy.
#[track_caller]
fn widens(launch: Launch, expected: &str) {
    let command = cure(&Scratch::new(), "narrow-binding", launch, "--main=spins");
    assert!(command.contains(expected), "{command}");
}

fn a_busy_task_is_escaped_in_a_shell() {
    escapes(SHELL, "COMMAND");
}

fn a_busy_task_is_escaped_under_mpirun() {
    escapes(MPIRUN, "mpirun --bind-to none ARGUMENTS");
}

fn a_busy_task_is_escaped_under_torchrun() {
    escapes(TORCHRUN, "torchrun ARGUMENTS");
}

fn a_busy_task_is_escaped_under_srun() {
    escapes(SRUN, "srun --exclusive --cpus-per-task=2 ARGUMENTS");
}

fn one_cpu_is_widened_in_a_shell() {
    widens(SHELL, "COMMAND");
}

fn one_cpu_is_widened_under_mpirun() {
    widens(MPIRUN, "mpirun --bind-to none ARGUMENTS");
}

fn one_cpu_is_widened_under_torchrun() {
    widens(TORCHRUN, "torchrun ARGUMENTS");
}

fn one_cpu_is_widened_under_srun() {
    widens(SRUN, "srun --cpus-per-task=");
}

/// All the mock's ports send at 100 Gb/s, and only this one should be faster.
fn a_slow_port_is_left_out() {
    let arguments = endless_transport("--sizes 524288 --channels 7 --depth 2 --plugin 4");
    let patient = Patient {
        setting: "export MOCK_PICOSECONDS_PER_BYTE=80",
        ..Patient::new("slow-link", "NCCL_IB_HCA=fast_0", &arguments)
    };
    assert!(patient.cure(&Scratch::new(), [AT_LAUNCH])[0].contains("^=fast_0"));
}

fn the_readmes_straggler_is_found_and_fixed() {
    let [before, after] = ["", "--freeze"].map(|flag| {
        let (scratch, script) = (Scratch::new(), driver::file("train.py"));
        let words = format!(
            "--standalone --local-addr 127.0.0.1 --nproc-per-node 2 {} {flag}",
            script.display()
        );
        let mut torchrun = scratch.program(driver::file("torchrun"), &words);
        let job = Background::start(torchrun.env("GLOO_SOCKET_IFNAME", "lo"));
        wait_for("the first steps", || scratch.path("ready").exists().then_some(()));
        scratch.record(&mut scratch.tracer(&format!("-p {} -d 3", job.pid())));
        job.interrupt();
        scratch.brief()
    });
    let answer = ["Rank 0 ", "[late-rank, ", "garbage", "train_step", "gc.freeze()"];
    assert!(answer.iter().all(|part| before.contains(part)), "{before}");
    assert!(!after.contains("garbage") && !after.contains("[late-rank, critical"), "{after}");
}

fn a_rank_without_a_proxy_is_moved_whole() {
    let cpu = allowed_cpus()[0];
    let job = LateJob::start_on(Program::OpenMpi(1000), 1, &[cpu]);
    let scratch = &job.scratch;
    let _hog = workloads::spinner(scratch, "hog", cpu);
    assert_eq!(warnings(&job.sample(0.7)), ["cpu-contention"].into());
    let report = scratch.brief();
    assert!(!report.contains("NCCL") && !report.contains("proxy"), "{report}");
    succeeded(scratch.shell(&printed(&report, NOW)).output().unwrap());
    assert_eq!(warnings(&job.sample(0.7)), [].into(), "{report}");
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
        printed(&report, AT_LAUNCH).starts_with("taskset") && !report.contains("Fix now"),
        "{report}"
    );
}
