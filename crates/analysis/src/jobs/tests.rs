use commprobe_abi::verbs::{WC_RECV_RDMA_WITH_IMM, WR_RDMA_WRITE_WITH_IMM};
use commprobe_trace::recent::{Limits, MAX_JOBS, Recent};
use commprobe_trace::{
    Completion, Connection, ConnectionId, Event, EventKind, Leave, Pid, Post, Process, Reader,
    Released, Source, Start, State, Tid, Timestamp,
};

use super::*;

const SECOND: u64 = 1_000_000_000;
const HOG: u32 = 1;

fn named(slurm_job: u32) -> JobId {
    JobId { slurm_job: Some(slurm_job), pod_uid: None }
}

fn host() -> Block {
    let notes = vec![
        Note::Start(Start::default()),
        Source::note(Source::SCHED, State::On, ""),
        Note::Task { tid: Tid(HOG), pid: Pid(HOG), name: "hog".into() },
    ];
    Block { notes, events: Vec::new() }
}

/// A process that sends to itself, from the queue pair `2 * pid` to the next.
fn process(pid: u32, job: JobId) -> Block {
    let end = |id: u32| {
        let (number, peer_number, cq) = (id, Some(id ^ 1), Some(id));
        let known = Connection {
            id: ConnectionId(id),
            pid: Pid(pid),
            number,
            peer_number,
            ..Connection::default()
        };
        Note::Connection(Connection { send_cq: cq, recv_cq: cq, from_start: true, ..known })
    };
    let notes = vec![
        Note::Process(Process { pid: Pid(pid), job: Some(job), ..Process::default() }),
        Note::Task { tid: Tid(pid), pid: Pid(pid), name: "proxy".into() },
        end(2 * pid),
        end(2 * pid + 1),
    ];
    Block { notes, events: Vec::new() }
}

fn release(pid: u32) -> Block {
    let released = Released { pids: vec![Pid(pid)], tids: vec![Tid(pid)], ..Released::default() };
    Block { notes: vec![Note::Released(released)], events: Vec::new() }
}

fn events(tid: u32, all: impl IntoIterator<Item = (u64, EventKind)>) -> Block {
    let events = all
        .into_iter()
        .map(|(time, kind)| Event { time: Timestamp(time), tid: Tid(tid), cpu: 0, kind })
        .collect();
    Block { notes: Vec::new(), events }
}

/// The two halves of a step that is under way at `time`.
fn step_across(pid: u32, time: u64) -> [Block; 2] {
    let (qp, wr_id, bytes, immediate) = (ConnectionId(2 * pid), time, 8, 8);
    let (since, opcode) = (time - 500, WR_RDMA_WRITE_WITH_IMM as u8);
    let post = Post {
        qp,
        since: Timestamp(since),
        wr_id,
        bytes,
        immediate,
        opcode,
        signalled: true,
        chained: false,
    };
    let ack = Completion {
        qp,
        drained: Timestamp(time + 400),
        wr_id,
        bytes,
        immediate,
        opcode: 1,
        status: 0,
    };
    let receipt =
        Completion { qp: ConnectionId(qp.0 + 1), opcode: WC_RECV_RDMA_WITH_IMM as u8, ..ack };
    let receive = EventKind::PostRecv { qp: ConnectionId(qp.0 + 1), wr_id, buffers: 0 };
    [
        events(pid, [(time - 900, receive), (time - 400, EventKind::Post(post))]),
        events(
            pid,
            [
                (time + 500, EventKind::Completion(receipt)),
                (time + 600, EventKind::Completion(ack)),
            ],
        ),
    ]
}

fn timed(steps: &Steps) -> u64 {
    steps.alphas().filter(|it| it.1.is_none()).map(|it| it.2.count()).sum()
}

#[test]
fn a_step_that_is_under_way_at_a_look_is_timed_once() {
    let (mut jobs, mut all) = (Jobs::default(), Steps::default());
    [host(), process(10, named(7)), process(11, named(8))].iter().for_each(|it| jobs.push(it));
    for second in 1..=5 {
        let [begin, end] = step_across(11, second * SECOND);
        jobs.push(&begin);
        jobs.look(Timestamp(second * SECOND), &[]).1.values().for_each(|steps| all.add(steps));
        jobs.push(&end);
    }
    jobs.push(&release(11));
    let (looks, steps) = jobs.look(Timestamp(6 * SECOND), &[]);
    all.add(&steps[&named(8)]);
    assert_eq!((all.count, timed(&all), steps.len()), (5, 5, 1));
    assert!(looks.len() == 1 && looks[0].0 == named(7) && looks[0].1.is_running);
}

#[test]
fn processes_come_and_go_without_end_and_every_step_counts_once() {
    let (mut jobs, mut count) = (Jobs::default(), 0);
    [host(), process(10, JobId::default())].iter().for_each(|block| jobs.push(block));
    for round in 1..=500 {
        let (pid, time) = (100_000 + round as u32, round * SECOND);
        let [begin, end] = step_across(10, time);
        let [first, second] = step_across(pid, time - SECOND / 2);
        for block in [process(pid, JobId::default()), first, second, release(pid), begin] {
            jobs.push(&block);
        }
        count += jobs.look(Timestamp(time), &[]).1.values().map(|steps| steps.count).sum::<u64>();
        jobs.push(&end);
        assert!(jobs.meters.queue_pairs().0 < STALE_QUEUE_PAIRS);
        assert_eq!(jobs.periods.queue_pairs(), (0, 2));
        assert_eq!(jobs.periods.shared_notes(), 4);
    }
    jobs.push(&release(10));
    assert_eq!(count + jobs.look(Timestamp(501 * SECOND), &[]).1[&JobId::default()].count, 1000);
}

#[test]
fn a_stall_across_looks_is_summed_once_and_for_its_own_job() {
    let mut jobs = Jobs::default();
    [host(), process(10, named(7)), process(11, named(8))].iter().for_each(|it| jobs.push(it));
    jobs.push(&events(10, [(0, EventKind::Found { runnable: true })]));
    jobs.push(&events(
        10,
        [(SECOND / 2, EventKind::Switch { next: Tid(HOG), leave: Leave::Preempted })],
    ));
    let mut sums = BTreeMap::<_, Sums>::new();
    for second in 1..=3 {
        for (id, look) in jobs.look(Timestamp(second * SECOND), &[]).0 {
            sums.entry(id).or_default().add(&look.sums);
        }
    }
    assert_eq!([7, 8].map(|job| sums[&named(job)].stalled_ns), [Some(SECOND * 5 / 2), Some(0)]);
    assert_eq!(sums[&named(7)].remote_posts, None);
}

#[test]
fn jobs_beyond_the_limit_lose_their_names() {
    let mut jobs = Jobs::default();
    (10..200).for_each(|pid| jobs.push(&process(pid, named(pid))));
    let looks = jobs.look(Timestamp(SECOND), &[]).0;
    assert!(looks.len() == MAX_JOBS + 1 && looks.iter().any(|look| look.0 == JobId::default()));
}

#[test]
fn an_excerpt_after_many_jobs_holds_only_the_last() {
    let mut recent = Recent::new(Limits { span_ns: SECOND, silent_span_ns: 0, events: 1 << 20 });
    recent.push(&host()).unwrap();
    for round in 1..=50 {
        let pid = 200_000 + round as u32;
        let [begin, end] = step_across(pid, round * 10 * SECOND);
        for block in [release(pid - 1), process(pid, named(pid)), begin, end] {
            recent.push(&block).unwrap();
        }
    }
    let mut file = Vec::new();
    recent.excerpt().write(&mut file).unwrap();
    let report = crate::report(Reader::open(file.as_slice()).unwrap()).unwrap();
    assert_eq!(report.hops.iter().map(|hop| hop.steps).sum::<u64>(), 1);
    assert_eq!(Vec::from_iter(report.evidence.members.into_keys()), [Pid(200_050)]);
}
