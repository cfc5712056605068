//! `cpu-throttling`: a cgroup's quota stops all its threads at once, so it is one finding.

use std::collections::BTreeSet;

use commprobe_report::{Cause, Interference, Throttling, Worker};
use commprobe_text::units::time;
use commprobe_trace::Pid;

use super::case::{Case, Cost, times};
use crate::owners::{Owner, RISK_OF_LIFTING, lift};
use crate::wording::{plain, ranks};
use crate::{Finding, FindingKind, Subject};

pub fn find(case: &Case) -> Vec<Finding> {
    case.evidence.throttlings.iter().filter_map(|throttling| finding(case, throttling)).collect()
}

fn throttled(worker: &Worker) -> Option<(&Worker, &Interference)> {
    Some((
        worker,
        worker.interferences.iter().find(|interference| interference.cause == Cause::Throttled)?,
    ))
}

fn finding(case: &Case, throttling: &Throttling) -> Option<Finding> {
    let workers =
        case.evidence.workers.iter().filter(|worker| throttling.tids.contains(&worker.tid));
    let workers: Vec<_> = workers.filter_map(throttled).collect();
    let (worst, interference) = workers.iter().max_by_key(|pair| pair.1.cost_ns)?;
    let span_ns = workers.iter().map(|pair| pair.0.span_ns).fold(throttling.union_ns, u64::max);
    let cost = Cost::between(interference.at_least_ns, throttling.union_ns, span_ns);
    let quota = throttling.quota.as_ref().map(|quota| {
        let [allowed, period] =
            [quota.quota_us, quota.period_us].map(|us| time(us.saturating_mul(1000)));
        format!(" of {allowed} in every {period} ({})", plain(&quota.file))
    });
    let what = format!(
        "was stopped by its cgroup's CPU quota{} {}, for up to {}.",
        quota.unwrap_or_default(),
        times(interference.count),
        time(interference.longest_ns)
    );
    let pids: BTreeSet<_> = workers.iter().map(|pair| pair.0.pid).collect();
    let mut finding = case.on_worker(FindingKind::CpuThrottling, cost.severity()?, worst, &what);
    let subject = |pid: &Pid| Subject {
        host: finding.host.clone(),
        rank: case.member(*pid).rank,
        pid: Some(*pid),
        ..Subject::default()
    };
    finding.affected = pids.iter().map(subject).collect();
    let sharing =
        Vec::from_iter(finding.affected.iter().filter_map(|one| one.rank).collect::<BTreeSet<_>>());
    finding.risk = Some(RISK_OF_LIFTING.to_owned()).filter(|_| !case.has_ended(worst.pid));
    let sharing = (sharing.len() > 1).then(|| format!("{} share that quota.", ranks(&sharing)));
    let size = throttling.quota.as_ref().map(|quota| format!(" of {:.2} CPUs", quota.cpus()));
    let gist = format!(
        "Its cgroup's CPU quota{} stopped it {}.",
        size.unwrap_or_default(),
        times(interference.count)
    );
    let finding = finding
        .in_short(sharing.iter().fold(gist, |all, more| format!("{all} {more}")))
        .say_if(sharing);
    let steps = case.steps_of(worst.pid, |step| step.cause == Cause::Throttled);
    let now = throttling.quota.as_ref().map_or_else(
        || {
            format!("lift cpu.max of the cgroup in /proc/{}/cgroup, or of one above it", worst.pid)
                .into()
        },
        lift,
    );
    let file = throttling.quota.as_ref().map(|quota| quota.file.as_str());
    let owner = Owner::of(file, &case.member(worst.pid).launch_context.launchers);
    Some(
        finding
            .priced(cost)
            .citing(steps)
            .fixed(now, owner.without_quota())
            .only_at_launch_if_ended(case),
    )
}
