//! Lays channel after channel under fixed terms, depth first, and keeps the best set that it meets.
//!
//! The walk stops after a count of steps, so the order of its tries decides the result.

use std::cmp::Reverse;

use commprobe_topology::nccl::{Distance, Rate, Route};

use super::preference::within;
use super::tolls::{Toll, WHOLE};
use super::{Crossing, Found, Lane, Search, Shape, Terms};

/// The GPUs' own order has a clock to itself, for each NIC.
const STEPS_IN_BUS_ORDER: u32 = 1 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Clock {
    Left(u32),
    /// It has as many channels as it may.
    Done,
}

#[derive(Clone, Copy, PartialEq)]
enum Order {
    Bus,
    AsBefore,
    Any,
}

pub struct Walk<'a> {
    search: &'a Search<'a>,
    pub best: Found,
    terms: Terms,
    clock: Clock,
    work: &'a mut u64,
    /// What is left of each wire, in parts of a MB/s.
    room: Vec<i64>,
    /// The GPUs of the channels so far, one after the other.
    gpus: Vec<usize>,
    /// The entry and the exit of each channel that has begun.
    nets: Vec<[usize; 2]>,
    whole_channels: usize,
    hops: usize,
}

impl<'a> Walk<'a> {
    pub fn new(search: &'a Search<'a>, best: Found, work: &'a mut u64) -> Self {
        let room =
            search.routes.wiring.wires.iter().map(|wire| i64::from(wire.rate.0) * WHOLE).collect();
        let (terms, gpus, nets) = (best.terms, Vec::new(), Vec::new());
        Self {
            search,
            best,
            terms,
            clock: Clock::Done,
            work,
            room,
            gpus,
            nets,
            whole_channels: 0,
            hops: 0,
        }
    }

    /// `hops` is a handicap against the best so far, where both are equally fast.
    pub fn run(&mut self, terms: Terms, hops: usize) -> Clock {
        (self.terms, self.hops, self.clock) = (terms, hops, Clock::Left(terms.steps()));
        self.begin_channel();
        self.clock
    }

    pub fn is_spent(&self) -> bool {
        *self.work == 0
    }

    fn tick(&mut self) -> bool {
        let Clock::Left(steps @ 1..) = &mut self.clock else { return false };
        *steps -= 1;
        !self.is_spent()
    }

    /// Does `then` with the path's bandwidth taken, if it is allowed and has room.
    fn along(&mut self, toll: &Toll, rate: Rate, farthest: Distance, then: impl FnOnce(&mut Self)) {
        *self.work = self.work.saturating_sub(1);
        if toll.distance > farthest
            || self.terms.shape != Shape::Ring && toll.distance_back > farthest
        {
            return;
        }
        let rate = i64::from(rate.0);
        toll.parts.iter().for_each(|(wire, parts)| self.room[*wire] -= rate * parts);
        if toll.parts.iter().all(|(wire, _)| self.room[*wire] >= 0) {
            self.hops += toll.hops;
            then(self);
            self.hops -= toll.hops;
        }
        toll.parts.iter().for_each(|(wire, parts)| self.room[*wire] += rate * parts);
    }

    /// The GPU that stood at the next place in the channel before.
    fn as_before(&self) -> usize {
        self.gpus[self.gpus.len() - self.search.gpus()]
    }

    fn begin_channel(&mut self) {
        let is_first = self.whole_channels == 0;
        if self.search.spans_hosts {
            let entries = within(&self.search.preferences.entries, self.terms.inter_path);
            let turn = self.whole_channels;
            return (0..entries.len())
                .for_each(|at| self.come_in_by(entries[(turn + at) % entries.len()].0));
        }
        if is_first {
            self.step_on(0, Order::Bus)
        } else {
            self.step_on(self.as_before(), Order::AsBefore)
        }
        if is_first || !self.terms.has_one_order {
            (0..self.search.gpus()).for_each(|gpu| self.step_on(gpu, Order::Any));
        }
    }

    /// The entry and the exit of the ring before, if this one must cross back between them.
    fn partner(&self) -> Option<[usize; 2]> {
        let is_paired = self.terms.shape == Shape::Ring && self.terms.crossing == Crossing::InPairs;
        (is_paired && self.whole_channels % 2 == 1).then(|| self.nets[self.whole_channels - 1])
    }

    fn come_in_by(&mut self, net: usize) {
        let (search, Terms { inter, inter_path, has_one_order, .. }) = (self.search, self.terms);
        if self.partner().is_some_and(|[_, exit]| exit != net) {
            return;
        }
        let enter = |walk: &mut Self, gpu: usize, order| {
            walk.along(&search.tolls.inward[gpu][net], inter, inter_path, |walk| {
                walk.step_on(gpu, order)
            })
        };
        self.nets.push([net; 2]);
        if self.whole_channels > 0 && has_one_order {
            enter(self, self.as_before(), Order::AsBefore);
        } else {
            if self.whole_channels == 0 && !search.preferences.has_nvswitch {
                let main = std::mem::replace(&mut self.clock, Clock::Left(STEPS_IN_BUS_ORDER));
                enter(self, 0, Order::Bus);
                self.clock = if self.clock == Clock::Done { Clock::Done } else { main };
            }
            search.preferences.first_gpus[net].iter().for_each(|gpu| enter(self, *gpu, Order::Any));
        }
        self.nets.pop();
    }

    /// Whether the GPU at this place of a channel sends to the network.
    fn sends(&self, place: usize) -> bool {
        let Self { search, terms, .. } = self;
        search.spans_hosts && terms.shape.sending_places(search.gpus()).contains(&place)
    }

    fn step_on(&mut self, gpu: usize, order: Order) {
        if self.tick() {
            let place = self.gpus.len() % self.search.gpus();
            self.gpus.push(gpu);
            if self.sends(place) {
                self.go_out(gpu, place, order)
            } else {
                self.go_on(gpu, place, order)
            }
            self.gpus.pop();
        }
    }

    fn go_out(&mut self, gpu: usize, place: usize, order: Order) {
        let (search, Terms { shape, inter, inter_path, crossing, .. }) = (self.search, self.terms);
        let (channel, [entry, exit]) = (self.whole_channels, self.nets[self.whole_channels]);
        let required = match (shape, crossing) {
            (Shape::Tree, _) | (_, Crossing::Never) => Some(entry),
            (Shape::BalancedTree, _) => (place == 1).then_some(exit),
            (Shape::Ring, _) => self.partner().map(|[entry, _]| entry),
        };
        let rate = if shape == Shape::BalancedTree { Rate(inter.0 / 2) } else { inter };
        let exits = within(&search.preferences.exits[gpu], inter_path).iter().map(|it| it.0);
        for net in exits.filter(|net| required.is_none_or(|required| required == *net)) {
            self.along(&search.tolls.outward[gpu][net], rate, inter_path, |walk| {
                walk.nets[channel][1] = net;
                if walk.tick() {
                    walk.go_on(gpu, place, order);
                }
            });
        }
    }

    fn go_on(&mut self, gpu: usize, place: usize, order: Order) {
        let (search, Terms { intra, intra_path, .. }) = (self.search, self.terms);
        let tolls = &search.tolls.between[gpu];
        let pass = |walk: &mut Self, next: usize| {
            walk.along(&tolls[next], intra, intra_path, |walk| walk.step_on(next, order))
        };
        match order {
            _ if place + 1 == search.gpus()
                && self.terms.shape == Shape::Ring
                && !search.spans_hosts =>
            {
                self.along(&tolls[self.as_before()], intra, intra_path, Self::end_channel)
            }
            _ if place + 1 == search.gpus() => self.end_channel(),
            Order::Bus => pass(self, place + 1),
            Order::AsBefore => pass(self, self.as_before()),
            Order::Any => self.successors(gpu, place).into_iter().for_each(|next| pass(self, next)),
        }
    }

    fn successors(&self, gpu: usize, place: usize) -> Vec<usize> {
        let (routes, preferences, count) =
            (self.search.routes, &self.search.preferences, self.search.gpus());
        let is_free = |next: &usize| !self.gpus[self.gpus.len() - place - 1..].contains(next);
        // NVSwitches do best with few peers, so a GPU keeps to its neighbours.
        if preferences.has_nvswitch {
            let (up, down) = ((gpu + 1) % count, (gpu + count - 1) % count);
            let neighbours = match self.terms.shape {
                _ if up == down => &[up][..],
                Shape::Tree => &[up],
                Shape::BalancedTree => &[up, down],
                Shape::Ring => &[down, up],
            };
            return neighbours.iter().copied().filter(is_free).collect();
        }
        let mut free =
            Vec::from_iter((1..count).map(|ahead| (gpu + ahead) % count).filter(is_free));
        // NCCL compares whole GB/s.
        let merit = |route: &Route| (Reverse(route.rate.0 / 1000), route.wires.len());
        let within_host = |next: &usize| merit(&routes.between[gpu][*next]);
        if !(place + 1..count).any(|later| self.sends(later)) {
            free.sort_by_key(within_host);
            return free;
        }
        let entry = self.nets[self.whole_channels][0];
        free.sort_by_key(|next| {
            let (rate, hops) = merit(&routes.access[*next][entry].inward);
            let slot = preferences.slots[*next]
                .map(|wire| self.room[wire].min(self.room[wire ^ 1]) / WHOLE / 1000);
            (rate, Reverse(slot), hops, within_host(next))
        });
        // Among equals, the GPU nearest to the NIC is saved for last.
        if !self.sends(place + 1)
            && free.iter().all(|next| within_host(next) == within_host(&free[0]))
        {
            free.reverse();
        }
        free
    }

    fn end_channel(&mut self) {
        if !self.tick() {
            return;
        }
        self.whole_channels += 1;
        let is_full = self.whole_channels == self.terms.most;
        if self.whole_channels >= self.terms.fewest && self.is_best() {
            let lanes = self.gpus.chunks(self.search.gpus()).enumerate();
            let lanes = lanes
                .map(|(at, gpus)| Lane { gpus: gpus.to_vec(), nets: self.nets.get(at).copied() });
            self.best = Found { terms: self.terms, lanes: lanes.collect(), hops: self.hops };
            self.clock = if is_full { Clock::Done } else { self.clock };
        }
        if !is_full {
            self.begin_channel();
        }
        self.whole_channels -= 1;
    }

    /// More bandwidth wins, and then fewer hops among channels of one kind.
    fn is_best(&self) -> bool {
        let (own, other) = (&self.terms, &self.best.terms);
        let (total, others) = (
            own.intra.times(self.whole_channels as u32),
            other.intra.times(self.best.lanes.len() as u32),
        );
        let is_alike = (own.shape, own.crossing) == (other.shape, other.crossing);
        total > others || total == others && is_alike && self.hops < self.best.hops
    }
}
