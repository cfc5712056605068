//! `no-gdr` for a job whose log shows that it fell back to TCP, with the reason.

use commprobe_formats::nccl_log::{Log, LoggedHost, Obstacle, UNNAMED};

use super::Checkup;
use super::gdr::STAGED;
use super::log::{host_subject, subject};
use super::symptom::Symptom;
use crate::wording::plain;
use crate::{FindingKind, Severity, When};

pub const NETWORK: &str = "Socket";
const LOOK: &str = "`ibv_devinfo` where the job runs must show an active port. A container needs /dev/infiniband, and a cloud's NIC its net plugin";

/// Why the host has no RDMA, and what to do about it.
pub fn reason(host: &LoggedHost) -> (String, When, &'static str) {
    let value = |name| host.variables.iter().find_map(|all| all.get(name));
    if is_chosen(host) {
        (
            "NCCL_NET asks for that".to_owned(),
            When::AtLaunch,
            "`unset NCCL_NET`, if the hosts have RDMA",
        )
    } else if value("NCCL_IB_DISABLE").is_some_and(|value| value != "0") {
        ("NCCL_IB_DISABLE is set".to_owned(), When::AtLaunch, "`unset NCCL_IB_DISABLE`")
    } else if host.obstacles.contains(&Obstacle::NoLibibverbs) {
        let fix = "install libibverbs and its providers where the job runs: `apt install libibverbs1 ibverbs-providers`, or `dnf install libibverbs`";
        ("libibverbs could not be opened".to_owned(), When::Repair, fix)
    } else if let Some(wanted) = value("NCCL_IB_HCA") {
        let fix = "make NCCL_IB_HCA name a port that `ibv_devinfo` shows as active, or unset it";
        (format!("no active port matches NCCL_IB_HCA={}", plain(wanted)), When::AtLaunch, fix)
    } else if host.obstacles.contains(&Obstacle::NoDevice) {
        ("NCCL found no RDMA device".to_owned(), When::Check, LOOK)
    } else {
        ("the log does not say why".to_owned(), When::Check, LOOK)
    }
}

fn is_chosen(host: &LoggedHost) -> bool {
    host.variables
        .iter()
        .any(|all| all.get("NCCL_NET").is_some_and(|it| it.eq_ignore_ascii_case(NETWORK)))
}

pub fn check(checkup: &mut Checkup, log: &Log) {
    // Ranks that only pretend to be on different hosts lose nothing to a NIC.
    let is_loopback = matches!(&log.hosts[..], [only] if only.name != UNNAMED && log.nranks == Some(only.gpus.len() as u32));
    for host in &log.hosts {
        let users = host.gpus.iter().filter(|gpu| gpu.network.as_deref() == Some(NETWORK));
        let mut subjects = Vec::from_iter(users.map(|gpu| subject(host, gpu)));
        // A job on one host chooses a network too, and never uses it. Hosts that disagree have a finding of their own.
        if subjects.is_empty()
            && log.hosts.len() > 1
            && host.networks.contains(NETWORK)
            && log.networks.len() == 1
        {
            subjects.push(host_subject(host));
        }
        let (why, when, fix) = reason(host);
        let severity =
            if is_chosen(host) || is_loopback { Severity::Info } else { Severity::Warning };
        let evidence = format!("the channels between hosts use TCP, so data is {STAGED}: {why}.");
        for subject in subjects {
            checkup.raise(
                Symptom::new(FindingKind::NoGdr, severity, subject, &evidence).fix(when, fix),
            );
        }
    }
}
