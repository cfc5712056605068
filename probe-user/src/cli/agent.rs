//! `commprobe agent`.

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use commprobe_capture::{Options, ProbeChoice, Selector, Target};

use super::targets::Targets;
use super::values;
use crate::agent::{self, Settings};

/// Watch jobs as they come and go: Prometheus metrics, findings as JSON lines, and a flight recorder
#[derive(clap::Args)]
#[command(
    after_help = "With no target, it watches every process that has loaded libibverbs, NCCL or RCCL.

Examples:
  sudo commprobe agent
  sudo commprobe agent --listen 0.0.0.0:9464 --dump-dir /var/lib/commprobe"
)]
pub struct Arguments {
    /// Serve /metrics and /healthz here. A bare port is on loopback, and port 0 picks a free one
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:9464", value_parser = address)]
    listen: SocketAddr,
    /// What findings and traces call this host, as in a pod, which has a name of its own [default: its name]
    #[arg(long, value_name = "NAME")]
    host: Option<String>,
    /// Write a trace to this folder on a spike, a stall or SIGUSR1 [default: write none]
    #[arg(long, value_name = "DIR")]
    dump_dir: Option<PathBuf>,
    /// Remove the agent's oldest traces to stay within this size
    #[arg(long, value_name = "SIZE", default_value = "1G", value_parser = values::bytes)]
    dump_quota: u64,
    /// Leave at least this long between two traces. Signals have an allowance of their own
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = values::duration)]
    dump_every: Duration,
    /// A trace covers this much of the past
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = keep)]
    keep: Duration,
    /// A step with this α or more is a spike. A bare number is seconds
    #[arg(long, value_name = "TIME", default_value = "10ms", value_parser = values::duration)]
    spike: Duration,
    /// How to see posts and polls. Here `auto` uses uprobes only with --budget
    #[arg(long, default_value = "auto")]
    probe: ProbeChoice,
    /// The share of time for which uprobes may be on [default: none, or 1% with --probe uprobe]
    #[arg(long, value_name = "PERCENT", value_parser = values::budget)]
    budget: Option<f64>,
    /// Take no samples of the ranks' stacks, so that no function's or source file's name is kept
    #[arg(long)]
    no_stacks: bool,
    #[command(flatten)]
    targets: Targets,
}

fn address(text: &str) -> Result<SocketAddr, String> {
    let on_loopback = text.parse().ok().map(|port: u16| (Ipv4Addr::LOCALHOST, port).into());
    on_loopback
        .or_else(|| text.to_socket_addrs().ok()?.next())
        .ok_or("give a port, or an address such as 127.0.0.1:9464 or [::]:9464".to_owned())
}

fn keep(text: &str) -> Result<Duration, String> {
    let range = Duration::from_secs(2)..=Duration::from_secs(120);
    let keep = values::duration(text).ok().filter(|keep| range.contains(keep));
    keep.ok_or("give a time from 2s to 2m".to_owned())
}

pub fn run(arguments: Arguments) -> Result<()> {
    let Arguments {
        listen,
        host,
        dump_dir,
        dump_quota,
        dump_every,
        keep,
        spike,
        probe,
        budget,
        no_stacks,
        targets,
    } = arguments;
    ensure!(
        budget.is_none() || matches!(probe, ProbeChoice::Auto | ProbeChoice::Uprobe),
        "--budget is for uprobes, which this --probe leaves off: drop one of the two"
    );
    host.into_iter().for_each(commprobe_capture::host::rename);
    let every_job = Target::Running { pids: Vec::new(), selectors: vec![Selector::All] };
    let target = targets.running().unwrap_or(every_job);
    let options = Options {
        probe: if probe == ProbeChoice::Auto && budget.is_none() {
            ProbeChoice::Tap
        } else {
            probe
        },
        budget: budget.unwrap_or(super::trace::default_budget(probe, &target)),
        duration: None,
        stacks: !no_stacks,
        inject: false,
        target,
    };
    agent::run(options, &Settings { listen, dump_dir, dump_quota, dump_every, keep, spike })
}
