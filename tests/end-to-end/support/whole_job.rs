//! Running `tests/nccl-job`, and holding a report against what its GPUs really sent.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::process::{ChildStdout, Command, Stdio};

use serde_json::Value;

use super::cluster::Merged;
use super::{Background, Scratch, driver, needs, succeeded};

/// The steps and bytes from each rank to each other.
pub type Traffic = BTreeMap<(String, String), (u64, u64)>;

/// Every pattern of traffic that the stand-in has.
pub const SHAPES: [&str; 9] = [
    "all-reduce --ranks 3 --bytes 200000",
    "all-reduce --ranks 4 --tree",
    "all-gather --ranks 3 --bytes 300000",
    "reduce-scatter --ranks 3",
    "broadcast --ranks 3 --bytes 1000000",
    "reduce --ranks 3",
    "all-to-all --ranks 3 --bytes 70000",
    "all-reduce --graph",
    "all-reduce --ranks 4 --split",
];

pub fn add_to<'a>(command: &'a mut Command, words: &str) -> &'a mut Command {
    command.arg(driver::file("nccl-job")).args(words.split_whitespace())
}

pub fn truth(printed: &str) -> Traffic {
    let lines = printed.lines().filter_map(|line| line.strip_prefix("sent "));
    let each = lines.map(|line| {
        let [from, to, steps, bytes] = Vec::from_iter(line.split(' ')).try_into().unwrap();
        ((from.to_owned(), to.to_owned()), (steps.parse().unwrap(), bytes.parse().unwrap()))
    });
    Some(each.collect::<Traffic>()).filter(|all| !all.is_empty()).unwrap()
}

pub fn list<'a>(report: &'a Value, key: &str) -> &'a [Value] {
    report[key].as_array().unwrap()
}

pub fn traffic<'a>(hops: impl IntoIterator<Item = &'a Value>) -> Traffic {
    let mut all = Traffic::new();
    for hop in hops {
        let [from, to] = ["from", "to"].map(|end| hop[end].as_str().unwrap_or("?").to_owned());
        let sum = all.entry((from, to)).or_default();
        *sum = (sum.0 + hop["steps"].as_u64().unwrap(), sum.1 + hop["bytes"].as_u64().unwrap());
    }
    all
}

/// A report, and the truth about its job.
pub struct Traced {
    pub report: Value,
    pub truth: Traffic,
}

impl Traced {
    pub fn launched(scratch: &Scratch, settings: &str, words: &str) -> Self {
        let mut tracer = scratch.tracer(&format!("-- env {settings}"));
        let (report, printed) = scratch.record(add_to(&mut tracer, words));
        report.assert_whole();
        Self { report: scratch.json(), truth: truth(&printed) }
    }

    /// Attaches once the job has connected, with the dormant tap in it.
    pub fn attached(scratch: &Scratch, words: &str) -> Self {
        let mut job = Waiting::start(scratch, "", words);
        let mut tracer = scratch.attach(&format!("-p {}", job.group.pid()));
        let truth = truth(&job.finish(scratch));
        assert!(tracer.0.wait().unwrap().success());
        Self { report: scratch.json(), truth }
    }

    /// Gives the merged report of the ranks' traces.
    pub fn rank_by_rank(scratch: &Scratch, settings: &str, words: &str) -> Self {
        let ranks = ranks_in(words);
        let start = |rank| {
            let mut tracer =
                scratch.command(&format!("trace collective -o run/{rank}.trace -- env {settings}"));
            add_to(&mut tracer, &format!("{words} --only {rank} --meet-in meeting"));
            tracer.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
        };
        fs::create_dir(scratch.path("run")).unwrap();
        let tracers = Vec::from_iter((0..ranks).map(start));
        let printed =
            tracers.into_iter().map(|tracer| succeeded(tracer.wait_with_output().unwrap()));
        let truth = truth(&printed.collect::<String>());
        Self { report: Merged::of(scratch, "run").0, truth }
    }

    pub fn hops(&self) -> &[Value] {
        list(&self.report, "hops")
    }

    /// Every step is counted once between the right ranks, paired with its receipt and timed.
    #[track_caller]
    pub fn assert_exact(&self, context: &str) {
        assert_eq!(traffic(self.hops()), self.truth, "{context}");
        for hop in self.hops() {
            let [steps, timed, empty] =
                ["steps", "timed_steps", "empty_steps"].map(|key| hop[key].as_u64().unwrap());
            assert!(hop["basis"] == "one-way" && timed + empty == steps, "{context}: {hop}");
        }
    }

    /// A dormant plugin is woken by the first collective, which is the job's barrier.
    #[track_caller]
    pub fn assert_exact_but_for_the_barrier(&self, context: &str) {
        let seen = traffic(self.hops());
        assert!(seen.keys().all(|pair| self.truth.contains_key(pair)), "{context}: {seen:?}");
        for (pair, (steps, bytes)) in &self.truth {
            let own = seen.get(pair).copied().unwrap_or_default();
            let missing = steps.checked_sub(own.0).zip(bytes.checked_sub(own.1));
            assert!(
                missing.is_some_and(|it| it.0 <= 6 && it.1 <= 64),
                "{context}: {pair:?} has {own:?} of ({steps}, {bytes})"
            );
        }
    }

    /// The senders' traces have it all, and so have the receivers'.
    #[track_caller]
    pub fn assert_exact_at_both_ends(&self, context: &str) {
        for basis in ["sender-ack", "receiver-only"] {
            let hops = self.hops().iter().filter(|hop| hop["basis"] == basis);
            assert_eq!(traffic(hops), self.truth, "{context}, {basis}");
        }
    }

    pub fn notice(&self, kind: &str) -> Option<&str> {
        let notice = list(&self.report, "notices").iter().find(|notice| notice["kind"] == kind);
        notice?["text"].as_str()
    }
}

/// A job, mostly with the dormant tap, whose ranks have connected and wait to begin.
pub struct Waiting {
    pub group: Background,
    output: BufReader<ChildStdout>,
    /// By rank.
    pub pids: BTreeMap<u32, u32>,
}

impl Waiting {
    pub fn start(scratch: &Scratch, settings: &str, words: &str) -> Self {
        Self::start_by(scratch.program("env", settings).envs(scratch.tap_environment()), words)
    }

    /// The job's words are added to a command that runs them.
    pub fn start_by(command: &mut Command, words: &str) -> Self {
        let ranks = ranks_in(words);
        add_to(command, &format!("{words} --gate gate"));
        let mut group =
            Background(command.process_group(0).stdout(Stdio::piped()).spawn().unwrap());
        let mut output = BufReader::new(group.0.stdout.take().unwrap());
        let ready = output.by_ref().lines().map(Result::unwrap).filter_map(|line| {
            let (rank, pid) = line.strip_prefix("ready ")?.split_once(' ')?;
            Some((rank.parse().unwrap(), pid.parse().unwrap()))
        });
        let pids: BTreeMap<_, _> = ready.take(ranks).collect();
        assert_eq!(pids.len(), ranks, "the job ended before it had connected");
        Self { group, output, pids }
    }

    pub fn begin(&self, scratch: &Scratch) {
        fs::write(scratch.path("gate"), "").unwrap();
    }

    /// Lets an endless job begin, and records it for a while.
    pub fn sample(&self, scratch: &Scratch, seconds: f64) -> Value {
        self.begin(scratch);
        scratch.record(&mut scratch.tracer(&format!("-p {} -d {seconds}", self.group.pid())));
        scratch.json()
    }

    /// Lets it run to its end, and gives what it printed.
    pub fn finish(&mut self, scratch: &Scratch) -> String {
        self.begin(scratch);
        let printed = std::io::read_to_string(&mut self.output).unwrap();
        assert!(self.group.0.wait().unwrap().success());
        printed
    }
}

/// Each run is another job, and the victim changes from run to run.
pub struct Run {
    pub number: usize,
    pub words: &'static str,
    pub victim: u32,
}

/// Judges 20 runs if the test is thorough, and else `few`. Of four or more, `misses` may go wrong.
#[track_caller]
pub fn assert_verdicts(few: usize, misses: usize, judge: impl Fn(&Run) -> Result<(), String>) {
    const JOBS: [&str; 9] = [
        "all-reduce --bytes 4096",
        "all-to-all --bytes 65536",
        "all-gather --bytes 200000",
        "reduce --bytes 32768",
        "reduce-scatter --bytes 64",
        "all-reduce --tree --bytes 20000",
        "all-reduce --bytes 1000000",
        "all-to-all --bytes 512",
        "all-gather --bytes 8192",
    ];
    let count = if needs::is_thorough() { 20 } else { few };
    let runs = (0..count).map(|number| Run {
        number,
        words: JOBS[number % JOBS.len()],
        victim: (number / 2 + 1) as u32 % 2,
    });
    let wrong = runs
        .filter_map(|run| Some(format!("{} ({}): {}", run.number, run.words, judge(&run).err()?)));
    let wrong = Vec::from_iter(wrong);
    eprint!("{} of {count} right ", count - wrong.len());
    wrong.iter().for_each(|run| eprintln!("\nrun {run}"));
    assert!(wrong.len() <= if count >= 4 { misses } else { 0 });
}

/// Each finding's cause, severity, rank and culprit.
pub fn verdict(report: &Value) -> String {
    let each = list(report, "findings").iter().map(|it| {
        ["cause", "severity", "rank", "culprit"].map(|key| it[key].to_string()).join(" ")
    });
    Vec::from_iter(each).join(", ")
}

pub fn names_the_hog(report: &Value, run: &Run) -> Result<(), String> {
    let is_right = list(report, "findings").first().is_some_and(|first| {
        first["cause"] == "cpu-contention"
            && first["rank"] == run.victim
            && first["culprit"] == "hog"
    });
    is_right.then_some(()).ok_or_else(|| verdict(report))
}

/// The stand-in GPUs and the threads that wait for them need CPUs, as does whatever else runs here.
/// Contention with a task that was seen on the CPU is true. So is a slow wake-up, which a virtual
/// CPU may have. Any other warning is not.
pub fn has_no_false_warning(report: &Value) -> bool {
    list(report, "findings").iter().all(|finding| {
        let is_contention =
            finding["cause"] == "cpu-contention" || finding["cause"] == "narrow-binding";
        finding["severity"] == "info"
            || finding["cause"] == "wakeup-latency"
            || is_contention && finding["culprit"].is_string()
    })
}

fn ranks_in(words: &str) -> usize {
    let mut from_flag = words.split(' ').skip_while(|word| *word != "--ranks");
    from_flag.nth(1).map_or(2, |count| count.parse().unwrap())
}
