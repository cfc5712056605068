//! Each cause is raised on a made-up host or log, and not raised by a near miss.

mod channels;
mod failures;
mod hardware;
mod jobs;
mod logs;

use commprobe_host::{facts, sysfs};
use commprobe_testing::sysroot::Sysroot;
use commprobe_topology::cpu_list::CpuSet;
use commprobe_topology::nccl::Settings;
use commprobe_topology::rank::Rank;

use super::{Diagnosis, Machine, diagnose};
use crate::{Finding, FindingKind, Severity};

fn planned(variables: &[(&str, &str)]) -> Rank {
    Rank { settings: Settings::from_variables(variables.iter().copied()), ..Rank::default() }
}

/// Rank N runs on GPU N.
fn running(number: u32, cpus: &str, variables: &[(&str, &str)]) -> Rank {
    let mut rank = planned(variables);
    rank.settings.allowed_cpus = CpuSet::from_list(cpus);
    Rank { pid: Some(100 + number), rank: Some(number), local_rank: Some(number), ..rank }
}

fn machine(root: &Sysroot, ranks: Vec<Rank>) -> Machine {
    let topology = sysfs::read(root.path());
    let facts = Some(facts::read(root.path(), &topology));
    Machine { topology, facts, ranks, is_live: false }
}

fn examine(machine: &Machine) -> Diagnosis {
    diagnose(Some(machine), None, &[])
}

fn host(root: &Sysroot, variables: &[(&str, &str)]) -> Diagnosis {
    examine(&machine(root, vec![planned(variables)]))
}

impl Diagnosis {
    fn severities(&self, cause: FindingKind) -> Vec<Severity> {
        let alike = self.findings.iter().filter(|finding| finding.cause == cause);
        alike.map(|finding| finding.severity).collect()
    }

    #[track_caller]
    fn only(&self, cause: FindingKind, severity: Severity) -> &Finding {
        assert_eq!(self.severities(cause), [severity], "{:#?}", self.findings);
        self.findings.iter().find(|finding| finding.cause == cause).unwrap()
    }

    #[track_caller]
    fn lacks(&self, cause: FindingKind) {
        assert_eq!(self.severities(cause), [], "{:#?}", self.findings);
    }

    fn skipped(&self, cause: FindingKind) -> bool {
        self.not_checked.iter().any(|entry| entry.causes.contains(&cause))
    }
}

#[test]
fn a_healthy_host_and_job_have_no_findings() {
    let root = Sysroot::two_sockets();
    assert_eq!(host(&root, &[]).findings, []);
    let ranks = (0..8).map(|rank| running(rank, "0-95", &[])).collect();
    assert_eq!(examine(&machine(&root, ranks)).findings, []);
}

#[test]
fn a_device_is_ignored_by_any_of_its_names() {
    let root = Sysroot::two_sockets();
    for nic in ["mlx5_1", "mlx5_2"] {
        root.write(&format!("sys/class/infiniband/{nic}/ports/1/state"), "1: DOWN");
    }
    let machine = machine(&root, vec![planned(&[])]);
    let left = |ignore: &str| {
        let diagnosis = diagnose(Some(&machine), None, &[ignore.parse().unwrap()]);
        let affected = diagnosis.findings.into_iter().flat_map(|finding| finding.affected);
        affected.filter_map(|subject| subject.device).collect::<Vec<_>>().join(" ")
    };
    for name in ["mlx5_1", "mlx5_1:1", &Sysroot::nic_at(1)] {
        assert_eq!(left(&format!("port-down:{name}")), "mlx5_2");
    }
    assert_eq!(left("port-down"), "");
    assert_eq!([left("port-down:mlx5"), left("far-nic")], ["mlx5_1 mlx5_2"; 2]);
}
