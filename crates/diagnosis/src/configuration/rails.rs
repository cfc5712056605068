//! `rail-mismatch`: NIC i of every host shares a leaf switch, so every host must give it to GPU i.

use std::collections::{BTreeMap, BTreeSet};

use commprobe_formats::nccl_log::{Log, LoggedHost};

use super::log::{host_subject, subject};
use super::symptom::Symptom;
use super::{Checkup, commonest};
use crate::wording::listed;
use crate::{FindingKind, Severity, Subject, When};

const COMPARE: &str = "`commprobe topo diff` on this host and a good one";

pub fn check(checkup: &mut Checkup, log: &Log) {
    let mut alike: BTreeMap<_, Vec<&LoggedHost>> = BTreeMap::new();
    // Where each rank is given NICs of its own, a host's lists say little.
    for host in log.hosts.iter().filter(|host| host.device_lists.len() == 1) {
        alike.entry(host.nic_names()).or_default().push(host);
    }
    if alike.values().flatten().count() < 2 {
        let why = "the log does not list the RDMA devices of two or more hosts";
        return checkup.skip(&[FindingKind::RailMismatch], why, None);
    }
    let Some((usual, most)) = alike.iter().max_by_key(|(names, hosts)| (hosts.len(), names.len()))
    else {
        return;
    };
    for (names, hosts) in &alike {
        check_mappings(checkup, hosts);
        // Other names altogether are another naming scheme, and no missing NIC.
        for missing in usual.difference(names).filter(|_| names.is_subset(usual)) {
            let evidence = format!(
                "NCCL did not find what it lists on {} of the other hosts, so that rail is broken here.",
                most.len()
            );
            for host in hosts {
                let subject = Subject { device: Some((*missing).to_owned()), ..host_subject(host) };
                let symptom = Symptom::new(FindingKind::RailMismatch, Severity::Warning, subject, &evidence)
                    .fix(When::Check, "`commprobe doctor` on that host, for a port that is down, and its `NCCL_IB_HCA`");
                checkup.raise(symptom);
            }
        }
    }
}

/// Among hosts with the same NICs. A GPU goes by its bus id, since each container calls its own 0.
fn check_mappings(checkup: &mut Checkup, hosts: &[&LoggedHost]) {
    let mut by_gpu: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for host in hosts {
        for gpu in host.gpus.iter().filter(|gpu| !gpu.nics.is_empty()) {
            by_gpu.entry(gpu.identity()).or_default().push((*host, gpu));
        }
    }
    for uses in by_gpu.values() {
        let Some((usual, _)) = commonest(uses.iter().map(|pair| &pair.1.nics)) else { continue };
        let agreeing: BTreeSet<_> =
            uses.iter().filter(|pair| pair.1.nics == *usual).map(|pair| &pair.0.name).collect();
        let odd = uses
            .iter()
            .filter(|(host, gpu)| gpu.nics.is_disjoint(usual) && !agreeing.contains(&host.name));
        for (host, gpu) in odd {
            let [own, usual] = [&gpu.nics, usual].map(|nics| listed(&Vec::from_iter(nics)));
            let evidence = "the same GPU uses another NIC on other hosts, so its traffic changes rails, through the spine.";
            let symptom = Symptom::new(
                FindingKind::RailMismatch,
                Severity::Warning,
                subject(host, gpu),
                evidence,
            )
            .detail(format!("{own}, against {usual} on {} of the hosts", agreeing.len()))
            .fix(When::Check, COMPARE)
            .fix(
                When::Repair,
                "put the NICs in the same slots, under the same names, on every host",
            );
            checkup.raise(gpu.nics.iter().fold(symptom, Symptom::alias));
        }
    }
}
