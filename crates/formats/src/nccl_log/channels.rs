//! Puts one host's channels together from what its ranks logged.

use std::collections::BTreeMap;

use commprobe_channels::{Channel, Channels, Graph, NetName, Pattern, Source};
use commprobe_topology::nccl::Distance;

use super::built::{Built, Member, Searched};
use super::{Log, LoggedGpu, LoggedHost};

/// The ranks of the largest communicator.
struct Ranks<'a>(BTreeMap<u32, (&'a LoggedHost, &'a LoggedGpu)>);

impl Log {
    /// Each GPU's account of the largest communicator.
    pub fn accounts(&self) -> impl Iterator<Item = (&LoggedHost, &LoggedGpu, &Built)> {
        let all = || {
            self.hosts.iter().flat_map(|host| {
                host.gpus.iter().filter_map(move |gpu| Some((host, gpu, gpu.built.as_deref()?)))
            })
        };
        let largest = all().map(|it| it.2.nranks).max();
        all().filter(move |it| Some(it.2.nranks) == largest)
    }

    /// From a graph file if there is one, and else of the first rank's host.
    pub fn channels(&self) -> Option<Channels> {
        let first = self.accounts().min_by_key(|it| it.1.rank.unwrap_or(u32::MAX));
        let ranks = Ranks(
            self.accounts().filter_map(|(host, gpu, _)| Some((gpu.rank?, (host, gpu)))).collect(),
        );
        let rings = self.accounts().map(|it| &it.2.rings).find(|rings| !rings.is_empty());
        let count = self.accounts().find_map(|it| it.2.collective_channels);
        let (source, mut graphs) = match first {
            _ if !self.graph_file.is_empty() => (Source::GraphFile, self.graph_file.clone()),
            Some((host, _, built)) if !built.graphs.is_empty() => (
                Source::Log,
                built.graphs.iter().map(|(graph, all)| ranks.searched(host, graph, all)).collect(),
            ),
            first => {
                (Source::Log, ranks.connected(first?.2.nranks, rings.map_or(&[], |it| it), count?))
            }
        };
        for graph in &mut graphs {
            graph.name_nics(|index| first?.2.net_names.get(&index).cloned());
        }
        let mut channels = Channels::recorded(source, graphs, count);
        channels.nccl_version = self.versions.first().cloned().filter(|_| self.versions.len() == 1);
        channels.hosts = self.has_all_ranks().then_some(self.hosts.len() as u32);
        channels.settings = first.map(|it| it.1.settings().variables).unwrap_or_default();
        Some(channels)
    }

    pub fn has_all_ranks(&self) -> bool {
        let gpus = self.hosts.iter().map(|host| host.gpus.len() as u32).sum();
        self.nranks == Some(gpus) && self.accounts().any(|it| it.2.nranks == gpus)
    }
}

/// NCCL lays all its channels a second time.
fn without_repeats(pattern: Pattern, channels: Option<Vec<Channel>>, count: u32) -> Graph {
    let mut channels = channels.filter(|all| all.len() == count as usize).unwrap_or_default();
    let (first, second) = channels.split_at(channels.len() / 2);
    let is_repeat =
        first.len() == second.len() && first.iter().zip(second).all(|(a, b)| a.gpus == b.gpus);
    channels.truncate(if is_repeat { channels.len() / 2 } else { channels.len() });
    let graph = Graph::of(pattern, channels);
    let knows_nics = graph.channels.iter().map(|it| !it.nics.is_empty()).min() == Some(true);
    let count = if graph.count == 0 { count } else { graph.count };
    Graph { count, pxn: graph.pxn.or(knows_nics.then_some(false)), ..graph }
}

impl Ranks<'_> {
    fn gpu(&self, rank: u32) -> Option<u32> {
        Some(self.0.get(&rank)?.1.gpu)
    }

    fn built(&self, rank: u32) -> Option<&Built> {
        self.0.get(&rank)?.1.built.as_deref()
    }

    fn host(&self, rank: u32) -> Option<&str> {
        Some(&self.0.get(&rank)?.0.name)
    }

    fn searched(&self, host: &LoggedHost, graph: &Graph, all: &[Searched]) -> Graph {
        let gpu = |member: &Member| match *member {
            Member::Rank(rank) => self.gpu(rank),
            Member::At(bus_id) => {
                Some(host.gpus.iter().find(|gpu| gpu.bus_id == Some(bus_id))?.gpu)
            }
        };
        let channel = |it: &Searched| {
            let nics = it.nets.iter().copied().map(NetName::Numbered).collect();
            Some(Channel {
                gpus: it.members.iter().map(gpu).collect::<Option<_>>()?,
                nics,
                pxn_via: None,
            })
        };
        let Graph { cross_nic, channels, .. } = Graph::of(
            graph.pattern,
            all.iter().map(channel).collect::<Option<_>>().unwrap_or_default(),
        );
        let pxn = graph.inter_path.filter(|path| *path < Distance::Pxn).map(|_| false);
        Graph { pxn, cross_nic, channels, ..graph.clone() }
    }

    /// The rings and trees as they were connected, without their speeds.
    fn connected(&self, nranks: u32, rings: &[Vec<u32>], count: u32) -> Vec<Graph> {
        let stretches = (0..).zip(rings).map(|(number, ring)| self.stretch(number, ring, nranks));
        let stretches = stretches.collect::<Option<Vec<_>>>();
        let first = stretches.iter().flatten().next().map(|it| it.0.clone()).unwrap_or_default();
        let chains = (0..count as usize).map(|number| self.chain(number, &first)).collect();
        let stretches = stretches.map(|all| all.into_iter().map(|it| it.1).collect());
        let rings = without_repeats(Pattern::Ring, stretches, count);
        let trees = Some(without_repeats(Pattern::Tree, chains, count))
            .filter(|it| !it.channels.is_empty());
        [rings].into_iter().chain(trees).collect()
    }

    /// A ring's way through the first host that its line shows whole: the ranks, and the channel.
    fn stretch(&self, number: u32, ring: &[u32], nranks: u32) -> Option<(Vec<u32>, Channel)> {
        let gpus =
            |ranks: &[u32]| ranks.iter().map(|rank| self.gpu(*rank)).collect::<Option<Vec<_>>>();
        let mut runs =
            Vec::from_iter(ring.chunk_by(|a, b| self.host(*a) == self.host(*b)).map(<[_]>::to_vec));
        if ring.len() == nranks as usize {
            if runs.len() == 1 {
                return Some((ring.to_vec(), Channel { gpus: gpus(ring)?, ..Channel::default() }));
            }
            // The line begins at rank 0, which may stand in the middle of its host.
            let last =
                runs.pop_if(|last| self.host(last[0]) == self.host(ring[0])).unwrap_or_default();
            runs[0].splice(..0, last);
            runs.insert(0, runs.last()?.clone());
        }
        let [before, own, after, ..] = &runs[..] else { return None };
        let (first, last) = (*own.first()?, *own.last()?);
        let entry = self.built(first)?.crossings.get(&[number, *before.last()?, first]);
        let exit = self.built(last)?.crossings.get(&[number, last, after[0]]);
        let name = |rank, net| {
            let known = self.built(rank).and_then(|built| built.net_names.get(&net).cloned());
            known.map_or(NetName::Numbered(net), NetName::Known)
        };
        let nics =
            entry.zip(exit).map(|(entry, exit)| vec![name(first, entry.net), name(last, exit.net)]);
        let pxn_via = exit.and_then(|exit| self.gpu(exit.relay?));
        Some((own.clone(), Channel { gpus: gpus(own)?, nics: nics.unwrap_or_default(), pxn_via }))
    }

    /// Within a host, a tree is a chain.
    fn chain(&self, number: usize, ranks: &[u32]) -> Option<Channel> {
        let parent = |rank: &u32| {
            Some(self.built(*rank)?.parents.get(number)?.filter(|parent| ranks.contains(parent)))
        };
        let child =
            |above: Option<u32>| ranks.iter().copied().find(|rank| parent(rank) == Some(above));
        let chain =
            std::iter::successors(child(None), |above| child(Some(*above))).take(ranks.len());
        let gpus = chain.map(|rank| self.gpu(rank)).collect::<Option<Vec<_>>>()?;
        (gpus.len() == ranks.len() && !gpus.is_empty())
            .then_some(Channel { gpus, ..Channel::default() })
    }
}
