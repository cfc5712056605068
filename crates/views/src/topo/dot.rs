//! A topology in Graphviz's language.

use std::collections::BTreeMap;
use std::io::{self, Write};

use commprobe_text::escape::escape_control;
use commprobe_topology::{LinkEnd, Topology};

use super::outline::{self, Item, Kind};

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
    writeln!(out, "graph topology {{\n  rankdir=LR;")?;
    writeln!(
        out,
        "  node [shape=box, style=\"filled,rounded\", fontname=Helvetica, fontsize=11];"
    )?;
    writeln!(out, "  edge [fontname=Helvetica, fontsize=9];")?;
    let mut drawing = Drawing { out, count: 0, gpu_ids: BTreeMap::new() };
    outline::of(topology).iter().try_for_each(|node| drawing.item(node, None))?;
    drawing.gpu_links(topology)?;
    writeln!(out, "}}")
}

impl Drawing<'_> {
    fn item(&mut self, item: &Item, parent: Option<usize>) -> io::Result<()> {
        let id = self.count;
        self.count += 1;
        let colour = match item.kind {
            Kind::Node => "#fff3c4",
            Kind::Gpu => "#c8e6c9",
            Kind::Nic => "#bbdefb",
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
