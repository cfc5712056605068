//! A job's channels, and the bandwidth that they give it.

use std::collections::BTreeMap;

use commprobe_topology::Gpu;
use commprobe_topology::nccl::{Distance, Net, Rate, Routes, Settings, Wiring, usable_nets};
use serde::Serialize;

use crate::load::loads;
use crate::scenario::{MAX_GPUS, MAX_NETS};
use crate::search::tolls::Tolls;
use crate::search::{Found, Lane, Search, Shape};
use crate::{
    Assumption, Channel, Graph, Limit, Load, NCCL_VERSION, NetName, Pattern, Refusal, Scenario,
};

/// How many paths may be tried for one job. NCCL itself goes on for as long as it has found nothing.
const WORK: u64 = 40_000_000;
const MAX_COLLECTIVE_CHANNELS: u32 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Source {
    Search,
    GraphFile,
    Log,
}

#[derive(Clone, Debug, Serialize)]
pub struct Channels {
    schema: u32,
    pub source: Source,
    pub nccl_version: Option<String>,
    pub hosts: Option<u32>,
    /// Of the rings, at large sizes.
    pub bus_gb_s: Option<Rate>,
    pub limit: Option<Limit>,
    /// How many a collective uses. NCCL lays each channel of its search twice, or more often.
    pub collective_channels: Option<u32>,
    /// The rings and the trees of the part that has the first rank.
    pub graphs: Vec<Graph>,
    /// Where the network is faster than the way between some GPUs, NCCL takes a host for several.
    pub other_parts: Vec<Part>,
    /// What the rings put on the links.
    pub loads: Vec<Load>,
    pub assumptions: Vec<Assumption>,
    pub settings: BTreeMap<String, String>,
    /// The search was given up, and NCCL may find more.
    pub is_cut_short: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct Part {
    pub graphs: Vec<Graph>,
}

impl Channels {
    fn of(source: Source, mut parts: Vec<Part>, collective_channels: Option<u32>) -> Self {
        let graphs = || parts.iter().flat_map(|part| &part.graphs);
        let is_alone = graphs().flat_map(|it| &it.channels).any(|it| it.gpus.len() == 1)
            && graphs().all(|it| it.inter_gb_s.is_none());
        let this = Self {
            schema: 1,
            source,
            nccl_version: None,
            hosts: None,
            bus_gb_s: None,
            limit: None,
            collective_channels,
            graphs: parts.drain(..parts.len().min(1)).flat_map(|part| part.graphs).collect(),
            other_parts: parts,
            loads: Vec::new(),
            assumptions: Vec::new(),
            settings: BTreeMap::new(),
            is_cut_short: false,
        };
        let in_use = this.rings_in_use().filter(|_| !is_alone);
        Self { bus_gb_s: in_use.map(|(count, speed)| speed.times(count)), ..this }
    }

    /// What NCCL wrote.
    pub fn recorded(source: Source, graphs: Vec<Graph>, collective_channels: Option<u32>) -> Self {
        Self::of(source, vec![Part { graphs }], collective_channels)
    }

    pub fn rings(&self) -> Option<&Graph> {
        self.graphs.iter().find(|graph| graph.pattern == Pattern::Ring)
    }

    pub fn all_graphs(&self) -> impl Iterator<Item = &Graph> {
        self.graphs.iter().chain(self.other_parts.iter().flat_map(|part| &part.graphs))
    }

    pub fn all_rings(&self) -> impl Iterator<Item = &Graph> {
        self.all_graphs().filter(|graph| graph.pattern == Pattern::Ring)
    }

    /// How many rings carry data, and at what speed. All parts run the fewest and slowest of any.
    pub fn rings_in_use(&self) -> Option<(u32, Rate)> {
        let speed = self.all_rings().map(Graph::speed).min()??;
        Some((self.all_graphs().map(|it| it.count).chain(self.collective_channels).min()?, speed))
    }

    /// Every channel has an equal share of the data, so an overdrawn link holds all of them back.
    fn lay(&mut self, loads: Vec<Load>) {
        let overdrawn =
            loads.iter().filter(|load| load.trained.is_some()).map(Load::share).fold(1.0, f64::max);
        self.bus_gb_s = self.bus_gb_s.map(|planned| Rate::from_gb_s(planned.gb_s() / overdrawn));
        self.limit = self.rings_in_use().and_then(|(_, speed)| Limit::among(&loads, speed));
        self.loads = loads;
    }
}

/// Each GPU joins the part of the first that it reaches without the network. The first rank's part leads.
fn parts(routes: &Routes, first_rank: &Gpu) -> Vec<Vec<u32>> {
    let mut leaders: Vec<usize> = Vec::new();
    for (gpu, row) in routes.between.iter().enumerate() {
        let reached = leaders.iter().zip(row).filter(|(_, route)| route.distance < Distance::Net);
        leaders.push(reached.map(|pair| *pair.0).min().unwrap_or(gpu));
    }
    let mut parts = BTreeMap::<_, Vec<_>>::new();
    for (leader, gpu) in leaders.into_iter().zip(&routes.wiring.gpus) {
        parts.entry(leader).or_default().push(gpu.index);
    }
    let mut parts = Vec::from_iter(parts.into_values());
    parts.sort_by_key(|part| !part.contains(&first_rank.index));
    parts
}

fn net_name(net: &Net) -> NetName {
    NetName::Known(net.names.join("+"))
}

fn relay(routes: &Routes, lane: &Lane, shape: Shape) -> Option<u32> {
    let relay = shape
        .senders(&lane.gpus)
        .iter()
        .find_map(|gpu| routes.access[*gpu][lane.nets?[1]].relay)?;
    Some(routes.wiring.gpus[relay].index)
}

fn graph(routes: &Routes, Found { terms, lanes, .. }: &Found) -> Graph {
    let channel = |lane: &Lane| Channel {
        gpus: lane.gpus.iter().map(|gpu| routes.wiring.gpus[*gpu].index).collect(),
        nics: lane.nets.iter().flatten().map(|net| net_name(routes.wiring.nets[*net])).collect(),
        pxn_via: relay(routes, lane, terms.shape),
    };
    let pattern = if terms.shape == Shape::Ring { Pattern::Ring } else { Pattern::Tree };
    let graph = Graph::of(pattern, lanes.iter().map(channel).collect());
    let has_nets = lanes.iter().any(|lane| lane.nets.is_some());
    Graph {
        intra_gb_s: Some(terms.intra),
        inter_gb_s: has_nets.then_some(terms.inter),
        intra_path: Some(terms.intra_path),
        inter_path: has_nets.then_some(terms.inter_path),
        pxn: graph.pxn.or(has_nets.then_some(false)),
        ..graph
    }
}

fn collective_channels(parts: &[Part], sm: Option<u32>, settings: &Settings) -> Option<u32> {
    let graphs = || parts.iter().flat_map(|part| &part.graphs);
    let doubled = (2 * graphs().map(|graph| graph.count).min()?).min(MAX_COLLECTIVE_CHANNELS);
    let rings = graphs().filter(|graph| graph.pattern == Pattern::Ring);
    let is_fast = sm >= Some(90) && rings.map(|ring| ring.inter_gb_s).min()? > Some(Rate(45_000));
    let wanted = if is_fast && doubled < 16 { 2 * doubled } else { doubled };
    let bounds = |end: &str| {
        let number = |noun| {
            settings
                .number(&format!("NCCL_{end}_{noun}"))
                .map(|it| it.clamp(1, MAX_COLLECTIVE_CHANNELS.into()) as u32)
        };
        [number("NCHANNELS").or(number("NRINGS")), number("CTAS")].into_iter().flatten()
    };
    Some(bounds("MIN").fold(bounds("MAX").fold(wanted, u32::min), u32::max))
}

impl Scenario {
    fn ranks_and_nets(&self) -> Result<(Vec<&Gpu>, Vec<Net<'_>>), Refusal> {
        let (ranks, nets) =
            (self.settings.visible_gpus(&self.host), usable_nets(&self.host, &self.settings));
        match (ranks.len(), nets.len()) {
            (0, _) => Err(Refusal::NoGpu),
            (gpus, nets) if gpus > MAX_GPUS || nets > MAX_NETS => Err(Refusal::TooLarge),
            _ => Ok((ranks, nets)),
        }
    }

    fn loads_of(
        &self,
        routes: &Routes,
        tolls: &Tolls,
        rings: &[Lane],
        (count, speed): (u32, Rate),
    ) -> Vec<Load> {
        let paths = rings.iter().take(count as usize).flat_map(|lane| tolls.of_ring(lane));
        loads(&routes.wiring, paths, speed, &self.trained)
    }

    pub fn search(&self) -> Result<Channels, Refusal> {
        let (ranks, nets) = self.ranks_and_nets()?;
        let routes = |is_kept: &dyn Fn(&Gpu) -> bool| {
            Routes::new(Wiring::new(&self.host, &ranks, &nets, is_kept), &self.settings)
        };
        let whole = routes(&|_| true);
        let members = parts(&whole, ranks[0]);
        let spans_hosts = self.hosts > 1 || members.len() > 1;
        if spans_hosts && nets.is_empty() {
            return Err(Refusal::NoNic);
        }
        let all = match members.len() {
            1 => vec![whole],
            _ => members.iter().map(|part| routes(&|gpu| part.contains(&gpu.index))).collect(),
        };
        let searches =
            Vec::from_iter(all.iter().map(|it| Search::new(it, &self.settings, spans_hosts)));
        let mut work = WORK;
        let found = Vec::from_iter(searches.iter().map(|search| search.run(&mut work)));
        let part = |(routes, both): (_, &[Found; 2])| Part {
            graphs: both.iter().map(|it| graph(routes, it)).collect(),
        };
        let parts = Vec::from_iter(all.iter().zip(&found).map(part));
        let in_all = collective_channels(
            &parts,
            ranks.iter().filter_map(|gpu| gpu.sm).min(),
            &self.settings,
        );
        let mut channels = Channels {
            nccl_version: Some(NCCL_VERSION.to_owned()),
            hosts: Some(self.hosts),
            assumptions: self.assumptions_that_matter(spans_hosts),
            settings: self.settings.variables.clone(),
            is_cut_short: work == 0,
            ..Channels::of(Source::Search, parts, in_all)
        };
        if let Some(in_use) = channels.rings_in_use() {
            let each = all.iter().zip(&searches).zip(&found);
            channels.lay(
                each.flat_map(|((routes, search), [rings, _])| {
                    self.loads_of(routes, &search.tolls, &rings.lanes, in_use)
                })
                .collect(),
            );
        }
        Ok(channels)
    }

    fn assumptions_that_matter(&self, spans_hosts: bool) -> Vec<Assumption> {
        let matters = |it: &&Assumption| {
            spans_hosts || !matches!(it, Assumption::GpuDirect | Assumption::NicGbitS(_))
        };
        self.assumptions.iter().filter(matters).cloned().collect()
    }

    /// Adds what this host tells of channels that NCCL built on it: the NICs' names, PXN and the limit.
    pub fn explain(&self, recorded: &mut Channels) -> Result<(), Refusal> {
        let (ranks, nets) = self.ranks_and_nets()?;
        for graph in &mut recorded.graphs {
            graph.name_nics(|index| Some(net_name(nets.get(index as usize)?).to_string()));
        }
        let Some(rings) = recorded.graphs.iter_mut().find(|it| it.pattern == Pattern::Ring) else {
            return Ok(());
        };
        let members = rings.channels.first().map(|first| first.gpus.clone()).unwrap_or_default();
        let wiring = Wiring::new(&self.host, &ranks, &nets, |gpu| members.contains(&gpu.index));
        let routes = Routes::new(wiring, &self.settings);
        let gpu = |index: &u32| routes.wiring.gpus.iter().position(|it| it.index == *index);
        let net = |name: &NetName| routes.wiring.nets.iter().position(|it| net_name(it) == *name);
        let lane = |channel: &Channel| {
            let gpus = channel.gpus.iter().map(gpu).collect::<Option<_>>()?;
            let nets = channel.nics.iter().map(net).collect::<Option<Vec<_>>>();
            Some(Lane { gpus, nets: nets.and_then(|nets| nets.try_into().ok()) })
        };
        let lanes = rings
            .channels
            .iter()
            .map(lane)
            .collect::<Option<Vec<_>>>()
            .ok_or(Refusal::OtherHost)?;
        // NCCL may have merged ports that the topology has apart.
        let spans_hosts = rings.inter_gb_s.is_some();
        if lanes.len() != rings.count as usize
            || lanes.iter().any(|lane| lane.nets.is_some() != spans_hosts)
        {
            return Ok(());
        }
        if rings.inter_path >= Some(Distance::Pxn) && rings.pxn.is_none() {
            rings
                .channels
                .iter_mut()
                .zip(&lanes)
                .for_each(|(it, lane)| it.pxn_via = relay(&routes, lane, Shape::Ring));
            rings.pxn = Some(rings.channels.iter().any(|it| it.pxn_via.is_some()));
        }
        if let Some(in_use) = recorded.rings_in_use() {
            recorded.assumptions = self.assumptions_that_matter(spans_hosts);
            recorded.lay(self.loads_of(&routes, &Tolls::new(&routes), &lanes, in_use));
        }
        Ok(())
    }
}
