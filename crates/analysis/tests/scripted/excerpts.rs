use commprobe_abi::verbs::WR_RDMA_WRITE;
use commprobe_report::Report;
use commprobe_trace::recent::*;
use commprobe_trace::{
    Block, Completion, Connection, ConnectionId, Event, EventKind, ExitStatus, Leave, Note, Pid,
    Post, Process, Reader, Source, Start, State, Tid, Timestamp, Windows,
};

const SECOND: u64 = 1_000_000_000;
const PROXY: u32 = 1;
const HOG: u32 = 2;
const LIMITS: Limits = Limits { span_ns: 2 * SECOND, silent_span_ns: 10 * SECOND, events: 1 << 20 };

fn at(time: u64, kind: EventKind) -> Event {
    Event { time: Timestamp(time), tid: Tid(PROXY), cpu: 0, kind }
}

/// A trace that begins at 0, with a proxy on its CPU.
fn begun(limits: Limits) -> Recent {
    let notes = vec![
        Note::Start(Start::default()),
        Source::note(Source::SCHED, State::On, ""),
        Note::Process(Process { pid: Pid(PROXY), rank: Some(0), ..Process::default() }),
        Note::Task { tid: Tid(PROXY), pid: Pid(PROXY), name: "proxy".into() },
        Note::Task { tid: Tid(HOG), pid: Pid(HOG), name: "hog".into() },
        Note::Connection(Connection { pid: Pid(PROXY), from_start: true, ..Connection::default() }),
    ];
    let mut recent = Recent::new(limits);
    recent
        .push(&Block { notes, events: vec![at(0, EventKind::Found { runnable: true })] })
        .unwrap();
    recent
}

/// The second that ends at `end`, with this many steps and one more lost event.
fn second(end: u64, steps: u64) -> Block {
    let step = |number| {
        let (since, wr_id) = ((end - 1) * SECOND + 1000 * (number + 1), end << 32 | number);
        let (qp, bytes, immediate, opcode) = (ConnectionId(0), 8, 0, WR_RDMA_WRITE as u8);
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
        let done = Completion {
            qp,
            drained: Timestamp(since + 400),
            wr_id,
            bytes,
            immediate,
            opcode: 1,
            status: 0,
        };
        [at(since + 100, EventKind::Post(post)), at(since + 500, EventKind::Completion(done))]
    };
    let progress = Note::Progress {
        source: "tap".into(),
        watermark: Timestamp(end * SECOND),
        lost: end,
        late: 0,
    };
    Block { notes: vec![progress], events: (0..steps).flat_map(step).collect() }
}

fn go_on(recent: &mut Recent, ends: std::ops::RangeInclusive<u64>, steps: u64) {
    ends.for_each(|end| recent.push(&second(end, steps)).unwrap());
}

fn saved(recent: &Recent) -> Report {
    let mut file = Vec::new();
    recent.excerpt().write(&mut file).unwrap();
    let report = commprobe_analysis::report(Reader::open(file.as_slice()).unwrap()).unwrap();
    assert!(!report.capture.truncated);
    report
}

#[test]
fn an_excerpt_counts_only_its_own_seconds() {
    let mut recent = begun(LIMITS);
    for end in 1..=9 {
        let mut block = second(end, 100);
        let windows = Windows { count: end, open_ns: end * SECOND / 10, ..Windows::default() };
        block.notes.push(Note::Windows(windows));
        block.events.insert(0, at((end - 1) * SECOND, EventKind::Window { open: true }));
        recent.push(&block).unwrap();
    }
    let Report { capture, hops, threads, .. } = saved(&recent);
    assert_eq!((capture.duration_ns, capture.lost_events), (2 * SECOND, 2));
    assert_eq!(capture.windows.map(|it| (it.count, it.coverage_percent)), Some((2, 10.0)));
    assert_eq!((hops[0].timed_steps, hops[0].from.as_deref()), (200, Some("0")));
    assert_eq!(threads[0].scheduling.as_ref().unwrap().on_cpu_ns, 2 * SECOND);
}

#[test]
fn a_thread_that_lost_its_cpu_before_the_cut_still_starves() {
    let mut recent = begun(LIMITS);
    let preempted = at(1000, EventKind::Switch { next: Tid(HOG), leave: Leave::Preempted });
    recent.push(&Block { notes: Vec::new(), events: vec![preempted] }).unwrap();
    go_on(&mut recent, 1..=9, 0);
    let report = saved(&recent);
    let times = report.threads[0].scheduling.as_ref().unwrap();
    assert_eq!((times.on_cpu_ns, times.stalled_ns), (0, 2 * SECOND));
    assert_eq!(times.culprits[0].name, "hog");
}

#[test]
fn the_last_transfers_are_kept_for_a_while() {
    let mut recent = begun(LIMITS);
    go_on(&mut recent, 1..=5, 100);
    go_on(&mut recent, 6..=12, 0);
    assert!(saved(&recent).hops[0].steps >= 100);
    go_on(&mut recent, 13..=16, 0);
    let report = saved(&recent);
    assert!(report.hops.is_empty() && report.capture.duration_ns == 2 * SECOND);
}

#[test]
fn a_flood_shortens_the_span() {
    let mut recent = begun(Limits { events: 3000, ..LIMITS });
    go_on(&mut recent, 1..=5, 1000);
    let report = saved(&recent);
    assert_eq!((report.hops[0].steps, report.capture.duration_ns), (1000, SECOND));
}

#[test]
fn a_process_is_forgotten_once_its_end_is_before_the_cut() {
    let mut recent = begun(LIMITS);
    let ending = Note::ExitStatus(ExitStatus {
        pid: Pid(PROXY),
        time: Timestamp(SECOND * 3 / 2),
        status: 9,
    });
    recent.push(&Block { notes: vec![ending], events: Vec::new() }).unwrap();
    go_on(&mut recent, 1..=3, 0);
    assert_eq!(saved(&recent).evidence.members[&Pid(PROXY)].ending, Some((SECOND / 2, 9)));
    go_on(&mut recent, 4..=4, 0);
    assert!(saved(&recent).evidence.members[&Pid(PROXY)].ending.is_none());
    assert!(recent.excerpt().pids().is_empty());
}
