//! Fixes for a thread that lost its CPU or runs on the wrong one. `docs/reference/findings.md` has the rules.

use std::collections::BTreeSet;

use commprobe_report::{Interference, ProcessPlacement, Role, Worker};
use commprobe_text::units::counted;
use commprobe_topology::cpu_list::CpuSet;
use commprobe_trace::{Backend, Launcher};

use super::case::Case;
use super::launch;
use super::room::{Room, gpu_node, placement};
use crate::FindingKind::{CpuContention, IrqInterference, Migration, NarrowBinding, RemoteNumaCpu};
use crate::wording::{cpus, listed, plain};
use crate::{Action, Finding, FindingKind};

/// How their names begin. No user can stop them.
const KERNEL_THREADS: [&str; 9] = [
    "kworker/",
    "ksoftirqd/",
    "migration/",
    "irq/",
    "napi/",
    "rcu",
    "kswapd",
    "kcompactd",
    "khugepaged",
];
const STATIC_POLICY: &str =
    "request whole CPUs, with equal limits, under the kubelet's static CPU manager policy";

struct Patient<'a> {
    case: &'a Case<'a>,
    room: Room<'a>,
    cause: FindingKind,
    worker: &'a Worker,
    culprit: Option<&'a Interference>,
    /// All workers with a finding of this kind, so that one command serves them all.
    alike: Vec<&'a Worker>,
}

/// On a crowded CPU, chance decides whether a thread's own process or another takes more of it.
fn share_a_fix(one: FindingKind, other: FindingKind) -> bool {
    one == other || [one, other].iter().all(|it| matches!(it, CpuContention | NarrowBinding))
}

/// Gives a fix to each such finding that has none yet.
pub fn add(case: &Case, findings: Vec<Finding>) -> Vec<Finding> {
    let worker_of = |finding: &Finding| {
        let causes = [CpuContention, NarrowBinding, Migration, IrqInterference, RemoteNumaCpu];
        let worker = case.evidence.workers.iter().find(|worker| Some(worker.tid) == finding.tid);
        worker.filter(|_| causes.contains(&finding.cause) && finding.fix.0.is_empty())
    };
    let all = Vec::from_iter(findings.iter().filter_map(|it| Some((it.cause, worker_of(it)?))));
    let fixed = findings.into_iter().map(|finding| {
        let Some(worker) = worker_of(&finding) else { return finding };
        let is_alike = |other: &Worker| {
            (other.role == Role::Other) == (worker.role == Role::Other)
                && !case.has_ended(other.pid)
        };
        let alike = all
            .iter()
            .filter(|(cause, other)| share_a_fix(*cause, finding.cause) && is_alike(other));
        let patient = Patient {
            case,
            room: Room::of(case, worker.pid),
            cause: finding.cause,
            worker,
            culprit: worker
                .interferences
                .iter()
                .find(|it| it.name.is_some() && it.name == finding.culprit),
            alike: alike.map(|(_, worker)| *worker).collect(),
        };
        finding
            .fixed(patient.with_what_is_left(patient.now()), patient.at_launch())
            .only_at_launch_if_ended(case)
    });
    fixed.collect()
}

fn joined(ids: impl Iterator<Item = u32>, separator: &str) -> String {
    Vec::from_iter(BTreeSet::from_iter(ids).iter().map(u32::to_string)).join(separator)
}

/// How many bytes of its registered buffers are far from its NIC, of how many, if most are.
pub fn mostly_far_bytes(process: &ProcessPlacement) -> Option<(u64, u64)> {
    let buffers = process.buffers.as_ref()?;
    let located = buffers.bytes_by_node.values().copied().fold(0, u64::saturating_add);
    Some((buffers.remote_bytes.filter(|far| *far > located / 2)?, located))
}

/// For a process whose threads or buffers are far from the device on `node`.
pub fn launch_near(room: &Room, node: u32, binds_memory: bool) -> Action {
    let (near, context) = (room.on_node(node), room.context);
    match launch::deciding(context) {
        Some(Launcher::Srun) if room.is_led_by_gpu => launch::srun("--gres-flags=enforce-binding --mem-bind=local", context),
        Some(Launcher::Srun) if room.suits_all() => {
            // Slurm binds to a node only where the step has the whole host.
            let all = room.most_cpus_per_task(0);
            launch::srun(&format!("--exclusive -c {all} --cpu-bind=map_ldom:{node} --mem-bind=local"), context)
        }
        Some(Launcher::Kubernetes) => "have the cluster's administrator set the kubelet's `--topology-manager-policy=restricted`".into(),
        _ if near.is_empty() && context.cpuset.is_some() => {
            let what = format!("CPUs of node {node}");
            format!("none in its cpuset. {}", room.owner().can_give(&what, context.cpuset.as_ref())).into()
        }
        _ if room.suits_all() && binds_memory => launch::behind(&format!("numactl --cpunodebind={node} --membind={node}"), context),
        _ if room.suits_all() => launch::on(&near, context).followed_by(", in the place of its present binding"),
        Some(Launcher::Torchrun) if room.is_led_by_gpu => Action::run("torchrun --numa-binding=node ARGUMENTS").followed_by(", from PyTorch 2.9 on"),
        _ => Action::run(format!("numactl --cpunodebind={node} --membind={node} COMMAND")).introduced_by("start this rank as "),
    }
}

impl Patient<'_> {
    fn is_outsider(&self) -> bool {
        self.cause == IrqInterference || self.culprit.is_some_and(|it| !it.is_of_job)
    }

    fn is_bound(&self) -> bool {
        self.worker.allowed.as_ref().is_some_and(|mask| !self.room.near().is_subset(mask))
    }

    fn now(&self) -> Action {
        let (room, is_whole_process) = (&self.room, self.worker.role == Role::Other);
        if self.cause == Migration || room.allowed.is_empty() {
            return self.pin();
        }
        let cpus = room
            .node
            .filter(|_| self.cause == RemoteNumaCpu)
            .map_or_else(|| room.near(), |node| room.on_node(node));
        let moves = |pid, tid| {
            self.alike.iter().any(|it| it.tid == tid || is_whole_process && it.pid == pid)
        };
        let free = room.free(&cpus, |pid, tid| !moves(pid, tid));
        let pids = BTreeSet::from_iter(self.alike.iter().map(|it| it.pid));
        if !is_whole_process {
            // Proxies that get a core each must leave one to the threads that make way.
            let leaves_one = self.is_outsider()
                || self.cause == RemoteNumaCpu
                || room.allowed.len() > room.proxies().count();
            return if !free.is_empty() && leaves_one {
                self.pin()
            } else {
                self.no_room(&cpus).into()
            };
        }
        let mask = self.worker.allowed.as_ref();
        let helps = match self.cause {
            NarrowBinding => mask.is_some_and(|mask| free.len() > mask.len()),
            _ => {
                Some(&free) != mask
                    && free.len() >= pids.iter().map(|pid| room.busy_threads_of(*pid)).sum()
            }
        };
        match Vec::from_iter(&pids)[..] {
            _ if !helps => self.no_room(&cpus).into(),
            [pid] => Action::run(format!("taskset -acp {free} {pid}")),
            _ => {
                let pids = joined(pids.iter().map(|pid| pid.0), " ");
                Action::run(format!("for pid in {pids}; do taskset -acp {free} $pid; done"))
            }
        }
    }

    /// No move takes pinned pages along, so the next trace would find them.
    fn with_what_is_left(&self, fix: Action) -> Action {
        let leaves_buffers = self.cause == RemoteNumaCpu
            && fix.command.is_some()
            && placement(self.case, self.worker.pid).and_then(mostly_far_bytes).is_some();
        match leaves_buffers {
            true => fix.followed_by(", which leaves its pinned buffers far until the next launch"),
            false => fix,
        }
    }

    fn pin(&self) -> Action {
        let pids = joined(self.alike.iter().map(|it| it.pid.0), ",");
        let tids = joined(self.alike.iter().map(|it| it.tid.0), ",");
        Action::run(format!("commprobe pin -p {pids} --thread {tids} --apply"))
    }

    fn no_room(&self, wanted: &CpuSet) -> String {
        let cpuset = self.room.context.cpuset.as_ref();
        if let Some(node) = self.room.node.filter(|_| wanted.is_empty()) {
            let who = self.room.owner().can_give("some", cpuset);
            return format!("none: its cpuset has no CPU of node {node}. {who}");
        }
        let place = match cpuset {
            _ if wanted.len() < self.room.allowed.len() => "near its NIC or GPU",
            Some(_) => "in its cpuset",
            None => "on this host",
        };
        let outsider = self
            .culprit
            .filter(|it| !it.is_of_job)
            .and_then(|it| Some((it.name.as_ref()?, it.pids.first()?)))
            .filter(|(name, _)| !KERNEL_THREADS.iter().any(|start| name.starts_with(start)));
        let who = match outsider {
            Some((name, pid)) => {
                format!(". The owner of {} (pid {pid}) can stop or move it", plain(name))
            }
            None if cpuset.is_some() => format!(". {}", self.room.owner().can_give("more", cpuset)),
            None => String::new(),
        };
        format!("none: no CPU is free {place} ({}){who}", cpus(wanted))
    }

    fn at_launch(&self) -> Action {
        let (room, context) = (&self.room, self.room.context);
        match (self.cause, launch::deciding(context)) {
            (RemoteNumaCpu, _) => self.near_its_device(),
            (Migration, _) => self.on_one_cpu(),
            (IrqInterference, Some(Launcher::Srun | Launcher::Kubernetes)) => "have the host's administrator keep interrupts off the jobs' CPUs, with `irqaffinity=`".into(),
            (_, Some(Launcher::Srun)) => self.on_more_of_slurms_cpus(),
            (_, Some(Launcher::Kubernetes)) => format!("{STATIC_POLICY}: {} or more", room.busy_threads() + 1).into(),
            _ => self.on_chosen_cpus(),
        }
    }

    /// `--exclusive` alone would leave each task on the CPUs that it had.
    fn on_more_of_slurms_cpus(&self) -> Action {
        let (room, context) = (&self.room, self.room.context);
        let present = self.worker.allowed.as_ref().map_or(1, CpuSet::len);
        let busy = if room.is_one_task() {
            room.busy_threads()
        } else {
            room.busy_threads_of(self.worker.pid)
        };
        let wanted = (busy + 1).max(if self.is_outsider() { present } else { 2 * present });
        match wanted.min(room.most_cpus_per_task(present)) {
            count if self.is_outsider() => launch::srun(&format!("--exclusive --cpus-per-task={count}"), context),
            count if count > present => launch::srun(&format!("--cpus-per-task={count}"), context),
            _ => "its tasks have all the host's CPUs. Run fewer ranks, threads or data loader workers on it".into(),
        }
    }

    fn near_its_device(&self) -> Action {
        let gpu_node = gpu_node(self.case, self.worker.pid);
        match (gpu_node.filter(|node| Some(*node) != self.room.node), self.room.node) {
            (Some(node), _) => {
                let nics = self.case.evidence.nic_nodes.iter().filter(|(_, own)| **own == node);
                match Vec::from_iter(nics.map(|(name, _)| name)) {
                    none if none.is_empty() => format!("its GPU is on node {node}, which has no NIC that is up: use a GPU of another node").into(),
                    nics => format!("its GPU is on node {node}, so let it use a NIC there: {}", listed(&nics)).into(),
                }
            }
            (None, Some(node)) => launch_near(&self.room, node, false),
            (None, None) => "give each process the NICs of one node, and run it there".into(),
        }
    }

    fn on_one_cpu(&self) -> Action {
        let cpu = self.worker.busiest_cpu.or_else(|| self.room.near().iter().next()).unwrap_or(0);
        if self.worker.role != Role::Proxy || !self.case.uses(Backend::Nccl) {
            return format!("tie that thread to one CPU, such as CPU {cpu}").into();
        }
        // Once it is tied down it cannot make way, so the rank's other threads must keep off.
        let own = self.case.member(self.worker.pid).main_thread_allowed.as_ref();
        let rest = own.unwrap_or(&self.room.allowed).without(&CpuSet::from_iter([cpu]));
        match rest.is_empty() {
            true => format!(
                "give this rank CPU {cpu} for its proxy alone, and more for its other threads"
            )
            .into(),
            false => Action::run(format!("NCCL_PROXY_CPUSET={cpu} taskset -c {rest} COMMAND"))
                .followed_by(", for this rank alone, from NCCL 2.28 on"),
        }
    }

    fn on_chosen_cpus(&self) -> Action {
        let (room, context) = (&self.room, self.room.context);
        let (busy, undisturbed) = (room.busy_threads(), room.allowed.without(&room.disturbed()));
        let near = room.near().intersection(&undisturbed);
        let best = if room.suits_all() && near.len() >= busy { &near } else { &undisturbed };
        let replacing = if self.is_bound() { ", in the place of its present binding" } else { "" };
        let proxies = room.proxies().count();
        let can_set_apart =
            self.worker.role == Role::Proxy && self.case.uses(Backend::Nccl) && room.suits_all();
        let is_wider = self.worker.allowed.as_ref().is_some_and(|mask| best.len() > mask.len());
        if best.len() >= busy && (self.is_outsider() || self.is_bound()) {
            launch::on(best, context).followed_by(replacing)
        } else if can_set_apart && near.len() >= proxies && undisturbed.len() > proxies {
            let own = CpuSet::from_iter(near.iter().skip(near.len() - proxies));
            let (list, rest) = (joined(own.iter().map(u32::from), ","), undisturbed.without(&own));
            let prefix = format!("NCCL_PROXY_CPUSET={list} taskset -c {rest}");
            launch::behind(&prefix, context)
                .followed_by(replacing)
                .followed_by(", from NCCL 2.28 on")
        } else if self.cause == NarrowBinding && is_wider {
            launch::on(best, context)
                .followed_by(replacing)
                .followed_by(format!(". Its {busy} busy threads need more CPUs still"))
        } else {
            let who = match context.cpuset.as_ref() {
                Some(cpuset) => room.owner().can_give("more", Some(cpuset)),
                None if self.is_outsider() => "Keep other work off this host".to_owned(),
                None => "Run fewer ranks, threads or data loader workers on this host".to_owned(),
            };
            let free = counted(undisturbed.len() as u64, "undisturbed CPU");
            format!("the job's threads need more than its {free}. {who}").into()
        }
    }
}
