//! The α and β that a prediction rests on, from fits and topologies.

use anyhow::{Context, Result, ensure};
use commprobe_topology::{Class, Nic, Topology};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::assessment::Scope;
use super::curve::Curve;
use super::healthy::{STEP_BETWEEN_GPUS, STEP_BETWEEN_HOSTS};
use super::place::Network;
use super::{Algorithm, Collective, Operation, Sides};

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Figures {
    pub alpha_us: Option<f64>,
    /// Between hosts, one rail's.
    pub beta_gb_s: Option<f64>,
}

impl Figures {
    fn or(self, other: Self) -> Self {
        Self {
            alpha_us: self.alpha_us.or(other.alpha_us),
            beta_gb_s: self.beta_gb_s.or(other.beta_gb_s),
        }
    }
}

impl Sides<Figures> {
    pub fn or(self, other: Self) -> Self {
        Self { intra: self.intra.or(other.intra), inter: self.inter.or(other.inter) }
    }
}

/// One fit, or one side of an export, as their JSON has it.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Fitted {
    #[serde(flatten)]
    figures: Figures,
    pub scope: Option<Scope>,
    pub operation: Option<Operation>,
    pub algorithm: Option<Algorithm>,
    pub ranks: Option<u32>,
    pub hosts: Option<u32>,
    pub failure: Option<String>,
    steps: Option<u32>,
    traffic_factor: Option<f64>,
    segments: Curve,
}

impl Fitted {
    /// From what `model fit --json` or `model export --json` printed.
    pub fn all_in(json: &Value) -> Result<Vec<Self>> {
        let parse = |json: &Value| Self::deserialize(json).context("its JSON is altered");
        let side = |json, scope| Ok(Self { scope: Some(scope), ..parse(json)? });
        let all: Result<Vec<_>> = match (&json["fits"], &json["intra"], &json["inter"]) {
            (Value::Array(fits), ..) => fits.iter().map(parse).collect(),
            (_, Value::Null, _) | (.., Value::Null) => parse(json).map(|only| vec![only]),
            (_, intra, inter) => {
                [side(intra, Scope::Intra), side(inter, Scope::Inter)].into_iter().collect()
            }
        };
        let mut all = all?;
        all.retain(|it| {
            it.scope != Some(Scope::Local) && it.figures.alpha_us.or(it.figures.beta_gb_s).is_some()
        });
        ensure!(
            !all.is_empty(),
            "it gives no α or β of a link between ranks. Give a sweep, or the JSON of `model fit` or `model export`"
        );
        let is_sound = |Figures { alpha_us, beta_gb_s }| {
            alpha_us.is_none_or(|it| it >= 0.0) && beta_gb_s.is_none_or(|it| it > 0.0)
        };
        ensure!(
            all.iter().all(|it| is_sound(it.figures)),
            "it has an α below zero, or a β that is not above it"
        );
        Ok(all)
    }

    pub fn sides(&self) -> Sides<Figures> {
        let (own, none) = (self.figures, Figures::default());
        match self.scope {
            Some(Scope::Intra) => Sides { intra: own, inter: none },
            Some(Scope::Inter) => Sides { intra: none, inter: own },
            Some(Scope::Mixed) => Sides { intra: Figures { beta_gb_s: None, ..own }, inter: own },
            _ => Sides { intra: own, inter: own },
        }
    }

    /// The time on the fit's own curve, where each step carried as many bytes as one of these does.
    pub fn time_us(&self, collective: Collective, bytes: u64) -> Option<f64> {
        self.figures.alpha_us.and(self.figures.beta_gb_s)?;
        let steps = f64::from(collective.steps().total()) / f64::from(self.steps?);
        let traffic = collective.traffic_factor() / self.traffic_factor?;
        Some(steps * self.segments.time_us(bytes as f64 * traffic / steps)?)
            .filter(|it| it.is_finite())
    }
}

/// What a host's first `ranks` GPUs and their NICs should give, and how many rails those are.
pub fn of_topology(topology: &Topology, ranks: usize) -> (Sides<Figures>, Option<u32>) {
    let gpus = &topology.gpus[..ranks.min(topology.gpus.len())];
    let has_p2p = gpus.windows(2).all(|pair| {
        topology
            .path(&pair[0].device, &pair[1].device)
            .class
            .is_some_and(|class| class <= Class::Pxb)
    });
    let intra = Figures {
        alpha_us: Some(STEP_BETWEEN_GPUS.usual_us[usize::from(!has_p2p)]),
        beta_gb_s: Network::of(topology).ring_gb_s(gpus.len()),
    };
    let mut rails = std::collections::BTreeMap::new();
    for gpu in gpus {
        let nearest = topology.nearest_nics(&gpu.device).map(|found| found.1).unwrap_or_default();
        // A GPU drives one card, with all its ports.
        let card = |nic: &Nic| {
            (
                nic.device.bus_id.map(|id| id.slot()),
                nic.device.bus_id.is_none().then(|| nic.device.name.clone()),
            )
        };
        let Some(free) = nearest.iter().find(|nic| !rails.contains_key(&card(nic))) else {
            continue;
        };
        let ports = nearest.iter().filter(|nic| card(nic) == card(free)).flat_map(|nic| &nic.ports);
        let wire: f32 = ports.filter(|port| port.is_usable()).filter_map(|port| port.gbit_s).sum();
        let bus = topology.path(&gpu.device, &free.device).narrowest.map(|link| link.gb_s);
        let rate = f64::from((wire / 8.0).min(bus.unwrap_or(f32::INFINITY)));
        rails.insert(card(free), rate);
    }
    let [low, high] = STEP_BETWEEN_HOSTS.usual_us;
    let slowest = rails.values().copied().reduce(f64::min).filter(|rate| *rate > 0.0);
    let inter = Figures { alpha_us: Some(low.midpoint(high)), beta_gb_s: slowest };
    (Sides { intra, inter }, Some(rails.len() as u32).filter(|rails| *rails > 0))
}
