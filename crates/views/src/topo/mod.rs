//! The views of `topo`.

pub mod channels;
pub mod diff;
pub mod dot;
pub(super) mod outline;

use std::collections::BTreeMap;
use std::io::{self, Write};

use commprobe_text::escape::escape_control;
use commprobe_text::table::Table;
use commprobe_text::units;
use commprobe_topology::description::{Description, GpuEntry, PathEntry};
use commprobe_topology::nccl::Choice;
use commprobe_topology::{Class, Device, Gpu, Origin, Topology};

use self::outline::Item;

const UNKNOWN: &str = "?";

fn or_unknown(value: Option<impl ToString>) -> String {
    value.map_or(UNKNOWN.to_owned(), |value| value.to_string())
}

fn write_heading(out: &mut dyn Write, topology: &Topology) -> io::Result<()> {
    let origin = match topology.origin {
        Origin::Sysfs => "from sysfs",
        Origin::NcclXml => "from NCCL's XML",
        Origin::NvidiaSmi => "from nvidia-smi's matrix",
    };
    let counted = |count: usize, noun| {
        (count > 0 || topology.unidentified.is_empty()).then(|| units::counted(count as u64, noun))
    };
    let unidentified = (!topology.unidentified.is_empty()).then(|| {
        let devices = units::counted(topology.unidentified.len() as u64, "device");
        format!("{devices} of unknown kind: the file does not say which are GPUs or NICs")
    });
    let nodes = (!topology.nodes.is_empty())
        .then(|| units::counted(topology.nodes.len() as u64, "NUMA node"));
    let parts = [
        topology.host.clone(),
        Some(origin.to_owned()),
        nodes,
        counted(topology.gpus.len(), "GPU"),
        counted(topology.nics.len(), "NIC"),
        unidentified,
        (topology.other_hosts > 0)
            .then(|| format!("the first of the file's {} hosts", topology.other_hosts + 1)),
    ];
    writeln!(
        out,
        "{}\n",
        escape_control(&parts.into_iter().flatten().collect::<Vec<_>>().join(" · "))
    )
}

pub fn write_tree(out: &mut dyn Write, description: &Description) -> io::Result<()> {
    write_heading(out, description.topology)?;
    for node in outline::of(description.topology) {
        write_item(out, &node, "", "")?;
    }
    write_choices(out, description)
}

fn write_item(out: &mut dyn Write, item: &Item, branch: &str, indent: &str) -> io::Result<()> {
    let (first, rest) = item.details.split_at(item.details.len().min(1));
    let parts: Vec<_> = first.iter().chain(&item.link).chain(rest).map(String::as_str).collect();
    writeln!(
        out,
        "{branch}{}",
        escape_control(format!("{}  {}", item.name, parts.join(" · ")).trim_end())
    )?;
    for (position, child) in item.children.iter().enumerate() {
        let (branch, below) = if position + 1 == item.children.len() {
            ("└─ ", "   ")
        } else {
            ("├─ ", "│  ")
        };
        write_item(out, child, &format!("{indent}{branch}"), &format!("{indent}{below}"))?;
    }
    Ok(())
}

pub fn write_matrix(out: &mut dyn Write, description: &Description) -> io::Result<()> {
    let topology = description.topology;
    write_heading(out, topology)?;
    if topology.devices().next().is_none() {
        return writeln!(out, "There is no GPU or NIC to show.");
    }
    let names = topology.devices().map(|device| format!("<{}", device.name));
    let mut table = Table::new(
        ["<".to_owned()].into_iter().chain(names).chain(["<NUMA", "<CPUs"].map(String::from)),
    );
    let mut has_unknown = false;
    for from in topology.devices() {
        let cell = |to: &Device| {
            if std::ptr::eq(from, to) {
                "X".to_owned()
            } else {
                or_unknown(topology.path(from, to).class)
            }
        };
        let cells = topology
            .devices()
            .map(cell)
            .chain([or_unknown(from.numa_node), or_unknown(from.cpus.as_ref())]);
        table.row(
            [from.name.clone()]
                .into_iter()
                .chain(cells.inspect(|cell| has_unknown |= cell == UNKNOWN)),
        );
    }
    writeln!(out, "{table}")?;
    writeln!(
        out,
        "NV#, XGMI#: that many bonded links · PIX: one PCIe switch · PXB: several switches"
    )?;
    let unknown = if has_unknown { " · ?: unknown" } else { "" };
    writeln!(
        out,
        "PHB: one host bridge · NODE: within a NUMA node · SYS: between NUMA nodes{unknown}"
    )?;
    write_choices(out, description)
}

/// Such as `GPU0-3,GPU6`.
fn gpu_list(names: &[String]) -> String {
    let indexes = names.iter().filter_map(|name| name.strip_prefix("GPU")?.parse::<u16>().ok());
    if names.is_empty() {
        "none".to_owned()
    } else {
        format!("GPU {}", commprobe_topology::cpu_list::format(indexes))
    }
}

fn settings_in_words(settings: &BTreeMap<String, String>) -> String {
    let each = Vec::from_iter(settings.iter().map(|(name, value)| format!("{name}={value}")));
    if each.is_empty() { "its defaults".to_owned() } else { each.join(" ") }
}

fn write_choices(out: &mut dyn Write, description: &Description) -> io::Result<()> {
    let gpus = description.gpus.as_deref().unwrap_or_default();
    if gpus.is_empty() {
        return Ok(());
    }
    let with = escape_control(&settings_in_words(description.settings));
    writeln!(out, "\nWhat NCCL would choose, with {with}:")?;
    let mut table = Table::new([
        "<GPU",
        "<NIC",
        "<path",
        "<GPUDirect",
        "<PXN",
        "<P2P with",
        "<proxy CPUs",
        "<why",
    ]);
    gpus.iter().for_each(|entry| table.row(choice_row(description.topology, entry)));
    write!(out, "{table}")?;
    let choices = || gpus.iter().filter_map(|entry| entry.nccl.as_ref());
    let mut obstacles: Vec<(&String, Vec<String>)> = Vec::new();
    for (obstacle, gpu) in
        choices().filter_map(|choice| Some((choice.gdr_obstacle.as_ref()?, choice.gpu.clone())))
    {
        match obstacles.iter_mut().find(|known| known.0 == obstacle) {
            Some(known) => known.1.push(gpu),
            None => obstacles.push((obstacle, vec![gpu])),
        }
    }
    for (obstacle, gpus) in obstacles {
        writeln!(out, "No GPUDirect RDMA for {}: {}.", gpu_list(&gpus), escape_control(obstacle))?;
    }
    if choices().any(|choice| {
        choice.pxn_via.is_none() && choice.ring_pxn_via.iter().flatten().next().is_some()
    }) {
        writeln!(
            out,
            "in rings: a ring ends at another GPU's NIC, through that GPU. See `commprobe topo channels`."
        )?;
    }
    if choices().any(|choice| choice.gdr.is_none() && choice.path.is_some()) {
        writeln!(
            out,
            "likely: the path allows it, and this source does not show whether the drivers do."
        )?;
    }
    Ok(())
}

fn gdr(choice: &Choice) -> &'static str {
    match choice.gdr {
        Some(true) => "yes",
        Some(false) => "no",
        None if choice.path.is_some() => "likely",
        None => "-",
    }
}

fn pxn(topology: &Topology, gpu: &Gpu, choice: &Choice) -> String {
    // A matrix shows every NVLink.
    let may_have_links =
        gpu.links.is_none() && topology.gpus.len() > 1 && topology.origin != Origin::NvidiaSmi;
    match (&choice.pxn_via, choice.ring_pxn_via.as_deref()) {
        (Some(relay), _) => format!("via {relay}"),
        (None, Some([_, ..])) if may_have_links => "likely in rings".to_owned(),
        (None, Some([_, ..])) => "in rings".to_owned(),
        _ if may_have_links && choice.path.is_some() => UNKNOWN.to_owned(),
        _ => "-".to_owned(),
    }
}

fn choice_row(topology: &Topology, entry: &GpuEntry) -> Vec<String> {
    let name = entry.gpu.device.name.clone();
    let dash = || "-".to_owned();
    let Some(choice) = &entry.nccl else {
        return [name]
            .into_iter()
            .chain([(); 6].map(|()| dash()))
            .chain(["not visible to the job".to_owned()])
            .collect();
    };
    // A source that does not show NVLinks may hide further peers.
    let may_have_more =
        entry.gpu.links.is_none() && choice.p2p_peers.len() + 1 < topology.gpus.len();
    vec![
        name,
        if choice.nics.is_empty() { dash() } else { choice.nics.join(",") },
        choice.path.map_or_else(dash, |path| path.to_string()),
        gdr(choice).to_owned(),
        pxn(topology, entry.gpu, choice),
        gpu_list(&choice.p2p_peers) + if may_have_more { " over PCIe" } else { "" },
        or_unknown(choice.proxy_cpus.as_ref()),
        choice.why.clone(),
    ]
}

pub fn write_path(out: &mut dyn Write, entry: &PathEntry) -> io::Result<()> {
    let stops: Vec<_> = [entry.from]
        .into_iter()
        .chain(entry.path.via.iter().map(String::as_str))
        .chain([entry.to])
        .collect();
    writeln!(out, "{}", escape_control(&stops.join(" → ")))?;
    writeln!(out, "class: {}", entry.path.class.map_or("unknown".to_owned(), String::from))?;
    match (entry.path.narrowest, entry.path.class) {
        (Some(narrowest), _) => writeln!(
            out,
            "narrowest PCIe link: {} above {}, nominally {:.1} GB/s",
            narrowest.link, narrowest.above, narrowest.gb_s
        ),
        (None, Some(Class::Linked(..))) => Ok(()),
        (None, _) => writeln!(out, "narrowest PCIe link: unknown"),
    }
}
