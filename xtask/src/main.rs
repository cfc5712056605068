//! `cargo xtask`: everything that needs more than a plain cargo command.

mod apart;
mod bench;
mod deploy_checkers;
mod dist;
mod ebpf;
mod export_readers;
mod faults;
mod fuzz;
mod gpu_check;
mod install_check;
mod lab;
mod late_jobs;
mod licences;
mod lint;
mod nccl_job;
mod plain_jobs;
mod python;
mod run;
mod setup;
mod shell;
mod slurm;
mod test;
mod web;
mod workloads;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about = "Sets up, builds, tests and measures commprobe")]
enum Task {
    /// Build commprobe and run it, under sudo where that lets it see more. `nccl-job` after `--` is
    /// a whole NCCL job that needs no GPU
    #[command(disable_help_flag = true)]
    Run {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Run the linters and all tests, native and in the lab
    Test(test::Options),
    /// Measure what tracing costs, beside bpftrace and perf, and the collectives beside Open MPI
    Bench(bench::Options),
    /// Inject real faults into traced jobs, and score the diagnosis
    Faults(faults::Options),
    #[command(subcommand, hide = true)]
    Internal(faults::Job),
    #[command(hide = true)]
    MpiRank { bytes: usize, iterations: u32 },
    /// Fuzz the parsers, the trace's reader and the reader of a job's rings
    Fuzz(fuzz::Options),
    /// Build tarballs and Debian packages that run on glibc 2.28
    Dist(dist::Options),
    /// Check that `cargo install` gives a working binary, from git and from the packaged crates
    InstallCheck,
    /// Build a self-contained check for a host with a GPU or an RDMA NIC
    GpuCheck(gpu_check::Options),
    /// Rebuild the committed eBPF objects
    Ebpf {
        /// Change nothing, and fail if they are stale
        #[arg(long)]
        check: bool,
    },
    /// Run a command in a QEMU guest with Soft-RoCE, two NUMA nodes and PCIe switches
    Lab(lab::Options),
    /// Install all that the other tasks need
    Setup,
}

fn perform(task: Task) -> Result<u8> {
    match task {
        Task::Run { arguments } => return run::commprobe(&arguments),
        Task::Lab(options) => return lab::run(&options),
        Task::Test(options) => test::run(&options)?,
        Task::Ebpf { check: true } => ebpf::check().and_then(|()| ebpf::compare_with_rebuilt())?,
        Task::Ebpf { check: false } => ebpf::update()?,
        Task::Bench(options) => bench::run(&options)?,
        Task::Faults(options) => faults::run(&options)?,
        Task::Internal(job) => faults::perform(job)?,
        Task::MpiRank { bytes, iterations } => bench::mpi::take_part(bytes, iterations)?,
        Task::GpuCheck(options) => gpu_check::build(&options)?,
        Task::Fuzz(options) => fuzz::run(&options)?,
        Task::Dist(options) => dist::run(&options)?,
        Task::InstallCheck => install_check::run()?,
        Task::Setup => setup::everything()?,
    }
    Ok(0)
}

fn main() -> ExitCode {
    perform(Task::parse()).map_or_else(
        |error| {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        },
        ExitCode::from,
    )
}
