//! How long a rank takes for one round of its calls, where they repeat.

use std::collections::VecDeque;

use commprobe_trace::Timestamp;

use super::Kind;

const KEPT: usize = 1024;
const FEWEST_ROUNDS: usize = 4;
const MAX_ALIKE: usize = 64;
/// A gap of so many times the mean is a pause, if nearly all rounds have it.
const PAUSE: f64 = 1.25;
const NEARLY_ALL: f64 = 0.95;
/// A longer one need only be in most. A rank that shares its CPU takes one tick and two by turns
/// in most rounds too, which is 1.33.
const LONG_PAUSE: f64 = 1.4;
const MOST: f64 = 0.75;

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
    /// fewest repetitions that have a pause in a fixed place, or else one.
    pub fn round_ns(&self) -> Option<u64> {
        let (times, shortest) = self.repeating()?;
        let starts = times.iter().step_by(shortest);
        let gaps = starts.clone().zip(starts.skip(1)).map(|(later, earlier)| later.since(*earlier));
        let gaps = Vec::from_iter(gaps);
        let mut counts = 2..=MAX_ALIKE.min(gaps.len() / FEWEST_ROUNDS);
        let alike = counts.find(|count| pauses_every(*count, &gaps)).unwrap_or(1);
        let rounds = gaps.len() / alike;
        Some(times[0].since(times[rounds * alike * shortest]) / rounds as u64)
    }
}

/// Whether a round's longest gap keeps to one place, which noise and a change of pace do not.
fn pauses_every(count: usize, gaps: &[u64]) -> bool {
    let (rounds, mut pauses) = (gaps.chunks_exact(count), vec![0_u32; count]);
    let mean = |gaps: &[u64]| gaps.iter().map(|gap| *gap as f64).sum::<f64>() / gaps.len() as f64;
    for round in rounds.clone() {
        let longest = round.iter().enumerate().max_by_key(|(_, gap)| **gap);
        if let Some((place, _)) = longest.filter(|(_, gap)| **gap as f64 > PAUSE * mean(round)) {
            pauses[place] += 1;
        }
    }
    pauses.into_iter().enumerate().any(|(place, pauses)| {
        let share = f64::from(pauses) / rounds.len() as f64;
        let there = || mean(&Vec::from_iter(rounds.clone().map(|round| round[place])));
        share > NEARLY_ALL || share > MOST && there() > LONG_PAUSE * mean(gaps)
    })
}

#[cfg(test)]
mod tests {
    use commprobe_trace::{Backend, Operation};

    use super::*;

    /// Each call has its size and its time within an iteration, and each iteration its length.
    fn round_ns(calls: &[(u64, u64)], iterations: impl Iterator<Item = u64>) -> Option<u64> {
        let (mut repetition, mut start) = (Repetition::default(), 0);
        for length in iterations {
            for (bytes, time) in calls {
                let (backend, operation) = (Backend::Gloo, Operation::AllReduce);
                let kind = Kind { backend, operation, bytes: Some(*bytes), communicator: None };
                repetition.add(kind, Timestamp(start + time));
            }
            start += length;
        }
        repetition.round_ns()
    }

    #[test]
    fn a_round_is_an_iteration_also_where_its_calls_are_alike() {
        let many = Vec::from_iter((0..12).map(|bucket| (8, 40 * bucket)));
        let alike = [&[(8, 0), (8, 200)][..], &[(8, 0), (8, 100), (8, 200)], &many];
        for calls in [&[(8, 0)][..], &[(8, 0), (4, 500)]].into_iter().chain(alike) {
            let steady = (0..100_u64).map(|it| 1000 + (it + 1).pow(3) % 23 - it.pow(3) % 23);
            assert!(round_ns(calls, steady).is_some_and(|ns| ns.abs_diff(1000) <= 1), "{calls:?}");
            for jitter in [10, 400] {
                let lengths = (0..80_u64).map(|it| 1000 - jitter + it.pow(3) % 23 * jitter / 11);
                let ns = round_ns(calls, lengths).unwrap();
                assert!(ns.abs_diff(1000) <= 50, "{calls:?} ± {jitter}: {ns}");
            }
        }
        assert_eq!(round_ns(&[(8, 0)], [1000; 3].into_iter()), None);
    }

    #[test]
    fn a_short_pause_makes_a_round_only_if_it_does_not_slip() {
        assert_eq!(round_ns(&[(8, 0), (8, 400)], [1200; 80].into_iter()), Some(1200));
        // NCCL's iterations beside a busy task, in microseconds.
        let ticks = [
            8083, 3918, 8108, 3908, 8077, 8067, 3835, 8096, 3918, 6036, 1952, 4104, 3911, 8101,
            3018, 4870, 3993, 8113, 3905, 8093, 3901, 8098, 3910, 8091, 3893, 4084, 4032, 12038,
            2044, 5773, 4011, 8120, 3926, 8073, 3895, 8107, 3908, 7745, 231, 8111, 3935,
        ];
        assert_eq!(round_ns(&[(8, 0)], ticks.into_iter()), Some(5602));
    }

    #[test]
    fn a_change_of_pace_makes_no_longer_round() {
        for fast in 0..100 {
            let lengths = (0..380).map(|it| if it < fast { 500 } else { 1000 });
            let ns = round_ns(&[(8, 0)], lengths).unwrap();
            assert!(ns.abs_diff(1000 - 500 * fast / 379) <= 1, "{fast}: {ns}");
        }
    }
}
