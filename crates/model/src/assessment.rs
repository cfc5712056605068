//! A run's α and β, and where they lie against what its link should give.

use std::fmt::Debug;

use serde::{Deserialize, Serialize};

use super::curve::by_size;
use super::fit::{Scale, gb_s};
use super::healthy::{self, Link, ThreadState, UsualAlpha};
use super::run::{Kind, Run, pooled};
use super::statistics::{median, median_interval};
use super::{Algorithm, Collective, Fit, Operation, Sides};

/// Rates within this share of a stream's best are its plateau.
const PLATEAU_SHARE: f64 = 0.97;

/// What the user says of the runs, for files that do not.
#[derive(Clone, Copy, Default)]
pub struct Hints {
    pub operation: Option<Operation>,
    pub algorithm: Option<Algorithm>,
    pub ranks: Option<u32>,
    pub hosts: Option<u32>,
    pub link: Option<Link>,
    pub rails: Option<u32>,
}

/// Which links a figure is about.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Scope {
    Intra,
    Inter,
    /// Several ranks on each of several hosts.
    Mixed,
    /// No link between ranks: a copy from the host's memory, or a lone rank.
    Local,
}

#[derive(Serialize)]
pub struct Assessment {
    #[serde(flatten)]
    pub fit: Fit,
    pub scope: Option<Scope>,
    pub link: Option<ThreadState>,
    pub usual_alpha: Option<UsualAlpha>,
    #[serde(flatten)]
    pub run: Run,
}

/// What `model fit` prints.
#[derive(Serialize)]
pub struct Assessments {
    schema: u32,
    #[serde(flatten)]
    headline: Fit,
    pub fits: Vec<Assessment>,
}

impl Assessments {
    pub fn of(mut runs: Vec<Run>, hints: &Hints) -> Self {
        runs.iter_mut().for_each(|run| fill_in(run, hints));
        let fits: Vec<_> = pooled(runs).into_iter().map(|run| Assessment::of(run, hints)).collect();
        let mut headline = fits.first().map(|first| first.fit.clone()).unwrap_or_default();
        headline.points = fits.iter().map(|it| it.fit.points).sum();
        // A latency test and a bandwidth test of one link each give what the other lacks.
        for Assessment { fit, .. } in fits.iter().filter(|it| it.scope == fits[0].scope) {
            if headline.alpha_us.is_none() {
                (headline.alpha_us, headline.alpha_interval_us) =
                    (fit.alpha_us, fit.alpha_interval_us);
            }
            if headline.beta_gb_s.is_none() {
                (headline.beta_gb_s, headline.beta_interval_gb_s) =
                    (fit.beta_gb_s, fit.beta_interval_gb_s);
            }
        }
        Self { schema: 1, headline, fits }
    }
}

fn fill_in(run: &mut Run, hints: &Hints) {
    fn fill<T: Copy + Debug + PartialEq>(said: &mut Option<T>, hint: Option<T>) -> bool {
        *said = said.or(hint);
        hint.is_some() && *said != hint
    }
    let subject = &mut run.subject;
    let mut conflicts = vec![("--hosts", fill(&mut subject.hosts, hints.hosts))];
    if subject.kind == Kind::Collective {
        conflicts.extend([
            ("--op", fill(&mut subject.operation, hints.operation)),
            ("--ranks", fill(&mut subject.ranks, hints.ranks)),
            ("--algo", fill(&mut subject.algorithm, hints.algorithm)),
        ]);
    }
    for (flag, _) in conflicts.into_iter().filter(|conflict| conflict.1) {
        run.notes.push(format!("The file says otherwise than {flag}, so the flag is not used."));
    }
}

fn collective(run: &Run) -> Option<Collective> {
    let subject = &run.subject;
    let collective = Collective {
        operation: subject.operation?,
        algorithm: subject.algorithm.unwrap_or(Algorithm::Ring),
        ranks: subject.ranks?,
        hosts: subject.hosts.unwrap_or(1),
    };
    Some(if subject.tool == "commprobe" { collective.as_benchmarked() } else { collective })
}

fn scope(run: &Run) -> Option<Scope> {
    let subject = &run.subject;
    match (subject.kind, subject.ranks, subject.hosts) {
        (Kind::MemoryRates | Kind::LoadLatencies, ..) | (_, Some(1), _) => Some(Scope::Local),
        (_, _, Some(1)) => Some(Scope::Intra),
        (Kind::Collective, Some(ranks), Some(hosts)) if ranks > hosts => Some(Scope::Mixed),
        (Kind::Collective, None, _) | (_, _, None) => None,
        _ => Some(Scope::Inter),
    }
}

impl Assessment {
    fn of(mut run: Run, hints: &Hints) -> Self {
        let mut fit = match run.subject.kind {
            Kind::Collective => fit_collective(&run),
            Kind::Transfer => fit_transfers(&run),
            Kind::Stream => fit_stream(&run),
            Kind::PeerRates | Kind::MemoryRates | Kind::LoadLatencies => fit_cells(&run),
        };
        fit.notes.splice(..0, run.notes.drain(..));
        let scope = scope(&run);
        let link = hints.link.or(run.link).zip(fit.beta_gb_s);
        let link = link.map(|(link, beta)| link.judge(beta, hints.rails.unwrap_or(1)));
        let usual_alpha = match (run.subject.tool, scope, run.subject.test.as_deref()) {
            ("perftest", _, Some("ib_write_lat")) => Some(healthy::RDMA_WRITE),
            ("nccl-tests" | "commprobe", Some(Scope::Inter), _) => {
                Some(healthy::STEP_BETWEEN_HOSTS)
            }
            ("nccl-tests", Some(Scope::Intra), _) => Some(healthy::STEP_BETWEEN_GPUS),
            _ => None,
        };
        Self { usual_alpha: usual_alpha.filter(|_| fit.alpha_us.is_some()), fit, scope, link, run }
    }

    /// How the steps of its latency divide, where the hosts are known.
    pub fn steps(&self) -> Option<Sides<u32>> {
        let steps = self.fit.scale.steps.unwrap_or(1);
        match self.scope? {
            Scope::Intra => Some(Sides { intra: steps, inter: 0 }),
            Scope::Inter => Some(Sides { intra: 0, inter: steps }),
            Scope::Mixed => Some(collective(&self.run)?.steps()),
            Scope::Local => None,
        }
    }
}

const ONE_TRANSFER: Scale = Scale { steps: Some(1), traffic_factor: Some(1.0) };

fn fit_collective(run: &Run) -> Fit {
    let subject = &run.subject;
    let unknown = Scale {
        steps: subject.ranks.filter(|n| *n == 1).map(|_| 0),
        traffic_factor: run.bus_factor,
    };
    let mut fit = match collective(run) {
        Some(own) if subject.tool == "commprobe" => Fit::of_benchmark(&run.points(), own),
        other => Fit::new(&run.points(), other.map_or(unknown, Scale::from)),
    };
    if fit.scale.steps.is_none() {
        fit.note(match (subject.operation, subject.ranks) {
            (None, Some(_)) => "A step's α needs a collective that the model knows: give --op.",
            (Some(_), None) => "A step's α needs the number of ranks: give --ranks.",
            _ => "A step's α needs the collective and its ranks: give --op and --ranks.",
        });
    } else if fit.alpha_us.is_some() && subject.algorithm.is_none() {
        fit.note("α takes the steps to be a ring's, and includes the launch. --algo names another algorithm.");
    }
    if fit.alpha_us.is_some() && scope(run) == Some(Scope::Mixed) {
        fit.note("α is the mean of the steps within and between hosts.");
    }
    fit
}

fn fit_transfers(run: &Run) -> Fit {
    let points = run.points();
    let alphas = run.step_alphas_us.iter().copied();
    let Some(alpha) = median(alphas.clone()) else { return Fit::new(&points, ONE_TRANSFER) };
    let mut fit = Fit { points: points.len(), scale: ONE_TRANSFER, ..Fit::default() };
    match by_size(&points).len() {
        ..=1 => fit.note("The steps are of one size, so there is no β. Trace a sweep of sizes."),
        _ if run.lacks_size_term => fit.note(
            "No step has a size term, as in shared memory, so there is no β. `bench` measures it.",
        ),
        _ => fit = Fit::new(&points, ONE_TRANSFER),
    }
    fit.set_latency(alpha, median_interval(alphas));
    fit
}

fn fit_stream(run: &Run) -> Fit {
    let rates: Vec<_> =
        by_size(&run.points()).iter().map(|it| gb_s(it.time_us / it.bytes)).collect();
    let best = rates.iter().copied().fold(0.0, f64::max);
    let plateau = rates.iter().copied().filter(|rate| *rate >= best * PLATEAU_SHARE);
    let mut fit = Fit { points: run.rows.len(), scale: ONE_TRANSFER, ..Fit::default() };
    if let Some(rate) = median(plateau.clone()) {
        fit.set_bandwidth(rate, median_interval(plateau.clone()));
    }
    if plateau.count() == 1 && rates.last() == Some(&best) {
        fit.note("No larger size confirms this rate, so β is a lower bound.");
    }
    fit.note("A bandwidth test overlaps its messages, so it shows no α. ib_write_lat does.");
    fit
}

fn fit_cells(run: &Run) -> Fit {
    let values = run.cells.iter().map(|cell| cell.value);
    let (middle, interval) = (median(values.clone()), median_interval(values));
    let scale = Scale { steps: None, traffic_factor: Some(1.0) };
    let mut fit = Fit { points: run.cells.len(), scale, ..Fit::default() };
    match middle {
        Some(latency) if run.subject.kind == Kind::LoadLatencies => {
            fit.set_latency(latency, interval)
        }
        Some(rate) => fit.set_bandwidth(rate, interval),
        None => {}
    }
    fit.note("nvbandwidth times copies of one size, and loads. Neither shows a step's α.");
    fit
}
