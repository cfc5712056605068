//! Signals, the parent's lifetime, streams and the exit code of a launched command.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Lines, Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{ChildStdout, Command, Stdio};

use nix::pty::openpty;
use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

use crate::native::command_line::outcome;
use crate::support::driver::file;
use crate::support::needs::allowed_cpus;
use crate::support::{Background, Scratch, commprobe, wait_for};

trials! {
    every_signal_from_every_kind_of_sender_arrives_once [observer],
    mpiruns_signals_arrive_once [observer, mpirun],
    a_terminals_hangup_arrives [observer],
    a_hangup_under_nohup_ends_neither_the_job_nor_the_recording,
    commprobe_stops_and_goes_on_with_its_command,
    the_parents_death_is_told_when_it_happens_and_no_sooner [observer],
    the_exit_code_survives_ignored_children_and_a_file_size_limit,
    a_launcher_sees_which_signal_killed_its_rank,
    ctrl_c_is_always_a_normal_finish,
    sigterm_ends_a_tracer_whose_report_nobody_reads,
    a_stream_that_the_command_closes_is_closed,
    json_begins_on_a_line_of_its_own_after_the_commands_output,
}

/// An observer that counts signals, below the process that `command` starts.
struct Counter {
    outer: Background,
    pid: Pid,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Counter {
    fn start(command: &mut Command, death_signal: i32) -> Self {
        command.arg(file("observer")).arg("signals").arg(death_signal.to_string());
        let mut outer =
            Background(command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap());
        let mut lines = BufReader::new(outer.0.stdout.take().unwrap()).lines();
        let pid = lines.next().unwrap().unwrap().strip_prefix("ready ").unwrap().parse().unwrap();
        Self { outer, pid: Pid::from_raw(pid), lines }
    }

    fn outer(&self) -> Pid {
        Pid::from_raw(self.outer.pid() as i32)
    }

    fn tracer(&self) -> i32 {
        procfs::process::Process::new(self.pid.as_raw()).unwrap().stat().unwrap().ppid
    }

    /// A second copy would come before the next signal that goes through commprobe.
    #[track_caller]
    fn expect_once(&mut self, signal: i32, value: usize) {
        assert_eq!(self.lines.next().unwrap().unwrap(), format!("{signal} {value}"));
        send(self.tracer(), libc::SIGRTMAX() - 1, Some(99));
        assert_eq!(
            self.lines.next().unwrap().unwrap(),
            format!("{} 99", libc::SIGRTMAX() - 1),
            "after {signal}"
        );
    }

    fn finish(mut self) -> Option<i32> {
        send(self.pid.as_raw(), libc::SIGRTMAX(), None);
        assert!(self.lines.next().is_none());
        self.outer.0.wait().unwrap().code()
    }
}

#[allow(unsafe_code)]
fn send(pid: i32, signal: i32, value: Option<usize>) {
    // SAFETY: neither call follows a pointer.
    let code = unsafe {
        match value {
            Some(value) => libc::sigqueue(pid, signal, libc::sigval { sival_ptr: value as _ }),
            None => libc::kill(pid, signal),
        }
    };
    assert_eq!(code, 0);
}

fn every_signal_from_every_kind_of_sender_arrives_once() {
    let scratch = Scratch::new();
    let mut counter = Counter::start(scratch.tracer("--").process_group(0), 0);
    let tracer = counter.tracer();
    // The test is commprobe's parent, whose SIGCHLD stands for its death.
    let classic = (1..32).filter(|it| ![libc::SIGKILL, libc::SIGSTOP, libc::SIGCHLD].contains(it));
    for signal in classic.chain([libc::SIGRTMIN(), libc::SIGRTMIN() + 7]) {
        for (target, value) in [(tracer, None), (-tracer, None), (tracer, Some(5))] {
            send(target, signal, value);
            counter.expect_once(signal, value.unwrap_or(0));
        }
    }
    assert_eq!(counter.finish(), Some(0));
    assert!(!scratch.report().capture.truncated);
}

fn mpiruns_signals_arrive_once() {
    let scratch = Scratch::new();
    let words = format!("--allow-run-as-root -n 1 {} trace collective --", commprobe());
    let mut counter = Counter::start(scratch.program("mpirun", &words).process_group(0), 0);
    for signal in [libc::SIGUSR1, libc::SIGUSR2, libc::SIGUSR1] {
        send(counter.outer().as_raw(), signal, None);
        counter.expect_once(signal, 0);
    }
    assert_eq!(counter.finish(), Some(0));
}

fn a_terminals_hangup_arrives() {
    let (scratch, terminal) = (Scratch::new(), openpty(None, None).unwrap());
    // These copies close on exec.
    let (master, slave) =
        (terminal.master.try_clone().unwrap(), terminal.slave.try_clone().unwrap());
    drop(terminal);
    let mut session =
        scratch.program("setsid", &format!("--ctty {} trace collective --", commprobe()));
    let mut counter = Counter::start(session.stdin(slave), 0);
    let mut master = File::from(master);
    master.write_all(b"\x03").unwrap();
    counter.expect_once(libc::SIGINT, 0);
    drop(master);
    assert_eq!(counter.lines.next().unwrap().unwrap(), format!("{} 0", libc::SIGHUP));
    counter.expect_once(libc::SIGCONT, 0);
    assert_eq!(counter.finish(), Some(0));
}

fn a_hangup_under_nohup_ends_neither_the_job_nor_the_recording() {
    let scratch = Scratch::new();
    let words = format!("--wait nohup {} trace collective -o job.trace -- sh -c", commprobe());
    let (code, printed, _) =
        outcome(scratch.program("setsid", &words).arg("kill -HUP 0; sleep 0.5; echo survived"));
    assert_eq!((code, printed.as_str()), (0, "survived\n"));
    assert!(scratch.json()["capture"]["duration_ns"].as_u64().unwrap() >= 500_000_000);
}

fn state_of(pid: u32) -> char {
    procfs::process::Process::new(pid as i32).unwrap().stat().unwrap().state
}

fn commprobe_stops_and_goes_on_with_its_command() {
    let scratch = Scratch::new();
    let tracer = Background::start(&mut scratch.tracer("-- sleep 600"));
    let (own, job) = (Pid::from_raw(tracer.pid() as i32), tracer.descendant("sleep"));
    killpg(own, Signal::SIGTSTP).unwrap();
    assert_eq!(
        waitpid(own, Some(WaitPidFlag::WUNTRACED)),
        Ok(WaitStatus::Stopped(own, Signal::SIGTSTP))
    );
    assert_eq!(state_of(job), 'T');
    kill(own, Signal::SIGCONT).unwrap();
    wait_for("the command to go on", || (state_of(job) != 'T').then_some(()));
    assert_eq!(tracer.interrupt(), Some(0));
}

fn the_parents_death_is_told_when_it_happens_and_no_sooner() {
    let scratch = Scratch::new();
    // Asked for by the command, or by its launcher before commprobe took its place.
    for (wrapper, own_signal) in [("", libc::SIGUSR1), ("setpriv --pdeathsig USR1", -1)] {
        // On one CPU the command runs before the thread that started it goes on.
        let mut launcher =
            scratch.program("taskset", &format!("-c {} chrt -b 0 sh -c", allowed_cpus()[0]));
        launcher.arg(format!("{wrapper} \"$0\" trace collective -- \"$@\"; exit")).arg(commprobe());
        let mut counter = Counter::start(launcher.process_group(0), own_signal);
        send(counter.tracer(), libc::SIGUSR2, None);
        counter.expect_once(libc::SIGUSR2, 0);
        kill(counter.outer(), Signal::SIGKILL).unwrap();
        counter.expect_once(libc::SIGUSR1, 0);
        counter.finish();
    }
}

fn the_exit_code_survives_ignored_children_and_a_file_size_limit() {
    let scratch = Scratch::new();
    for (wrapper, code) in
        [("--ignore-signal=CHLD", 7), ("prlimit --fsize=512", 7), ("RANK=0 prlimit --fsize=512", 0)]
    {
        let words = format!("{wrapper} {} trace collective -- sh -c", commprobe());
        let (found, _, said) = outcome(scratch.program("env", &words).arg(format!("exit {code}")));
        assert_eq!(found, code, "{said}");
    }
}

fn a_launcher_sees_which_signal_killed_its_rank() {
    let scratch = Scratch::new();
    let tracer = || scratch.tracer("-- sh -c");
    let status = |command: &mut Command| command.arg("kill -SEGV $$").output().unwrap().status;
    let as_rank = status(tracer().env("RANK", "0"));
    assert_eq!((as_rank.signal(), as_rank.core_dumped()), (Some(libc::SIGSEGV), false));
    assert_eq!(status(&mut tracer()).code(), Some(128 + libc::SIGSEGV));
}

fn ctrl_c_is_always_a_normal_finish() {
    let scratch = Scratch::new();
    for _ in 0..20 {
        let tracer = Background::start(&mut scratch.tracer("--probe tap -- sleep 600"));
        tracer.descendant("sleep");
        assert_eq!(tracer.interrupt(), Some(0));
    }
}

fn sigterm_ends_a_tracer_whose_report_nobody_reads() {
    let scratch = Scratch::new();
    let own = std::process::id();
    for (number, target) in
        ["-- true".to_owned(), format!("-p {own} -d 0.1"), "-- sleep 600".to_owned()]
            .iter()
            .enumerate()
    {
        let (_unread, mut full) = std::io::pipe().unwrap();
        let room = nix::fcntl::fcntl(&full, nix::fcntl::FcntlArg::F_GETPIPE_SZ).unwrap();
        full.write_all(&vec![0; room as usize]).unwrap();
        let mut tracer =
            scratch.command(&format!("trace collective --json -o {number}.trace {target}"));
        let mut tracer =
            Background(tracer.process_group(0).stdout(full).stderr(Stdio::null()).spawn().unwrap());
        let waits_in = || fs::read_to_string(format!("/proc/{}/wchan", tracer.pid())).unwrap();
        match target.contains("sleep") {
            true => _ = tracer.descendant("sleep"),
            false => wait_for("the report", || waits_in().contains("pipe_write").then_some(())),
        }
        tracer.signal(Signal::SIGTERM);
        assert_eq!(
            wait_for("its end", || tracer.0.try_wait().unwrap()).signal(),
            Some(libc::SIGTERM)
        );
    }
}

fn a_stream_that_the_command_closes_is_closed() {
    let scratch = Scratch::new();
    let mut tracer = scratch.tracer("-- sh -c");
    tracer.arg("echo all; exec sleep 600 <&- >&-").stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut tracer = Background(tracer.process_group(0).stderr(Stdio::null()).spawn().unwrap());
    let mut printed = String::new();
    tracer.0.stdout.take().unwrap().read_to_string(&mut printed).unwrap();
    let mut input = tracer.0.stdin.take().unwrap();
    wait_for("a broken pipe", || input.write(b"more").err());
    assert_eq!((printed.as_str(), tracer.interrupt()), ("all\n", Some(0)));
}

fn json_begins_on_a_line_of_its_own_after_the_commands_output() {
    let scratch = Scratch::new();
    let (_, printed, _) =
        outcome(scratch.tracer("--json -d 0.05 -- sh -c").arg("sleep 0.5; printf 100%%"));
    assert!(printed.starts_with("100%\n{\n"), "{printed}");
}
