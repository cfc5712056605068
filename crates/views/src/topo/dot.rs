//! A topology in Graphviz's language.

use std::collections::BTreeMap;
use std::io::{self, Write};

use commprobe_channels::{Channels, Pattern};
use commprobe_text::escape::escape_control;
use commprobe_topology::{LinkEnd, Topology};

use super::channels::{distinct, summary};
use super::outline::{self, Item, Kind};

const GPU_COLOUR: &str = "#c8e6c9";
const NIC_COLOUR: &str = "#bbdefb";
const NODE_STYLE: &str =
    "node [shape=box, style=\"filled,rounded\", fontname=Helvetica, fontsize=11];";
const EDGE_STYLE: &str = "edge [fontname=Helvetica, fontsize=9];";
const LINK_STYLE: &str = "color=\"#2e7d32\", fontcolor=\"#2e7d32\"";

fn quoted<'a>(lines: impl IntoIterator<Item = &'a String>) -> String {
    let escaped = |line: &String| {
        escape_control(line).replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;")
    };
    format!("\"{}\"", lines.into_iter().map(escaped).collect::<Vec<_>>().join("\\n"))
}

struct Drawing<'a> {
    out: &'a mut dyn Write,
    count: usize,
    gpu_ids: BTreeMap<String, usize>,
}

pub fn write(out: &mut dyn Write, topology: &Topology) -> io::Result<()> {
    writeln!(out, "graph topology {{\n  rankdir=LR;\n  {NODE_STYLE}\n  {EDGE_STYLE}")?;
    let mut drawing = Drawing { out, count: 0, gpu_ids: BTreeMap::new() };
    outline::of(topology).iter().try_for_each(|node| drawing.item(node, None))?;
    drawing.gpu_links(topology)?;
    writeln!(out, "}}")
}

/// A row for each different channel. Graphviz stacks the graphs from the bottom, so they go in reverse.
pub fn write_channels(out: &mut dyn Write, channels: &Channels) -> io::Result<()> {
    writeln!(
        out,
        "digraph channels {{\n  rankdir=LR; nodesep=0.1; ranksep=0.35; fontname=Helvetica;"
    )?;
    writeln!(out, "  {NODE_STYLE}\n  {EDGE_STYLE}")?;
    for (number, graph) in Vec::from_iter(channels.all_graphs().enumerate()).into_iter().rev() {
        writeln!(
            out,
            "  subgraph cluster{number} {{\n    label={}; labeljust=l; color=gray;",
            quoted([&summary(graph)])
        )?;
        for (row, (numbers, channel)) in distinct(graph).into_iter().enumerate() {
            let id = |stop: &dyn std::fmt::Display| format!("g{number}r{row}s{stop}");
            let nic = |end: usize| channel.nics.get(end).map(|nic| (nic.to_string(), NIC_COLOUR));
            let mut stops = Vec::from_iter(nic(0));
            stops.extend(channel.gpus.iter().map(|gpu| (format!("GPU{gpu}"), GPU_COLOUR)));
            let (is_ring, relay) = (
                graph.pattern == Pattern::Ring,
                channel.pxn_via.map(|gpu| format!("PXN via GPU{gpu}")),
            );
            // A ring leaves by a NIC or closes on itself. A tree goes back the way that it came.
            let end = nic(1).or_else(|| stops.first().cloned().filter(|_| is_ring));
            let exit = end.filter(|end| is_ring || *end != stops[0]);
            let exit_at = exit.is_some().then_some(stops.len());
            stops.extend(exit);
            writeln!(
                out,
                "    {} [label={}, shape=plain, style=\"\"];",
                id(&"n"),
                quoted([&numbers])
            )?;
            writeln!(out, "    {} -> {} [style=invis];", id(&"n"), id(&0))?;
            for (at, (name, colour)) in stops.iter().enumerate() {
                writeln!(
                    out,
                    "    {} [label={}, fillcolor=\"{colour}\"];",
                    id(&at),
                    quoted([name])
                )?;
                let is_exit = Some(at) == exit_at;
                let label =
                    quoted(relay.iter().filter(|_| is_exit || exit_at.is_none() && at == 1));
                let style = if is_ring || is_exit { "" } else { ", dir=both" };
                let from = if is_exit && !is_ring { Some(1) } else { at.checked_sub(1) };
                from.map(|from| {
                    writeln!(out, "    {} -> {} [label={label}{style}];", id(&from), id(&at))
                })
                .transpose()?;
            }
        }
        writeln!(out, "  }}")?;
    }
    writeln!(out, "}}")
}

impl Drawing<'_> {
    fn item(&mut self, item: &Item, parent: Option<usize>) -> io::Result<()> {
        let id = self.count;
        self.count += 1;
        let colour = match item.kind {
            Kind::Node => "#fff3c4",
            Kind::Gpu => GPU_COLOUR,
            Kind::Nic => NIC_COLOUR,
            Kind::Switch | Kind::Unknown => "#eeeeee",
        };
        if item.kind == Kind::Gpu {
            self.gpu_ids.insert(item.name.clone(), id);
        }
        let label = quoted([&item.name].into_iter().chain(&item.details));
        writeln!(self.out, "  n{id} [label={label}, fillcolor=\"{colour}\"];")?;
        if let Some(parent) = parent {
            writeln!(self.out, "  n{parent} -- n{id} [label={}];", quoted(&item.link))?;
        }
        item.children.iter().try_for_each(|child| self.item(child, Some(id)))
    }

    /// A full mesh would hide the tree behind its lines, so it is drawn as one hub.
    fn gpu_links(&mut self, topology: &Topology) -> io::Result<()> {
        let gpus = &topology.gpus;
        let counts = gpus.iter().flat_map(|a| {
            gpus.iter().filter(|b| a.index != b.index).map(|b| a.links_to(LinkEnd::Gpu(b.index)))
        });
        let counts: Vec<_> = counts.map(|link| link.map(|link| link.count)).collect();
        let is_mesh =
            gpus.len() > 2 && counts.iter().all(|count| count.is_some() && *count == counts[0]);
        let mut has_hub = false;
        for gpu in gpus {
            let Some(own) = self.gpu_ids.get(&gpu.device.name) else { continue };
            let links = gpu.links.iter().flatten().take(if is_mesh { 1 } else { usize::MAX });
            for link in links {
                let fabric = outline::fabric(link.fabric);
                let (to, extra) = match link.to {
                    LinkEnd::Gpu(peer) if !is_mesh => match self.gpu_ids.get(&format!("GPU{peer}"))
                    {
                        Some(id) if peer > gpu.index => (format!("n{id}"), ", constraint=false"),
                        _ => continue,
                    },
                    LinkEnd::Cpu => continue,
                    _ => ("hub".to_owned(), ""),
                };
                if to == "hub" && !std::mem::replace(&mut has_hub, true) {
                    let label = if is_mesh {
                        format!("{fabric}\\nbetween all GPUs")
                    } else {
                        "NVSwitch".to_owned()
                    };
                    writeln!(
                        self.out,
                        "  hub [label=\"{label}\", fillcolor=white, {LINK_STYLE}];"
                    )?;
                }
                writeln!(
                    self.out,
                    "  n{own} -- {to} [label=\"{fabric} ×{}\", {LINK_STYLE}{extra}];",
                    link.count
                )?;
            }
        }
        Ok(())
    }
}
