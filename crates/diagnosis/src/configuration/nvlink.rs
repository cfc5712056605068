//! `nvlink-inactive`. Cards without a bridge, and some models, have links that never come up, so a
//! GPU is judged only against the others of its model.

use commprobe_topology::{Fabric, Gpu, LinkEnd, Origin};

use super::symptom::Symptom;
use super::{Checkup, Machine, commonest};
use crate::{Action, FindingKind, Severity, When};

/// Meshes bond one or two links, unevenly. Bridges and switches bond at least this many.
const FEWEST_BONDED: u32 = 4;

pub fn check(checkup: &mut Checkup, machine: &Machine) {
    let topology = &machine.topology;
    for gpu in &topology.gpus {
        let twins =
            topology.gpus.iter().filter(|twin| (&twin.model, twin.sm) == (&gpu.model, gpu.sm));
        let shortfall = match (topology.origin, gpu.inactive_links, &gpu.links) {
            (_, _, None) => {
                let how = "run doctor where the GPUs' driver and its NVML library are";
                checkup.skip(
                    &[FindingKind::NvlinkInactive],
                    "the GPUs' links cannot be seen",
                    Some(how),
                );
                None
            }
            (_, Some(down), _) => by_state(gpu, down, twins),
            (Origin::Sysfs, None, _) => None,
            (_, None, _) => by_count(gpu, twins),
        };
        let Some((severity, evidence)) = shortfall else { continue };
        let subject = machine.subject(Some(&gpu.device.name));
        let symptom = Symptom::new(FindingKind::NvlinkInactive, severity, subject, evidence)
            .operand(gpu.index)
            .involving(&gpu.device)
            .fix_for_all(When::Check, |all| {
                Action::run(format!("for gpu in {all}; do nvidia-smi nvlink -s -i $gpu; done"))
            })
            .fix(
                When::Repair,
                "drain the host and power-cycle it. If it stays, have the board serviced",
            )
            .risk("It ends every job on the host.");
        checkup.raise(symptom);
    }
}

fn by_state<'a>(
    gpu: &Gpu,
    down: u32,
    twins: impl Iterator<Item = &'a Gpu>,
) -> Option<(Severity, String)> {
    let best = twins.filter_map(|twin| twin.inactive_links).min().filter(|best| *best < down)?;
    let has_none_up = gpu.links.iter().flatten().next().is_none();
    let (severity, note) = match gpu.links_to(LinkEnd::Switch) {
        Some(_) => (Severity::Critical, ""),
        None if has_none_up => (Severity::Info, " That is normal under MIG, or without a bridge."),
        None => (Severity::Warning, ""),
    };
    Some((
        severity,
        format!(
            "{down} of the NVLinks are down, against {best} on another GPU of this model.{note}"
        ),
    ))
}

/// Files list only the links that are up.
fn by_count<'a>(gpu: &Gpu, twins: impl Iterator<Item = &'a Gpu>) -> Option<(Severity, String)> {
    let widest = |gpu: &Gpu| {
        let links = gpu.links.iter().flatten().filter(|link| link.fabric == Fabric::NvLink);
        links.filter(|link| link.to != LinkEnd::Cpu).map(|link| link.count).max()
    };
    let (own, (usual, count)) = (widest(gpu)?, commonest(twins.filter_map(widest))?);
    let evidence = format!("{own} bonded NVLinks, against {usual} on {count} other GPUs.");
    (own < usual && usual >= FEWEST_BONDED).then_some((Severity::Warning, evidence))
}
