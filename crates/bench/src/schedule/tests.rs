//! Runs schedules against bounded queues, in any order that the queues allow.

use std::collections::{BTreeMap, VecDeque};

use clap::ValueEnum;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::device::cpu::perform;

fn patterns() -> Vec<Pattern> {
    let rings = Operation::value_variants().iter().map(|operation| (*operation, Algorithm::Ring));
    let others = [Algorithm::Tree, Algorithm::Hierarchical, Algorithm::Direct]
        .map(|how| (Operation::AllReduce, how));
    let collectives = rings.chain(others).map(|(what, how)| Pattern::Collective(what, how));
    collectives.chain([Pattern::Stream]).collect()
}

/// Gives the number of wrong elements, and of transfers.
fn simulate(schedule: &Schedule, elements: usize, mut seed: u64) -> (u64, usize) {
    const ITERATION: u64 = 7;
    let positions = 0..schedule.ranks;
    let contents: Vec<_> = positions.clone().map(|at| schedule.contents(at, elements)).collect();
    let mut buffers: Vec<_> = (contents.iter())
        .map(|contents| {
            let (mut input, output) = (vec![1; contents.length], vec![2; contents.length]);
            contents.input.iter().for_each(|ramp| ramp.fill(&mut input, ITERATION));
            (input, output)
        })
        .collect();
    let mut lanes: Vec<_> = positions
        .flat_map(|at| {
            let channels = schedule.steps(at, elements).into_iter().enumerate();
            channels.map(move |(channel, steps)| (at, channel, VecDeque::from(steps)))
        })
        .collect();
    let (mut queues, mut transfers) = (BTreeMap::<_, VecDeque<Vec<u32>>>::new(), 0);
    while lanes.iter().any(|lane| !lane.2.is_empty()) {
        let waiting = |key| queues.get(&key).map_or(0, VecDeque::len);
        let mut ready: Vec<_> = (lanes.iter_mut())
            .filter(|(at, channel, steps)| {
                steps.front().is_some_and(|step| {
                    step.from.is_none_or(|from| waiting((from, *at, *channel)) > 0)
                        && step.to.is_none_or(|to| waiting((*at, to, *channel)) < SLOTS as usize)
                })
            })
            .collect();
        assert!(!ready.is_empty(), "deadlock in {schedule:?} with {elements} elements");
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        // Mostly the first, so that some ranks run as far ahead as they can.
        let choice = if seed >> 62 == 0 { (seed >> 32) as usize % ready.len() } else { 0 };
        let (at, channel, steps) = ready.swap_remove(choice);
        let step = steps.pop_front().unwrap();
        assert!(step.range.len() <= schedule.slot_elements);
        let [to, from] = schedule.peers(*at);
        assert!(step.to.is_none_or(|peer| to.contains(&peer) && peer != *at));
        assert!(step.from.is_none_or(|peer| from.contains(&peer)));
        let received = (step.from)
            .map(|from| queues.get_mut(&(from, *at, *channel)).unwrap().pop_front().unwrap());
        assert!(received.as_ref().is_none_or(|values| values.len() == step.range.len()));
        let mut sent = step.to.map(|_| vec![3; step.range.len()]);
        let (input, output) = &mut buffers[*at];
        perform(&step, input, output, received.as_deref(), sent.as_deref_mut());
        if let Some((to, sent)) = step.to.zip(sent) {
            queues.entry((*at, to, *channel)).or_default().push_back(sent);
            transfers += 1;
        }
    }
    assert!(queues.values().all(VecDeque::is_empty));
    let checks = contents.iter().zip(&buffers).flat_map(|(contents, (_, output))| {
        contents.expected.iter().map(|ramp| ramp.count_wrong(output, ITERATION))
    });
    (checks.sum(), transfers)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 600, rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn every_schedule_ends_with_exact_results(
        pattern in proptest::sample::select(patterns()),
        (group, groups) in (1..5usize, 1..5usize),
        channels in 1..4usize,
        slot_elements in 40..300usize,
        elements in prop_oneof![0..20usize, 0..12_000usize],
        seed: u64,
    ) {
        let ranks = match pattern {
            Pattern::Stream => 2,
            Pattern::Collective(Operation::PingPong, _) => (group * groups).min(2),
            Pattern::Collective(..) => group * groups,
        };
        let schedule = Schedule { pattern, ranks, group, channels, slot_elements };
        prop_assert_eq!(simulate(&schedule, elements, seed).0, 0);
    }
}

#[test]
fn each_algorithm_makes_the_transfers_of_its_formula() {
    let transfers = patterns().into_iter().take(9).map(|pattern| {
        let is_pair = pattern == Pattern::Collective(Operation::PingPong, Algorithm::Ring);
        let ranks = if is_pair { 2 } else { 8 };
        simulate(&Schedule { pattern, ranks, group: 4, channels: 2, slot_elements: 64 }, 64, 1).1
    });
    let (n, g) = (8, 4);
    let ring = n * (n - 1);
    let hierarchical = n * (2 * (g - 1) + 2 * (n / g - 1));
    assert!(transfers.eq([2 * ring, ring, ring, n - 1, ring, 2, 2 * (n - 1), hierarchical, ring]));
}

#[test]
fn a_stale_or_incomplete_result_is_counted() {
    let pattern = Pattern::Collective(Operation::AllReduce, Algorithm::Ring);
    let schedule = Schedule { pattern, ranks: 3, group: 1, channels: 1, slot_elements: 64 };
    let Contents { input, expected, length } = schedule.contents(0, 100);
    let mut buffer = vec![0; length];
    expected[0].fill(&mut buffer, 1);
    assert_eq!([1, 2].map(|iteration| expected[0].count_wrong(&buffer, iteration)), [0, 100]);
    input.unwrap().fill(&mut buffer, 1);
    assert_eq!(expected[0].count_wrong(&buffer, 1), 100);
}
