//! Arbitrary events for property tests, dense enough in threads, queues and times to interact.

use commprobe_trace::{
    Backend, CallBegin, Collective, Completion, ConnectionId, Event, EventKind, Leave, Mark,
    MarkKind, Member, Message, Operation, Pid, Post, ProxyOp, Stage, Summed, SummedTransfers, Tcp,
    TcpStage, Tid, Timestamp,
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

fn kind(time: u64) -> impl Strategy<Value = EventKind> {
    let earlier = move || prop_oneof![1 => 0..=time, 8 => time.saturating_sub(3000)..=time];
    let wr_id = || prop_oneof![4 => 0..3u64, 1 => any::<u64>()];
    let bytes = || select(&[0, 1, 8, 64, 4096, 1 << 20, u32::MAX]);
    let qp = || (0..7u32).prop_map(ConnectionId);
    let status = || prop_oneof![20 => Just(0), 1 => any::<u8>()];
    prop_oneof![
        12 => (qp(), earlier(), wr_id(), bytes(), bytes(), 0..8u8, any::<(bool, bool)>()).prop_map(
            |(qp, since, wr_id, bytes, immediate, opcode, (signalled, chained))| {
                EventKind::Post(Post { qp, since: Timestamp(since), wr_id, bytes, immediate, opcode, signalled, chained })
            }
        ),
        12 => (qp(), earlier(), wr_id(), bytes(), bytes(), select(&[0, 1, 2, 128, 129]), status())
            .prop_map(|(qp, drained, wr_id, bytes, immediate, opcode, status)| {
                EventKind::Completion(Completion { qp, drained: Timestamp(drained), wr_id, bytes, immediate, opcode, status })
            }),
        3 => (qp(), wr_id(), 0..2u32)
            .prop_map(|(qp, wr_id, buffers)| EventKind::PostRecv { qp, wr_id, buffers }),
        2 => (qp(), earlier(), wr_id(), status()).prop_map(|(cq, drained, wr_id, status)| {
            EventKind::BareCompletion { cq: cq.0, drained: Timestamp(drained), wr_id, status }
        }),
        1 => any::<u64>().prop_map(|count| EventKind::EmptyPolls { count }),
        3 => (qp(), earlier()).prop_map(|(qp, since)| EventKind::Ready { qp, since: Timestamp(since) }),
        3 => (qp(), earlier()).prop_map(|(qp, since)| EventKind::Flush { qp, since: Timestamp(since) }),
        3 => qp().prop_map(|qp| EventKind::Handoff { qp }),
        2 => earlier().prop_map(|since| EventKind::Hiccup { since: Timestamp(since) }),
        1 => earlier().prop_map(|since| EventKind::Setup { since: Timestamp(since) }),
        10 => (0..6u32, select(&Leave::ALL)).prop_map(|(next, leave)| EventKind::Switch { next: Tid(next), leave }),
        3 => any::<bool>().prop_map(|throttled| EventKind::Wake { throttled }),
        2 => (0..3u16).prop_map(|to| EventKind::Migrate { to }),
        3 => (0..2u32, earlier()).prop_map(|(irq, since)| EventKind::Irq { irq, since: Timestamp(since) }),
        1 => any::<bool>().prop_map(|open| EventKind::Window { open }),
        4 => (0..3u8, 0..15u8, prop::option::of(0..2u64), prop::option::of(0..4u32), any::<bool>()).prop_map(|(backend, operation, bytes, ranks, only_starts)| {
            let (backend, operation) = Backend::from_code(backend).zip(Operation::from_code(operation)).unwrap();
            EventKind::CallBegin(CallBegin { backend, operation, bytes, ranks, only_starts })
        }),
        4 => Just(EventKind::CallEnd),
        1 => (prop::option::of(0..2u64), prop::option::of(0..4u32)).prop_map(|(bytes, ranks)| EventKind::CollectiveSize { bytes, ranks }),
        3 => (0..4u64, any::<(u64, bool)>()).prop_map(|(collective, (gpu_ns, has_ended))| EventKind::Kernel { collective, gpu_ns, has_ended }),
        8 => (qp(), select(&TcpStage::ALL), 0..8u32, 0..4u32, earlier())
            .prop_map(|(end, stage, sequence, bytes, since)| EventKind::Tcp(Tcp { end, stage, sequence, bytes, since: Timestamp(since) })),
        1 => any::<bool>().prop_map(|on| EventKind::TcpWatched { on }),
        1 => (0..3u32, 0..2000u64).prop_map(move |(pid, length)| EventKind::Summing { pid: Pid(pid), until: Timestamp(time + length) }),
        1 => (qp(), any::<[u64; 3]>())
            .prop_map(|(qp, [sent, sent_bytes, received])| EventKind::SummedTransfers(SummedTransfers { qp, sent, sent_bytes, received })),
        1 => any::<bool>().prop_map(|on| EventKind::CallsWatched { on }),
        1 => (0..4u64, 0..3u32, any::<u32>(), prop::option::of(member()))
            .prop_map(|(id, kind, sequence, member)| EventKind::Collective(Collective { id, kind, sequence, member })),
        1 => (0..3u32, 0..4u64, 0..3u64, 0..3u32, any::<(u8, u32, bool)>())
            .prop_map(|(op, collective, communicator, rank, (channel, peer, is_send))| {
                EventKind::ProxyOp(ProxyOp { op, collective, communicator, channel, rank, peer, is_send })
            }),
        2 => (0..3u32, 0..4u32, select(&[0, 8, 9, 10, 11, 12, 20, 99]), prop::option::of(bytes()))
            .prop_map(|(op, step, state, bytes)| EventKind::StepState { op, step, state, bytes }),
        8 => (qp(), select(&Stage::ALL), 0..3u32, 0..4u32, prop::option::of(bytes()), earlier())
            .prop_map(|(end, stage, op, step, bytes, since)| {
                EventKind::Message(Message { end, stage, op, step, bytes, since: Timestamp(since) })
            }),
        8 => (qp(), select(&MarkKind::ALL), wr_id(), bytes(), earlier())
            .prop_map(|(end, kind, number, bytes, since)| EventKind::Mark(Mark { end, kind, number, bytes, since: Timestamp(since) })),
        2 => (qp(), 0..3u32, 0..4u32).prop_map(|(qp, op, step)| EventKind::Label { qp, op, step }),
        1 => (0..3u32, any::<bool>()).prop_map(|(cpu_set, exact)| EventKind::Allowed { cpu_set, exact }),
        1 => earlier().prop_map(|since| EventKind::NumaScan { since: Timestamp(since) }),
        1 => (0..3u16).prop_map(|to| EventKind::NumaMove { to }),
        1 => (earlier(), any::<(u64, bool)>())
            .prop_map(|(since, (bytes, failed))| EventKind::Registration { since: Timestamp(since), bytes, failed }),
        1 => (select(&Summed::ALL), any::<[u64; 3]>())
            .prop_map(|(kind, [count, amount, ns])| EventKind::Sum { kind, count, amount, ns }),
        1 => select(&[EventKind::Spawn, EventKind::Exit, EventKind::Found { runnable: true }]),
        1 => (0..3u32, 0..2000u64, any::<bool>()).prop_map(move |(pid, length, sched)| {
            let until = time + length;
            if sched { EventKind::SchedGap { until: Timestamp(until) } } else { EventKind::CallGap { pid: Pid(pid), until: Timestamp(until) } }
        }),
    ]
}

pub fn event() -> impl Strategy<Value = Event> {
    let time = prop_oneof![50 => 1..100_000u64, 1 => 1..1u64 << 59];
    (time, 0..6u32, select(&[0, 1, 2, u16::MAX])).prop_flat_map(|(time, tid, cpu)| {
        kind(time).prop_map(move |kind| Event { time: Timestamp(time), tid: Tid(tid), cpu, kind })
    })
}
