//! Injecting the tap, with the tracer killed along the way.

use std::fs::{self, File};
use std::time::Duration;

use commprobe_host::code::Code;
use commprobe_host::process;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::{Background, Scratch, median, wait_for};

pub fn has_tap(pid: u32) -> bool {
    Code::of(pid).is_some_and(|code| code.has_tap())
}

/// Starts a recording without an end, and returns once the process has the tap and is recorded.
pub fn inject(scratch: &Scratch, root: u32) -> Background {
    let tracer = scratch.attach(&format!("-p {root} -d 10m --inject"));
    wait_for("the tap", || {
        std::thread::sleep(Duration::from_millis(200));
        let report = scratch.report();
        let source = report.capture.sources.iter().find(|it| it.name == "inject")?;
        assert_ne!(source.state, "failed", "{}", source.detail);
        (source.state == "on" && !report.hops.is_empty()).then_some(())
    });
    tracer
}

/// Counts the processes that got the tap, and keeps the pauses that a tracer lived to tell.
pub struct Tally {
    random: fastrand::Rng,
    /// How long a tracer takes to load the tap.
    span: Duration,
    loads: usize,
    pauses_ns: Vec<u64>,
}

impl Tally {
    pub fn new(span: Duration) -> Self {
        Self { random: fastrand::Rng::with_seed(1), span, loads: 0, pauses_ns: Vec::new() }
    }

    fn trace(&mut self, scratch: &Scratch, words: &str, is_killed: bool) {
        let mut command = scratch.tracer(&format!("-v {words}"));
        let log = File::create(scratch.path("log")).unwrap();
        let mut tracer = command.stdout(std::process::Stdio::null()).stderr(log).spawn().unwrap();
        if is_killed {
            std::thread::sleep(self.span.mul_f64(self.random.f64()));
            for pid in process::family([tracer.id()]).into_iter().rev() {
                let _ = kill(Pid::from_raw(pid as i32), Signal::SIGKILL);
            }
        }
        assert!(tracer.wait().unwrap().success() || is_killed);
        let log = fs::read_to_string(scratch.path("log")).unwrap();
        let pauses = log.split("after a pause of ").skip(1);
        self.pauses_ns.extend(pauses.filter_map(|it| it.split(' ').next()?.parse::<u64>().ok()));
    }

    /// Kills one tracer as it loads the tap and one as it records, with a whole recording between.
    pub fn exercise(&mut self, scratch: &Scratch, root: u32, ranks: &[u32]) {
        let seconds = self.span.as_secs_f64() / 2.0;
        self.trace(scratch, &format!("-p {root} --inject"), true);
        self.trace(scratch, &format!("-p {root} --inject -d {seconds}"), false);
        let report = scratch.report();
        assert!(ranks.iter().all(|pid| has_tap(*pid)), "{:?} {:?}", report.capture, report.notices);
        assert!(
            report.capture.windows.is_none() && report.source("tap").state == "on",
            "{:?}",
            report.capture
        );
        self.trace(scratch, &format!("-p {root}"), true);
        self.loads += ranks.len();
    }

    pub fn tell(&self, job: &str) {
        let pause_us =
            (!self.pauses_ns.is_empty()).then(|| median(self.pauses_ns.iter().copied()) / 1000);
        eprint!(
            "{job}: {} loads, median pause {pause_us:?} µs of {}. ",
            self.loads,
            self.pauses_ns.len()
        );
    }
}
