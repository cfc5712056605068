//! What an NCCL log shows of each host.

use std::collections::BTreeSet;

use commprobe_formats::nccl_log::{Affinity, Log, LoggedGpu, LoggedHost};
use commprobe_trace::Pid;

use super::binding::{self, ALL_FAR, Binding};
use super::gdr::{LOAD_PEER_MEMORY, STAGED};
use super::symptom::Symptom;
use super::{Checkup, agreement, numa, rails, sockets};
use crate::wording::{listed, plain};
use crate::{FindingKind, Severity, Subject, When};

const WHOLE_LOG: Option<&str> = Some("give the whole log of a run with `NCCL_DEBUG=INFO`");

pub fn subject(host: &LoggedHost, gpu: &LoggedGpu) -> Subject {
    let device = Some(format!("GPU{}", gpu.gpu));
    Subject {
        rank: gpu.rank,
        pid: Some(Pid(gpu.pid)).filter(|pid| pid.0 > 0),
        device,
        ..host_subject(host)
    }
}

pub fn host_subject(host: &LoggedHost) -> Subject {
    Subject { host: Some(host.name.clone()), ..Subject::default() }
}

pub fn check(checkup: &mut Checkup, log: &Log, has_topology: bool) {
    use FindingKind::*;
    if log.lines.info == 0 {
        let why = "NCCL's own account of its start is not there";
        return checkup.skip(&[HostMismatch, NoGdr, NarrowBinding, RailMismatch], why, WHOLE_LOG);
    }
    agreement::check(checkup, log);
    sockets::check(checkup, log);
    for host in &log.hosts {
        check_affinities(checkup, host);
        checkup.symptoms.extend(no_gdr_nic(log, host));
        checkup.symptoms.extend(host.gpus.iter().filter_map(|gpu| no_gdr(log, host, gpu)));
        if !has_topology {
            checkup.symptoms.extend(shared_nic(host));
        }
    }
    rails::check(checkup, log);
    if log.hosts.iter().all(|host| host.gpus.iter().all(|gpu| gpu.affinity.is_none())) {
        let why = "the log has no line on CPU affinity";
        checkup.skip(&[NarrowBinding, EmptyAffinity], why, WHOLE_LOG);
    }
    if log.lines.via_net == 0 {
        checkup.skip(&[FarNic, SharedNic, NoGdr], "the log has no channel between hosts", None);
    } else if !has_topology {
        let how = "add the hosts' `nvidia-smi topo -m` or NCCL_TOPO_DUMP_FILE with --from";
        checkup.skip(&[FarNic], "a log does not say where the NICs sit", Some(how));
    }
    if !has_topology {
        checkup.skip(
            &[
                AcsRedirect,
                IommuTranslation,
                LinkDowngrade,
                NumaBalancing,
                MemlockLimit,
                PortDown,
                RoceCongestion,
                NvlinkInactive,
            ],
            "a log does not hold a host's state, beyond the failures that it reports",
            Some("run `sudo commprobe doctor -p PID` on each host"),
        );
    }
}

fn check_affinities(checkup: &mut Checkup, host: &LoggedHost) {
    let mut bindings = Vec::new();
    let others_have_lines = host.gpus.iter().any(|gpu| gpu.affinity.is_some());
    for gpu in &host.gpus {
        let subject = subject(host, gpu);
        binding::check_cpuset(checkup, subject.clone(), &gpu.settings(), None);
        let owner = gpu.identity();
        let mut bind = |cpus, is_dedicated| {
            let (subject, owner) = (subject.clone(), owner.clone());
            bindings.push(Binding {
                subject,
                owner,
                cpus,
                is_dedicated,
                wider: None,
                held_by: None,
            });
        };
        match (gpu.settings().proxy_cpuset(), gpu.affinity.as_deref()) {
            (Some(cpus), _) => bind(cpus, true),
            (None, Some(Affinity { cpus, .. })) if !cpus.is_empty() => bind(cpus.clone(), false),
            (None, Some(Affinity { near_gpu: Some(near), allowed, .. })) if !near.is_empty() => {
                let on =
                    allowed.as_ref().map(|cpus| format!("on CPUs {cpus}, ")).unwrap_or_default();
                allowed
                    .iter()
                    .filter(|cpus| !cpus.is_empty())
                    .for_each(|cpus| bind(cpus.clone(), false));
                let symptom = binding::empty_affinity(subject, ALL_FAR, None);
                checkup.raise(symptom.detail(format!("{on}near {near}")));
            }
            (None, Some(_)) => {
                let evidence = "NCCL's affinity is empty because it knows no CPUs near the GPU. \
                    The launcher's binding is not at fault, and a host with one NUMA node loses nothing.";
                checkup.raise(numa::unknown_numa(Severity::Info, subject, evidence));
            }
            (None, None) if gpu.skipped_affinity && others_have_lines => {
                let evidence = format!(
                    "no affinity was logged, although other GPUs of the host have one. Up to 2.27, \
                     NCCL is silent when it finds none. Most likely {ALL_FAR}"
                );
                checkup.raise(binding::empty_affinity(subject, &evidence, None));
            }
            (None, None) => {}
        }
    }
    binding::check_width(checkup, &bindings);
}

/// For a log that ends before its channels.
fn no_gdr_nic(log: &Log, host: &LoggedHost) -> Option<Symptom> {
    let is_off = host.has_gdr_nic == Some(false)
        && host.networks.iter().any(|name| name != sockets::NETWORK);
    let evidence =
        format!("NCCL says that GPUDirect RDMA is off for every NIC, so data is {STAGED}.");
    (is_off && log.hosts.len() > 1 && host.gpus.iter().all(|gpu| gpu.network.is_none())).then(
        || {
            Symptom::new(FindingKind::NoGdr, Severity::Warning, host_subject(host), evidence)
                .fix(When::Repair, LOAD_PEER_MEMORY)
        },
    )
}

fn no_gdr(log: &Log, host: &LoggedHost, gpu: &LoggedGpu) -> Option<Symptom> {
    let channels = gpu.channels;
    let staged = channels.staged_sends + channels.staged_receives;
    // A line that was torn just before its suffix looks whole.
    if channels.gdrdma > 0 || staged <= log.lines.stray_gdrdma {
        return None;
    }
    // Before Ampere, NCCL stages sends on purpose.
    if channels.staged_receives == 0 && host.gpus.iter().any(|other| other.channels.gdrdma > 0) {
        return None;
    }
    let symptom = |evidence| {
        let symptom =
            Symptom::new(FindingKind::NoGdr, Severity::Warning, subject(host, gpu), evidence);
        gpu.nics.iter().fold(symptom, Symptom::alias)
    };
    let network = plain(gpu.network.as_deref().filter(|name| *name != sockets::NETWORK)?);
    let symptom =
        symptom(format!("no channel via NET/{network} says GDRDMA, so data is {STAGED}."));
    Some(match gpu.settings().get("NCCL_NET_GDR_LEVEL").filter(|level| *level != "SYS") {
        Some(level) => symptom.fix(When::AtLaunch, format!("`unset NCCL_NET_GDR_LEVEL`, which is {}", plain(level))),
        None => symptom.fix(When::Repair, LOAD_PEER_MEMORY),
    }
    .fix(When::Check, "`commprobe topo matrix` on the host: NCCL wants the GPU and the NIC under one switch, and both must support it"))
}

/// Without a topology, only the plainest case shows.
fn shared_nic(host: &LoggedHost) -> Option<Symptom> {
    let users: Vec<_> = host.gpus.iter().filter(|gpu| !gpu.nics.is_empty()).collect();
    let gpus = users.iter().map(|gpu| gpu.identity()).collect::<BTreeSet<_>>().len();
    let used: BTreeSet<_> = users.iter().flat_map(|gpu| &gpu.nics).collect();
    let idle: Vec<_> =
        host.nic_names().into_iter().filter(|name| used.iter().all(|used| used != name)).collect();
    let only = used.first().filter(|_| used.len() == 1 && gpus > 1 && !idle.is_empty())?;
    let evidence = format!("{gpus} GPUs use this one NIC, and none uses {}.", listed(&idle));
    let subject = Subject { device: Some((*only).clone()), ..host_subject(host) };
    let fix = "`commprobe topo matrix` on the host. NCCL passes over NICs that it takes for slower or farther";
    Some(
        Symptom::new(FindingKind::SharedNic, Severity::Info, subject, evidence)
            .fix(When::Check, fix),
    )
}
