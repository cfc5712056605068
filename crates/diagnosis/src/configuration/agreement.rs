//! `host-mismatch`: hosts of one job that differ in their version, their network or a shared setting.

use std::collections::{BTreeMap, BTreeSet};

use commprobe_formats::nccl_log::{Log, LoggedHost, SHARED_VARIABLES};

use super::log::host_subject;
use super::symptom::Symptom;
use super::{Checkup, sockets};
use crate::FindingKind::HostMismatch;
use crate::wording::{listed, plain};
use crate::{Severity, Subject, When};

/// Calls `raise` for each host that is not like most, with its value and what the others have.
/// Of two sides as large, `is_worse` picks the odd one.
fn compare<'a>(
    log: &'a Log,
    value_of: impl Fn(&'a LoggedHost) -> Option<String>,
    is_worse: fn(&str) -> bool,
    mut raise: impl FnMut(&'a LoggedHost, &str, &str),
) {
    let mut sides = BTreeMap::<_, Vec<_>>::new();
    for host in &log.hosts {
        value_of(host).into_iter().for_each(|value| sides.entry(value).or_default().push(host));
    }
    let usual = sides.iter().max_by_key(|(value, hosts)| (!is_worse(value), hosts.len()));
    let Some((usual, most)) = usual else { return };
    let others =
        format!("{} on {}", plain(usual), listed(&Vec::from_iter(most.iter().map(|it| &it.name))));
    for (value, hosts) in sides.iter().filter(|side| side.0 != usual) {
        hosts.iter().for_each(|host| raise(host, &plain(value), &others));
    }
}

fn joined<'a>(values: impl Iterator<Item = &'a str>) -> Option<String> {
    Some(Vec::from_iter(BTreeSet::from_iter(values)).join(" and ")).filter(|all| !all.is_empty())
}

/// Builds for different CUDAs work together.
fn releases(versions: &BTreeSet<String>) -> impl Iterator<Item = &str> {
    versions.iter().filter_map(|version| version.split('+').next())
}

pub const SAME_NCCL: &str = "use the same image, or the same PyTorch and NCCL, on every host";

pub fn check(checkup: &mut Checkup, log: &Log) {
    let before = checkup.symptoms.len();
    compare(
        log,
        |host| joined(releases(&host.versions)),
        |_| false,
        |host, own, others| {
            let evidence =
                format!("it runs NCCL {own}, against {others}. Different versions hang or fail.");
            checkup.raise(
                Symptom::new(HostMismatch, Severity::Warning, host_subject(host), evidence)
                    .fix(When::AtLaunch, SAME_NCCL),
            );
        },
    );
    let all = BTreeSet::from_iter(releases(&log.versions));
    if all.len() > 1 && checkup.symptoms.len() == before && log.hosts.len() > 1 {
        let all = listed(&Vec::from_iter(all));
        let evidence = format!(
            "The log names NCCL {all}, and not whose each is. Within one job, different versions hang or fail."
        );
        checkup.raise(
            Symptom::new(HostMismatch, Severity::Warning, Subject::default(), evidence)
                .fix(When::AtLaunch, SAME_NCCL),
        );
    }

    let network = |host: &LoggedHost| joined(host.networks.iter().map(String::as_str));
    compare(
        log,
        network,
        |name| name == sockets::NETWORK,
        |host, own, others| {
            let (why, when, fix) = match own {
                sockets::NETWORK => sockets::reason(host),
                _ => (
                    "its net plugin differs".to_owned(),
                    When::AtLaunch,
                    "give every host the same net plugin and NCCL_NET",
                ),
            };
            let evidence = format!(
                "NCCL chose the network {own}, against {others}, so the job hangs or fails as it connects: {why}."
            );
            let symptom =
                Symptom::new(HostMismatch, Severity::Critical, host_subject(host), evidence);
            checkup.raise(symptom.fix(when, fix).first_failure());
        },
    );

    for name in SHARED_VARIABLES.into_iter().filter(|name| *name != "NCCL_NET") {
        let value = |host: &LoggedHost| {
            let is_whole = host.has_started && log.lines.torn == 0 && !log.remains.has_gaps;
            let values =
                joined(host.variables.iter().filter_map(|all| Some(all.get(name)?.as_str())));
            values.or_else(|| is_whole.then(|| "unset".to_owned()))
        };
        compare(
            log,
            value,
            |_| false,
            |host, own, others| {
                let evidence = format!(
                    "{name} is {own}, against {others}. Ranks that differ in it hang, or exchange wrong sizes."
                );
                let fix = format!(
                    "give {name} one value on all hosts: look in the launcher's variables and /etc/nccl.conf"
                );
                checkup.raise(
                    Symptom::new(HostMismatch, Severity::Warning, host_subject(host), evidence)
                        .fix(When::AtLaunch, fix),
                );
            },
        );
    }
}
