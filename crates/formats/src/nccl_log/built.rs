//! What one rank logs of the channels of its largest communicator.
//!
//! Every log has the rings by rank, each rank's parents in the trees, and the connections between hosts.
//! Speeds and classes come only with `NCCL_DEBUG_SUBSYS=GRAPH`.

use std::collections::BTreeMap;

use commprobe_channels::{Graph, Pattern};
use commprobe_topology::nccl::Distance;
use commprobe_topology::{BusId, MAX_DEVICES};

use crate::nccl_graphs::{MAX_CHANNELS, speed};

/// NCCL names a GPU by its rank up to 2.28, and then by its address.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Member {
    Rank(u32),
    At(BusId),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Searched {
    pub members: Vec<Member>,
    pub nets: Vec<u32>,
}

/// A channel, the rank that sends on it and the one that receives.
pub type Edge = [u32; 3];

/// This rank's end of an edge between hosts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Crossing {
    pub net: u32,
    pub relay: Option<u32>,
}

pub enum Line {
    /// Absent for the graphs of NVLS and CollNet.
    Graph(Option<Graph>),
    Searched(Searched),
    /// Its number, how many there are, and its ranks.
    Ring(usize, u32, Vec<u32>),
    Parents(Vec<Option<u32>>),
    Count(u32),
}

#[derive(Debug, Default, PartialEq)]
pub struct Built {
    /// Of the communicator, once it has started.
    pub nranks: u32,
    pub graphs: Vec<(Graph, Vec<Searched>)>,
    is_in_graph: bool,
    /// Only rank 0 logs these, and cuts them short in a large job.
    pub rings: Vec<Vec<u32>>,
    pub parents: Vec<Option<u32>>,
    pub collective_channels: Option<u32>,
    pub crossings: BTreeMap<Edge, Crossing>,
    /// By NCCL's index.
    pub net_names: BTreeMap<u32, String>,
}

pub fn parse(text: &str) -> Option<Line> {
    match text.split_once(' ')? {
        ("Pattern", rest) => graph(rest),
        ("Trees", rest) => {
            let parent =
                |tree: &str| Some(tree.split('|').next()?.split("->").nth(2)?.trim().parse().ok());
            Some(Line::Parents(
                rest.split('[').skip(1).take(MAX_CHANNELS).map_while(parent).collect(),
            ))
        }
        ("Channel", rest) => {
            let (number, ranks) = rest.split_once(" : ")?;
            let ranks = ranks.split(' ').take(MAX_DEVICES).map(|rank| rank.parse().ok());
            let (number, count) = number.split_once('/')?;
            Some(Line::Ring(
                number.parse().ok()?,
                count.parse().ok()?,
                ranks.collect::<Option<_>>()?,
            ))
        }
        (count, rest) if rest.starts_with("coll channels,") => count.parse().ok().map(Line::Count),
        (_, rest) => searched(rest.strip_prefix(": ")?).map(Line::Searched),
    }
}

/// `4, crossNic 0, nChannels 8, bw 24.000000/24.000000, type NVL/PXN, sameChannels 0`.
fn graph(text: &str) -> Option<Line> {
    let [pattern, _, count, speeds, paths, _] = Vec::from_iter(text.split(", "))[..] else {
        return None;
    };
    let pair = |field| str::split_once(field, ' ')?.1.split_once('/');
    let ((intra, inter), (intra_path, inter_path)) = (pair(speeds)?, pair(paths)?);
    let count =
        count.strip_prefix("nChannels ")?.parse().ok().filter(|it| *it as usize <= MAX_CHANNELS)?;
    let graph = |pattern| Graph {
        count,
        intra_gb_s: speed(intra),
        inter_gb_s: speed(inter),
        intra_path: Distance::parse(intra_path),
        inter_path: Distance::parse(inter_path),
        ..Graph::of(pattern, Vec::new())
    };
    Some(Line::Graph(Pattern::numbered(pattern.parse().ok()?).filter(|_| count > 0).map(graph)))
}

/// `NET/0-1 GPU/0-3b000 GPU/0-5e000 NET/0-1`, or `NET/1 GPU/0 GPU/1 NET/1`.
fn searched(text: &str) -> Option<Searched> {
    let mut channel = Searched::default();
    for word in text.split(' ').take(MAX_DEVICES) {
        let (kind, id) = word.split_once('/')?;
        let local = id.split_once('-').map(|(_, local)| u64::from_str_radix(local, 16).ok());
        match (kind, local) {
            ("GPU", Some(local)) => channel.members.push(Member::At(BusId::from_number(local?)?)),
            ("GPU", None) => channel.members.push(Member::Rank(id.parse().ok()?)),
            ("NET", Some(local)) => channel.nets.push(local?.try_into().ok()?),
            ("NET", None) => channel.nets.push(id.parse().ok()?),
            _ => return None,
        }
    }
    [0, 2].contains(&channel.nets.len()).then_some(channel)
}

/// `Channel 00/0 : 7[7] -> 8[0] [send] `.
pub fn edge(text: &str) -> Option<Edge> {
    let (channel, ends) = text.split_once(' ')?.1.split_once(" : ")?;
    let (from, to) = ends.split_once(" -> ")?;
    let number = |text: &str| text.split(['/', '[', ' ']).next()?.parse().ok();
    Some([number(channel)?, number(from)?, number(to)?])
}

impl Built {
    /// A large job's memory holds the details of only some of its ranks.
    pub fn note(&mut self, line: Line, keeps_details: bool) {
        match line {
            Line::Graph(graph) => {
                if graph.as_ref().is_some_and(|graph| graph.pattern == Pattern::Ring) {
                    self.graphs.clear();
                }
                // CollNet's chain follows the tree, and has a tree's pattern.
                let graph =
                    graph.filter(|new| self.graphs.iter().all(|old| old.0.pattern != new.pattern));
                self.is_in_graph = graph.is_some();
                self.graphs.extend(graph.map(|graph| (graph, Vec::new())));
            }
            Line::Searched(channel) => {
                let Some((graph, all)) = self.graphs.last_mut().filter(|_| self.is_in_graph) else {
                    return;
                };
                if channel.nets.is_empty() {
                    (graph.inter_gb_s, graph.inter_path) = (None, None);
                }
                all.extend((keeps_details && all.len() < graph.count as usize).then_some(channel));
            }
            Line::Ring(number, count, ranks)
                if number <= self.rings.len() && number < MAX_CHANNELS =>
            {
                self.note(Line::Count(count), keeps_details);
                self.rings.truncate(number);
                self.rings.push(ranks);
            }
            Line::Parents(parents) if keeps_details => self.parents = parents,
            Line::Count(count) => self.collective_channels = Some(count).filter(|count| *count > 0),
            Line::Ring(..) | Line::Parents(_) => {}
        }
    }

    pub fn ring(&self) -> Option<&Graph> {
        self.graphs.iter().map(|it| &it.0).find(|graph| graph.pattern == Pattern::Ring)
    }
}
