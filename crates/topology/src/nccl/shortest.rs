//! NCCL's shortest paths: the fewest wires, and of those the widest.

use super::wiring::{Medium, Node, Wiring};
use super::{Distance, Rate};

#[derive(Clone, Debug)]
pub struct Route {
    pub wires: Vec<usize>,
    pub distance: Distance,
    /// That of its narrowest wire.
    pub rate: Rate,
}

impl Route {
    /// The wider path wins, and then the nearer.
    pub(super) fn merit(&self) -> impl Ord + use<> {
        (self.rate, std::cmp::Reverse(self.distance))
    }

    pub(super) fn then(&self, onward: &Self) -> Self {
        Self {
            wires: [&self.wires[..], &onward.wires].concat(),
            distance: self.distance.joined(onward.distance),
            rate: self.rate.min(onward.rate),
        }
    }
}

#[derive(Clone, Copy)]
struct Signpost {
    wire: Option<usize>,
    hops: usize,
    distance: Distance,
    rate: Rate,
}

/// The way from every node to one of them.
pub struct Signposts(Vec<Option<Signpost>>);

impl Signposts {
    /// With `may_relay`, a path may cross one GPU between two NVLinks.
    pub fn to(wiring: &Wiring, goal: usize, may_relay: bool) -> Self {
        let mut posts = vec![None; wiring.nodes.len()];
        posts[goal] =
            Some(Signpost { wire: None, hops: 0, distance: Distance::Loc, rate: Rate::AMPLE });
        let mut queue = std::collections::VecDeque::from([goal]);
        while let Some(near) = queue.pop_front() {
            let Some(known) = posts[near] else { continue };
            for &position in &wiring.leaving[near] {
                let wire = wiring.wires[position];
                let ends = [wiring.nodes[near], wiring.nodes[wire.to]];
                let crosses_gpu = near != goal && matches!(ends[0], Node::Gpu(_));
                let is_relay = may_relay
                    && known.hops == 1
                    && wire.medium == Medium::NvLink
                    && matches!(ends[1], Node::Gpu(_));
                let rate = known.rate.min(wire.rate);
                let is_better =
                    posts[wire.to].is_none_or(|old| old.hops > known.hops && old.rate < rate);
                if crosses_gpu && !is_relay || !is_better {
                    continue;
                }
                let distance = match (wire.medium, ends) {
                    (Medium::Port, _) => Distance::Loc,
                    (Medium::NvLink, _) if crosses_gpu && known.distance == Distance::Nvl => {
                        Distance::Nvb
                    }
                    (Medium::NvLink, _) => Distance::Nvl,
                    (Medium::C2c, _) => Distance::C2c,
                    (Medium::Sockets, _) => Distance::Sys,
                    (_, [Node::Cpu(_), _] | [_, Node::Cpu(_)]) => Distance::Phb,
                    (_, [Node::Switch(_), Node::Switch(_)]) => Distance::Pxb,
                    _ => Distance::Pix,
                };
                let (hops, distance) = (known.hops + 1, distance.max(known.distance));
                let post = Signpost { wire: Some(position ^ 1), hops, distance, rate };
                queue.extend(posts[wire.to].replace(post).is_none().then_some(wire.to));
            }
        }
        Self(posts)
    }

    pub fn route_from(&self, wiring: &Wiring, start: usize) -> Route {
        let wire_at = |node: usize| self.0[node]?.wire;
        let wires = std::iter::successors(wire_at(start), |wire| wire_at(wiring.wires[*wire].to));
        Route {
            wires: wires.collect(),
            distance: self.0[start].map_or(Distance::Net, |post| post.distance),
            rate: self.0[start].map_or(Rate(0), |post| post.rate),
        }
    }
}
