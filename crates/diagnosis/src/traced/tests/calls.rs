//! Who is late, by the ranks' calls. `native::late_ranks` has the same on real jobs.

use commprobe_cluster::Store;

use super::*;

const ROUNDS: u64 = 40;

/// Ranks 0 to 2 are threads 1 to 3. `arrivals` gives each one's, from the start of a round.
pub fn job(arrivals: impl Fn(u64) -> [u64; 3]) -> Script {
    let (mut script, mut start) = (Script::new(), MS);
    for pid in 1..=3 {
        script.notes.push(Note::Process(Process {
            pid: Pid(pid),
            rank: Some(pid - 1),
            ..Process::default()
        }));
    }
    for round in 0..ROUNDS {
        let arrivals = arrivals(round).map(|ns| start + ns + round * round % 7 * 300 * US);
        start = arrivals.into_iter().max().unwrap() + 50 * US;
        (1..)
            .zip(arrivals)
            .for_each(|(tid, time)| call(&mut script, tid, Operation::AllReduce, [time, start]));
    }
    script
}

fn call(script: &mut Script, tid: u32, operation: Operation, [arrived, left]: [u64; 2]) {
    let begin = CallBegin {
        backend: Backend::Mpi,
        operation,
        bytes: Some(8),
        ranks: Some(3),
        only_starts: false,
    };
    script.at(arrived, tid, EventKind::CallBegin(begin));
    script.at(left, tid, EventKind::CallEnd);
}

pub fn diagnosed(script: Script) -> Diagnosed {
    crate::diagnose(script.run().0)
}

#[test]
fn a_steady_delay_costs_its_gap_to_the_rank_before() {
    let finding = diagnosed(job(|_| [5 * MS, 9 * MS, 6 * MS])).findings.remove(0);
    // The first two calls are not judged.
    assert_costs(&finding, 3 * (ROUNDS - 2));
    assert_eq!((finding.rank, victims(&finding)), (Some(1), &[0, 2][..]));
}

#[test]
fn skew_that_favours_nobody_is_healthy() {
    let script = job(|round| [0, 1, 2].map(|rank| 10 * MS + (rank + round) % 3 * 200 * US));
    assert_eq!(diagnosed(script).verdict.outcome.is_healthy(), Some(true));
}

#[test]
fn a_long_wait_at_start_up_leaves_a_job_healthy() {
    let script = job(|round| [MS, MS, if round == 0 { 2000 * MS } else { MS }]);
    assert_eq!(diagnosed(script).verdict.outcome.is_healthy(), Some(true));
}

#[test]
fn a_rank_that_waited_in_another_call_is_not_late_and_the_job_not_healthy() {
    let mut script = job(|_| [MS, MS, 9 * MS]);
    let is_its_arrival =
        |it: &&Event| it.tid == Tid(3) && matches!(it.kind, EventKind::CallBegin(_));
    for arrived in Vec::from_iter(script.events.iter().filter(is_its_arrival).map(|it| it.time.0)) {
        call(&mut script, 3, Operation::Recv, [arrived - 8500 * US, arrived - US]);
    }
    assert_eq!(diagnosed(script).verdict.outcome.is_healthy(), None);
}

#[test]
fn hosts_whose_clocks_disagree_are_matched_by_their_exits() {
    let (script, store) =
        (job(|round| [MS, MS, if round % 5 == 4 { 20 * MS } else { MS }]), Store::default());
    let traces = [(1, 7_000 * MS, 0), (2, 90 * MS, 300 * MS), (3, 1 << 40, 17 * MS)].map(
        |(pid, ahead, wall_error)| {
            let mut writer = Writer::new(Vec::new()).unwrap();
            let (time, host) = (Timestamp(ahead), format!("node{pid}"));
            for note in [
                Note::Start(Start { time, host, ..Start::default() }),
                Note::Clock { time, unix_ns: (1 << 50) + wall_error, cycles: 0 },
                Note::Process(Process { pid: Pid(pid), rank: Some(pid - 1), ..Process::default() }),
                Note::Task { tid: Tid(pid), pid: Pid(pid), name: String::new() },
            ] {
                writer.note(&note).unwrap();
            }
            for event in script.events.iter().filter(|event| event.tid == Tid(pid)) {
                writer.event(&Event { time: event.time + ahead, ..*event }).unwrap();
            }
            let file = writer.finish().unwrap();
            commprobe_cluster::read(pid.to_string(), Reader::open(&file[..]).unwrap(), &store)
                .unwrap()
        },
    );
    let gathered = commprobe_cluster::gather(traces.into(), Vec::new(), &store);
    let finding = crate::diagnose_cluster(gathered.reports, gathered.cluster).findings.remove(0);
    assert_costs(&finding, 19 * ROUNDS / 5);
    assert_eq!((finding.rank, finding.host.as_deref()), (Some(2), Some("node3")));
}

/// Two ranks of NCCL without its profiler, in rounds of 10 ms. Each enqueues and sends at the given
/// times of a round, and its peer reads each send at once.
fn on_sockets(enqueues: impl Fn(u64) -> [Vec<u64>; 2], sends: [[u64; 2]; 2]) -> Diagnosed {
    let mut script = Script::new();
    let (backend, operation) = (Backend::Nccl, Operation::AllReduce);
    let begin = CallBegin { backend, operation, bytes: Some(8), ranks: Some(2), only_starts: true };
    for (rank, (pid, peer)) in [(1, 2), (2, 1)].into_iter().enumerate() {
        let process = Process { pid: Pid(pid), rank: Some(pid - 1), ..Process::default() };
        script.notes.push(Note::Process(process));
        script.at(1, pid, EventKind::Found { runnable: true });
        let ends = [(pid, true), (peer, false)].map(|(owner, sends)| {
            script.queue_pair(owner, (0, 0), |end| {
                (end.probe, end.peer_number) = (Probe::Tcp, None);
                end.net = Some(NetEnd { connection: pid.to_string(), sends });
            })
        });
        for round in 0..ROUNDS {
            let start = MS + round * 10 * MS;
            for ns in &enqueues(round)[rank] {
                script.at(start + ns, pid, EventKind::CallBegin(begin));
            }
            for (step, ns) in (1..).zip(sends[rank]) {
                let (sequence, since) = (8 * round as u32 + 4 * step, Timestamp(start + ns));
                let tcp =
                    |end, stage, bytes| EventKind::Tcp(Tcp { end, stage, sequence, bytes, since });
                script.at(since.0 + US, pid, tcp(ends[0], TcpStage::Sent, 4));
                script.at(since.0 + 9 * US, peer, tcp(ends[1], TcpStage::Read, 0));
            }
        }
    }
    // The trace goes on long after the job's last collective.
    script.at(100 * ROUNDS * MS, 1, EventKind::Found { runnable: true });
    diagnosed(script)
}

const SECOND_IS_LATE: [[u64; 2]; 2] = [[3 * MS, 8050 * US], [8 * MS, 8020 * US]];

#[test]
fn without_nccls_profiler_a_rank_arrives_with_its_first_send() {
    for (enqueued, reason) in [(2900 * US, None), (0, Some(crate::Reason::Gpu))] {
        let finding = on_sockets(|_| [vec![0], vec![enqueued]], SECOND_IS_LATE).findings.remove(0);
        assert_eq!((finding.rank, finding.reason), (Some(1), reason));
        assert!(finding.cost_ns.unwrap().abs_diff(5 * MS * ROUNDS) < 5 * MS, "{finding:?}");
    }
}

#[test]
fn the_sends_of_a_host_that_runs_ahead_tell_nothing() {
    let in_bursts = |round| if round % 4 == 0 { vec![0, US, 2 * US, 3 * US] } else { vec![] };
    let diagnosed = on_sockets(|round| [in_bursts(round), in_bursts(round)], SECOND_IS_LATE);
    assert_eq!(diagnosed.verdict.outcome.is_healthy(), None);
}

#[test]
fn a_last_send_that_follows_the_next_enqueue_is_no_arrival() {
    for late_ns in [0, 5 * MS] {
        let sends = [[8 * MS - late_ns, 8050 * US], [8 * MS, 8020 * US]];
        let enqueues = |_| [vec![8040 * US], vec![8070 * US]];
        let blamed = on_sockets(enqueues, sends).findings.into_iter().map(|finding| finding.rank);
        assert_eq!(Vec::from_iter(blamed), Vec::from_iter((late_ns > 0).then_some(Some(1))));
    }
}

/// Two ranks of NCCL, in rounds of 10 ms. Each one's kernel begins at the given time of a round, and
/// its proxy sees all that its GPU does after the given delay.
fn on_gpus(arrivals: [u64; 2], delays: [u64; 2]) -> Diagnosed {
    let (mut script, function) = (Script::new(), Some("AllReduce".to_owned()));
    script.notes.push(Note::CollectiveKind(CollectiveKind { function, ..Default::default() }));
    for (rank, pid) in [(0, 1), (1, 2)] {
        let process = Process { pid: Pid(pid), rank: Some(rank), ..Process::default() };
        script.notes.push(Note::Process(process));
        let (arrived, left) = (arrivals[rank as usize], arrivals[0].max(arrivals[1]) + 10 * US);
        for round in 0..ROUNDS {
            let (start, id) = (MS + round * 10 * MS, 2 * (u64::from(pid) << 32 | round));
            let member = Some(Member { rank, ..Member::default() });
            let collective = Collective { id, kind: 0, sequence: round as u32, member };
            script.at(start, pid, EventKind::CollectiveSize { bytes: Some(8), ranks: Some(2) });
            script.at(start + 1, pid, EventKind::Collective(collective));
            for (gpu_ns, has_ended) in [(start + arrived, false), (start + left, true)] {
                let kernel = EventKind::Kernel { collective: id, gpu_ns, has_ended };
                script.at(gpu_ns + delays[rank as usize], pid, kernel);
            }
        }
    }
    diagnosed(script)
}

#[test]
fn a_proxy_that_sees_every_kernel_late_neither_hides_its_ranks_delay_nor_makes_one() {
    for delay in [0, 500 * US, 4 * MS] {
        assert_costs(&on_gpus([5 * MS, 8 * MS], [0, delay]).findings[0], 3 * (ROUNDS - 2));
        assert_eq!(on_gpus([8 * MS, 8 * MS], [0, delay]).findings.len(), 0);
        let findings = on_gpus([8 * MS, 5 * MS], [0, delay]).findings;
        assert!(findings.iter().all(|finding| finding.rank == Some(0)), "{findings:?}");
    }
}
