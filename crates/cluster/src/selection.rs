//! Chooses the traces of one job, and says why each other is left out.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use commprobe_report::{LeftOut, NoticeKind};

use super::connections::{self, shares_clock, wall_distance};
use super::traffic::Traced;

/// The result is in the order of the ranks, and then of the hosts' names.
pub fn one_job(mut traces: Vec<Traced>, left_out: &mut Vec<LeftOut>) -> Vec<Traced> {
    // Of two that overlap, the one that saw more stays.
    traces.sort_by_cached_key(|trace| {
        Reverse((trace.report.steps(), trace.report.capture.duration_ns))
    });
    let mut kept: Vec<Traced> = Vec::new();
    for trace in traces {
        match kept.iter().find(|other| repeats(other, &trace)) {
            Some(other) => {
                let reason =
                    format!("it has the same processes at the same time as {}", other.file);
                left_out.push(LeftOut { file: trace.file, kind: NoticeKind::Duplicate, reason });
            }
            None => kept.push(trace),
        }
    }
    let mut reasons = strangers(&kept).into_iter();
    kept.retain(|trace| {
        let reason = reasons.next().flatten();
        let entry =
            |reason| LeftOut { file: trace.file.clone(), kind: NoticeKind::OtherJob, reason };
        reason.map(|reason| left_out.push(entry(reason))).is_none()
    });
    kept.sort_by_cached_key(|trace| {
        (trace.ranks().into_keys().next().unwrap_or(u32::MAX), trace.host().to_owned(), trace.start)
    });
    kept
}

fn shares_process(one: &Traced, other: &Traced) -> bool {
    let [own, others] = [one, other].map(|trace| &trace.report.evidence.members);
    shares_clock(one, other) && own.keys().any(|pid| others.contains_key(pid))
}

fn repeats(one: &Traced, other: &Traced) -> bool {
    let overlaps = one.start <= other.end() && other.start <= one.end();
    overlaps && (shares_process(one, other) || shares_clock(one, other) && one.start == other.start)
}

fn slurm_jobs(trace: &Traced) -> BTreeSet<u32> {
    let members = trace.report.evidence.members.values();
    members.filter_map(|member| member.slurm_job).collect()
}

/// What the traces that are taken so far have in them.
#[derive(Default)]
struct Job<'a> {
    traces: Vec<&'a Traced>,
    ranks: BTreeMap<u32, &'a Traced>,
    slurm_jobs: BTreeSet<u32>,
}

impl<'a> Job<'a> {
    fn objection(&self, trace: &Traced) -> Option<String> {
        let jobs = slurm_jobs(trace);
        if let Some((own, wanted)) = jobs.first().zip(self.slurm_jobs.first())
            && jobs.is_disjoint(&self.slurm_jobs)
        {
            return Some(format!("it is of Slurm job {own}, and the others of job {wanted}"));
        }
        if let Some(other) = self.traces.iter().find(|other| shares_process(other, trace)) {
            return Some(format!("it has the processes of {} at another time", other.file));
        }
        let (rank, other) =
            trace.ranks().into_keys().find_map(|rank| Some((rank, self.ranks.get(&rank)?)))?;
        Some(format!("it is of another job or run than {}, which also has rank {rank}", other.file))
    }

    fn take(&mut self, trace: &'a Traced) {
        self.traces.push(trace);
        self.ranks.extend(trace.ranks().into_keys().map(|rank| (rank, trace)));
        self.slurm_jobs.extend(slurm_jobs(trace));
    }
}

/// Traces that connections join are of one job. The largest such group is taken, or of equals the
/// latest, and then each that nothing sets apart from it.
fn strangers(traces: &[Traced]) -> Vec<Option<String>> {
    let edges = connections::peers(traces).into_iter().map(|(own, other)| (own.0, other.0));
    let mut groups: BTreeMap<_, Vec<usize>> = BTreeMap::new();
    for (at, group) in connections::groups(traces.len(), edges).into_iter().enumerate() {
        groups.entry(group).or_default().push(at);
    }
    let mut groups = Vec::from_iter(groups.into_values());
    let weight = |group: &&Vec<usize>| {
        let members = group.iter().map(|at| traces[*at].report.evidence.members.len());
        (group.len(), members.sum::<usize>(), traces[group[0]].report.capture.started_unix_ns)
    };
    let Some(first) = groups.iter().max_by_key(weight).map(|group| group[0]) else { return vec![] };
    groups
        .sort_by_key(|group| (group[0] != first, wall_distance(&traces[group[0]], &traces[first])));
    let (mut job, mut reasons) = (Job::default(), vec![None; traces.len()]);
    for group in groups {
        let mut own: Vec<_> = group.iter().map(|at| job.objection(&traces[*at])).collect();
        match own.iter().position(Option::is_some) {
            Some(at) => {
                let by_company = format!("it is of the same job as {}", traces[group[at]].file);
                own.iter_mut().for_each(|reason| _ = reason.get_or_insert(by_company.clone()));
                group.iter().zip(own).for_each(|(at, reason)| reasons[*at] = reason);
            }
            None => group.iter().for_each(|at| job.take(&traces[*at])),
        }
    }
    reasons
}
