//! How long a rank takes for one round of its calls, where they repeat.

use std::collections::VecDeque;

use commprobe_trace::Timestamp;

use super::Kind;

const KEPT: usize = 1024;
const FEWEST_ROUNDS: usize = 4;
const MAX_ALIKE: usize = 64;

#[derive(Default)]
pub struct Repetition(VecDeque<(Kind, Timestamp)>);

impl Repetition {
    pub fn add(&mut self, kind: Kind, time: Timestamp) {
        if self.0.len() == KEPT {
            self.0.pop_front();
        }
        self.0.push_back((kind, time));
    }

    /// The times of the latest calls, the last first, and after how many of them their kinds repeat.
    fn repeating(&self) -> Option<(Vec<Timestamp>, usize)> {
        let latest_first = || self.0.iter().rev();
        (1..=self.0.len() / FEWEST_ROUNDS).find_map(|length| {
            let pairs = latest_first().zip(latest_first().skip(length));
            let count = length + pairs.take_while(|(later, earlier)| later.0 == earlier.0).count();
            let times = || Vec::from_iter(latest_first().take(count).map(|call| call.1));
            (count > FEWEST_ROUNDS * length && 2 * count >= self.0.len()).then(|| (times(), length))
        })
    }

    /// The mean over the latest calls. DDP's buckets may all be of one size, so a round is the
    /// fewest repetitions that keep time to a tenth, or about as well as any.
    pub fn round_ns(&self) -> Option<u64> {
        let (times, shortest) = self.repeating()?;
        let spread = |length: usize| {
            let mut all = Vec::from_iter(
                times.iter().zip(&times[length..]).map(|(later, earlier)| later.since(*earlier)),
            );
            all.sort_unstable();
            all[all.len() * 9 / 10] - all[all.len() / 10]
        };
        let lengths =
            (shortest..=(times.len() - 1) / FEWEST_ROUNDS).step_by(shortest).take(MAX_ALIKE);
        let spreads = Vec::from_iter(lengths.map(|length| (length, spread(length))));
        let least = spreads.iter().map(|it| it.1).min()?;
        let each_ns = times[0].since(*times.last()?) / times.len() as u64;
        let keeps_time =
            |&(length, ns): &(usize, u64)| ns / 2 <= least || ns / length as u64 <= each_ns / 10;
        let (length, _) = spreads.into_iter().find(keeps_time)?;
        let rounds = (times.len() - 1) / length;
        Some(times[0].since(times[rounds * length]) / rounds as u64)
    }
}

#[cfg(test)]
mod tests {
    use commprobe_trace::{Backend, Operation};

    use super::*;

    /// Each call of an iteration of 1,000 ns has its size and its time.
    fn round_ns(calls: &[(u64, u64)], iterations: u64) -> Option<u64> {
        let mut repetition = Repetition::default();
        for iteration in 0..iterations {
            for (bytes, time) in calls {
                let (backend, operation) = (Backend::Gloo, Operation::AllReduce);
                let kind = Kind { backend, operation, bytes: Some(*bytes), communicator: None };
                repetition.add(kind, Timestamp(1000 * iteration + time + iteration.pow(3) % 23));
            }
        }
        repetition.round_ns()
    }

    #[test]
    fn a_round_is_an_iteration_also_where_its_calls_are_alike() {
        for calls in [&[(8, 0)][..], &[(8, 0), (4, 500)], &[(8, 0), (8, 100), (8, 200)]] {
            assert!(round_ns(calls, 100).is_some_and(|ns| ns.abs_diff(1000) <= 1), "{calls:?}");
        }
        assert_eq!(round_ns(&[(8, 0)], 3), None);
    }
}
