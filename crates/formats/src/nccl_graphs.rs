//! NCCL's graph XML: `NCCL_GRAPH_FILE`, or what `NCCL_GRAPH_DUMP_FILE` writes.

use anyhow::Result;
use commprobe_channels::{Channel, Graph, NetName, Pattern};
use commprobe_topology::MAX_DEVICES;
use commprobe_topology::nccl::{Distance, Rate};
use roxmltree::Node;

use crate::xml::{self, attribute, children, fault, number};

pub const MAX_CHANNELS: usize = 64;

/// The ring and the tree, which have the first two ids. The others are of CollNet and NVLS.
pub fn read(text: &str) -> Result<Vec<Graph>> {
    let text = xml::isolate(text, "graphs")?;
    let document = xml::parse(&text)?;
    let mut graphs = Vec::new();
    for (id, pattern) in [("0", Pattern::Ring), ("1", Pattern::Tree)] {
        let mut all = children(document.root_element(), "graph");
        let element = all.find(|it| {
            it.attribute("id").map(str::trim) == Some(id)
                && children(*it, "channel").next().is_some()
        });
        graphs.extend(element.map(|element| graph(element, pattern)).transpose()?);
    }
    match graphs.is_empty() {
        true => Err(fault(document.root_element(), "has no channel of a ring or a tree")),
        false => Ok(graphs),
    }
}

pub fn speed(text: &str) -> Option<Rate> {
    text.parse().ok().filter(|gb_s| (0.0..1e4).contains(gb_s)).map(Rate::from_gb_s)
}

/// Newer versions write it in hexadecimal, with the host's number in its top byte.
fn device(element: Node) -> Result<u32> {
    let parse = |text: &str| match text.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16).ok().map(|id| id as u32),
        None => text.parse().ok(),
    };
    attribute(element, "dev", parse)?.ok_or_else(|| fault(element, "has no dev"))
}

fn channel(element: Node) -> Result<Channel> {
    let devices = |name| children(element, name).map(device).collect::<Result<Vec<_>>>();
    let (gpus, nets) = (devices("gpu")?, devices("net")?);
    if !(1..=MAX_DEVICES).contains(&gpus.len()) || ![0, 2].contains(&nets.len()) {
        return Err(fault(
            element,
            &format!("must have 1 to {MAX_DEVICES} GPUs, and two nets or none"),
        ));
    }
    Ok(Channel { gpus, nics: nets.into_iter().map(NetName::Numbered).collect(), pxn_via: None })
}

fn graph(element: Node, pattern: Pattern) -> Result<Graph> {
    let channels = children(element, "channel").map(channel).collect::<Result<Vec<_>>>()?;
    if channels.len() > MAX_CHANNELS
        || number(element, "nchannels")?.is_some_and(|count: usize| count != channels.len())
    {
        return Err(fault(
            element,
            &format!("must have as many channels as nchannels says, and at most {MAX_CHANNELS}"),
        ));
    }
    let has_nets = channels.iter().any(|channel| !channel.nics.is_empty());
    let inter_path = attribute(element, "typeinter", Distance::parse)?.filter(|_| has_nets);
    Ok(Graph {
        intra_gb_s: attribute(element, "speedintra", speed)?,
        inter_gb_s: attribute(element, "speedinter", speed)?.filter(|_| has_nets),
        intra_path: attribute(element, "typeintra", Distance::parse)?,
        inter_path,
        pxn: inter_path.filter(|path| *path < Distance::Pxn).map(|_| false),
        ..Graph::of(pattern, channels)
    })
}
