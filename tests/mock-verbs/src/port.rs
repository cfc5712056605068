//! Tells when each request's last byte leaves its port.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::fabric::{Request, setting};

/// There is one such port, and any poll may have to move it on.
static TURNS: Mutex<Turns> = Mutex::new(Turns { time_ps: 0, queues: Vec::new() });
static NEXT_TO_LEAVE_NS: AtomicU64 = AtomicU64::new(u64::MAX);

pub struct Port {
    picoseconds_per_byte: u64,
    pub flight_ns: u64,
    pub ack_ns: u64,
    /// When it has sent all that has been posted. Absent where it takes turns.
    free_at: Option<AtomicU64>,
}

impl Port {
    pub fn in_order() -> Self {
        let picoseconds_per_byte = setting("MOCK_PICOSECONDS_PER_BYTE", 80);
        Self { picoseconds_per_byte, flight_ns: 1500, ack_ns: 1000, free_at: Some(0.into()) }
    }

    pub fn interleaving() -> Self {
        let picoseconds_per_byte = setting("MOCK_PICOSECONDS_PER_BYTE", 20);
        Self { picoseconds_per_byte, flight_ns: 2200, ack_ns: 1800, free_at: None }
    }

    pub fn send(&self, request: Request, posted: u64) {
        let wire_ps = u64::from(request.bytes) * self.picoseconds_per_byte;
        if let Some(free_at) = &self.free_at {
            let sent = free_at.load(Relaxed).max(posted) + wire_ps / 1000;
            free_at.store(sent, Relaxed);
            return request.deliver(sent);
        }
        let mut turns = TURNS.lock().unwrap();
        turns.advance(posted);
        let number = request.qp.public.qp_num;
        match turns.queues.iter_mut().find(|queue| queue[0].0.qp.public.qp_num == number) {
            Some(queue) => queue.push_back((request, wire_ps)),
            None => turns.queues.push([(request, wire_ps)].into()),
        }
        turns.advance(posted);
    }
}

/// Delivers what has left by now.
#[inline]
pub fn catch_up(now: fn() -> u64) {
    let next = NEXT_TO_LEAVE_NS.load(Relaxed);
    if next != u64::MAX && next <= now() {
        TURNS.lock().unwrap().advance(now());
    }
}

/// The queue pairs that have data share the wire equally.
struct Turns {
    time_ps: u128,
    /// Each queue pair's requests, with the time for which each still needs the whole wire.
    queues: Vec<VecDeque<(Request, u64)>>,
}

impl Turns {
    fn advance(&mut self, until_ns: u64) {
        let until = self.time_ps.max(u128::from(until_ns) * 1000);
        while let Some(least) = self.queues.iter().map(|queue| queue[0].1).min() {
            let sharers = self.queues.len() as u128;
            let served = u128::from(least).min((until - self.time_ps) / sharers);
            self.time_ps += served * sharers;
            self.queues.iter_mut().for_each(|queue| queue[0].1 -= served as u64);
            if served < least.into() {
                let next = self.time_ps + (u128::from(least) - served) * sharers;
                return NEXT_TO_LEAVE_NS.store((next / 1000) as u64, Relaxed);
            }
            for (request, _) in
                self.queues.iter_mut().filter_map(|it| it.pop_front_if(|head| head.1 == 0))
            {
                request.deliver((self.time_ps / 1000) as u64);
            }
            self.queues.retain(|queue| !queue.is_empty());
        }
        self.time_ps = until;
        NEXT_TO_LEAVE_NS.store(u64::MAX, Relaxed);
    }
}
