//! One collective, at each size in turn.

use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, ensure};
use commprobe_model::{Algorithm, Collective, Fit, Operation};
use commprobe_text::units;

use super::placement::{Roster, Transports};
use super::results::{Sweep, place, row};
use super::{Coordinator, Team, phases};
use crate::fifo::{ELEMENT_BYTES, SLOTS};
use crate::plan::{DeviceKind, Plan};
use crate::rendezvous::protocol::Member;
use crate::schedule::{Pattern, Schedule};
use crate::signals::SIGNALS;

/// A FIFO of these stays in a core's cache.
const CACHED_SLOT_BYTES: u64 = 32 << 10;
/// As NCCL's.
pub(super) const SLOT_BYTES: u64 = 512 << 10;
/// One block of a GPU cannot fill a link.
const GPU_CHANNELS: u32 = 8;

/// Leaves what it has measured in `result`, even if it then fails.
pub fn run(
    coordinator: &mut Coordinator,
    result: &mut Option<Sweep>,
    progress: impl Fn(&str),
) -> Result<()> {
    let (plan, roster) = (coordinator.plan, coordinator.survey()?);
    let mut members = roster.members();
    if plan.operation == Operation::PingPong && members.len() > 2 {
        // Across hosts if it can be, as that is the link that is asked about.
        let far = members.iter().position(|member| member.host != 0).unwrap_or(1);
        members = vec![members[0], members[far]];
    }
    let transports = roster.transports(plan, &members)?;
    let (schedule, mut seats) = (schedule(plan, &members, transports)?, Vec::new());
    for host in members.chunk_by(|one, other| one.host == other.host) {
        let ranks: Vec<_> = host.iter().map(|member| member.rank).collect();
        check_memory(&roster, &ranks, plan, &schedule)?;
        seats.extend(roster.seats(&ranks, &plan.overrides, plan, transports.network)?);
    }
    let placed = members
        .iter()
        .zip(&seats)
        .map(|(member, seat)| place(&roster, member.rank, seat, transports));
    let placed: Vec<_> = placed.collect();
    let rates: Vec<_> = placed.iter().map(|seat| seat.link_gb_s).collect();
    let teams = &mut [Team::of(schedule, &members, transports, seats)];
    let gpu_path = coordinator.connect(teams)?;
    teams[0].failure.take().map_or(Ok(()), Err)?;

    let (ranks, hosts) = (
        members.len() as u32,
        members.chunk_by(|one, other| one.host == other.host).count() as u32,
    );
    let collective =
        Collective { operation: plan.operation, algorithm: plan.algorithm, ranks, hosts };
    let sweep = result.insert(Sweep {
        schema: 1,
        benchmark: "commprobe",
        collective,
        transport: transports.network.unwrap_or(transports.within_host),
        transport_within_hosts: transports.within_host,
        device: plan.device,
        gpu_path,
        channels: schedule.channels,
        group: (plan.algorithm == Algorithm::Hierarchical).then_some(schedule.group),
        link_gb_s: rates.iter().flatten().copied().reduce(f64::min),
        seats: placed,
        rows: Vec::new(),
        fit: Fit::default(),
        error: None,
    });
    let mut measure = || {
        for (index, size) in
            plan.sizes.iter().enumerate().take_while(|_| !SIGNALS.is_interrupted.load(Relaxed))
        {
            progress(&format!(
                "size {} of {}: {}",
                index + 1,
                plan.sizes.len(),
                units::bytes(*size)
            ));
            let measured = coordinator
                .run(teams, *size as usize / ELEMENT_BYTES, plan.length)?
                .pop()
                .unwrap_or_default();
            teams[0].failure.take().map_or(Ok(()), Err)?;
            let phases_ns = phases::explain(&teams[0].sessions, &measured, &rates);
            sweep.rows.extend(row(*size, collective, &measured, phases_ns));
        }
        Ok(())
    };
    let measured: Result<()> = measure();
    let points: Vec<_> = sweep.rows.iter().map(|row| (row.size, row.time_us)).collect();
    sweep.fit = Fit::of_benchmark(&points, collective);
    measured.inspect_err(|error| sweep.error = Some(format!("{error:#}")))
}

fn schedule(plan: &Plan, members: &[Member], transports: Transports) -> Result<Schedule> {
    let ranks = members.len();
    let hosts: Vec<_> =
        members.chunk_by(|one, other| one.host == other.host).map(<[_]>::len).collect();
    // One host is split in two, or into as few groups as divide it.
    let fits = |group: &usize| hosts.iter().all(|ranks| ranks % group == 0) && *group < ranks;
    let group =
        plan.group.map_or_else(|| (1..ranks).rfind(fits).unwrap_or(1), |group| group as usize);
    ensure!(ranks.is_multiple_of(group), "--group {group} does not divide {ranks} ranks");
    let is_cuda = plan.device == DeviceKind::Cuda;
    let channels = plan.channels.unwrap_or(if is_cuda { GPU_CHANNELS } else { 1 }) as usize;
    let is_cached = !is_cuda && transports.network.is_none();
    let slot_bytes =
        plan.slot_bytes.unwrap_or(if is_cached { CACHED_SLOT_BYTES } else { SLOT_BYTES });
    let pattern = Pattern::Collective(plan.operation, plan.algorithm);
    let slot_elements = slot_bytes as usize / ELEMENT_BYTES;
    let schedule = Schedule { pattern, ranks, group, channels, slot_elements };
    let largest =
        schedule.block_elements(plan.sizes.last().map_or(0, |size| *size as usize / ELEMENT_BYTES));
    Ok(Schedule { slot_elements: slot_elements.min(largest.max(1)), ..schedule })
}

/// Running out of memory would wake the OOM killer, perhaps on someone else's job.
fn check_memory(roster: &Roster, ranks: &[u32], plan: &Plan, schedule: &Schedule) -> Result<()> {
    let (facts, size) = (roster.of(ranks[0]), plan.sizes.last().copied().unwrap_or(0));
    let ends = (0..schedule.ranks.min(2))
        .map(|at| schedule.peers(at).iter().map(|peers| peers.len()).sum())
        .max();
    let slot_bytes = (schedule.slot_elements * ELEMENT_BYTES) as u64;
    let fifos = (ends.unwrap_or(0usize) * schedule.channels) as u64 * SLOTS * slot_bytes;
    let steps = (size / slot_bytes) * 2 * size_of::<crate::schedule::Step>() as u64;
    let needed = (fifos + steps + if plan.device == DeviceKind::Cpu { 2 * size } else { 0 })
        * ranks.len() as u64;
    ensure!(
        facts.free_bytes.is_none_or(|free| needed < free),
        "the ranks on {} would need {} of memory, and {} is free: lower -e or --channels, or use fewer ranks",
        facts.host,
        units::bytes(needed),
        units::or_absent(facts.free_bytes, units::bytes),
    );
    Ok(())
}
