//! `topo channels`: the answer first, then each graph's channels.

use std::io::{self, Write};

use commprobe_channels::{Assumption, Channel, Channels, Graph, Limit, LinkKind, Pattern, Source};
use commprobe_text::table::Table;
use commprobe_text::terminal;
use commprobe_text::units::{counted, listed};
use commprobe_topology::nccl::{Distance, Rate};
use serde::Serialize;

use crate::findings::hanging;

#[derive(Serialize)]
pub struct Outcome {
    #[serde(flatten)]
    pub channels: Channels,
    /// Without the changes that were asked for.
    pub before: Option<Channels>,
    /// The bus bandwidth if NCCL planned by the links as they have trained.
    pub if_nccl_knew_gb_s: Option<Rate>,
}

pub fn write(out: &mut dyn Write, outcome: &Outcome) -> io::Result<()> {
    let channels = &outcome.channels;
    writeln!(out, "{}", terminal::bold(&hanging("", &headline(outcome))))?;
    for sentence in explanations(outcome) {
        writeln!(out, "{}", hanging("", &sentence))?;
    }
    for graph in channels.all_graphs() {
        writeln!(out, "\n{}", hanging("", &summary(graph)))?;
        table(graph).map(|table| write!(out, "{table}")).transpose()?;
    }
    writeln!(out)?;
    footnotes(channels).try_for_each(|note| writeln!(out, "{}", hanging("", &note)))
}

fn headline(Outcome { channels, before, .. }: &Outcome) -> String {
    let place = match channels.hosts {
        Some(1) => " on one host".to_owned(),
        Some(hosts) => format!(" on {hosts} hosts"),
        None => String::new(),
    };
    let verb = if channels.source == Source::Search { "would get" } else { "are good for" };
    match (channels.bus_gb_s, before.as_ref().and_then(|it| it.bus_gb_s)) {
        (Some(after), Some(before)) if after == before => {
            format!(
                "No change: NCCL's rings{place} would get {after} GB/s of bus bandwidth, before and after."
            )
        }
        (Some(after), Some(before)) => {
            let percent = (after.gb_s() / before.gb_s() - 1.0) * 100.0;
            format!(
                "NCCL's rings{place} would go from {before} to {after} GB/s of bus bandwidth ({percent:+.0} %)."
            )
        }
        (Some(rate), None) => format!("NCCL's rings{place} {verb} {rate} GB/s of bus bandwidth."),
        (None, before) => {
            let before = before
                .map(|rate| format!(" Before, its rings got {rate} GB/s."))
                .unwrap_or_default();
            let what = match channels.rings() {
                _ if channels.rings_in_use().is_some() => {
                    "One GPU alone has no bus bandwidth.".to_owned()
                }
                _ if channels.is_cut_short => {
                    "Cannot tell: the search was given up before it found a ring.".to_owned()
                }
                _ if channels.all_graphs().any(Graph::is_fallback) => {
                    format!(
                        "NCCL finds no ring that fits{place}. It falls back on one channel, whose speed it does not know."
                    )
                }
                _ => format!(
                    "NCCL built {}{place}, and does not say how fast they are.",
                    counted(channels.collective_channels.unwrap_or(0).into(), "channel")
                ),
            };
            what + &before
        }
    }
}

fn link_name(Limit { link, .. }: &Limit) -> String {
    let devices = listed(&link.devices);
    match (link.kind, &link.devices[..]) {
        (LinkKind::Port, _) => format!("the port of {devices}"),
        (LinkKind::NicSlot | LinkKind::GpuSlot, _) => format!("the PCIe link of {devices}"),
        (LinkKind::Uplink, _) => {
            let switch = link.bus_id.map(|id| format!(" {id}")).unwrap_or_default();
            format!("the uplink of the PCIe switch{switch} above {devices}")
        }
        (LinkKind::Sockets, _) => "the link between two NUMA nodes".to_owned(),
        (LinkKind::Nvlink, [a, b]) => format!("NVLink between {a} and {b}"),
        (LinkKind::Nvlink, _) => format!("the NVLinks of {devices}"),
        (LinkKind::C2c, _) => format!("the link between {devices} and its CPU"),
    }
}

fn limit(limit: &Limit) -> String {
    let (name, used, capacity) = (link_name(limit), limit.link.used_gb_s, limit.link.capacity_gb_s);
    let alike = match limit.alike {
        0 => String::new(),
        1 => " One more such link is as full.".to_owned(),
        more => format!(" {more} more such links are as full."),
    };
    match limit.link.trained {
        _ if limit.has_room => {
            format!(
                "No link is full, so the count of channels is the limit. The fullest is {name}, with {used} of {capacity} GB/s."
            )
        }
        Some(trained) if used > capacity => format!(
            "The limit is {name}, at {trained}. NCCL reads only a link's maximum, so it puts {used} GB/s on one that carries {capacity}, and all rings wait for that.{alike}"
        ),
        _ if used > capacity => format!(
            "They put {used} GB/s on {name}, which carries {capacity} by this topology.{alike}"
        ),
        _ => format!("The limit is {name}, with {used} of its {capacity} GB/s in use.{alike}"),
    }
}

fn explanations(Outcome { channels, before, if_nccl_knew_gb_s }: &Outcome) -> Vec<String> {
    let knowing = if_nccl_knew_gb_s.filter(|rate| Some(*rate) > channels.bus_gb_s);
    let found = channels.rings().map(|rings| rings.count);
    let in_use = channels.rings_in_use().filter(|(count, speed)| {
        (Some(*count), Some(*speed)) != (found, channels.rings().and_then(Graph::speed))
    });
    let parts = channels.other_parts.len() + 1;
    let all = [
        channels.limit.as_ref().map(limit),
        knowing.map(|rate| format!("With the link's true speed in an NCCL_TOPO_FILE, they would get {rate} GB/s.")),
        (parts > 1).then(|| {
            format!("NCCL takes the host for {parts}, and joins those through the network. That is faster than the way between their GPUs, or the only one allowed.")
        }),
        in_use.map(|(count, speed)| {
            format!("The job runs {} of {speed} GB/s: no more than any part has rings or trees, or than its variables allow.", counted(count.into(), "ring"))
        }),
        before.as_ref().and_then(|before| Some(format!("Before: {}", summary(before.rings()?)))),
        assumed(&channels.assumptions),
    ];
    all.into_iter().flatten().collect()
}

fn assumed(assumptions: &[Assumption]) -> Option<String> {
    let each = assumptions.iter().map(|assumption| match assumption {
        Assumption::Sm(sm) => format!("compute capability {sm} (--sm)"),
        Assumption::Nvlinks(0) => "no NVLinks (--nvlinks)".to_owned(),
        Assumption::Nvlinks(count) => {
            format!("{count} NVLinks from each GPU to NVSwitches (--nvlinks)")
        }
        Assumption::NicGbitS(rate) => format!("NICs of {rate} Gb/s (--nic-rate)"),
        Assumption::Pcie(link) => format!("PCIe links of {link} (--pcie)"),
        Assumption::Sockets => "an Intel processor as old as the GPUs".to_owned(),
        Assumption::GpuDirect => "drivers that allow GPUDirect RDMA".to_owned(),
    });
    let all = Vec::from_iter(each).join(", ");
    (!all.is_empty()).then(|| format!("The source does not say, so this assumes: {all}."))
}

pub(super) fn summary(graph: &Graph) -> String {
    let count =
        counted(graph.count.into(), if graph.pattern == Pattern::Ring { "ring" } else { "tree" });
    if graph.is_fallback() {
        return format!("{count} in the GPUs' own order, since the search found none");
    }
    let side = |rate: Option<Rate>, path: Option<Distance>, place: &str| {
        let path = path.filter(|path| *path != Distance::Loc).map(|path| format!(" ({path})"));
        Some(format!("{} GB/s {place}{}", rate?, path.unwrap_or_default()))
    };
    let parts = [
        Some(count),
        side(
            graph.intra_gb_s,
            graph.intra_path,
            if graph.count == 1 { "within a host" } else { "each within a host" },
        ),
        side(graph.inter_gb_s, graph.inter_path, "between hosts"),
        graph.pxn.filter(|it| *it).map(|_| "PXN".to_owned()),
        graph.cross_nic.filter(|it| *it).map(|_| "cross-NIC".to_owned()),
    ];
    Vec::from_iter(parts.into_iter().flatten()).join(" · ")
}

/// Each different channel, with the numbers of all that are like it.
pub(super) fn distinct(graph: &Graph) -> Vec<(String, &Channel)> {
    let mut all: Vec<(Vec<u16>, &Channel)> = Vec::new();
    for (channel, number) in graph.channels.iter().zip(0..) {
        match all.iter_mut().find(|known| known.1 == channel) {
            Some(known) => known.0.push(number),
            None => all.push((vec![number], channel)),
        }
    }
    all.into_iter()
        .map(|(numbers, channel)| (commprobe_topology::cpu_list::format(numbers), channel))
        .collect()
}

fn table(graph: &Graph) -> Option<Table> {
    let has_nics = graph.channels.iter().any(|channel| !channel.nics.is_empty());
    let has_relays = graph.channels.iter().any(|channel| channel.pxn_via.is_some());
    let shown = [true, has_nics, true, has_nics, has_relays];
    let kept = |cells: [String; 5]| cells.into_iter().zip(shown).filter(|it| it.1).map(|it| it.0);
    let mut table =
        Table::new(kept(["<channel", "<in", "<GPUs", "<out", "<sent by"].map(String::from)));
    for (numbers, channel) in distinct(graph) {
        let nic = |end: usize| super::or_unknown(channel.nics.get(end));
        let gpus = Vec::from_iter(channel.gpus.iter().map(u32::to_string)).join(" ");
        let relay = channel.pxn_via.map_or("-".to_owned(), |gpu| format!("GPU{gpu}"));
        table.row(kept([numbers, nic(0), gpus, nic(1), relay]));
    }
    table.unless_empty()
}

fn footnotes(channels: &Channels) -> impl Iterator<Item = String> {
    let version = channels.nccl_version.as_deref().map(|it| format!(" {it}")).unwrap_or_default();
    let with = super::settings_in_words(&channels.settings);
    let source = match channels.source {
        Source::Search => format!(
            "By the search of NCCL{version}, with {with}. Speeds are NCCL's estimates. NVLS and CollNet, which can be faster, are left out, as is the fabric between hosts."
        ),
        Source::GraphFile => "From NCCL's graph file. Speeds are its own estimates.".to_owned(),
        Source::Log => {
            format!("From the log of NCCL{version}, for its largest communicator and one host.")
        }
    };
    let is_recorded = channels.source != Source::Search;
    let lacks_speeds = channels.all_graphs().any(|graph| graph.intra_gb_s.is_none());
    let notes = [
        channels
            .collective_channels
            .map(|count| {
                format!(
                    "A collective uses up to {}, since NCCL repeats those of its search.",
                    counted(count.into(), "channel")
                )
            })
            .filter(|_| channels.collective_channels > channels.rings().map(|it| it.count)),
        Some(source),
        lacks_speeds
            .then(|| "A log has speeds and classes with NCCL_DEBUG_SUBSYS=INIT,GRAPH.".to_owned()),
        (is_recorded && !lacks_speeds && channels.limit.is_none()).then(|| {
            "To name the link that limits them takes a topology in --from, with their GPUs and NICs.".to_owned()
        }),
        channels
            .all_graphs()
            .any(|graph| graph.channels.is_empty())
            .then(|| "The log does not show every channel's GPUs.".to_owned()),
        (!is_recorded && channels.settings.contains_key("NCCL_GRAPH_FILE"))
            .then(|| "NCCL_GRAPH_FILE replaces this search. Give that file with --log.".to_owned()),
        channels
            .is_cut_short
            .then(|| "The search was given up early, and NCCL may find more.".to_owned()),
    ];
    notes.into_iter().flatten()
}
