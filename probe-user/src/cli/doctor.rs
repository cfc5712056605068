//! `commprobe doctor`.

use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use commprobe_capture::Target;
use commprobe_diagnosis::Severity;
use commprobe_diagnosis::configuration::{Ignore, Machine, diagnose};
use commprobe_formats::host_file;
use commprobe_formats::nccl_log::Log;
use commprobe_host::{facts, process, ranks};
use commprobe_topology::Topology;
use commprobe_topology::rank::Rank;
use commprobe_views::doctor::Examination;
use commprobe_views::json;

use super::logs;
use super::targets::Targets;

/// Check a host or a running job for misconfiguration, or explain a failed job from its logs. Needs no root
#[derive(clap::Args)]
#[command(after_help = "Examples:
  commprobe doctor
  commprobe doctor -p 4113
  commprobe doctor --log slurm-812.out --from topo.xml

Exit codes: 0 nothing critical, 3 a critical finding, 1 it could not check, 2 wrong arguments")]
pub struct Arguments {
    #[command(flatten)]
    targets: Targets,
    /// A job's output, its flight recorder's dumps, its graph dump or a RAS report: files, folders, or - for standard input
    #[arg(long = "log", value_name = "FILE", num_args = 1..)]
    logs: Vec<PathBuf>,
    /// Check NCCL's topology XML, the output of `nvidia-smi topo -m` or a trace's host, in place of this host
    #[arg(long, value_name = "FILE", conflicts_with = "sysroot")]
    from: Option<PathBuf>,
    /// Check a copy of a host's /sys and /proc, in place of this host
    #[arg(long, value_name = "DIR")]
    sysroot: Option<PathBuf>,
    /// Set a cause aside, everywhere or on one device: port-down:mlx5_2. May be repeated
    #[arg(long = "ignore", value_name = "CAUSE[:DEVICE]", value_delimiter = ',')]
    ignores: Vec<Ignore>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> Result<u8> {
    logs::check_one_input(arguments.logs.iter().chain(&arguments.from))?;
    let log = (!arguments.logs.is_empty()).then(|| logs::read(&arguments.logs)).transpose()?;
    let machine = machine(arguments, log.as_ref())?;
    let diagnosis = diagnose(machine.as_ref(), log.as_ref(), &arguments.ignores);
    let is_live = machine.as_ref().is_some_and(|machine| machine.is_live);
    let sources = if is_live { commprobe_capture::available_sources() } else { Vec::new() };
    let examination = Examination::new(diagnosis, machine.as_ref(), log, sources);

    let mut findings = examination.diagnosis.findings.iter();
    let is_critical = findings.any(|finding| finding.severity == Severity::Critical);
    super::conclude(io::stdout().lock(), is_critical, |out| match arguments.json {
        true => json::write(out, &examination),
        false => examination.write_text(out),
    })
}

/// Absent where only logs are to be checked.
fn machine(arguments: &Arguments, log: Option<&Log>) -> Result<Option<Machine>> {
    let running = arguments.targets.running();
    let root = arguments.sysroot.as_deref().unwrap_or(Path::new("/"));
    let is_live = arguments.from.is_none() && root == Path::new("/");
    let (topology, stored_settings) = match &arguments.from {
        Some(path) => {
            host_file::read(path).map(|(topology, settings)| (topology, Some(settings)))?
        }
        None if log.is_some() && running.is_none() && arguments.sysroot.is_none() => {
            return Ok(None);
        }
        None if is_live => (commprobe_host::topology(), None),
        None => (commprobe_host::sysfs::read_copy(root)?, None),
    };
    if let Some(excess) = topology.excess() {
        bail!("cannot check this host: {excess}");
    }
    let planned = |settings| vec![Rank { settings, ..Rank::default() }];
    let ranks = match (running, log) {
        (Some(job), _) => running_ranks(&job, &topology)?,
        (None, Some(log)) => {
            let first = log.hosts.iter().flat_map(|host| &host.gpus).next();
            let mut settings = first.map(|gpu| gpu.settings()).unwrap_or_default();
            // The log's own checks cover it, rank by rank.
            settings.variables.remove("NCCL_PROXY_CPUSET");
            planned(settings)
        }
        (None, None) => stored_settings
            .map_or_else(|| vec![commprobe_host::ranks::from_this_shell(root, &topology)], planned),
    };
    let facts = arguments.from.is_none().then(|| facts::read(root, &topology));
    Ok(Some(Machine { topology, facts, ranks, is_live }))
}

/// A process that was named is looked at by itself, so that another's rank does not hide it.
fn running_ranks(job: &Target, topology: &Topology) -> Result<Vec<Rank>> {
    let roots = job.roots()?;
    let named = if let Target::Running { pids, .. } = job { pids.len() } else { 0 };
    let (named, selected) = roots.split_at(named);
    let groups = named.chunks(1).chain([selected]);
    let read =
        |roots: &[u32]| ranks::read(roots, &process::family(roots.iter().copied()), topology);
    let mut ranks: Vec<_> = groups.flat_map(read).collect();
    ranks.sort_by_key(|rank| rank.pid);
    ranks.dedup_by_key(|rank| rank.pid);
    ensure!(!ranks.is_empty(), "the job ended before it could be checked");
    Ok(ranks)
}
