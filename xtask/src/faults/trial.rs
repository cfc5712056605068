//! One run: start a job, trace it under its faults, and judge the findings.

use std::collections::BTreeMap;
use std::fs::{self, OpenOptions};
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};

use super::job::Job;
use super::plan::{Fault, Injected, Plan, Probe, Site, Workload};
use super::{injection, process};
use crate::shell::Run;

/// These causes blame a rank for what others waited for, so naming another rank blames a victim.
const BLAMING: [&str; 3] = ["late-rank", "stalled-rank", "slow-link"];
/// The scheduler's own record is of the time spent waiting for a CPU, which these causes are.
const WAITING: [&str; 4] = ["cpu-contention", "narrow-binding", "migration", "wakeup-latency"];

pub struct Rig {
    pub site: Site,
    pub commprobe: PathBuf,
    pub cpus: [usize; 2],
    pub tap_environment: Vec<(String, String)>,
    outcomes: PathBuf,
    scratch: PathBuf,
}

#[derive(Debug, Deserialize)]
struct Finding {
    cause: String,
    severity: String,
    rank: Option<usize>,
    tid: Option<u32>,
    culprit: Option<String>,
    cost_ns: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Outcome {
    pub seed: u64,
    pub site: Site,
    pub probe: Probe,
    pub workload: Workload,
    pub faults: Vec<Fault>,
    pub is_right: bool,
    /// The cause of the finding that was judged.
    pub found: Option<String>,
}

impl Rig {
    pub fn new(site: Site, commprobe: PathBuf, outcomes: PathBuf) -> Result<Self> {
        let cpus =
            *process::allowed_cpus()?.first_chunk().context("the fault suite needs two CPUs")?;
        if site == Site::Lab {
            ensure!(
                fs::read_to_string("/proc/sys/kernel/hostname")? == "lab\n",
                "these faults change the system, so they run only in the lab"
            );
            injection::prepare_lab()?;
        }
        let scratch = std::env::temp_dir().join(format!("commprobe-faults-{}", std::process::id()));
        fs::create_dir(&scratch)?;
        let exports = Command::new(&commprobe).arg("env").arg("--dir").arg(&scratch).text()?;
        let variable = |line: &str| {
            let (name, value) = line.strip_prefix("export ")?.split_once('=')?;
            Some((name.to_owned(), shell_words::split(value).ok()?.concat()))
        };
        let tap_environment = exports.lines().filter_map(variable).collect();
        Ok(Self { site, commprobe, cpus, tap_environment, outcomes, scratch })
    }

    fn length(&self) -> Duration {
        Duration::from_millis(if self.site == Site::Lab { 2000 } else { 1200 })
    }

    pub fn run(&self, plan: &Plan) -> Result<()> {
        let trace = self.scratch.join("trace");
        plan.injected.iter().try_for_each(Injected::prepare)?;
        let waited_ns = self.record(plan, &Job::start(self, plan)?, &trace)?;
        plan.injected.iter().try_for_each(Injected::tidy)?;

        #[derive(Deserialize)]
        struct Report {
            findings: Vec<Finding>,
        }
        let report: Report =
            serde_json::from_str(&fs::read_to_string(self.scratch.join("report"))?)?;
        let (is_right, found) = judge(self.site, plan, &report.findings, &waited_ns);
        self.check_screen(&trace, &report.findings)?;
        let faults: Vec<_> = plan.injected.iter().map(|injected| injected.fault).collect();
        let Plan { seed, probe, workload, .. } = *plan;
        println!(
            "{} seed {seed}, {probe:?}, {workload:?}, {faults:?}",
            if is_right { "ok    " } else { "MISSED" }
        );
        if !is_right {
            let kept = self.outcomes.with_file_name(
                format!("missed-{:?}-{probe:?}-{seed}.trace", self.site).to_lowercase(),
            );
            let victims: Vec<_> = plan.injected.iter().map(|injected| injected.victim).collect();
            println!("       on ranks {victims:?}; the trace is {}", kept.display());
            fs::copy(&trace, kept)?;
        }
        let outcome = Outcome {
            seed,
            site: self.site,
            probe,
            workload,
            faults,
            is_right,
            found: found.map(|found| found.cause.clone()),
        };
        Ok(writeln!(
            OpenOptions::new().append(true).open(&self.outcomes)?,
            "{}",
            serde_json::to_string(&outcome)?
        )?)
    }

    /// The default report fits one screen, and begins with the rank and the cause of the gravest finding.
    fn check_screen(&self, trace: &std::path::Path, findings: &[Finding]) -> Result<()> {
        let text = Command::new(&self.commprobe).arg("report").arg(trace).text()?;
        let fits =
            text.lines().count() <= 30 && text.lines().all(|line| line.chars().count() <= 100);
        let opening = Vec::from_iter(text.lines().take(3)).join(" ");
        let mut by_severity = ["critical", "warning", "info"].into_iter();
        let gravest = by_severity.find_map(|level| findings.iter().find(|it| it.severity == level));
        let is_named = gravest.is_none_or(|it| {
            opening.contains(&it.cause)
                && it.rank.is_none_or(|rank| opening.starts_with(&format!("Rank {rank} ")))
        });
        ensure!(fits && is_named, "this report does not read at a glance:\n{text}");
        Ok(())
    }

    /// Gives how long each proxy waited for a CPU meanwhile, by the scheduler's own count.
    fn record(
        &self,
        plan: &Plan,
        job: &Job,
        trace: &std::path::Path,
    ) -> Result<BTreeMap<u32, u64>> {
        let mut tracer = Command::new(&self.commprobe);
        tracer
            .args([
                "trace",
                "collective",
                "--json",
                "--force",
                "-d",
                &self.length().as_secs_f64().to_string(),
                "-o",
            ])
            .arg(trace);
        tracer.args((plan.probe == Probe::Attach).then_some("--probe=uprobe"));
        tracer.args(job.ranks.iter().map(|rank| format!("-p{}", rank.pid)));
        let mut tracer = process::Group::start(
            tracer.stdout(fs::File::create(self.scratch.join("report"))?).stderr(Stdio::piped()),
        )?;
        let mut messages = BufReader::new(tracer.0.stderr.take().context("no messages")?);
        let mut line = String::new();
        messages.read_line(&mut line)?;
        ensure!(line.contains("recording"), "commprobe said: {line}");

        let waited = || {
            job.ranks
                .iter()
                .map(|rank| (rank.proxy, waited_ns(rank.proxy).unwrap_or(0)))
                .collect::<BTreeMap<_, _>>()
        };
        let (before, is_over) = (waited(), &AtomicBool::new(false));
        thread::scope(|scope| {
            let inflict = |injected: &Injected| {
                thread::sleep(self.length().mul_f64(injected.onset));
                injected.inflict(self, job, is_over)
            };
            let injectors: Vec<_> = plan
                .injected
                .iter()
                .map(|injected| scope.spawn(move || inflict(injected)))
                .collect();
            thread::sleep(self.length());
            let after = waited();
            let status = tracer.0.wait();
            is_over.store(true, Ordering::Relaxed);
            injectors.into_iter().try_for_each(|injector| {
                injector.join().map_err(|_| anyhow!("an injector panicked"))?
            })?;
            ensure!(status?.success(), "commprobe failed: {}", std::io::read_to_string(messages)?);
            Ok(after.into_iter().map(|(tid, ns)| (tid, ns.saturating_sub(before[&tid]))).collect())
        })
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.scratch);
    }
}

fn waited_ns(tid: u32) -> Option<u64> {
    fs::read_to_string(format!("/proc/{tid}/schedstat")).ok()?.split(' ').nth(1)?.parse().ok()
}

fn judge<'a>(
    site: Site,
    plan: &Plan,
    findings: &'a [Finding],
    waited_ns: &BTreeMap<u32, u64>,
) -> (bool, Option<&'a Finding>) {
    let is_on_victim = |injected: &Injected, finding: &Finding| {
        injected.fault.is_on_all() || finding.rank == Some(injected.victim)
    };
    let names = |injected: &Injected, finding: &Finding| {
        let has_culprit =
            injected.culprit().is_none_or(|name| finding.culprit.as_deref() == Some(name));
        finding.cause == injected.fault.cause() && is_on_victim(injected, finding) && has_culprit
    };
    match (&plan.injected[..], site) {
        ([], _) => {
            let is_borne_out = |finding: &Finding| {
                let waited_ns = finding.tid.and_then(|tid| waited_ns.get(&tid)).copied();
                WAITING.contains(&finding.cause.as_str())
                    && waited_ns >= finding.cost_ns.map(|ns| ns / 10 * 9)
            };
            let false_alarm = findings
                .iter()
                .find(|finding| finding.severity != "info" && !is_borne_out(finding));
            (false_alarm.is_none(), false_alarm)
        }
        ([injected], Site::Native) => {
            (findings.first().is_some_and(|first| names(injected, first)), findings.first())
        }
        ([injected], Site::Lab) => {
            let blames = |finding: &&Finding| {
                BLAMING.contains(&finding.cause.as_str())
                    && finding.rank.is_some()
                    && finding.rank != Some(injected.victim)
            };
            let (right, wrong) = (
                findings.iter().find(|finding| names(injected, finding)),
                findings.iter().find(blames),
            );
            (right.is_some() && wrong.is_none(), wrong.or(right))
        }
        (both, _) => (
            both.iter()
                .all(|injected| findings.iter().take(3).any(|finding| names(injected, finding))),
            None,
        ),
    }
}
