//! Arbitrary events for property tests, dense enough in threads, queues and times to interact.

use commprobe_trace::{
    Collective, Completion, Event, Leave, Mark, MarkKind, Member, Message, Post, ProxyOp, Stage,
    Summed, What,
};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

fn member() -> impl Strategy<Value = Member> {
    (0..3u32, any::<(Option<u32>, [bool; 3])>()).prop_map(
        |(rank, (job_rank, [numbers_as_job, shares_process, spans_hosts]))| Member {
            rank,
            job_rank,
            numbers_as_job,
            shares_process,
            spans_hosts,
        },
    )
}

fn what(time: u64) -> impl Strategy<Value = What> {
    let earlier = move || prop_oneof![1 => 0..=time, 8 => time.saturating_sub(3000)..=time];
    let wr_id = || prop_oneof![4 => 0..3u64, 1 => any::<u64>()];
    let bytes = || select(&[0, 1, 8, 64, 4096, 1 << 20, u32::MAX]);
    let qp = || 0..7u32;
    let status = || prop_oneof![20 => Just(0), 1 => any::<u8>()];
    prop_oneof![
        12 => (qp(), earlier(), wr_id(), bytes(), bytes(), 0..8u8, any::<(bool, bool)>()).prop_map(
            |(qp, since, wr_id, bytes, immediate, opcode, (signalled, chained))| {
                What::Post(Post { qp, since, wr_id, bytes, immediate, opcode, signalled, chained })
            }
        ),
        12 => (qp(), earlier(), wr_id(), bytes(), bytes(), select(&[0, 1, 2, 128, 129]), status())
            .prop_map(|(qp, drained, wr_id, bytes, immediate, opcode, status)| {
                What::Completion(Completion { qp, drained, wr_id, bytes, immediate, opcode, status })
            }),
        3 => (qp(), wr_id(), 0..2u32)
            .prop_map(|(qp, wr_id, buffers)| What::PostRecv { qp, wr_id, buffers }),
        2 => (qp(), earlier(), wr_id(), status()).prop_map(|(cq, drained, wr_id, status)| {
            What::BareCompletion { cq, drained, wr_id, status }
        }),
        1 => any::<u64>().prop_map(|count| What::EmptyPolls { count }),
        3 => (qp(), earlier()).prop_map(|(qp, since)| What::Ready { qp, since }),
        3 => (qp(), earlier()).prop_map(|(qp, since)| What::Flush { qp, since }),
        3 => qp().prop_map(|qp| What::Handoff { qp }),
        2 => earlier().prop_map(|since| What::Hiccup { since }),
        1 => earlier().prop_map(|since| What::Setup { since }),
        10 => (0..6u32, select(&Leave::ALL)).prop_map(|(next, leave)| What::Switch { next, leave }),
        3 => any::<bool>().prop_map(|throttled| What::Wake { throttled }),
        2 => (0..3u16).prop_map(|to| What::Migrate { to }),
        3 => (0..2u32, earlier()).prop_map(|(irq, since)| What::Irq { irq, since }),
        1 => any::<bool>().prop_map(|open| What::Window { open }),
        1 => (0..4u64, 0..3u32, any::<u32>(), prop::option::of(member()))
            .prop_map(|(id, kind, sequence, member)| What::Collective(Collective { id, kind, sequence, member })),
        1 => (0..3u32, 0..4u64, 0..3u64, 0..3u32, any::<(u8, u32, bool)>())
            .prop_map(|(op, collective, communicator, rank, (channel, peer, is_send))| {
                What::ProxyOp(ProxyOp { op, collective, communicator, channel, rank, peer, is_send })
            }),
        2 => (0..3u32, 0..4u32, select(&[0, 8, 9, 10, 11, 12, 20, 99]), prop::option::of(bytes()))
            .prop_map(|(op, step, state, bytes)| What::StepState { op, step, state, bytes }),
        8 => (qp(), select(&Stage::ALL), 0..3u32, 0..4u32, prop::option::of(bytes()), earlier())
            .prop_map(|(end, stage, op, step, bytes, since)| {
                What::Message(Message { end, stage, op, step, bytes, since })
            }),
        8 => (qp(), select(&MarkKind::ALL), wr_id(), bytes(), earlier())
            .prop_map(|(end, kind, number, bytes, since)| What::Mark(Mark { end, kind, number, bytes, since })),
        2 => (qp(), 0..3u32, 0..4u32).prop_map(|(qp, op, step)| What::Label { qp, op, step }),
        1 => (0..3u32, any::<bool>()).prop_map(|(cpu_set, exact)| What::Allowed { cpu_set, exact }),
        1 => earlier().prop_map(|since| What::NumaScan { since }),
        1 => (0..3u16).prop_map(|to| What::NumaMove { to }),
        1 => (earlier(), any::<(u64, bool)>())
            .prop_map(|(since, (bytes, failed))| What::Registration { since, bytes, failed }),
        1 => (select(&Summed::ALL), any::<[u64; 3]>())
            .prop_map(|(kind, [count, amount, ns])| What::Sum { kind, count, amount, ns }),
        1 => select(&[What::Spawn, What::Exit, What::Found { runnable: true }]),
        1 => (0..3u32, 0..2000u64, any::<bool>()).prop_map(move |(pid, length, sched)| {
            let until = time + length;
            if sched { What::SchedGap { until } } else { What::VerbsGap { pid, until } }
        }),
    ]
}

pub fn event() -> impl Strategy<Value = Event> {
    let time = prop_oneof![50 => 1..100_000u64, 1 => 1..1u64 << 59];
    (time, 0..6u32, select(&[0, 1, 2, u16::MAX])).prop_flat_map(|(time, tid, cpu)| {
        what(time).prop_map(move |what| Event { time, tid, cpu, what })
    })
}
