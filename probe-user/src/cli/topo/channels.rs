//! `commprobe topo channels`, and the same for `topo dot`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use commprobe_channels::{Change, Channels, Given, LinkState, Scenario};
use commprobe_topology::description::Description;
use commprobe_topology::nccl::Settings;
use commprobe_topology::{Link, Topology};
use commprobe_views::topo::channels::Outcome;

use super::{Arguments, one_host};
use crate::cli::logs;
use crate::cli::model::values;

#[derive(clap::Args, Default, PartialEq)]
pub struct Options {
    /// How many such hosts the job has [default: 2, or 1 without a NIC]
    #[arg(long, value_name = "N", value_parser = values::count())]
    hosts: Option<u32>,
    /// Show what NCCL built, from its graph dump or its log: files, folders, or - for standard input
    #[arg(long = "log", value_name = "FILE", num_args = 1.., conflicts_with_all = ["hosts", "without", "link", "set"])]
    logs: Vec<PathBuf>,
    /// Leave out a NIC or a GPU
    #[arg(long, value_name = "DEVICE", value_delimiter = ',', help_heading = WHAT_IF)]
    without: Vec<String>,
    /// Change a device's link: mlx5_0=x8, GPU1=gen3x16, mlx5_0=100Gb/s or GPU2=NV6
    #[arg(long, value_name = "DEVICE=STATE", value_parser = link, help_heading = WHAT_IF)]
    link: Vec<Change>,
    /// Change one of NCCL's variables. NAME= unsets it
    #[arg(long, value_name = "NAME=VALUE", value_parser = variable, help_heading = WHAT_IF)]
    set: Vec<Change>,
    /// The GPUs' compute capability, such as 90
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(35..=200), help_heading = GAPS)]
    sm: Option<u32>,
    /// How many NVLinks lead from each GPU to NVSwitches
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(..=72), help_heading = GAPS)]
    nvlinks: Option<u32>,
    /// Each NIC's rate, such as 400Gb/s
    #[arg(long, value_name = "RATE", value_parser = gbit_s, help_heading = GAPS)]
    nic_rate: Option<f32>,
    /// The PCIe links, such as gen5 or gen4x8
    #[arg(long, value_name = "LINK", value_parser = pcie, help_heading = GAPS)]
    pcie: Option<Link>,
}

const WHAT_IF: &str = "What if";
const GAPS: &str = "Where the source does not say";

fn gbit_s(text: &str) -> Result<f32, String> {
    let gbit_s = Some(values::gb_s(text)? * 8.0).filter(|rate| (1.0..=12_800.0).contains(rate));
    Ok(gbit_s.ok_or("give a rate from 1Gb/s to 12800Gb/s")? as f32)
}

fn pcie(text: &str) -> Result<Link, String> {
    const GT_S: [f32; 6] = [2.5, 5.0, 8.0, 16.0, 32.0, 64.0];
    let lower = text.to_ascii_lowercase().replace(' ', "");
    let (speed, width) =
        lower.split_once('x').map_or((&lower[..], None), |(speed, width)| (speed, Some(width)));
    let by_generation =
        || GT_S.get(speed.strip_prefix("gen")?.parse::<usize>().ok()?.checked_sub(1)?).copied();
    let gt_s = by_generation().or(speed
        .strip_suffix("gt/s")
        .and_then(|it| it.parse().ok())
        .filter(|it| GT_S.contains(it)));
    let link = Link {
        gt_s,
        width: width.and_then(|it| it.parse().ok()).filter(|it| [1, 2, 4, 8, 16].contains(it)),
    };
    let is_whole = link.is_known()
        && link.gt_s.is_some() != speed.is_empty()
        && link.width.is_some() == width.is_some();
    is_whole
        .then_some(link)
        .ok_or("give a generation, a width or both, such as gen4, x8 or gen4x8".to_owned())
}

fn link(text: &str) -> Result<Change, String> {
    let parsed = text.rsplit_once('=').and_then(|(device, state)| {
        let nvlinks =
            || state.to_ascii_uppercase().strip_prefix("NV")?.parse().ok().map(LinkState::NvLinks);
        let state = pcie(state)
            .map(LinkState::Pcie)
            .or_else(|_| gbit_s(state).map(LinkState::Port))
            .ok()
            .or_else(nvlinks)?;
        Some(Change::Link(device.to_owned(), state))
    });
    parsed.ok_or("give a device and its PCIe link, its port's rate or its NVLinks: mlx5_0=x8, GPU1=gen3x16, mlx5_0=100Gb/s or GPU2=NV6".to_owned())
}

fn variable(text: &str) -> Result<Change, String> {
    let bears = |name: &&str| {
        !["NCCL_GRAPH_FILE", "NCCL_IGNORE_CPU_AFFINITY", "NCCL_PROXY_CPUSET", "NCCL_TOPO_FILE"]
            .contains(name)
    };
    let known = Vec::from_iter(Settings::VARIABLES.into_iter().filter(bears));
    let pair = text.split_once('=').filter(|(name, _)| known.contains(name));
    let (name, value) =
        pair.ok_or_else(|| format!("give NAME=VALUE. The search knows {}", known.join(", ")))?;
    Ok(Change::Set(name.to_owned(), Some(value.to_owned()).filter(|value| !value.is_empty())))
}

fn recorded(paths: &[PathBuf]) -> Result<Channels> {
    logs::read(paths)?.channels().context("the log has no line on channels. Give that of a whole start with NCCL_DEBUG=INFO, or what NCCL_GRAPH_DUMP_FILE writes")
}

impl Options {
    fn scenario(&self, host: &Topology, settings: &Settings) -> Result<Scenario> {
        let given = Given {
            sm: self.sm,
            nvlinks: self.nvlinks,
            nic_gbit_s: self.nic_rate,
            pcie: self.pcie,
        };
        Ok(Scenario::new(host, settings, self.hosts, given)?)
    }

    fn changes(&self) -> Vec<Change> {
        let without = self.without.iter().cloned().map(Change::Without);
        self.set.iter().chain(&self.link).cloned().chain(without).collect()
    }

    pub fn outcome(&self, arguments: &Arguments) -> Result<Outcome> {
        let as_built = |channels| Outcome { channels, before: None, if_nccl_knew_gb_s: None };
        if !self.logs.is_empty() {
            logs::check_one_input(self.logs.iter().chain(&arguments.from))?;
            let mut channels = recorded(&self.logs)?;
            if !arguments.from.is_empty()
                || !arguments.sysroot.is_empty()
                || arguments.pid.is_some()
            {
                let settings = Settings::from_variables(&channels.settings);
                self.scenario(&one_host(arguments)?.0, &settings)?.explain(&mut channels)?;
            }
            return Ok(as_built(channels));
        }
        let (host, settings) = match one_host(arguments) {
            // What NCCL built may come in place of a topology.
            Err(error) if *self == Self::default() && arguments.from.len() == 1 => {
                return recorded(&arguments.from).map(as_built).map_err(|_| error);
            }
            host => host?,
        };
        let (scenario, changes) = (self.scenario(&host, &settings)?, self.changes());
        let changed = scenario.after(&changes)?;
        Ok(Outcome {
            channels: changed.search()?,
            before: (!changes.is_empty()).then(|| scenario.search().ok()).flatten(),
            if_nccl_knew_gb_s: changed
                .with_links_known()
                .and_then(|known| known.search().ok()?.bus_gb_s),
        })
    }
}

/// Tells each GPU's choice through which others the rings would have it send.
pub fn add_ring_relays(description: &mut Description, settings: &Settings) -> Option<()> {
    let scenario = Options::default().scenario(description.topology, settings).ok()?;
    // Without NVLinks there is no relay, and no need to search.
    scenario.host.gpus.iter().find(|gpu| gpu.link_count() > 0)?;
    let channels = scenario.search().ok()?;
    for entry in description.gpus.iter_mut().flatten() {
        let own = channels
            .all_rings()
            .flat_map(|graph| &graph.channels)
            .filter(|it| it.gpus.last() == Some(&entry.gpu.index));
        let relays =
            std::collections::BTreeSet::from_iter(own.filter_map(|channel| channel.pxn_via));
        if let Some(choice) = &mut entry.nccl {
            choice.ring_pxn_via = Some(relays.into_iter().map(|gpu| format!("GPU{gpu}")).collect());
        }
    }
    Some(())
}
