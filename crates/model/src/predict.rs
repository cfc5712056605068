//! A collective's time from α and β.

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use super::figures::{Figures, Fitted};
use super::line::Line;
use super::{Algorithm, Collective, Operation, Sides};

#[derive(Clone, Copy, Serialize)]
pub struct Fabric {
    #[serde(flatten)]
    pub sides: Sides<Figures>,
    pub rails: u32,
    /// The share of its rate that an oversubscribed leaf leaves each flow.
    pub flow_share: f64,
}

#[derive(Serialize)]
pub struct Prediction {
    schema: u32,
    pub time_us: f64,
    pub latency_term_us: f64,
    pub bandwidth_term_us: f64,
    #[serde(flatten)]
    pub collective: Collective,
    pub bytes: u64,
    pub steps: Sides<u32>,
    pub algbw_gb_s: Option<f64>,
    pub busbw_gb_s: Option<f64>,
    /// The size at which the two terms are equal.
    pub crossover_bytes: Option<u64>,
    pub alternatives: Vec<Alternative>,
    #[serde(flatten)]
    pub fabric: Fabric,
    pub notes: Vec<String>,
}

#[derive(Serialize)]
pub struct Alternative {
    pub algorithm: Algorithm,
    pub time_us: f64,
    pub faster: Faster,
    /// The size at which both algorithms take as long.
    pub crossover_bytes: Option<u64>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Faster {
    Always,
    Never,
    Below,
    Above,
}

/// `oversubscription` is a leaf's ports down over its ports up. `crossing` of its flows leave it.
pub fn flow_share(oversubscription: f64, crossing: f64) -> f64 {
    (oversubscription * crossing).max(1.0).recip()
}

impl Fabric {
    fn line(&self, collective: Collective) -> Result<Line> {
        let (Sides { intra, inter }, steps) = (self.sides, collective.steps());
        let latency = |steps: u32, side: Figures, place: &str, flag: &str| {
            match steps {
            0 => Ok(0.0),
            _ => side.alpha_us.map(|alpha| alpha * f64::from(steps)).with_context(|| {
                format!("α {place} is not known. Give --alpha or {flag}, such as 5us, or --fit or --from")
            }),
        }
        };
        let latency_us = latency(steps.intra, intra, "within a host", "--alpha-intra")?
            + latency(steps.inter, inter, "between hosts", "--alpha-inter")?;
        Ok(Line { latency_us, us_per_byte: self.us_per_byte(collective)? })
    }

    fn us_per_byte(&self, collective: Collective) -> Result<f64> {
        let within = self.sides.intra.beta_gb_s.map(|beta| 1e-3 / beta);
        let factor = collective.traffic_factor();
        if collective.ranks == 1 {
            return Ok(0.0);
        }
        if collective.hosts == 1 {
            let missing = "β within a host is not known. Give --beta, such as 25GB/s, or a --fit that has one";
            return Ok(factor * within.context(missing)?);
        }
        let missing = "β between hosts is not known. Give --beta-inter, such as 400Gb/s, or a --fit that has one";
        let rail = self.sides.inter.beta_gb_s.context(missing)?;
        let between = 1e-3 / (rail * f64::from(self.rails) * self.flow_share);
        let has_phases =
            collective.algorithm == Algorithm::Hierarchical && collective.steps().intra > 0;
        ensure!(
            within.is_some() || !has_phases,
            "the hierarchical algorithm needs β within a host. Give --beta-intra"
        );
        let within = within.filter(|_| collective.steps().intra > 0).unwrap_or(0.0);
        let (local, hosts) = (collective.ranks_per_host(), collective.hosts);
        Ok(match (collective.operation, collective.algorithm) {
            // The phases follow one another. A host's ranks each send their share over its rails.
            (Operation::AllReduce, Algorithm::Hierarchical) => {
                let factor = |ranks| Operation::AllReduce.bus_factor(ranks);
                factor(local) * within + factor(hosts) * between
            }
            (Operation::AllToAll, _) | (Operation::AllReduce, Algorithm::Direct) => {
                let (local, ranks) = (f64::from(local), f64::from(collective.ranks));
                ((local - 1.0) * within).max(local * (ranks - local) * between) * factor
                    / (ranks - 1.0)
            }
            _ => factor * within.max(between),
        })
    }
}

/// Where two lines meet, if that is at a size above zero.
fn meeting(a: Line, b: Line) -> Option<u64> {
    let bytes = (a.latency_us - b.latency_us) / (b.us_per_byte - a.us_per_byte);
    (1.0..1e18).contains(&bytes).then(|| bytes.round() as u64)
}

impl Prediction {
    /// With `curve`, times follow that fit's segments and not one line.
    pub fn new(
        collective: Collective,
        bytes: u64,
        fabric: Fabric,
        curve: Option<&Fitted>,
    ) -> Result<Self> {
        let line = fabric.line(collective)?;
        let on_curve = |collective| curve?.time_us(collective, bytes);
        let time =
            |collective, line: Line| on_curve(collective).unwrap_or(line.time_us(bytes as f64));
        let alternative = |algorithm| {
            let other = Collective { algorithm, ..collective };
            let others = fabric.line(other).ok()?;
            let crossover_bytes = meeting(line, others);
            let faster = match crossover_bytes {
                Some(_) if others.latency_us < line.latency_us => Faster::Below,
                Some(_) => Faster::Above,
                None if others.time_us(1e6) < line.time_us(1e6) * (1.0 - 1e-9) => Faster::Always,
                None => Faster::Never,
            };
            Some(Alternative { algorithm, time_us: time(other, others), faster, crossover_bytes })
        };
        // With one host, or one rank on each, the hierarchical algorithm is the ring.
        let has_levels = (2..collective.ranks).contains(&collective.hosts);
        let algorithms = [
            Some(Algorithm::Ring),
            Some(Algorithm::Tree),
            has_levels.then_some(Algorithm::Hierarchical),
        ];
        let has_choice = collective.operation == Operation::AllReduce && collective.ranks > 2;
        let others =
            algorithms.into_iter().flatten().filter(|it| has_choice && *it != collective.algorithm);

        let time_us = time(collective, line);
        let latency_term_us = line.latency_us.min(time_us);
        let algbw_gb_s = (time_us > 0.0).then(|| bytes as f64 / time_us / 1e3);
        let unlimited = collective.hosts > 1
            && collective.steps().intra > 0
            && fabric.sides.intra.beta_gb_s.is_none();
        let notes = [
            on_curve(collective).map(|_| "The time follows the fit's segments. The sizes at which something takes over follow its α and β."),
            unlimited.then_some("β within a host is not known, so it is taken not to limit. --beta-intra gives it."),
        ];
        Ok(Self {
            schema: 1,
            time_us,
            latency_term_us,
            bandwidth_term_us: time_us - latency_term_us,
            collective,
            bytes,
            steps: collective.steps(),
            algbw_gb_s,
            busbw_gb_s: algbw_gb_s
                .map(|rate| rate * collective.operation.bus_factor(collective.ranks)),
            crossover_bytes: meeting(
                Line { us_per_byte: 0.0, ..line },
                Line { latency_us: 0.0, ..line },
            ),
            alternatives: others.filter_map(alternative).collect(),
            fabric,
            notes: notes.into_iter().flatten().map(str::to_owned).collect(),
        })
    }
}
