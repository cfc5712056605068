//! The waterfalls: which steps get one, and their lanes.

use commprobe_analysis::detail::{Filling, Gap, Scene, Spotlight};
use commprobe_analysis::replay::{Turn, TurnKind};
use commprobe_diagnosis::{Diagnosed, Finding, FindingKind};
use commprobe_report::{Report, StepEntry};
use commprobe_text::names::hop_name;
use commprobe_text::units::counted;
use serde_json::{Value, json};

use super::{findings, hops};
use crate::text::threads;

pub const MAX_CITED: usize = 18;
/// Enough to see steps come, and then cease.
const AROUND_A_HANG_NS: u64 = 1_000_000;

/// The steps that a finding cites, or the last one of a rank that stopped.
pub fn cited<'a>(report: &'a Report, finding: &Finding) -> Vec<Spotlight<'a>> {
    if finding.cause == FindingKind::StalledRank {
        let member = finding.pid.and_then(|pid| report.evidence.members.get(&pid));
        let last = member.and_then(|member| member.last_step.as_ref());
        return Vec::from_iter(last.map(|step| Spotlight { step, margin_ns: AROUND_A_HANG_NS }));
    }
    let references = finding.price.iter().flat_map(|price| &price.steps);
    let steps = references.filter_map(|wanted| {
        report.evidence.slow_steps.iter().map(|slow| &slow.entry).find(|step| {
            (&step.hop, step.start_ns, step.alpha_ns)
                == (&wanted.hop, wanted.start_ns, wanted.alpha_ns)
        })
    });
    steps.map(|step| Spotlight { step, margin_ns: 0 }).collect()
}

fn number_of(step: &StepEntry, all: &[Spotlight]) -> Option<usize> {
    all.iter().map(|it| it.step).position(|other| {
        (&other.hop, other.basis, other.start_ns, other.alpha_ns)
            == (&step.hop, step.basis, step.start_ns, step.alpha_ns)
    })
}

/// The findings' steps, and then the slowest.
pub fn spotlights(diagnosed: &Diagnosed) -> Vec<Spotlight<'_>> {
    let report = &diagnosed.report;
    let cited = findings::shown(diagnosed).flat_map(|finding| cited(report, finding));
    let slowest = report.slowest_steps.iter().map(|step| Spotlight { step, margin_ns: 0 });
    let mut all = Vec::new();
    for spotlight in cited.take(MAX_CITED).chain(slowest) {
        if spotlight.step.start_ns.is_some() && number_of(spotlight.step, &all).is_none() {
            all.push(spotlight);
        }
    }
    all
}

pub fn numbers_for(report: &Report, finding: &Finding, all: &[Spotlight]) -> Vec<usize> {
    cited(report, finding).iter().filter_map(|it| number_of(it.step, all)).collect()
}

fn turn(report: &Report, scene: &Scene, turn: &Turn) -> Value {
    let name = turn.name.as_deref().unwrap_or("?");
    let (kind, name) = match turn.kind {
        TurnKind::Interrupt => ("interrupt", format!("irq {name}")),
        TurnKind::Other => ("other", format!("{name} (tid {})", turn.tid)),
        TurnKind::Traced => {
            let thread = report.threads.iter().find(|thread| thread.tid == turn.tid);
            let name = thread.map_or(name.to_owned(), threads::name);
            let kind = if scene.threads.contains(&turn.tid) { "own" } else { "job" };
            (kind, format!("{name} (tid {})", turn.tid))
        }
    };
    json!({ "cpu": turn.cpu, "kind": kind, "name": name, "span": [turn.start_ns, turn.end_ns] })
}

fn gap(Gap { cpu, span, filling }: &Gap) -> Value {
    let (kind, name) = match filling {
        Filling::ShortTurns { count, mostly } => (
            "short",
            format!(
                "{}, mostly {}",
                counted(*count, "short turn"),
                mostly.as_deref().unwrap_or("?")
            ),
        ),
        Filling::Idle => ("idle", "idle when last seen".to_owned()),
        Filling::Unrecorded => ("unrecorded", "not recorded".to_owned()),
    };
    json!({ "cpu": cpu, "kind": kind, "name": name, "span": span })
}

pub fn waterfall(report: &Report, spotlit: &StepEntry, scene: &Scene) -> Value {
    let lanes =
        hops::named(report, &scene.hops).into_iter().zip(&scene.hops).map(|(hop, place)| {
            let steps = scene.steps.iter().filter(|step| step.hop == *place).map(|step| {
            let stages = step.stages.iter().map(|it| (it.name, it.start_ns, it.end_ns));
            let stages: Vec<_> = stages.collect();
            json!({ "is_spotlit": step.is_spotlit, "alpha_ns": step.alpha_ns, "stages": stages })
        });
            json!({ "name": hop.0, "steps": steps.collect::<Vec<_>>() })
        });
    json!({
        "name": hop_name(spotlit.from.as_deref(), spotlit.to.as_deref()),
        "step": spotlit,
        "span": [scene.from_ns, scene.to_ns],
        "lanes": lanes.collect::<Vec<_>>(),
        "turns": scene.turns.iter().map(|it| turn(report, scene, it)).chain(scene.gaps.iter().map(gap)).collect::<Vec<_>>(),
        "is_thinned": scene.is_thinned,
    })
}
