//! `narrow-binding`, `empty-affinity` and `proxy-cpuset-syntax`: the CPUs that proxies get.

use std::collections::{BTreeMap, BTreeSet};

use commprobe_topology::Topology;
use commprobe_topology::cpu_list::CpuSet;
use commprobe_topology::nccl::Settings;
use commprobe_topology::rank::Rank;

use super::limits::beyond_its_cpuset;
use super::symptom::Symptom;
use super::{Checkup, Machine};
use crate::wording::{cpus as shown, plain};
use crate::{Action, FindingKind, Severity, Subject, When};

/// A rank's main thread and its proxy both spin, so with this many nothing is left for the rest.
const TOO_FEW_CPUS: usize = 2;
const CAUSES: [FindingKind; 3] =
    [FindingKind::NarrowBinding, FindingKind::EmptyAffinity, FindingKind::ProxyCpusetSyntax];
const UNBIND: &str = "`srun --cpu-bind=none` or `mpirun --bind-to none`";

/// The CPUs of one rank's proxy.
pub struct Binding {
    pub subject: Subject,
    /// Tells ranks apart. The runs in one log use the same GPU in turn.
    pub owner: String,
    pub cpus: CpuSet,
    /// `NCCL_PROXY_CPUSET` chose them, for the proxy alone.
    pub is_dedicated: bool,
    /// More CPUs that the running process could be given.
    pub wider: Option<CpuSet>,
    /// Who can give it more, where its cpuset has none.
    pub held_by: Option<String>,
}

pub fn moving(symptom: Symptom, cpus: &CpuSet) -> Symptom {
    let Some(pid) = symptom.subject.pid else { return symptom };
    symptom
        .operand(format!("taskset -acp {cpus} {pid};"))
        .fix_for_all(When::Now, |all| Action::run(all))
        .risk("It may take CPUs that were meant for another rank or job.")
}

/// Judges the bindings of one host.
pub fn check_width(checkup: &mut Checkup, bindings: &[Binding]) {
    let mut owners: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
    for one in bindings {
        owners.entry((one.is_dedicated, &one.cpus)).or_default().insert(&one.owner);
    }
    let sharers = |&(is_dedicated, cpus): &(bool, &CpuSet)| {
        let inside =
            owners.iter().filter(|(key, _)| key.0 == is_dedicated && key.1.is_subset(cpus));
        inside.flat_map(|entry| entry.1).collect::<BTreeSet<_>>().len()
    };
    let sharers: BTreeMap<_, _> = owners.keys().map(|key| (*key, sharers(key))).collect();
    for one in bindings {
        let (cpus, ranks) = (one.cpus.len(), sharers[&(one.is_dedicated, &one.cpus)]);
        let have =
            if ranks == 1 { "a rank has".to_owned() } else { format!("{ranks} ranks share") };
        let have = format!("{have} {cpus} CPU{}", if cpus == 1 { "" } else { "s" });
        let symptom = |evidence| {
            Symptom::new(
                FindingKind::NarrowBinding,
                Severity::Warning,
                one.subject.clone(),
                evidence,
            )
            .detail(shown(&one.cpus))
        };
        if one.is_dedicated && cpus < ranks {
            let evidence =
                format!("under NCCL_PROXY_CPUSET {have}, so their spinning proxies take turns.");
            checkup.raise(
                symptom(evidence).fix(When::AtLaunch, "give each rank its own `NCCL_PROXY_CPUSET`"),
            );
        } else if !one.is_dedicated && cpus <= TOO_FEW_CPUS * ranks {
            let evidence = format!(
                "{have}. A rank's main thread and its proxy both spin, so any other thread takes \
                 the CPU from one of them."
            );
            if let Some(holder) = &one.held_by {
                checkup.raise(symptom(evidence).fix(When::Repair, holder.as_str()));
                continue;
            }
            let symptom = one.wider.iter().fold(symptom(evidence), moving);
            let launch = format!(
                "ask for 4 or more CPUs a rank on its GPU's NUMA node (`srun --cpus-per-task`), or \
                 leave the binding to NCCL with {UNBIND}"
            );
            checkup.raise(symptom.fix(When::AtLaunch, launch));
        }
    }
}

pub fn empty_affinity(subject: Subject, evidence: &str, near: Option<&CpuSet>) -> Symptom {
    let symptom = Symptom::new(FindingKind::EmptyAffinity, Severity::Warning, subject, evidence);
    let launch = format!(
        "`NCCL_IGNORE_CPU_AFFINITY=1`, or {UNBIND}. The job's cpuset must hold CPUs of each GPU's \
         node (`srun --gres-flags=enforce-binding`)"
    );
    near.into_iter().fold(symptom, moving).fix(When::AtLaunch, launch)
}

pub const ALL_FAR: &str = "the launcher left none of the CPUs near the GPU, so NCCL sets no \
    affinity and the proxy stays on another NUMA node.";

/// NCCL reads a C number from the start of each entry, and says nothing about the rest.
pub fn check_cpuset(
    checkup: &mut Checkup,
    subject: Subject,
    settings: &Settings,
    host: Option<&CpuSet>,
) {
    let (Some(value), read) = (settings.get("NCCL_PROXY_CPUSET"), settings.proxy_cpuset()) else {
        return;
    };
    let (meant, read) = (CpuSet::from_list(value), read.unwrap_or_default());
    let is_hexadecimal = |entry: &str| {
        entry
            .trim()
            .strip_prefix("0x")
            .is_some_and(|digits| u16::from_str_radix(digits, 16).is_ok())
    };
    let (evidence, fix) = if meant.as_ref() != Some(&read) && !value.split(',').all(is_hexadecimal)
    {
        let list = meant.map(|cpus| cpus.iter().map(|cpu| cpu.to_string()).collect::<Vec<_>>());
        let evidence =
            "NCCL_PROXY_CPUSET takes no ranges or masks, and a leading zero means octal.";
        (evidence, list.map(|list| format!("NCCL_PROXY_CPUSET={}", list.join(","))))
    } else if host.is_some_and(|all| !read.is_subset(all)) {
        ("NCCL_PROXY_CPUSET names a CPU that the host does not have.", None)
    } else {
        return;
    };
    let read = if read.is_empty() { "no CPU".to_owned() } else { shown(&read) };
    let detail = format!("NCCL reads \"{}\" as {read}", plain(value));
    let symptom = match (subject.pid, &subject.device) {
        (None, None) => Symptom::new(
            FindingKind::ProxyCpusetSyntax,
            Severity::Warning,
            subject,
            format!("{evidence} {detail}."),
        ),
        _ => Symptom::new(FindingKind::ProxyCpusetSyntax, Severity::Warning, subject, evidence)
            .detail(detail),
    };
    checkup.raise(match fix {
        Some(setting) => symptom
            .operand(format!("`{setting}`"))
            .fix_for_all(When::AtLaunch, |all| format!("list each CPU: {all}")),
        None => symptom
            .fix(When::AtLaunch, "list each CPU by its number, as in `NCCL_PROXY_CPUSET=20,21`"),
    });
}

fn all_cpus(topology: &Topology) -> Option<CpuSet> {
    let sets = topology.nodes.iter().filter_map(|node| node.cpus.as_ref()).chain(&topology.cores);
    Some(sets.flat_map(CpuSet::iter).collect::<CpuSet>()).filter(|cpus| !cpus.is_empty())
}

pub fn check_ranks(checkup: &mut Checkup, machine: &Machine, has_log: bool) {
    let host = all_cpus(&machine.topology);
    let mut bindings = Vec::new();
    for rank in &machine.ranks {
        if let Some(why) = &rank.unseen {
            let causes =
                [&CAUSES[1..], &[FindingKind::FarNic, FindingKind::SharedNic, FindingKind::NoGdr]]
                    .concat();
            checkup.skip(&causes, why, None);
        }
        check_cpuset(checkup, machine.subject_of(rank), &rank.settings, host.as_ref());
        if rank.pid.is_some() && rank.lacks_nccl {
            crowding(machine, rank, host.as_ref()).into_iter().for_each(|it| checkup.raise(it));
        } else if rank.pid.is_some() {
            bindings.extend(binding(checkup, machine, rank, host.as_ref()));
        } else if !has_log {
            let how = "give a running one with -p, or its log with --log";
            checkup.skip(&CAUSES[..2], "no job was given", Some(how));
        }
    }
    check_width(checkup, &bindings);
}

/// Without a proxy a core is enough for a rank, but not for two.
fn crowding(machine: &Machine, rank: &Rank, host: Option<&CpuSet>) -> Option<Symptom> {
    let cpus = rank.settings.allowed_cpus.as_ref().filter(|cpus| Some(*cpus) != host)?;
    let inside = machine
        .settings()
        .filter_map(|it| it.allowed_cpus.as_ref())
        .filter(|it| it.is_subset(cpus));
    let ranks = Some(inside.count()).filter(|ranks| *ranks > cpus.len())?;
    let evidence = format!(
        "{ranks} ranks share {}, so one that polls keeps another from its work.",
        shown(cpus)
    );
    let symptom = Symptom::new(
        FindingKind::NarrowBinding,
        Severity::Warning,
        machine.subject_of(rank),
        evidence,
    );
    let all = rank.cpuset.as_ref().map(|cpuset| &cpuset.cpus).or(host)?;
    Some(match all.is_subset(cpus) {
        true => symptom.fix(When::Repair, beyond_its_cpuset(rank, "more CPUs")),
        false => moving(symptom, all)
            .fix(When::AtLaunch, format!("give each rank a core, or unbind them with {UNBIND}")),
    })
}

fn binding(
    checkup: &mut Checkup,
    machine: &Machine,
    rank: &Rank,
    host: Option<&CpuSet>,
) -> Option<Binding> {
    let (settings, subject) = (&rank.settings, machine.subject_of(rank));
    let owner = rank.pid?.to_string();
    if let Some(cpus) = settings.proxy_cpuset() {
        return Some(Binding {
            subject,
            owner,
            cpus,
            is_dedicated: true,
            wider: None,
            held_by: None,
        });
    }
    let allowed =
        settings.allowed_cpus.as_ref().filter(|_| !settings.is_on("NCCL_IGNORE_CPU_AFFINITY"))?;
    let gpus = rank.gpus(machine.view_of(rank));
    let near: Option<Vec<_>> = gpus.iter().map(|gpu| gpu.device.cpus.as_ref()).collect();
    let near: CpuSet = near.into_iter().flatten().flat_map(CpuSet::iter).collect();
    let reachable = |cpus: &CpuSet| {
        rank.cpuset.as_ref().map_or_else(|| cpus.clone(), |it| it.cpus.intersection(cpus))
    };
    let mut cpus = near.intersection(allowed);
    if cpus.is_empty() {
        if !near.is_empty() {
            let names: Vec<_> = gpus.iter().map(|gpu| gpu.device.name.as_str()).collect();
            let detail = format!("on {}, with {} near {near}", shown(allowed), names.join(", "));
            let symptom = match Some(reachable(&near)).filter(|cpus| !cpus.is_empty()) {
                Some(cpus) => empty_affinity(subject.clone(), ALL_FAR, Some(&cpus)),
                None => Symptom::new(
                    FindingKind::EmptyAffinity,
                    Severity::Warning,
                    subject.clone(),
                    ALL_FAR,
                )
                .fix(When::Repair, beyond_its_cpuset(rank, "CPUs of its GPU's node")),
            };
            let symptom = symptom.detail(detail);
            checkup.raise(gpus.iter().fold(symptom, |symptom, gpu| symptom.involving(&gpu.device)));
        }
        cpus = allowed.clone();
    }
    // A small host is no binding.
    let wider = Some(near).filter(|near| !near.is_empty()).or(host.cloned());
    let is_bound = wider.as_ref().is_none_or(|wider| !wider.is_subset(&cpus));
    let wider = wider.as_ref().map(reachable);
    let is_held = wider.as_ref().is_some_and(|wider| wider.is_subset(&cpus));
    let held_by = is_held.then(|| beyond_its_cpuset(rank, "more CPUs"));
    is_bound.then_some(Binding { subject, owner, cpus, is_dedicated: false, wider, held_by })
}
