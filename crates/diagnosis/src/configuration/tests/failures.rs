//! Failures that need a GPU or a NIC to provoke. The wordings are those of NCCL's and PyTorch's sources.

use super::logs::logged;
use crate::FindingKind::{self, *};
use crate::Severity::*;

fn started(rank: u32) -> String {
    let prefix = format!("n{rank}:7:8 [0] NCCL INFO");
    format!(
        "{prefix} Bootstrap: Using eth0:192.0.2.{rank}<0>\n{prefix} Using network IB\n\
         {prefix} comm 0x1 rank {rank} nranks 3 cudaDev 0 busId 1000 - Init COMPLETE\n"
    )
}

fn warned(rank: u32, second: u32, text: &str) -> String {
    format!("[2026-01-02 03:04:{second:02}] n{rank}:7:9 [0] net.cc:1 NCCL WARN {text}\n")
}

#[track_caller]
fn first(lines: &[String]) -> (FindingKind, Option<u32>) {
    let findings = logged(&[&[0, 1, 2].map(started), lines].concat()).findings;
    assert_eq!(findings.iter().filter(|it| it.severity == Critical).count(), 1, "{findings:#?}");
    (findings[0].cause, findings[0].rank)
}

fn timed_out(rank: u32, group: &str, number: u32, call: &str) -> String {
    format!(
        "[rank{rank}]:[E102 03:04:05.6 ProcessGroupNCCL.cpp:1] [Rank {rank}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={number}, OpType={call}, NumelOut=1, Timeout(ms)=9) ran for 9 milliseconds before timing out.\n{}",
        stands(rank, group, number)
    )
}

fn stands(rank: u32, group: &str, entered: u32) -> String {
    format!(
        "[rank{rank}]:[E102 03:04:05.6 a.cpp:1] [PG ID 1 PG GUID {group} Rank {rank}] Timeout at NCCL work: 1, last enqueued NCCL work: {entered}, last completed NCCL work: 0.\n"
    )
}

#[test]
fn each_spelling_of_a_failure_has_its_cause() {
    for (text, cause) in [
        ("NET/IB : Got completion with error 10, opcode 0, len 0, vendor err 136", CompletionError),
        (
            "NET/IB: Got completion from peer a<1> with status=IBV_WC_RETRY_EXC_ERR(12) opcode=IBV_WC_SEND(0) vendor_err=129",
            CompletionError,
        ),
        (
            "Call to ibv_modify_qp failed with 110 Connection timed out, on dev mlx5_0:1",
            ConnectFailed,
        ),
        (
            "socketPollConnect: connect to 192.0.2.9<5> returned No route to host, exceeded error retry count after 35 attempts",
            ConnectFailed,
        ),
        ("Net : Connect to 192.0.2.9<5> failed : Connection refused", ConnectFailed),
        ("socketStartConnect: Connect to <ip><5> failed : Connection refused", ConnectFailed),
        ("NET/OFI Request 0x1 completed with error. RC: 5", CompletionError),
        ("[Proxy Service 1] Failed to execute operation Init from rank 2, retcode 3", NcclWarning),
        ("Call to posix_fallocate failed : No space left on device", ShmFull),
        ("Cuda failure 2 'out of memory'", OutOfMemory),
        ("Cuda failure 'CUDA driver version is insufficient for CUDA runtime version'", GpuError),
        ("HIP failure 'invalid device pointer'", GpuError),
        ("Call to ibv_create_cq failed with error Cannot allocate memory", MemlockLimit),
        (
            "Mismatched NCCL version detected : rank 0 version 22602 rank 1 version 22304",
            HostMismatch,
        ),
        ("Bootstrap Root : mismatch in rank count from procs 8 : 16", HostMismatch),
        ("NET/IB : mlx5_0:1 async fatal event: local catastrophic error", PortDown),
    ] {
        assert_eq!(first(&[warned(1, 5, text)]), (cause, Some(1)), "{text}");
    }
}

#[test]
fn the_earliest_cause_is_first_and_those_that_lost_it_are_not_blamed() {
    let lost = "NET/IB : Got completion from peer 192.0.2.2<1> with status=12 opcode=0 len=0 vendor err 129";
    let lines = [
        warned(0, 1, lost),
        warned(1, 9, "Cuda failure 'out of memory'"),
        warned(2, 3, "Cuda failure 'uncorrectable ECC error encountered'"),
    ];
    assert_eq!(first(&lines), (GpuError, Some(2)));
    let closed = |rank| warned(rank, 1, "socketProgress: Connection closed by remote peer n2<4>");
    assert_eq!(first(&[closed(0)]), (StalledRank, Some(2)));
    for death in [
        "srun: error: n2: task 2: Killed\n",
        "mpirun noticed that process rank 2 with PID 0 on node n2 exited on signal 11 (Segmentation fault).\n",
    ] {
        assert_eq!(first(&[warned(0, 1, lost), death.to_owned()]), (StalledRank, Some(2)));
    }
    let unnamed = |rank| warned(rank, 1, "Net : Call to recv failed : Connection reset by peer");
    assert_eq!(first(&[unnamed(0)]), (StalledRank, None));
}

#[test]
fn a_warning_without_a_rule_is_quoted_and_is_slight_if_the_job_went_on() {
    let warning = warned(1, 5, "Some `new` thing");
    let ended = logged(&[started(1), warning.clone()]);
    assert!(ended.only(NcclWarning, Warning).evidence.starts_with("n1: "));
    assert!(ended.findings[0].evidence.contains("\"Some \\x60new\\x60 thing\""));
    logged(&[warning, started(1)]).only(NcclWarning, Info);
}

#[test]
fn the_watchdogs_tell_a_missing_rank_from_a_different_call() {
    const REDUCE: &str = "ALLREDUCE, NumelIn=4";
    let waits = |rank| timed_out(rank, "0(default_pg)", 7, REDUCE);
    assert_eq!(first(&[waits(0), waits(2)]), (StalledRank, Some(1)));
    assert_eq!(first(&[waits(0)]), (StalledRank, None));
    assert_eq!(first(&[0, 1, 2].map(waits)), (StalledRank, None));
    for call in ["BROADCAST, NumelIn=4", "ALLREDUCE, NumelIn=5"] {
        assert_eq!(
            first(&[waits(0), timed_out(1, "0", 7, call), waits(2)]),
            (CallMismatch, Some(1))
        );
    }
    // Rank 1 is behind only because it waits for rank 2 in another group.
    let chain = [waits(0), timed_out(1, "5", 3, REDUCE), stands(1, "0", 6), stands(2, "5", 2)];
    assert_eq!(first(&chain), (StalledRank, Some(2)));
    let crossed =
        [waits(0), waits(2), timed_out(1, "5", 3, REDUCE), stands(1, "0", 6), stands(2, "5", 2)];
    assert_eq!(first(&crossed), (CallMismatch, Some(1)));
}

#[test]
fn two_reports_of_ras_tell_whether_the_job_moves() {
    let report = |count: u32| {
        format!(
            "Job summary\n#0-0 (ab) MISMATCH\n  Communicator ranks have different AllReduce operation counts\n  \
             7 ranks have launched up to operation {}\n  Rank 6 has launched up to operation {count} -- GPU 2 managed by process 4 on node a\n",
            count + 1
        )
    };
    assert_eq!(logged(&[report(5), report(5)]).only(StalledRank, Critical).rank, Some(6));
    assert_eq!(logged(&[report(5), report(900)]).findings, []);
    let dead = "Job summary\nDEAD\n  1 job process is considered dead (unreachable via the RAS network)\n  \
                Process 4 on node a managing GPU 2\n#0-0 (ab) INCOMPLETE\n  Missing communicator data from 1 rank\n  \
                Rank 6 -- GPU 2 managed by process 4 on node a\n";
    assert_eq!(logged(&[dead.to_owned()]).only(StalledRank, Critical).rank, Some(6));
}

#[test]
fn a_shared_setting_must_be_the_same_on_all_hosts() {
    let set = |rank, value| {
        format!("n{rank}:7:8 [0] NCCL INFO NCCL_BUFFSIZE set by environment to {value}.\n")
    };
    let with = |lines: &[String]| logged(&[&[0, 1, 2].map(started), lines].concat());
    assert_eq!(with(&[set(1, 64)]).only(HostMismatch, Warning).host.as_deref(), Some("n1"));
    assert_eq!(
        with(&[set(0, 64), set(1, 64), set(2, 32)]).only(HostMismatch, Warning).host.as_deref(),
        Some("n2")
    );
    assert_eq!(with(&[0, 1, 2].map(|rank| set(rank, 64))).findings, []);
}

#[test]
fn a_peer_that_ends_a_moment_earlier_is_no_failure() {
    let ended = |rank| {
        format!(
            "n{rank}:7:8 [0] NCCL INFO comm 0x1 rank {rank} nranks 3 cudaDev 0 busId 1000 - Abort COMPLETE\n"
        )
    };
    let closed = [warned(0, 1, "socketProgress: Connection closed by remote peer n2<4>")];
    let diagnosis = logged(&[&[0, 1, 2].map(started)[..], &closed, &[0, 1, 2].map(ended)].concat());
    assert!(diagnosis.only(NcclWarning, Info).evidence.contains("the job's end"));
    diagnosis.lacks(StalledRank);
}

#[test]
fn a_failure_without_a_known_warning_is_still_a_failure() {
    assert_eq!(
        first(&["n1:7:9 [0] NCCL INFO group.cc:64 -> 2 [Async thread]\n".to_owned()]),
        (NcclWarning, Some(1))
    );
    assert_eq!(
        first(&["RuntimeError: NCCL error in: a.cpp:1, unhandled system error\n".to_owned()]),
        (NcclWarning, None)
    );
    let lines = [warned(1, 1, "Something new"), warned(0, 2, "Connection closed by remote peer")];
    assert_eq!(first(&lines), (NcclWarning, Some(1)));
    assert_eq!(logged(&lines).findings.len(), 1);
}
