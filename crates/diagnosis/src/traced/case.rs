//! One trace under diagnosis, and the words that all its findings share.

use commprobe_report::{End, Evidence, Member, Report, Role, SlowStep, StepEntry, Thread, Worker};
use commprobe_text::units::{percent, time};
use commprobe_trace::{Backend, PathKind, Pid, Tid};

use crate::finding::{CostBasis, Price, StepReference};
use crate::wording::plain;
use crate::{Action, Finding, FindingKind, Fix, FixStep, Severity, When};

/// Shares of a thread's time.
pub const LISTED_SHARE: f64 = 0.02;
pub const WARNING_SHARE: f64 = 0.05;
const CRITICAL_SHARE: f64 = 0.25;
/// Starting a process takes this much, and says nothing about a job.
const SMALLEST_COST_NS: u64 = 5_000_000;
const STEPS_CITED: usize = 3;

pub struct Case<'a> {
    pub report: &'a Report,
    /// The reports of all the job's traces, this one's among them.
    pub job: &'a [Report],
    pub evidence: &'a Evidence,
    pub sees_scheduler: bool,
    nobody: Member,
}

/// What something cost, out of the time in which it could have.
#[derive(Clone, Copy)]
pub struct Cost {
    pub ns: u64,
    pub at_least_ns: Option<u64>,
    pub basis: CostBasis,
    pub of_ns: u64,
}

impl Cost {
    /// It is measured where the pipeline stood empty for most of it.
    pub fn between(at_least_ns: u64, ns: u64, of_ns: u64) -> Self {
        let basis =
            if at_least_ns >= ns / 5 * 4 { CostBasis::Measured } else { CostBasis::UpperBound };
        Self { ns, at_least_ns: Some(at_least_ns.min(ns)).filter(|ns| *ns > 0), basis, of_ns }
    }

    pub fn estimate(ns: u64, of_ns: u64) -> Self {
        Self { ns: ns.min(of_ns), at_least_ns: None, basis: CostBasis::Estimate, of_ns }
    }

    pub fn share(self) -> f64 {
        self.ns as f64 / self.of_ns.max(1) as f64
    }

    /// Absent if it is too small to list.
    pub fn severity(self) -> Option<Severity> {
        let levels = [
            (CRITICAL_SHARE, Severity::Critical),
            (WARNING_SHARE, Severity::Warning),
            (LISTED_SHARE, Severity::Info),
        ];
        levels
            .iter()
            .find(|level| self.share() >= level.0 && self.ns >= SMALLEST_COST_NS)
            .map(|level| level.1)
    }

    fn sentence(self) -> String {
        let (how, floor) = match (self.basis, self.at_least_ns) {
            (CostBasis::Measured, _) => ("", String::new()),
            (CostBasis::UpperBound, Some(ns)) => ("up to ", format!(", and at least {}", time(ns))),
            (CostBasis::UpperBound, None) => ("up to ", String::new()),
            (CostBasis::Estimate, _) => ("an estimated ", String::new()),
        };
        format!(
            "Cost {how}{} of {} ({}){floor}.",
            time(self.ns),
            time(self.of_ns),
            percent(self.ns, self.of_ns)
        )
    }
}

/// A moment, as the table of slowest steps shows it.
pub fn moment(ns: u64) -> String {
    format!("{:.6} s", ns as f64 / 1e9)
}

pub fn times(count: u64) -> String {
    if count == 1 {
        "once".to_owned()
    } else {
        format!("{} times", commprobe_text::units::count(count))
    }
}

pub fn role_name(role: Role) -> &'static str {
    match role {
        Role::Proxy => "proxy",
        Role::Compute => "compute thread",
        Role::Other => "thread",
    }
}

/// The subject of a plain sentence about a rank's thread.
pub fn its(worker: &Worker) -> &'static str {
    match worker.role {
        Role::Proxy => "Its network thread",
        Role::Compute => "Its compute thread",
        Role::Other if worker.tid == worker.pid.main_thread() => "Its main thread",
        Role::Other => "One of its threads",
    }
}

pub fn step_name(step: &StepEntry) -> String {
    let [from, to] = [&step.from, &step.to].map(|end| plain(end.as_deref().unwrap_or("?")));
    format!(
        "{from} → {to}{}",
        step.start_ns.map(|ns| format!(" at {}", moment(ns))).unwrap_or_default()
    )
}

impl Finding {
    pub(super) fn say(mut self, sentence: impl AsRef<str>) -> Self {
        self.evidence.extend([" ", sentence.as_ref()]);
        self
    }

    /// For a sentence that belongs in the gist too.
    pub(super) fn stress(mut self, sentence: impl AsRef<str>) -> Self {
        self.gist.extend([" ", sentence.as_ref()]);
        self.say(sentence)
    }

    pub(super) fn say_if(self, sentence: Option<String>) -> Self {
        sentence.into_iter().fold(self, Self::say)
    }

    pub(super) fn priced(mut self, cost: Cost) -> Self {
        self.cost_ns = Some(cost.ns);
        let price = self.price.get_or_insert_default();
        (price.cost_basis, price.cost_at_least_ns) = (Some(cost.basis), cost.at_least_ns);
        price.cost_share = Some((cost.share().min(1.0) * 1e4).round() / 1e4);
        self.say(cost.sentence())
    }

    pub(super) fn in_short(self, gist: impl Into<String>) -> Self {
        Self { gist: gist.into(), ..self }
    }

    /// For a fix that acts on the process itself.
    pub(super) fn only_at_launch_if_ended(mut self, case: &Case) -> Self {
        if self.pid.is_some_and(|pid| case.has_ended(pid)) {
            self.fix.0.retain(|step| step.when != When::Now);
        }
        self
    }

    pub(super) fn fixed(mut self, now: impl Into<Action>, at_launch: impl Into<Action>) -> Self {
        let steps = [(When::Now, now.into()), (When::AtLaunch, at_launch.into())];
        self.fix = Fix(steps.map(|(when, action)| FixStep { when, action }).into());
        self
    }

    pub(super) fn citing<'a>(mut self, steps: impl Iterator<Item = &'a StepEntry>) -> Self {
        let end = |step: &StepEntry| {
            step.start_ns.zip(step.alpha_ns).map(|(at, ns)| at.saturating_add(ns))
        };
        let overlap = |one: &StepEntry, other: &StepEntry| {
            one.start_ns < end(other) && other.start_ns < end(one)
        };
        // Steps that one stall held up together tell the same story.
        let steps = steps.fold(Vec::new(), |mut kept: Vec<&StepEntry>, step| {
            if kept.len() < STEPS_CITED && !kept.iter().any(|other| overlap(step, other)) {
                kept.push(step);
            }
            kept
        });
        let cited = |step: &&StepEntry| StepReference {
            hop: step.hop.clone(),
            start_ns: step.start_ns,
            alpha_ns: step.alpha_ns,
        };
        self.price.get_or_insert_default().steps = steps.iter().map(cited).collect();
        let shown = |step: &&StepEntry| {
            format!("{} (α {})", step_name(step), time(step.alpha_ns.unwrap_or(0)))
        };
        let shown: Vec<_> = steps.iter().map(shown).collect();
        self.say_if((!shown.is_empty()).then(|| format!("Steps: {}.", shown.join(", "))))
    }
}

impl<'a> Case<'a> {
    pub fn new(report: &'a Report) -> Self {
        Self {
            report,
            job: std::slice::from_ref(report),
            evidence: &report.evidence,
            sees_scheduler: report.capture.sees_scheduler(),
            nobody: Member::default(),
        }
    }

    pub fn among(job: &'a [Report], trace: usize) -> Self {
        Self { job, ..Self::new(&job[trace]) }
    }

    pub fn duration(&self) -> u64 {
        self.report.capture.duration_ns
    }

    /// Of NCCL's collectives. The others are beyond the budget, or replays of an older graph.
    pub fn timed_share(&self) -> f64 {
        let calls = self.report.calls.iter();
        let calls = calls.filter(|it| it.backend == Backend::Nccl && it.function.synchronises());
        let (count, timed) =
            calls.fold((0.0, 0.0), |sum, it| (sum.0 + it.count as f64, sum.1 + it.timed as f64));
        if count > 0.0 { timed / count } else { 1.0 }
    }

    pub fn member(&self, pid: Pid) -> &Member {
        self.evidence.members.get(&pid).unwrap_or(&self.nobody)
    }

    /// Without the scheduler no exit is seen, but a process that lives has its threads' states noted.
    pub fn has_ended(&self, pid: Pid) -> bool {
        let member = self.member(pid);
        let is_missing = !self.report.capture.truncated && member.thread_states.is_empty();
        member.ending.is_some() || !self.sees_scheduler && is_missing
    }

    pub fn uses(&self, backend: Backend) -> bool {
        let Report { calls, collectives, hops, .. } = self.report;
        let has_plugin =
            !collectives.is_empty() || hops.iter().any(|hop| hop.path == PathKind::NcclNet);
        calls.iter().any(|totals| totals.backend == backend)
            || backend == Backend::Nccl && has_plugin
    }

    pub fn thread(&self, tid: Tid) -> Option<&Thread> {
        self.report.threads.iter().find(|thread| thread.tid == tid)
    }

    /// Its proxies first.
    pub fn workers_of(&self, pid: Pid) -> Vec<&Worker> {
        let mut own: Vec<_> =
            self.evidence.workers.iter().filter(|worker| worker.pid == pid).collect();
        own.sort_by_key(|worker| (worker.role != Role::Proxy, std::cmp::Reverse(worker.on_cpu_ns)));
        own
    }

    /// Such as "rank 2", or "python (pid 41)".
    pub fn process_name(&self, pid: Pid) -> String {
        let member = self.member(pid);
        member.rank.map_or_else(
            || format!("{} (pid {pid})", plain(&member.name)),
            |rank| format!("rank {rank}"),
        )
    }

    /// Such as "rank 2's proxy (node07, tid 4171)".
    pub fn worker_name(&self, worker: &Worker) -> String {
        let member = self.member(worker.pid);
        let owner = worker.rank.map_or_else(|| plain(&member.name), |rank| format!("rank {rank}"));
        let own_name =
            worker.name.as_ref().filter(|name| worker.role == Role::Other && **name != member.name);
        let own_name = own_name.map(|name| format!(" {}", plain(name))).unwrap_or_default();
        format!(
            "{owner}'s {}{own_name} ({}, tid {})",
            role_name(worker.role),
            plain(&self.report.capture.host),
            worker.tid
        )
    }

    pub fn end_name(&self, end: &End) -> String {
        let number = end.queue_pairs.first().map(|number| format!("queue pair {number}"));
        let details = [end.device.as_deref().map(plain), end.address.as_deref().map(plain), number];
        let who = match (end.pid, &end.host, end.rank) {
            (None, ..) => "a peer that was not traced".to_owned(),
            (Some(_), None, Some(rank)) => format!("rank {rank}"),
            (Some(pid), None, None) => self.process_name(pid),
            (_, Some(host), Some(rank)) => format!("rank {rank} on {}", plain(host)),
            (Some(pid), Some(host), None) => format!("pid {pid} on {}", plain(host)),
        };
        format!("{who} ({})", details.into_iter().flatten().collect::<Vec<_>>().join(", "))
    }

    /// A finding on this host, and on a process if there is one to name.
    pub fn finding(
        &self,
        cause: FindingKind,
        severity: Severity,
        pid: Option<Pid>,
        evidence: String,
    ) -> Finding {
        Finding {
            host: Some(self.report.capture.host.clone()),
            rank: pid.and_then(|pid| self.member(pid).rank),
            pid,
            tid: pid.and_then(|pid| Some(self.workers_of(pid).first()?.tid)),
            price: Some(Price::default()),
            ..Finding::new(cause, severity, evidence)
        }
    }

    pub fn on_worker(
        &self,
        cause: FindingKind,
        severity: Severity,
        worker: &Worker,
        what: &str,
    ) -> Finding {
        let evidence = format!("{} {what}", self.worker_name(worker));
        Finding {
            tid: Some(worker.tid),
            rank: worker.rank,
            ..self.finding(cause, severity, Some(worker.pid), evidence)
        }
    }

    /// The slowest steps with this process at one end.
    pub fn steps_of(
        &self,
        pid: Pid,
        is_wanted: impl Fn(&SlowStep) -> bool,
    ) -> impl Iterator<Item = &StepEntry> {
        let own = self
            .evidence
            .slow_steps
            .iter()
            .filter(move |step| step.pids.contains(&Some(pid)) && is_wanted(step));
        own.map(|step| &step.entry)
    }
}
