//! Ranks that a launcher starts, and ranks that go missing.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use crate::support::bench::{AWKWARD_SIZES, assert_exact, json, launch};
use crate::support::{Scratch, commprobe, succeeded, wait_for};

trials! {
    it_runs_under_mpirun [mpirun],
    strays_at_the_meeting_port_are_ignored,
    an_absent_rank_is_named [two_cpus],
    a_pods_variables_do_not_hold_up_a_local_run,
    a_dead_or_stopped_rank_is_named [two_cpus],
    a_dead_or_stopped_first_rank_is_named [two_cpus],
    a_local_rank_that_is_killed_is_named,
    hosts_use_shared_memory_within_and_tcp_between [root],
    pairs_are_held_to_a_threshold [root],
}

/// The pid of the process with this name, which is `pid` or its child, once it has spun for a while.
pub fn await_work(pid: u32, name: &str) -> Pid {
    wait_for(name, || {
        let all = procfs::process::all_processes().unwrap().flatten();
        let mut stats = all.filter_map(|process| process.stat().ok());
        let is_it = |stat: &procfs::process::Stat| {
            [stat.pid, stat.ppid].contains(&(pid as i32)) && stat.comm == name
        };
        stats
            .find(|stat| is_it(stat) && stat.utime + stat.stime > 10)
            .map(|stat| Pid::from_raw(stat.pid))
    })
}

fn meeting_place() -> String {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string()
}

fn start(scratch: &Scratch, words: &str, place: &str, rank: u32, ranks: u32) -> Child {
    launch(&mut scratch.command(&format!("bench {words} --meet {place}")), rank, ranks)
}

#[track_caller]
fn assert_fails(rank: Child, explanation: &str) {
    let output = rank.wait_with_output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(
        output.status.code() == Some(1) && said.contains(explanation),
        "{}: {said}",
        output.status
    );
}

/// The first rank's exit code and output. The others must succeed in silence.
fn outcome(mut ranks: Vec<Child>) -> (Option<i32>, String) {
    let first = ranks.remove(0).wait_with_output().unwrap();
    ranks.into_iter().for_each(|rank| assert_eq!(succeeded(rank.wait_with_output().unwrap()), ""));
    assert_eq!(String::from_utf8(first.stderr).unwrap(), "");
    (first.status.code(), String::from_utf8(first.stdout).unwrap())
}

fn it_runs_under_mpirun() {
    let scratch = Scratch::new();
    for (ranks, transport) in [(2, "shm"), (5, "tcp")] {
        let mut mpirun =
            scratch.program("mpirun", &format!("--allow-run-as-root --oversubscribe -n {ranks}"));
        mpirun
            .arg(commprobe())
            .args(format!("bench all-reduce --transport {transport} {AWKWARD_SIZES}").split(' '));
        assert_exact(&json(&mut mpirun), transport, ranks);
    }
}

fn strays_at_the_meeting_port_are_ignored() {
    let (scratch, place) = (Scratch::new(), meeting_place());
    let words = format!("all-reduce --transport shm {AWKWARD_SIZES} --json");
    let first = start(&scratch, &words, &place, 0, 2);
    let another_job = br#"{"job":"other","version":"0","rank":1,"ranks":2}"#;
    let strays = [
        &b""[..],
        b"GET / HTTP/1.1\r\n\r\n",
        &[0xff; 9000],
        &[another_job, &b"\n"[..]].concat(),
        b"{\"job\":",
    ]
    .map(|said| {
        let mut stray = wait_for("the port", || TcpStream::connect(&place).ok());
        let _ = stray.write_all(said);
        stray
    });
    drop(TcpStream::connect(&place));
    let (code, text) = outcome(vec![first, start(&scratch, &words, &place, 1, 2)]);
    assert_exact(&serde_json::from_str(&text).unwrap(), "shm", 2);
    assert_eq!((code, strays.len()), (Some(0), 5));
}

fn an_absent_rank_is_named() {
    let (scratch, place) = (Scratch::new(), meeting_place());
    let present = [0, 2].map(|rank| start(&scratch, "all-reduce --timeout 1s", &place, rank, 5));
    present.into_iter().for_each(|rank| assert_fails(rank, "ranks 1,3-4 did not come"));
    assert_fails(
        start(&scratch, "all-reduce --timeout 200ms", &place, 1, 2),
        "rank 0 did not open",
    );
}

fn a_pods_variables_do_not_hold_up_a_local_run() {
    let scratch = Scratch::new();
    let in_pod = |mut command| launch(&mut command, 3, 16);
    assert_fails(in_pod(scratch.command("bench all-reduce --ranks 2 --meet 127.0.0.1")), "--local");
    for command in [scratch.command("bench all-reduce --local -b 8 -n 1"), scratch.tracer("-d 0.1")]
    {
        let text = succeeded(in_pod(command).wait_with_output().unwrap());
        assert!(text.contains("all-reduce, ring · ") && !text.contains("16 ranks"), "{text}");
    }
}

fn harm(victim: u32, signal: Signal, transport: &str, explanation: &str) {
    let (scratch, place) = (Scratch::new(), meeting_place());
    let words = format!("all-reduce --transport {transport} -b 1K -d 1h --timeout 1s");
    let mut ranks: Vec<_> = (0..3).map(|rank| start(&scratch, &words, &place, rank, 3)).collect();
    let mut harmed = ranks.remove(victim as usize);
    await_work(harmed.id(), &format!("rank{victim}"));
    kill(Pid::from_raw(harmed.id() as i32), signal).unwrap();
    ranks.into_iter().for_each(|rank| assert_fails(rank, explanation));
    harmed.kill().and_then(|()| harmed.wait()).unwrap();
}

fn a_dead_or_stopped_rank_is_named() {
    harm(2, Signal::SIGKILL, "shm", "rank 2 has died");
    harm(1, Signal::SIGKILL, "tcp", "rank 1 has died");
    harm(1, Signal::SIGSTOP, "shm", "rank 1 stopped answering");
}

fn a_dead_or_stopped_first_rank_is_named() {
    harm(0, Signal::SIGKILL, "shm", "rank 0 has died");
    harm(0, Signal::SIGSTOP, "tcp", "rank 0 stopped answering");
}

fn a_local_rank_that_is_killed_is_named() {
    let scratch = Scratch::new();
    let mut command = scratch.command("bench all-gather --ranks 3 --transport tcp -b 1K -d 1h");
    let bench = command.stderr(Stdio::piped()).spawn().unwrap();
    kill(await_work(bench.id(), "rank1"), Signal::SIGKILL).unwrap();
    assert_fails(bench, "rank 1 was killed by SIGKILL");
}

/// Ranks are dealt out in turn to hosts, each of which is only a name.
fn on_hosts(hosts: u32, ranks: u32, words: &str) -> (Option<i32>, String) {
    let (scratch, place) = (Scratch::new(), meeting_place());
    let start = |rank| {
        let mut command = scratch.program("unshare", "--uts sh -c");
        command.arg(format!(
            "hostname node{} && exec \"$0\" bench {words} --meet {place}",
            rank % hosts
        ));
        launch(command.arg(commprobe()), rank, ranks)
    };
    outcome((0..ranks).map(start).collect())
}

fn hosts_use_shared_memory_within_and_tcp_between() {
    let (_, text) =
        on_hosts(2, 6, &format!("all-reduce --algo hierarchical --nic lo {AWKWARD_SIZES} --json"));
    let sweep: Value = serde_json::from_str(&text).unwrap();
    assert_exact(&sweep, "tcp", 6);
    assert!(
        sweep["hosts"] == 2 && sweep["group"] == 3 && sweep["transport_within_hosts"] == "shm",
        "{sweep}"
    );
    assert!(
        sweep["seats"].as_array().unwrap().iter().map(|seat| &seat["rank"]).eq(&[0, 2, 4, 1, 3, 5])
    );
    // Two hosts' clocks cannot be compared, and TCP tells of no completion.
    let phases = &sweep["rows"][5]["phases_ns"];
    assert!(phases["between_hosts"]["flight"].is_null(), "{phases}");
    // Within a host a flight is known only if its receiver had a core as it ended, which six ranks may not.
    for hops in ["within_hosts", "between_hosts"] {
        let is_timed = |phase| phases[hops][phase].is_u64();
        assert!(["doorbell", "poll", "handoff"].into_iter().all(is_timed), "{phases}");
    }
}

fn pairs_are_held_to_a_threshold() {
    let words = "--pairs --nic lo -b 1M -n 3 --min-bandwidth";
    let (code, text) = on_hosts(3, 4, &format!("{words} 1MB/s"));
    assert!(
        code == Some(0)
            && text.contains("3 hosts · tcp · 6 tests")
            && text.ends_with("Every test reached 1.00 MB/s.\n"),
        "{text}"
    );
    let (code, text) = on_hosts(2, 2, &format!("{words} 8000Gb/s"));
    assert!(
        code == Some(3) && text.contains("The link between node0 lo and node1 lo is slow"),
        "{text}"
    );
}
