//! Gathers what the diagnosis needs of each process and connection.

use std::collections::BTreeMap;

use commprobe_report::{Delays, Evidence, Failure, Member, PortLoad, Sampled, SlowStep};
use commprobe_topology::Port;
use commprobe_topology::cpu_list::CpuSet;
use commprobe_trace::{Pid, Timestamp};

use super::{hops, workers};
use crate::Analyser;
use crate::calls::Judged;
use crate::impact::NOTICEABLE_NS;
use crate::port_use::PortUse;
use crate::threads::Thread;

/// An answer is late if it takes this many times as long as the job's usual one.
const UNUSUAL: u64 = 8;
/// This many frozen ticks, and one a second.
const UNSTEADY_TICKS: u64 = 3;
const MAX_FAILURES: usize = 256;

pub fn gather(analyser: &Analyser, judged: &Judged) -> Evidence {
    let picked = workers::pick(analyser);
    let topology = analyser.placement.topology.iter();
    let nics = topology.clone().flat_map(|host| &host.nics);
    let usable = nics
        .clone()
        .filter(|nic| nic.is_rdma != Some(false) && nic.ports.iter().any(Port::is_usable));
    let nodes = analyser
        .capture
        .start
        .nodes
        .iter()
        .filter_map(|(node, cpus)| Some((*node, CpuSet::from_list(cpus)?)));
    Evidence {
        workers: workers::all(analyser, &picked),
        members: members(analyser, &picked),
        calls: judged.evidence(0, analyser.start()),
        sampled: sampled(analyser),
        throttlings: workers::throttlings(analyser, &picked),
        failures: failures(analyser),
        slow_steps: slow_steps(analyser),
        nodes: nodes.filter(|node| !node.1.is_empty()).take(1024).collect(),
        foreign_ns: foreign_ns(analyser),
        nic_nodes: usable
            .filter_map(|nic| Some((nic.device.name.clone(), nic.device.numa_node?)))
            .collect(),
        is_virtual: topology.into_iter().any(|host| host.processor.is_virtual == Some(true)),
        software_devices: nics
            .filter(|nic| nic.is_software)
            .map(|nic| nic.device.name.clone())
            .collect(),
        ports: ports(analyser),
        stolen_ns: analyser.impact.stolen_ns,
        usual_flights: [None; 2],
        is_unsteady: analyser.scheduler.frozen_ticks
            >= UNSTEADY_TICKS.max(analyser.capture.duration() / 1_000_000_000),
    }
}

fn foreign_ns(analyser: &Analyser) -> BTreeMap<u16, u64> {
    let busy = analyser.impact.busy_ms.iter().filter(|_| analyser.capture.sees_scheduler);
    let mut left = BTreeMap::from_iter(busy.map(|(cpu, ms)| (*cpu, ms.saturating_mul(1_000_000))));
    for (cpu, ns) in analyser.threads.iter().flat_map(|thread| &thread.on_cpu_by_cpu) {
        left.entry(*cpu).and_modify(|left| *left = left.saturating_sub(*ns));
    }
    left
}

fn sampled(analyser: &Analyser) -> BTreeMap<Pid, Sampled> {
    let mut all = analyser.samples.processes.clone();
    for (pid, sampled) in &mut all {
        sampled.rank = analyser.ranks.of_process(*pid);
        sampled.parent = analyser.names.process(*pid).and_then(|process| process.parent);
    }
    for (caller, participant) in &analyser.calls.participants {
        all.entry(caller.pid).and_modify(|sampled| sampled.last_call = participant.last_call);
    }
    all
}

fn ports(analyser: &Analyser) -> Vec<PortLoad> {
    let users: BTreeMap<_, _> =
        analyser.pairing.queues().qps.iter().map(|qp| (qp.port, &qp.info)).collect();
    let each = users.into_iter().filter_map(|(port, user)| {
        let PortUse { bytes, large_steps, busy_ns, .. } = *analyser.ledger.port_uses.get(port)?;
        let (device, nominal_bytes_per_second) = (user.device.clone()?, user.bytes_per_second);
        Some(PortLoad { device, nominal_bytes_per_second, bytes, large_steps, busy_ns })
    });
    each.collect()
}

fn since_start(analyser: &Analyser, time: Timestamp) -> u64 {
    time.since(analyser.capture.start.time)
}

/// The ranks, and whatever else works or connects. A rank's number passes to its helpers, so of
/// those that only have one, the oldest counts.
fn member_pids(analyser: &Analyser, picked: &[&Thread]) -> Vec<Pid> {
    let exchanges = analyser.impact.exchanges.iter().map(|exchange| exchange.pid);
    let mut pids: Vec<_> = picked.iter().filter_map(|thread| thread.pid).chain(exchanges).collect();
    pids.extend(analyser.calls.participants.keys().map(|caller| caller.pid));
    let mut by_rank = BTreeMap::new();
    for (rank, pid) in analyser
        .names
        .processes()
        .filter_map(|it| Some((analyser.ranks.of_process(it.pid)?, it.pid)))
    {
        by_rank.entry(rank).and_modify(|oldest| *oldest = pid.min(*oldest)).or_insert(pid);
    }
    for rank in pids.iter().filter_map(|pid| analyser.ranks.of_process(*pid)) {
        by_rank.remove(&rank);
    }
    pids.extend(by_rank.into_values().take(1024));
    pids
}

fn members(analyser: &Analyser, picked: &[&Thread]) -> BTreeMap<Pid, Member> {
    let impact = &analyser.impact;
    let member = |pid: Pid| {
        let process = analyser.names.process(pid);
        let member = Member {
            name: process.map(|process| process.name.clone()).unwrap_or_default(),
            rank: analyser.ranks.of_process(pid),
            slurm_job: process.and_then(|process| process.job.as_ref()?.slurm_job),
            launch_context: impact.launch_context.get(&pid).cloned().unwrap_or_default(),
            ending: impact
                .endings
                .get(&pid)
                .map(|ending| (since_start(analyser, ending.time), ending.status)),
            idle_since: analyser.capture.sees_scheduler.then_some(0),
            ..Member::default()
        };
        (pid, member)
    };
    let mut members: BTreeMap<_, _> =
        member_pids(analyser, picked).into_iter().map(member).collect();
    for thread_state in &impact.thread_states {
        members
            .entry(thread_state.pid)
            .and_modify(|member| member.thread_states.push(thread_state.clone()));
    }
    for qp in
        analyser.pairing.queues().qps.iter().filter(|qp| qp.blind_until > analyser.capture.end())
    {
        members.entry(qp.info.pid).and_modify(|member| member.is_unseen_at_end = true);
    }
    add_threads(analyser, &mut members);
    add_lateness(analyser, &mut members);
    add_connections(analyser, &mut members);
    members
}

fn add_threads(analyser: &Analyser, members: &mut BTreeMap<Pid, Member>) {
    for thread in analyser.threads.iter() {
        let Some(member) = thread.pid.and_then(|pid| members.get_mut(&pid)) else { continue };
        if workers::is_busy(analyser, thread) {
            member.busy_threads.push((thread.tid, workers::longest_mask(analyser, thread)));
        }
        if thread.pid == Some(thread.tid.as_process()) {
            member.main_thread_allowed = workers::longest_mask(analyser, thread);
            member.main_thread_stalled_ns = thread.stalls.total_ns;
        }
        member.has_run |= thread.on_cpu_ns > 0 || thread.calls.first != Timestamp::NEVER;
        if thread.ended.is_none() {
            member.idle_since = member
                .idle_since
                .zip(workers::asleep_since(analyser, thread))
                .map(|(others, own)| own.max(others));
        }
        let last = Some(thread.calls.last_transfer).filter(|time| *time != Timestamp::NEVER);
        member.last_transfer =
            member.last_transfer.max(last.map(|time| since_start(analyser, time)));
    }
}

fn add_lateness(analyser: &Analyser, members: &mut BTreeMap<Pid, Member>) {
    let exchanges = &analyser.impact.exchanges;
    // In a pipeline every stage takes long to answer. The slower half may be the fault.
    let mut usual: Vec<_> =
        exchanges.iter().filter_map(|exchange| exchange.responses.median()).collect();
    usual.sort_unstable();
    let usual = usual.get(usual.len().saturating_sub(1) / 2).copied().unwrap_or(0);
    let floor = NOTICEABLE_NS.max(usual.saturating_mul(UNUSUAL));
    // Where every step is slow, data lies unclaimed for a while at every rank.
    let alphas = analyser.hops.all.iter().filter_map(|hop| hop.totals.alpha.percentile(50.0));
    let absence_floor = floor.max(alphas.min().unwrap_or(0).saturating_mul(UNUSUAL));
    for exchange in exchanges.iter().filter(|exchange| !exchange.is_lopsided) {
        let Some(member) = members.get_mut(&exchange.pid) else { continue };
        let (responses, absences) =
            (exchange.responses.from(floor), exchange.absences.from(absence_floor));
        member.late = Delays {
            count: responses.0 + absences.0,
            total_ns: responses.1.saturating_add(absences.1),
            longest_ns: exchange.longest.1,
            longest_at: since_start(analyser, exchange.longest.0),
        };
        member.owing_since = exchange.owing_since.map(|time| since_start(analyser, time));
    }
}

fn add_connections(analyser: &Analyser, members: &mut BTreeMap<Pid, Member>) {
    let queues = analyser.pairing.queues();
    for qp in queues.of_proxies() {
        let peer = qp.peer.map(|peer| queues[peer].info.pid);
        if let Some(member) = members.get_mut(&qp.info.pid) {
            member.peers.extend(peer.filter(|peer| *peer != qp.info.pid));
            member.has_untraced_peer |= peer.is_none() && !qp.is_looped();
            member.unacknowledged += qp.left_over.unacknowledged;
            let address = qp.info.peer_address.clone();
            member
                .awaited
                .extend(address.filter(|_| peer.is_none() && qp.left_over.unacknowledged > 0));
        }
        if let Some(receiver) = peer.and_then(|pid| members.get_mut(&pid)) {
            receiver.unclaimed += qp.left_over.unreceived;
        }
    }
    let mut last_steps = BTreeMap::new();
    for hop in &analyser.hops.all {
        let (qp, Some(step)) = (&queues[hop.qp], &hop.last_complete) else { continue };
        for pid in
            [Some(qp.info.pid), qp.peer.map(|peer| queues[peer].info.pid)].into_iter().flatten()
        {
            let last = last_steps.entry(pid).or_insert(step);
            *last = if step.end > last.end { step } else { last };
        }
    }
    for (pid, step) in last_steps {
        members
            .entry(pid)
            .and_modify(|member| member.last_step = Some(super::step(analyser, step)));
    }
}

fn failures(analyser: &Analyser) -> Vec<Failure> {
    let qps = analyser.pairing.queues().qps.iter();
    let mut failed: Vec<_> = qps.filter_map(|qp| Some((qp, qp.failure?))).collect();
    failed.sort_by_key(|(_, failure)| failure.time);
    let failures = failed.into_iter().take(MAX_FAILURES).map(|(qp, failure)| {
        let (near, far) = hops::both_ends(analyser, qp, &[qp]);
        let at = since_start(analyser, failure.time);
        let (status, tid) = failure.poll.unzip();
        Failure { status, count: failure.count, at, tid, near, far }
    });
    failures.collect()
}

fn slow_steps(analyser: &Analyser) -> Vec<SlowStep> {
    let kept = analyser.impact.slow_steps.iter();
    let steps = kept.flat_map(|((hop, cause), steps)| {
        let (sender, receiver) = hops::ends(analyser, &analyser.hops.all[*hop]);
        steps.iter().map(move |step| SlowStep {
            cause: *cause,
            pids: [sender.pid, receiver.pid],
            entry: super::step(analyser, step),
        })
    });
    let mut steps: Vec<_> = steps.collect();
    steps.sort_by_key(|step| (std::cmp::Reverse(step.entry.alpha_ns), step.entry.start_ns));
    steps
}
