//! The checks that need no trace. A critical finding drains a node, so a check gives one only
//! where the same host shows what healthy looks like, or a job has already hit the fault.

mod agreement;
mod binding;
mod channels;
mod failure;
mod gdr;
mod grouping;
mod isolation;
mod limits;
mod links;
mod log;
pub(crate) mod memlock;
mod numa;
mod nvlink;
mod ports;
mod pricing;
mod rails;
mod routes;
mod sockets;
mod symptom;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use commprobe_formats::nccl_log::Log;
use commprobe_topology::facts::HostFacts;
use commprobe_topology::nccl::Settings;
use commprobe_topology::rank::Rank;
use commprobe_topology::{Device, Nic, Origin, Topology};
use commprobe_trace::Pid;
use serde::Serialize;

pub use self::symptom::Ignore;
use self::symptom::Symptom;
use super::{Finding, FindingKind, Subject};

/// A host, and the job that runs or would run on it.
pub struct Machine {
    pub topology: Topology,
    /// Absent where the topology comes from a file.
    pub facts: Option<HostFacts>,
    /// With no job, one rank without a pid stands for a job that would be started here.
    pub ranks: Vec<Rank>,
    /// It is the host that commprobe runs on.
    pub is_live: bool,
}

#[derive(Debug, Serialize)]
pub struct Diagnosis {
    /// The most severe first.
    pub findings: Vec<Finding>,
    /// Those that `--ignore` set aside.
    pub ignored: Vec<Finding>,
    pub not_checked: Vec<NotChecked>,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct NotChecked {
    pub causes: Vec<FindingKind>,
    pub why: String,
    /// How to check it, where there is a way.
    pub how: Option<String>,
}

/// What the checks have to say.
#[derive(Default)]
struct Checkup {
    symptoms: Vec<Symptom>,
    not_checked: Vec<NotChecked>,
}

impl Checkup {
    fn raise(&mut self, symptom: Symptom) {
        self.symptoms.push(symptom);
    }

    fn skip(&mut self, causes: &[FindingKind], why: impl Into<String>, how: Option<&str>) {
        let entry =
            NotChecked { causes: causes.to_vec(), why: why.into(), how: how.map(str::to_owned) };
        if !self.not_checked.contains(&entry) {
            self.not_checked.push(entry);
        }
    }
}

pub fn diagnose(machine: Option<&Machine>, log: Option<&Log>, ignores: &[Ignore]) -> Diagnosis {
    let mut checkup = Checkup::default();
    if let Some(machine) = machine {
        check_machine(&mut checkup, machine, log);
    }
    match log {
        Some(log) => {
            failure::check(&mut checkup, log);
            log::check(&mut checkup, log, machine.is_some());
            channels::check_log(&mut checkup, log, machine);
        }
        None => checkup.skip(
            &[FindingKind::RailMismatch],
            "it takes several hosts to tell",
            Some("give a job's log with --log, or compare hosts with `commprobe topo diff`"),
        ),
    }
    let is_ignored = |symptom: &Symptom| ignores.iter().any(|ignore| ignore.covers(symptom));
    let (ignored, kept): (_, Vec<_>) = checkup.symptoms.into_iter().partition(is_ignored);
    let scenario = machine
        .filter(|_| kept.iter().any(|it| it.remedy.is_some()))
        .and_then(|it| it.scenario(None));
    let scenario = scenario.filter(|it| it.search().is_ok_and(|found| !found.is_cut_short));
    Diagnosis {
        findings: grouping::findings(kept, scenario.as_ref()),
        ignored: grouping::findings(ignored, None),
        not_checked: checkup.not_checked,
    }
}

fn check_machine(checkup: &mut Checkup, machine: &Machine, log: Option<&Log>) {
    use FindingKind::*;
    let how = Some("run `sudo commprobe doctor` on that host");
    let mut unseen = Vec::new();
    if machine.topology.origin == Origin::Sysfs {
        isolation::check(checkup, machine);
        links::check(checkup, machine);
        ports::check_states(checkup, machine);
    } else {
        unseen.extend([AcsRedirect, IommuTranslation, LinkDowngrade, PortDown]);
    }
    if let Some(facts) = &machine.facts {
        ports::check_counters(checkup, machine, facts);
        numa::check_balancing(checkup, machine, facts);
    } else {
        unseen.extend([NumaBalancing, RoceCongestion]);
        checkup.skip(&unseen, "the file does not hold that much of the host's state", how);
    }
    numa::check_placement(checkup, machine);
    nvlink::check(checkup, machine);
    routes::check(checkup, machine, log);
    if log.is_none() {
        channels::check_ranks(checkup, machine);
    }
    memlock::check(checkup, machine);
    limits::check(checkup, machine);
    binding::check_ranks(checkup, machine, log.is_some());
}

impl Machine {
    fn subject(&self, device: Option<&str>) -> Subject {
        let (host, device) = (self.topology.host.clone(), device.map(str::to_owned));
        Subject { host, device, ..Subject::default() }
    }

    fn subject_of(&self, rank: &Rank) -> Subject {
        Subject { rank: rank.rank, pid: rank.pid.map(Pid), ..self.subject(None) }
    }

    /// The host as this rank's NCCL sees it.
    fn view_of<'a>(&'a self, rank: &'a Rank) -> &'a Topology {
        rank.view.as_ref().unwrap_or(&self.topology)
    }

    fn settings(&self) -> impl Iterator<Item = &Settings> {
        self.ranks.iter().map(|rank| &rank.settings)
    }

    /// Whether some rank could send through it.
    fn may_use(&self, nic: &Nic) -> bool {
        let allows = |port| {
            self.settings().any(|settings| settings.allows("NCCL_IB_HCA", &nic.device.name, port))
        };
        nic.ports.iter().any(|port| port.is_usable() && allows(port.number))
    }

    fn is_virtual(&self) -> bool {
        self.topology.processor.is_virtual == Some(true)
    }
}

fn rdma_nics(topology: &Topology) -> impl Iterator<Item = &Nic> {
    topology.nics.iter().filter(|nic| nic.is_rdma != Some(false))
}

/// The devices that collectives move data between.
fn endpoints(topology: &Topology) -> impl Iterator<Item = &Device> {
    topology.gpus.iter().map(|gpu| &gpu.device).chain(rdma_nics(topology).map(|nic| &nic.device))
}

/// The most frequent value and how often it occurs. Of equally frequent ones, the greatest.
fn commonest<T: Ord>(values: impl IntoIterator<Item = T>) -> Option<(T, usize)> {
    let mut counts = BTreeMap::new();
    values.into_iter().for_each(|value| *counts.entry(value).or_insert(0) += 1);
    counts.into_iter().max_by_key(|entry| entry.1)
}
