//! `commprobe topo`.

mod channels;

use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use commprobe_formats::host_file;
use commprobe_host::job::Job;
use commprobe_topology::description::{Description, PathEntry};
use commprobe_topology::nccl::Settings;
use commprobe_topology::{Topology, comparison};
use commprobe_views::topo::diff::Comparison;
use commprobe_views::{json, topo};

use super::conclude;

/// Show GPUs, NICs, switches and NUMA nodes, and what NCCL would make of them. Needs no root
#[derive(clap::Args)]
#[command(after_help = "Examples:
  commprobe topo tree
  nvidia-smi topo -m | commprobe topo matrix --from -
  commprobe topo channels --hosts 4 --without mlx5_2
  commprobe topo diff node*.json")]
pub struct Arguments {
    #[command(subcommand)]
    view: Option<View>,
    /// Read NCCL's topology XML, nvidia-smi's matrix, a trace or topo's own JSON. - is standard input
    #[arg(long, global = true, value_name = "FILE")]
    from: Vec<PathBuf>,
    /// Read a copy of a host's /sys and /proc from this folder
    #[arg(long, global = true, value_name = "DIR")]
    sysroot: Vec<PathBuf>,
    /// Use this process's settings, CPUs and devices, and not this shell's
    #[arg(short, long, global = true, conflicts_with_all = ["from", "sysroot"])]
    pid: Option<u32>,
    /// Print one JSON object
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum View {
    /// The devices below each NUMA node. This is the default
    #[command(after_help = "Example:\n  commprobe topo tree --from topo.xml")]
    Tree,
    /// The class of the path between every two devices
    #[command(after_help = "Example:\n  commprobe topo matrix -p 4113")]
    Matrix,
    /// A drawing for Graphviz: pipe it to `dot -Tsvg`
    #[command(after_help = "Example:\n  commprobe topo dot | dot -Tsvg > host.svg")]
    Dot {
        /// Draw NCCL's channels, and not the devices. The options below are for this
        #[arg(long)]
        channels: bool,
        #[command(flatten)]
        options: channels::Options,
    },
    /// The rings and trees that NCCL would build or has built, their bandwidth, and the link that limits it
    #[command(after_help = "Examples:
  commprobe topo channels --from topo.xml --hosts 4
  commprobe topo channels --without mlx5_2 --link GPU0=x8 --set NCCL_PXN_DISABLE=1
  commprobe topo channels --log graph.xml --from topo.xml")]
    Channels(channels::Options),
    /// The path between two devices, and its narrowest link
    #[command(after_help = "Example:\n  commprobe topo path GPU0 mlx5_2")]
    Path {
        /// Two names or bus ids, such as GPU0 mlx5_2
        #[arg(num_args = 2, required = true, value_name = "DEVICE")]
        devices: Vec<String>,
    },
    /// Name the hosts that differ from the rest. Exits with 3 if any does
    #[command(after_help = "Example:\n  commprobe topo diff node*.json --expect good.json")]
    Diff {
        /// Files as for --from, or folders as for --sysroot
        #[arg(value_name = "HOST")]
        hosts: Vec<PathBuf>,
        /// Compare with this host, which is known to be good. With no other host, compare this one
        #[arg(long, value_name = "HOST")]
        expect: Option<PathBuf>,
    },
}

pub fn run(arguments: &Arguments) -> Result<u8> {
    match arguments.view.as_ref().unwrap_or(&View::Tree) {
        View::Diff { hosts, expect } => diff(arguments, hosts, expect.as_deref()),
        view @ (View::Channels(options) | View::Dot { channels: true, options }) => {
            let outcome = options.outcome(arguments)?;
            conclude(io::stdout().lock(), false, |out| match view {
                _ if arguments.json => json::write(out, &outcome),
                View::Channels(_) => topo::channels::write(out, &outcome),
                _ => topo::dot::write_channels(out, &outcome.channels),
            })
        }
        View::Dot { options, .. } if *options != channels::Options::default() => {
            anyhow::bail!("those options are about NCCL's channels. Add --channels")
        }
        view => show(arguments, view),
    }
}

fn one_host(arguments: &Arguments) -> Result<(Topology, Settings)> {
    let (host, job) = match (&arguments.from[..], &arguments.sysroot[..], arguments.pid) {
        ([file], [], _) => return host_file::read(file),
        ([], [root], _) => (commprobe_host::sysfs::read_copy(root)?, Job::from_this_shell(root)),
        ([], [], Some(pid)) => (commprobe_host::topology(), Job::running(pid)?),
        ([], [], None) => (commprobe_host::topology(), Job::from_this_shell(Path::new("/"))),
        _ => anyhow::bail!("give one --from or one --sysroot. `topo diff` compares several hosts"),
    };
    Ok((job.view_of(&host)?, job.settings))
}

fn show(arguments: &Arguments, view: &View) -> Result<u8> {
    let (topology, settings) = one_host(arguments)?;
    if let View::Path { devices } = view {
        let entry =
            PathEntry::new(&topology, topology.device(&devices[0])?, topology.device(&devices[1])?);
        ensure!(entry.from != entry.to, "give two different devices");
        return conclude(io::stdout().lock(), false, |out| match arguments.json {
            true => json::write(out, &entry),
            false => topo::write_path(out, &entry),
        });
    }
    let mut description = Description::new(&topology, &settings);
    if arguments.json || !matches!(view, View::Dot { .. }) {
        channels::add_ring_relays(&mut description, &settings);
    }
    conclude(io::stdout().lock(), false, |out| match view {
        _ if arguments.json => json::write(out, &description),
        View::Matrix => topo::write_matrix(out, &description),
        View::Dot { .. } => topo::dot::write(out, &topology),
        _ => topo::write_tree(out, &description),
    })
}

fn diff(arguments: &Arguments, hosts: &[PathBuf], expect: Option<&Path>) -> Result<u8> {
    let read = |path: &Path| -> Result<_> {
        let topology = if path.is_dir() {
            commprobe_host::sysfs::read_copy(path)?
        } else {
            host_file::read(path)?.0
        };
        Ok((path.display().to_string(), topology))
    };
    let paths = hosts.iter().chain(&arguments.from).chain(&arguments.sysroot);
    let mut hosts = paths.map(|path| read(path)).collect::<Result<Vec<_>>>()?;
    let expected = expect.map(read).transpose()?;
    if expected.is_some() && hosts.is_empty() {
        hosts.push(("this host".to_owned(), commprobe_host::topology()));
    }
    ensure!(
        expected.is_some() || hosts.len() > 1,
        "give two hosts or more, or a good one with --expect. On each, `commprobe topo --json` writes a file for this"
    );
    for (label, topology) in &mut hosts {
        if let Some(name) = topology.host.as_ref().filter(|name| !label.contains(*name)) {
            *label = format!("{name} ({label})");
        }
    }
    let comparison = Comparison {
        schema: 1,
        hosts: hosts.iter().map(|host| host.0.as_str()).collect(),
        expected: expected.as_ref().map(|host| host.0.as_str()),
        differences: comparison::compare(&hosts, expected.as_ref().map(|host| &host.1)),
    };
    conclude(io::stdout().lock(), !comparison.differences.is_empty(), |out| match arguments.json {
        true => json::write(out, &comparison),
        false => topo::diff::write(out, &comparison),
    })
}
