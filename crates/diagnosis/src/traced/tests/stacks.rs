//! Where stacks must not mislead. `native::hangs` and `native::late_ranks` have the real jobs.

use super::calls::{diagnosed, job};
use super::*;
use crate::{FindingKind, Reason};

const ALL_REDUCE: &str = "MPI_Allreduce";
const GPU: &str = "cudaStreamSynchronize";

/// A rank's samples up to `end`, each in a function of the user's that may have called a library's.
fn sample(
    script: &mut Script,
    pid: u32,
    (end, every): (u64, u64),
    communicators: &[Communicator],
    doing: impl Fn(u64) -> (&'static str, &'static str, Activity),
) {
    for time in (0..=end).step_by(every as usize) {
        let ((own, called, activity), time) = (doing(time), Timestamp(time));
        let frames = [(own, Origin::Program), (called, Origin::Library)].map(|(name, origin)| {
            Frame { function: Some(name.to_owned()), origin, ..Frame::default() }
        });
        let batch = Stacks {
            pid: Pid(pid),
            time,
            frames: frames.into(),
            stacks: vec![vec![0, 1]],
            samples: vec![Sample { time, tid: Tid(pid), stack: 0, activity, has_run: true }],
            calls: Some(0),
            communicators: communicators.to_vec(),
            ..Stacks::default()
        };
        script.notes.push(Note::Stacks(batch.into()));
    }
}

/// Each rank stays in its function for this long, with its counts of all-reduces in each communicator.
fn standing(ns: u64, ranks: [(&'static str, &[u64]); 3]) -> Diagnosed {
    standing_beyond(ns, ns, ranks)
}

fn standing_beyond(end: u64, ns: u64, ranks: [(&'static str, &[u64]); 3]) -> Diagnosed {
    let mut script = Script::new();
    script.on(3, end, HOG, EventKind::Switch { next: Tid(0), leave: Leave::Slept });
    for ((called, counts), rank) in ranks.into_iter().zip(0..) {
        let pid = Pid(rank + 1);
        script.notes.push(Note::Process(Process { pid, rank: Some(rank), ..Process::default() }));
        let each = counts.iter().zip(1..).map(|(count, hash)| Communicator {
            hash,
            rank,
            ranks: 3,
            enqueued: [0, 0, 0, 0, *count],
        });
        let doing = |_| ("step", called, Activity::Running);
        sample(&mut script, pid.0, (ns, 20 * MS), &Vec::from_iter(each), doing);
        let peers = Peers { pid, ranks: Some(3), gone: Vec::new(), sockets: Vec::new() };
        script.notes.push(Note::Peers(peers));
    }
    diagnosed(script)
}

fn hang(diagnosed: Diagnosed) -> Option<(FindingKind, Severity, Option<u32>)> {
    diagnosed.findings.into_iter().find(Finding::is_hang).map(|it| (it.cause, it.severity, it.rank))
}

#[test]
fn a_rank_that_is_at_work_is_only_a_warning_and_only_after_a_second() {
    let ranks = [ALL_REDUCE, "sgemm", ALL_REDUCE].map(|called| (called, &[][..]));
    let expected = (FindingKind::StalledRank, Severity::Warning, Some(1));
    assert_eq!(hang(standing(2000 * MS, ranks)), Some(expected));
    assert_eq!(hang(standing(900 * MS, ranks)), None);
}

#[test]
fn samples_after_the_recordings_end_make_no_standstill() {
    for (end_ms, is_hang) in [(900, false), (1100, true)] {
        let ranks = [ALL_REDUCE, "sgemm", ALL_REDUCE].map(|called| (called, &[][..]));
        let diagnosed = standing_beyond(end_ms * MS, 2000 * MS, ranks);
        assert_eq!(hang(diagnosed).is_some(), is_hang, "{end_ms} ms");
    }
}

#[test]
fn a_master_that_waits_for_its_workers_does_not_hang() {
    for called in [ALL_REDUCE, "MPI_Recv"] {
        assert_eq!(
            hang(standing(2000 * MS, [called, "sgemm", "sgemm"].map(|it| (it, &[][..])))),
            None
        );
    }
}

#[test]
fn a_wait_for_all_gpus_with_equal_counts_is_only_remarked_on() {
    let diagnosed = standing(2000 * MS, [(GPU, &[7]); 3]);
    assert!(diagnosed.findings.is_empty(), "{:#?}", diagnosed.findings);
    assert!(diagnosed.verdict.remarks.iter().any(|it| it.contains("may be long kernels")));
}

#[test]
fn communicators_that_are_taken_in_different_orders_are_a_mismatch() {
    let diagnosed = standing(2000 * MS, [(GPU, &[8, 7]), (GPU, &[8, 7]), (GPU, &[7, 8])]);
    assert_eq!(hang(diagnosed), Some((FindingKind::CallMismatch, Severity::Critical, Some(2))));
}

#[test]
fn a_late_rank_has_a_reason_only_if_the_others_do_not_do_the_same() {
    let reason = |others: Activity| {
        let mut script = job(|_| [MS, 9 * MS, MS]);
        let end = script.events.iter().map(|event| event.time.0).max().unwrap();
        for (pid, activity) in (1..).zip([others, Activity::Sleeping, others]) {
            sample(&mut script, pid, (end, 2 * MS), &[], |_| ("log", "usleep", activity));
        }
        let finding = diagnosed(script).findings.remove(0);
        assert_eq!((finding.cause, finding.rank), (FindingKind::LateRank, Some(1)));
        finding.reason
    };
    assert_eq!([Activity::Blocked, Activity::Sleeping].map(reason), [Some(Reason::Sleep), None]);
}
