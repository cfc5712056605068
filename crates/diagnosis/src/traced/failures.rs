//! Completions and registrations that failed, and errors on PCIe.

use commprobe_report::{DeviceEventKind, DeviceEvents, Failure, PcieSeverity};
use commprobe_text::names::status_name;
use commprobe_text::units::counted;
use commprobe_trace::Pid;

use super::case::{Case, Cost, moment, times};
use super::launch;
use crate::completion::{FLUSHED, meaning};
use crate::configuration::memlock;
use crate::wording::{listed, plain, word};
use crate::{Action, Finding, FindingKind, Severity};

const MAX_LISTED: usize = 8;

pub fn find(case: &Case) -> Vec<Finding> {
    let failures = &case.evidence.failures;
    let mut causes: Vec<_> =
        failures.iter().filter(|failure| failure.status != Some(FLUSHED)).collect();
    if causes.is_empty() {
        causes.extend(failures.first());
    }
    let pcie = case
        .report
        .placement
        .device_events
        .iter()
        .filter(|events| events.kind == DeviceEventKind::PcieError);
    let completions = causes.into_iter().take(MAX_LISTED).map(|failure| completion(case, failure));
    let limits = case.evidence.members.keys().filter_map(|pid| memlock(case, *pid));
    completions
        .chain(limits)
        .chain(pcie.take(MAX_LISTED).map(|events| pcie_errors(case, events)))
        .collect()
}

fn memlock(case: &Case, pid: Pid) -> Option<Finding> {
    let limit = case
        .member(pid)
        .launch_context
        .memlock_bytes
        .filter(|limit| *limit < memlock::AMPLE_BYTES)?;
    let threads = case.report.threads.iter().filter(|thread| thread.pid == Some(pid));
    let failed = threads
        .filter_map(|thread| Some(thread.activity.registrations?.failed))
        .fold(0, u64::saturating_add);
    let what = format!(
        "had {}, and may lock only {} KiB of memory.",
        counted(failed, "failed registration"),
        limit / 1024
    );
    let evidence = format!("{} {what}", case.process_name(pid));
    let finding = case.finding(FindingKind::MemlockLimit, Severity::Warning, Some(pid), evidence);
    let now = Action::run(format!("sudo prlimit --memlock=unlimited --pid {pid}"));
    (failed > 0).then(|| {
        finding
            .in_short(format!("It {what}"))
            .fixed(now, launch::without_memlock_limit(&case.member(pid).launch_context))
            .only_at_launch_if_ended(case)
    })
}

fn completion(case: &Case, failure: &Failure) -> Finding {
    let Failure { status, count, at, tid, ref near, ref far } = *failure;
    let [own, other] = [near, far].map(|end| case.end_name(end));
    let (evidence, at_launch) = match status {
        Some(status) => {
            let (name, (meaning, at_launch)) = (status_name(status), meaning(status));
            let (failed, at) = (counted(count, "failed completion"), moment(at));
            let text = format!(
                "{own} had {failed} on its connection to {other}. The first, at {at}, has {name}: {meaning}."
            );
            (text, at_launch)
        }
        None => {
            let text = format!(
                "{own}'s connection to {other} had failed by {}: the kernel has its queue pair in the error state. \
                 No uprobe was on as the completion came, so its status is unknown.",
                moment(at)
            );
            (
                text,
                "start the job after `eval \"$(commprobe env)\"`, so that a trace has the status",
            )
        }
    };
    let severity = if status == Some(FLUSHED) { Severity::Info } else { Severity::Critical };
    let mut finding = Finding {
        tid,
        device: near.device.clone(),
        ..case.finding(FindingKind::CompletionError, severity, near.pid, evidence)
    };
    if status != Some(FLUSHED) {
        finding =
            finding.priced(Cost::between(0, case.duration().saturating_sub(at), case.duration()));
    }
    finding.fixed("the connection cannot recover, so restart the job. First run `commprobe doctor` and `sudo dmesg` on both hosts", at_launch)
}

fn pcie_errors(case: &Case, events: &DeviceEvents) -> Finding {
    let mut used = case
        .report
        .placement
        .processes
        .iter()
        .flat_map(|process| process.nics.iter().chain(&process.gpu));
    let is_used = used.any(|device| events.affects.contains(&device.name));
    let kind = events.severity.map_or("unclassified".to_owned(), |known| known.to_string());
    let severity = match (is_used, events.severity == Some(PcieSeverity::Corrected)) {
        (true, false) => Severity::Critical,
        (true, true) | (false, false) => Severity::Warning,
        (false, true) => Severity::Info,
    };
    let leads_to = if events.affects.is_empty() {
        String::new()
    } else {
        format!(" ({})", listed(&events.affects))
    };
    let evidence = format!(
        "{}{leads_to} reported a {kind} PCIe error {}, first at {}: {}. {}",
        plain(&events.device),
        times(events.count),
        moment(events.first_ns),
        plain(&events.detail),
        if is_used {
            "The job's traffic crosses that link."
        } else {
            "The job was not seen to use it."
        },
    );
    let finding = Finding {
        device: Some(events.device.clone()),
        ..case.finding(FindingKind::PcieErrors, severity, None, evidence)
    };
    finding.fixed(
        Action::run(format!("sudo lspci -vvs {}", word(&events.device)))
            .introduced_by("check the link: "),
        "leave this host out until the card or its riser has been reseated or replaced",
    )
}
