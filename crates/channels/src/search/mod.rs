//! NCCL's search. It asks for the nearest paths and the highest speed first, and relaxes those terms
//! one by one. `walk` looks for the most channels under one set of terms.

mod preference;
mod speeds;
pub mod tolls;
mod walk;

use commprobe_topology::nccl::{Distance, Medium, Node, Rate, Routes, Settings};

use self::preference::Preferences;
use self::tolls::Tolls;
use self::walk::{Clock, Walk};
use crate::Graph;

const MAX_CHANNELS: usize = 32;
/// NCCL counts its time in steps, so its result does not depend on the machine.
const STEPS_IN_ALL: i64 = 1 << 19;
const STEPS_OF_ONE_WALK: u32 = 1 << 14;
const STEPS_IN_ONE_ORDER: u32 = 1 << 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    /// The last GPU sends to the network.
    Ring,
    /// The first two do, half each.
    BalancedTree,
    /// The first does, through the NIC that it receives from.
    Tree,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Crossing {
    Never,
    Freely,
    /// Every second ring crosses back between the NICs of the one before.
    InPairs,
}

#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub shape: Shape,
    pub intra: Rate,
    pub inter: Rate,
    pub intra_path: Distance,
    pub inter_path: Distance,
    crossing: Crossing,
    /// Every channel has the GPUs in the order of the first.
    has_one_order: bool,
    fewest: usize,
    most: usize,
}

/// A channel, by positions in the wiring.
#[derive(Clone, Debug)]
pub struct Lane {
    pub gpus: Vec<usize>,
    pub nets: Option<[usize; 2]>,
}

#[derive(Clone, Debug)]
pub struct Found {
    pub terms: Terms,
    pub lanes: Vec<Lane>,
    hops: usize,
}

/// What stays the same throughout the search on one host.
pub struct Search<'a> {
    routes: &'a Routes<'a>,
    pub tolls: Tolls,
    preferences: Preferences,
    spans_hosts: bool,
    sm: u32,
    /// Absent where NCCL is left to choose.
    allows_crossing: Option<bool>,
}

impl<'a> Search<'a> {
    pub fn new(routes: &'a Routes<'a>, settings: &Settings, spans_hosts: bool) -> Self {
        let allows_crossing = match settings.number("NCCL_CROSS_NIC") {
            _ if routes.wiring.nets.len() < 2 => Some(false),
            None | Some(2) => None,
            Some(value) => Some(value == 1),
        };
        let sm = routes.wiring.gpus.iter().filter_map(|gpu| gpu.sm).min().unwrap_or_default();
        let (tolls, preferences) = (Tolls::new(routes), Preferences::new(routes));
        Self { routes, tolls, preferences, spans_hosts, sm, allows_crossing }
    }

    /// The rings, and as many trees. `work` runs down with each path that is tried.
    pub fn run(&self, work: &mut u64) -> [Found; 2] {
        let rings =
            self.find(Shape::Ring, 1 + usize::from(self.has_two_islands()), MAX_CHANNELS, work);
        let shape = if self.gpus() == 1 { Shape::Tree } else { Shape::BalancedTree };
        let trees = self.find(shape, rings.lanes.len(), rings.lanes.len(), work);
        [rings, trees]
    }

    fn gpus(&self) -> usize {
        self.routes.wiring.gpus.len()
    }

    fn pairs(&self) -> impl Iterator<Item = (usize, usize)> + use<> {
        let gpus = self.gpus();
        (0..gpus).flat_map(move |a| (0..gpus).map(move |b| (a, b))).filter(|(a, b)| a != b)
    }

    /// Trees do well between two groups of NVLinked GPUs, given two channels.
    fn has_two_islands(&self) -> bool {
        let mut islands = Vec::from_iter(0..self.gpus());
        for (a, b) in self.pairs().filter(|(a, b)| a < b) {
            if self.routes.between[a][b].distance == Distance::Nvl {
                islands[b] = islands[a];
            }
        }
        let size = |island: usize| islands.iter().filter(|it| **it == island).count();
        (0..self.gpus()).filter(|island| size(*island) > 1).count() == 2
    }

    /// The widest path that a channel could take, and the most that one GPU can send.
    fn ceilings(&self) -> (Rate, Rate) {
        let Routes { wiring, between, access, .. } = self.routes;
        let widest = match self.spans_hosts {
            true => access.iter().flatten().map(|it| it.outward.rate).max(),
            false => self.pairs().map(|(a, b)| between[a][b].rate).max(),
        };
        let gpus =
            wiring.nodes.iter().zip(&wiring.leaving).filter(|it| matches!(it.0, Node::Gpu(_)));
        let most = gpus.map(|(_, leaving)| {
            let sum = |is_it: fn(Medium) -> bool| {
                let wires =
                    leaving.iter().map(|wire| wiring.wires[*wire]).filter(|it| is_it(it.medium));
                Rate(wires.map(|wire| wire.rate.0).sum())
            };
            sum(|it| it == Medium::NvLink).max(sum(|it| matches!(it, Medium::Pcie(_))))
        });
        widest.zip(most.max()).unwrap_or((Rate::AMPLE, Rate::AMPLE))
    }

    /// The strictest terms, and the farthest classes within and between hosts.
    fn bounds(&self, shape: Shape, fewest: usize, most: usize) -> (Terms, [Distance; 2]) {
        let within = || self.pairs().map(|(a, b)| self.routes.between[a][b].distance);
        let outward = self.routes.access.iter().flatten().map(|it| it.outward.distance);
        let outward = outward.filter(|_| self.spans_hosts);
        let terms = Terms {
            shape,
            intra: Rate(0),
            inter: Rate(0),
            intra_path: within().min().unwrap_or(Distance::Loc).min(Distance::Sys),
            inter_path: outward.clone().min().unwrap_or(Distance::Pix),
            crossing: if self.allows_crossing == Some(true) {
                Crossing::Freely
            } else {
                Crossing::Never
            },
            has_one_order: true,
            fewest,
            most,
        };
        let farthest_net = outward.max().filter(|_| self.sm >= 90);
        (terms, [within().max(), farthest_net].map(|it| it.unwrap_or(Distance::Sys)))
    }

    fn find(&self, shape: Shape, fewest: usize, most: usize, work: &mut u64) -> Found {
        let (strictest, farthest) = self.bounds(shape, fewest, most);
        let (speeds, (widest, total)) = (speeds::tried(self.sm, self.spans_hosts), self.ceilings());
        // A tree has one link fewer than a ring.
        let (gpus, links) =
            (self.gpus(), self.gpus() - usize::from(shape != Shape::Ring && self.gpus() > 1));
        let may_fit = |speed: &Rate| {
            *speed <= widest && speed.0 as usize * fewest * links <= total.0 as usize * gpus
        };
        let first = speeds.iter().position(may_fit).unwrap_or(speeds.len() - 1);
        let mut walk =
            Walk::new(self, Found { terms: strictest, lanes: Vec::new(), hops: 0 }, work);
        let (mut terms, mut steps_left) =
            (Terms { intra: speeds[first], inter: speeds[first], ..strictest }, STEPS_IN_ALL);
        loop {
            // Once NCCL's time is overdrawn, the steps of a walk that must fail no longer count.
            let is_idle = steps_left < 0 && !self.joins_all_gpus(&terms);
            steps_left -= i64::from(terms.steps());
            let (clock, best) =
                (if is_idle { Clock::Left(0) } else { walk.run(terms, 0) }, &walk.best);
            let Clock::Left(unused) = clock else { break };
            if best.terms.inter.times(best.lanes.len() as u32) >= total || walk.is_spent() {
                break;
            }
            if terms.has_one_order && !self.keeps_one_order(&terms) {
                terms.has_one_order = false;
                continue;
            }
            steps_left += i64::from(unused);
            match self.relaxed(terms, best, &strictest, farthest) {
                Some(next) if steps_left >= 0 || best.lanes.is_empty() => terms = next,
                _ => break,
            }
        }
        self.split_fast_channels(&mut walk.best);
        self.speed_up(&mut walk);
        if walk.best.lanes.is_empty() { self.fallback(walk.best.terms) } else { walk.best }
    }

    fn joins_all_gpus(&self, terms: &Terms) -> bool {
        let is_open = |a: usize, b: usize| {
            let route = &self.routes.between[a][b];
            let is_wide = |wire: &usize| self.routes.wiring.wires[*wire].rate >= terms.intra;
            route.distance <= terms.intra_path && route.wires.iter().all(is_wide)
        };
        let (mut reached, mut rest) = (vec![0], Vec::from_iter(1..self.gpus()));
        while let Some(gpu) = reached.pop() {
            reached
                .extend(rest.extract_if(.., |other| is_open(gpu, *other) || is_open(*other, gpu)));
        }
        rest.is_empty()
    }

    /// NCCL tries no second order across the sockets of AMD's processors.
    fn keeps_one_order(&self, terms: &Terms) -> bool {
        terms.intra_path == Distance::Sys
            && self.routes.wiring.topology.processor.vendor.as_deref() == Some("AuthenticAMD")
    }

    /// The next terms, as on a counter whose wheels are the tree's shape, the path within a host, the
    /// path to the network, the crossing of NICs and the speed.
    fn relaxed(
        &self,
        terms: Terms,
        best: &Found,
        strictest: &Terms,
        farthest: [Distance; 2],
    ) -> Option<Terms> {
        let (terms, has_none) = (Terms { has_one_order: true, ..terms }, best.lanes.is_empty());
        if self.sm >= 90 && terms.shape == Shape::BalancedTree {
            return Some(Terms { shape: Shape::Tree, ..terms });
        }
        let terms = Terms { shape: best.terms.shape, ..terms };
        let farthest_within = if self.spans_hosts { terms.inter_path } else { farthest[0] };
        if terms.intra_path < farthest_within
            && (has_none || terms.intra_path < best.terms.intra_path)
        {
            return Some(Terms { intra_path: terms.intra_path.farther(), ..terms });
        }
        let terms = Terms { intra_path: strictest.intra_path, ..terms };
        let is_worth_it = has_none || terms.inter_path < best.terms.inter_path.max(Distance::Pxn);
        if self.spans_hosts && terms.inter_path < farthest[1] && is_worth_it {
            return Some(Terms { inter_path: terms.inter_path.farther(), ..terms });
        }
        let terms = Terms { inter_path: strictest.inter_path, ..terms };
        if self.allows_crossing.is_none()
            && terms.crossing == Crossing::Never
            && terms.shape != Shape::Tree
        {
            return Some(Terms { crossing: Crossing::InPairs, ..terms });
        }
        let slower =
            *speeds::tried(self.sm, self.spans_hosts).iter().find(|speed| **speed < terms.inter)?;
        let is_half_as_fast = slower.0 * 100 > best.terms.inter.0 * 49;
        is_half_as_fast.then_some(Terms {
            intra: slower,
            inter: slower,
            crossing: strictest.crossing,
            ..terms
        })
    }

    /// One channel is one block of threads, which cannot keep up with a fast link.
    fn split_fast_channels(&self, found: &mut Found) {
        let (count, terms) = (found.lanes.len(), &mut found.terms);
        let too_fast = if self.sm > 80 && count > 4 { Rate(50_000) } else { Rate(25_000) };
        if terms.intra >= too_fast && count < terms.most {
            found.lanes.extend_from_within(..count.min(terms.most - count));
            (terms.intra, terms.inter) = (Rate(terms.intra.0 / 2), Rate(terms.inter.0 / 2));
        }
    }

    /// With no fewer channels, a ring tries each higher speed, and a tree does so within the host.
    fn speed_up(&self, walk: &mut Walk) {
        let speeds = speeds::tried(self.sm, self.spans_hosts);
        let own =
            speeds.iter().position(|it| *it <= walk.best.terms.inter).unwrap_or(speeds.len() - 1);
        let (fewest, hops) = (walk.best.lanes.len(), walk.best.hops);
        let mut terms = Terms { intra: speeds[own], inter: speeds[own], fewest, ..walk.best.terms };
        for &faster in speeds[..own].iter().rev() {
            terms = match terms.shape {
                Shape::Ring => Terms { intra: faster, inter: faster, ..terms },
                _ if terms.intra != walk.best.terms.intra
                    || terms.intra >= terms.inter.times(2) =>
                {
                    break;
                }
                _ => Terms { intra: faster, ..terms },
            };
            if walk.run(terms, hops) == Clock::Left(0) {
                break;
            }
        }
    }

    fn fallback(&self, terms: Terms) -> Found {
        let first_net =
            |gpu| self.routes.chosen_nets(gpu).first().copied().filter(|_| self.spans_hosts);
        let nets = first_net(0).zip(first_net(self.gpus() - 1)).map(Into::into);
        let (intra, inter) = (Graph::FALLBACK, Graph::FALLBACK);
        Found {
            terms: Terms {
                intra,
                inter,
                intra_path: Distance::Sys,
                inter_path: Distance::Sys,
                ..terms
            },
            lanes: vec![Lane { gpus: (0..self.gpus()).collect(), nets }],
            hops: 0,
        }
    }
}

impl Terms {
    fn steps(&self) -> u32 {
        if self.has_one_order { STEPS_IN_ONE_ORDER } else { STEPS_OF_ONE_WALK }
    }
}
