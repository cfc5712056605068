//! The live view, in a real terminal and in a pipe.

mod pane;

use std::fs;
use std::path::Path;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use self::pane::Pane;
use super::command_line::outcome;
use crate::support::driver::{Endless, transport};
use crate::support::needs::allowed_cpus;
use crate::support::{Background, Scratch, pin, succeeded, wait_for};
use crate::workloads;

trials! {
    keys_lead_to_every_page_at_any_size [tmux],
    every_way_out_gives_the_terminal_back [tmux],
    closing_the_terminal_ends_the_view_and_the_built_in_ring [tmux],
    a_live_jobs_faults_come_first_and_can_be_saved [tmux, ebpf, two_cpus],
    a_launched_command_stays_off_the_screen_and_outlasts_the_view [tmux],
    a_pipe_gets_plain_lines_with_the_reports_figures,
    uprobe_windows_are_counted_from_the_cut [workloads, ebpf, two_cpus],
    bad_input_names_its_cause,
}

fn with_trace() -> Scratch {
    let scratch = Scratch::new();
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/v1-ring.trace");
    fs::copy(fixture, scratch.path(Scratch::TRACE)).unwrap();
    scratch
}

fn keys_lead_to_every_page_at_any_size() {
    let scratch = with_trace();
    let pane = Pane::open(&scratch, "", "top job.trace");
    pane.shows(&["ENDED", "α p99▼", "█ flight", "most taken by", "q quit"]);
    assert!(pane.tmux("capture-pane -p -e").contains("[38;5;"));
    pane.press("s s s s").shows(&["hop▲", "›0 → 1"]);
    pane.press("Down").shows(&["›1 → 0"]);
    pane.press("Enter").shows(&["1 → 0 · ", "α histogram", "slowest"]);
    let findings = pane.press("f").shows(&["proxy time: "]);
    assert!(!findings.contains("[1m") && !findings.contains("[0m"), "{findings}");
    pane.press("?").shows(&["Keys", "Pause the view"]);
    pane.press("Escape").shows(&["›1 → 0"]);
    for (size, text) in
        [("-x 2 -y 1", ""), ("-x 30 -y 8", "q quit"), ("-x 160 -y 50", "throughput")]
    {
        pane.tmux(&format!("resize-window {size}"));
        pane.shows(&[text]);
    }
    assert_eq!(pane.press("q").given_back(), 0);
}

fn every_way_out_gives_the_terminal_back() {
    for signal in [None, Some(Signal::SIGINT), Some(Signal::SIGTERM), Some(Signal::SIGHUP)] {
        let scratch = with_trace();
        let pane = Pane::open(&scratch, "NO_COLOR=1", "top job.trace");
        pane.shows(&["█ flight"]);
        assert!(!pane.tmux("capture-pane -p -e").contains("[38;"));
        match signal {
            Some(signal) => pane.signal(signal),
            None => _ = pane.press("C-c"),
        }
        assert_eq!(pane.given_back(), 0, "{signal:?}");
    }
}

fn is_alive(pid: i32) -> bool {
    let stat = procfs::process::Process::new(pid).and_then(|process| process.stat());
    stat.is_ok_and(|stat| stat.state != 'Z')
}

fn closing_the_terminal_ends_the_view_and_the_built_in_ring() {
    let scratch = Scratch::new();
    let pane = Pane::open(&scratch, "", "top");
    pane.shows(&["all-reduce, ring", "live", "0 → 1"]);
    let stats = || procfs::process::all_processes().unwrap().flatten().flat_map(|it| it.stat());
    let top = pane.pid();
    let session = stats().find(|stat| stat.pid == top).unwrap().session;
    let started: Vec<_> = stats().filter(|stat| stat.session == session).collect();
    assert!(started.iter().any(|stat| stat.comm == "rank1"));
    drop(pane);
    wait_for("all to end", || started.iter().all(|stat| !is_alive(stat.pid)).then_some(()));
}

fn a_live_jobs_faults_come_first_and_can_be_saved() {
    const HOSTILE: &str = "\x1b[2J\x1b]2;x\x07";
    let scratch = Scratch::new();
    let words =
        "bench all-reduce --transport shm --ranks 2 --proxy inline -b 1K --compute 1ms -d 90";
    let mut ring = Background::start(&mut scratch.command(words));
    let ranks = ["rank0", "rank1"].map(|name| ring.descendant(name));
    let _hog = workloads::spinner(&scratch, HOSTILE, allowed_cpus()[1]);
    let pane = Pane::open(&scratch, "", &format!("top -p {} --last 1s", ring.pid()));
    pane.shows(&["live"]);
    ranks.into_iter().zip(allowed_cpus()).for_each(|(pid, cpu)| pin(pid, cpu));
    let verdict = || pane.text().lines().nth(1).unwrap().to_owned();
    let seconds = || pane.text().split_once(" live ")?.1.split(' ').next()?.parse::<u32>().ok();
    wait_for("the start to be cut off", || seconds().filter(|seconds| *seconds >= 3));
    pane.shows(&["cpu-contention", "\\u{1b}[2J\\u{1b}]2;x"]);
    assert_ne!(pane.tmux("display-message -p #{pane_title}"), "x\n");

    let paused = pane.press("p").shows(&["PAUSED", "p resume"]);
    pane.press("w").shows(&["Saved "]);
    kill(Pid::from_raw(ranks[1] as i32), Signal::SIGSTOP).unwrap();
    let files = fs::read_dir(scratch.path("")).unwrap().map(|entry| entry.unwrap().path());
    let saved: Vec<_> = files.filter(|it| it.extension().is_some_and(|it| it == "trace")).collect();
    fs::rename(&saved[0], scratch.path(Scratch::TRACE)).unwrap();
    let (report, text) = (scratch.json(), scratch.text());
    let steps = text.split(" · ").find(|part| part.ends_with(" steps")).unwrap();
    assert!(paused.contains(steps) && report["capture"]["truncated"] == false, "{paused}{text}");
    assert!(report["capture"]["duration_ns"].as_u64().unwrap() < 2_000_000_000, "{text}");
    let mut findings = report["findings"].as_array().unwrap().iter();
    assert!(findings.any(|it| verdict().contains(it["cause"].as_str().unwrap())), "{text}");

    pane.press("p").shows(&["stalled-rank  Rank 1 ", "kill -CONT"]);
    assert_eq!(pane.press("q").given_back(), 0);
    assert!(ring.0.try_wait().unwrap().is_none());
}

fn a_launched_command_stays_off_the_screen_and_outlasts_the_view() {
    let scratch = Scratch::new();
    let job = "echo chatter; until [ -e go ]; do sleep 0.1; done; exit 7";
    fs::write(scratch.path("job"), job).unwrap();
    let pane = Pane::open(&scratch, "", "top --probe tap -- sh job");
    pane.shows(&["q quit"]);
    assert!(!pane.press("q").shows(&["still running"]).contains("chatter"));
    fs::write(scratch.path("go"), "").unwrap();
    assert_eq!(pane.given_back(), 7);
    let log = scratch.path(&format!("commprobe-top-{}.log", pane.pid()));
    assert_eq!(fs::read_to_string(log).unwrap(), "chatter\n");
}

fn a_pipe_gets_plain_lines_with_the_reports_figures() {
    let scratch = with_trace();
    let lines = succeeded(scratch.command("top job.trace").output().unwrap());
    let (report, last) = (scratch.text(), lines.rsplit_once(" s] ").unwrap().1);
    let (facts, answer) = last.split_once('\n').unwrap();
    assert!(report.lines().any(|line| line == facts), "{last}{report}");
    assert_eq!(answer.lines().next(), report.lines().next());
    let figures = |text: &str, hop: &str| -> Vec<String> {
        let row = text.lines().find(|line| line.trim_start().starts_with(hop)).unwrap();
        row.split("  ").map(|cell| cell.trim().to_owned()).collect()
    };
    for hop in ["0 → 1", "1 → 0"] {
        let (shown, reported) = (figures(last, hop), figures(&report, hop));
        let tails = reported.iter().filter(|cell| !cell.is_empty()).rev().take(3);
        assert!(tails.into_iter().all(|tail| shown.contains(tail)), "{last}{report}");
    }
    assert!(!lines.contains('\x1b'));
}

fn uprobe_windows_are_counted_from_the_cut() {
    let scratch = Scratch::new();
    let job = Endless::plain(&scratch, &transport("2.21.5", "--collectives 0 --depth 2"));
    let words = format!("top -p {} -d 3 --last 1s --budget 10%", job.pid());
    let lines = succeeded(scratch.command(&words).output().unwrap());
    let last = lines.rsplit_once(" s] ").unwrap().1;
    let coverage = last.split_once("Uprobes saw ").unwrap().1.split(' ').next().unwrap();
    assert!((0.1..20.0).contains(&coverage.parse::<f64>().unwrap()), "{lines}");
    assert!(last.contains("sender-ack") && last.contains("receiver-only"), "{lines}");
    job.finish();
}

fn bad_input_names_its_cause() {
    let scratch = with_trace();
    fs::write(scratch.path("report.json"), "{}").unwrap();
    for (words, expected_code, hint) in [
        ("top gone.trace", 1, "cannot replay gone.trace: No such file"),
        ("top report.json", 1, "not a commprobe trace"),
        ("top -p 4194304", 1, "no such process: 4194304"),
        ("top -- no-such-program", 127, "cannot run no-such-program"),
        ("top job.trace -p 1", 2, "cannot be used with"),
        ("top --last 0", 2, "from 1s to 2m"),
    ] {
        let (code, _, stderr) = outcome(&mut scratch.command(words));
        assert!(code == expected_code && stderr.contains(hint), "{words}: {code} {stderr}");
    }
    let whole = fs::read(scratch.path(Scratch::TRACE)).unwrap();
    fs::write(scratch.path("cut.trace"), &whole[..whole.len() - 9]).unwrap();
    let lines = succeeded(scratch.command("top cut.trace").output().unwrap());
    assert!(lines.contains("The trace is incomplete: the file is cut off"), "{lines}");
}
