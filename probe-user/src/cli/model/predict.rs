//! `commprobe model predict`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use commprobe_channels::{Given, Scenario};
use commprobe_model::assessment::{Assessments, Hints, Scope};
use commprobe_model::benchmarks::Content;
use commprobe_model::figures::{Figures, Fitted};
use commprobe_model::predict::{Fabric, Prediction, flow_share};
use commprobe_model::{Algorithm, Collective, Operation, Sides, benchmarks, figures};
use commprobe_topology::Topology;
use commprobe_topology::nccl::Settings;

use super::{Host, values};

/// Give a collective's time, its two terms, and the sizes at which something else takes over
#[derive(clap::Args)]
#[command(after_help = "Flags count before fits, and fits before a topology.

Examples:
  commprobe model predict all-reduce --ranks 8 --bytes 1GB --alpha 0us --beta 25GB/s
  commprobe model predict all-gather --ranks 4 --bytes 64M --fit all_reduce_perf.log
  commprobe model predict all-reduce --ranks 64 --bytes 1GB --from topo.xml --oversubscription 2:1")]
pub struct Arguments {
    #[arg(value_name = "OP")]
    operation: Operation,
    /// The whole buffer, as in nccl-tests. 1GB is 10^9 bytes, and 1G or 1GiB is 2^30
    #[arg(long, value_name = "SIZE", value_parser = crate::cli::values::bytes)]
    bytes: u64,
    /// [default: the fit's, or the topology's GPUs]
    #[arg(long, value_name = "N", value_parser = values::count())]
    ranks: Option<u32>,
    /// [default: as many as the fit's or the topology's hosts would need, or 1]
    #[arg(long, value_name = "N", value_parser = values::count())]
    hosts: Option<u32>,
    /// Of all-reduce [default: the fit's, or ring]
    #[arg(long)]
    algo: Option<Algorithm>,
    /// Take α and β from the JSON of `model fit` or `model export`, or from any file that `model fit` reads
    #[arg(long, value_name = "FILE")]
    fit: Vec<PathBuf>,
    #[command(flatten)]
    host: Host,
    /// Take β from the rings that NCCL would build on the topology, as `topo channels` shows them
    #[arg(long)]
    channels: bool,
    #[command(flatten)]
    links: Links,
}

#[derive(clap::Args, Default, PartialEq)]
#[command(next_help_heading = "Links")]
struct Links {
    /// The latency of every step, such as 5us
    #[arg(long, value_name = "TIME", value_parser = values::microseconds)]
    alpha: Option<f64>,
    /// The rate of every link, such as 25GB/s or 200Gb/s. With --rails, that of one rail
    #[arg(long, value_name = "RATE", value_parser = values::gb_s)]
    beta: Option<f64>,
    /// The latency of a step within a host
    #[arg(long, value_name = "TIME", value_parser = values::microseconds)]
    alpha_intra: Option<f64>,
    /// The latency of a step between hosts
    #[arg(long, value_name = "TIME", value_parser = values::microseconds)]
    alpha_inter: Option<f64>,
    /// The rate between two ranks of a host
    #[arg(long, value_name = "RATE", value_parser = values::gb_s)]
    beta_intra: Option<f64>,
    /// The rate of one rail between hosts
    #[arg(long, value_name = "RATE", value_parser = values::gb_s)]
    beta_inter: Option<f64>,
    /// How many NICs of each host carry traffic [default: the topology's, or 1]
    #[arg(long, value_name = "N", value_parser = values::count())]
    rails: Option<u32>,
    /// A leaf switch's ports down and up, such as 64:32
    #[arg(long, value_name = "RATIO", value_parser = values::ratio)]
    oversubscription: Option<f64>,
    /// The share of a leaf's flows that leave it [default: 100%]
    #[arg(long, value_name = "PERCENT", value_parser = values::share, requires = "oversubscription")]
    crossing: Option<f64>,
}

impl Links {
    fn sides(&self) -> Sides<Figures> {
        let shared_beta = self.beta.filter(|_| self.rails.is_none_or(|rails| rails == 1));
        Sides {
            intra: Figures {
                alpha_us: self.alpha_intra.or(self.alpha),
                beta_gb_s: self.beta_intra.or(shared_beta),
            },
            inter: Figures {
                alpha_us: self.alpha_inter.or(self.alpha),
                beta_gb_s: self.beta_inter.or(self.beta),
            },
        }
    }
}

fn read_fits(path: &Path) -> Result<Vec<Fitted>> {
    let json = match benchmarks::content(path)? {
        Content::Json(json) => json,
        Content::Runs(runs) => serde_json::to_value(Assessments::of(runs, &Hints::default()))?,
    };
    Fitted::all_in(&json).with_context(|| format!("cannot predict from {}", path.display()))
}

impl Arguments {
    pub fn predict(&self) -> Result<Prediction> {
        let mut fits = Vec::new();
        for path in &self.fit {
            fits.extend(read_fits(path)?);
        }
        let (topology, settings) = self.host.read()?.unzip();
        let collective = self.collective(&fits, topology.as_ref())?;
        let (mut notes, mut rails) = (Vec::new(), self.links.rails);
        let mut sides = fits.iter().fold(self.links.sides(), |sides, fit| sides.or(fit.sides()));
        let is_of_all_rails = self.links.sides().inter.beta_gb_s.is_none()
            && fits
                .iter()
                .find(|fit| fit.sides().inter.beta_gb_s.is_some())
                .is_some_and(|fit| fit.scope == Some(Scope::Mixed));
        ensure!(
            !is_of_all_rails || rails.is_none(),
            "the fit's β is that of all its rails together, so --rails would count them twice. `model record --rails` and `model export` give one rail's"
        );
        if self.channels {
            let (topology, settings) = topology.as_ref().zip(settings).context(
                "--channels needs a topology. Give --from, or --sysroot / for this host",
            )?;
            let (searched, nics, note) = Self::searched(topology, &settings, collective)?;
            (sides, rails) = (sides.or(searched), rails.or(nics.filter(|_| !is_of_all_rails)));
            notes.push(note);
        }
        if let Some(topology) = &topology {
            let (usual, nics) =
                figures::of_topology(topology, collective.ranks_per_host() as usize);
            (sides, rails) = (sides.or(usual), rails.or(nics.filter(|_| !is_of_all_rails)));
            notes.push(
                "Figures from a topology are what such links usually give, and no measurement."
                    .to_owned(),
            );
        }
        notes.extend(fits.iter().filter_map(|fit| {
            Some(format!("A fit is of a run that failed: {}", fit.failure.as_ref()?))
        }));
        let flow_share = flow_share(
            self.links.oversubscription.unwrap_or(1.0),
            self.links.crossing.unwrap_or(1.0),
        );
        let fabric = Fabric { sides, rails: rails.unwrap_or(1), flow_share };
        // A curve is of the links as they were measured.
        let is_as_measured =
            fits.len() == 1 && topology.is_none() && self.links == Links::default();
        let mut prediction = Prediction::new(
            collective,
            self.bytes,
            fabric,
            fits.first().filter(|_| is_as_measured),
        )?;
        prediction.notes.extend(notes);
        Ok(prediction)
    }

    /// The β of NCCL's rings, how many rails they use, and a note that says so.
    fn searched(
        topology: &Topology,
        settings: &Settings,
        collective: Collective,
    ) -> Result<(Sides<Figures>, Option<u32>, String)> {
        let mut scenario =
            Scenario::new(topology, settings, Some(collective.hosts), Given::default())?;
        let first = Vec::from_iter(
            scenario
                .settings
                .visible_gpus(topology)
                .into_iter()
                .take(collective.ranks_per_host() as usize),
        );
        scenario.keep_gpus(|gpu| first.iter().any(|it| it.index == gpu.index));
        let channels = scenario.search()?;
        let bus = channels
            .bus_gb_s
            .context("NCCL finds no ring here. `commprobe topo channels` says more")?;
        let nics = channels.all_graphs().flat_map(|it| &it.channels).flat_map(|it| it.nics.first());
        let rails = Some(BTreeSet::from_iter(nics).len() as u32).filter(|_| collective.hosts > 1);
        scenario.hosts = 1;
        let within = scenario.search().ok().and_then(|it| it.bus_gb_s).unwrap_or(bus).max(bus);
        let beta = |gb_s| Figures { alpha_us: None, beta_gb_s: gb_s };
        let sides = Sides {
            intra: beta(Some(within.gb_s())),
            inter: beta(rails.map(|rails| bus.gb_s() / f64::from(rails))),
        };
        let doubt = if scenario.is_guesswork() {
            " `commprobe topo channels` lists what that assumes."
        } else {
            ""
        };
        Ok((
            sides,
            rails,
            format!(
                "Where no flag or fit gives β, it is that of NCCL's rings: {bus} GB/s of bus bandwidth.{doubt}"
            ),
        ))
    }

    fn collective(&self, fits: &[Fitted], topology: Option<&Topology>) -> Result<Collective> {
        let (operation, links) = (self.operation, &self.links);
        let only_fit = fits.first().filter(|_| fits.len() == 1);
        let gpus = topology.map(|host| host.gpus.len() as u32);
        ensure!(gpus != Some(0), "the topology shows no GPU. `commprobe topo` says what it holds");
        let pair = (operation == Operation::PingPong).then_some(2);
        let on_all_hosts = gpus.map(|gpus| gpus.saturating_mul(self.hosts.unwrap_or(1)));
        let ranks = self.ranks.or(pair).or(on_all_hosts).or(only_fit.and_then(|fit| fit.ranks));
        let ranks =
            ranks.filter(|ranks| *ranks > 0).context("give the number of ranks with --ranks")?;
        let as_fitted = only_fit.and_then(|fit| match fit.scope? {
            Scope::Mixed => fit.ranks?.checked_div(fit.hosts?).filter(|each| *each > 0),
            _ => None,
        });
        let is_networked =
            !fits.is_empty() && fits.iter().all(|fit| fit.scope == Some(Scope::Inter));
        let per_host = gpus.or(as_fitted).unwrap_or(if is_networked { 1 } else { ranks });
        let hosts = self.hosts.unwrap_or(ranks.div_ceil(per_host));
        ensure!(hosts <= ranks, "--hosts is more than the {ranks} ranks");
        ensure!(
            gpus.is_none_or(|gpus| ranks.div_ceil(hosts) <= gpus),
            "the topology has too few GPUs for {ranks} ranks. Raise --hosts"
        );
        let has_network_flags = links.rails.is_some()
            || links.oversubscription.or(links.alpha_inter).or(links.beta_inter).is_some();
        ensure!(
            hosts > 1 || !has_network_flags,
            "the ranks are on one host, so the flags about the network have no effect. Give --hosts"
        );
        let fitted =
            only_fit.filter(|fit| fit.operation == Some(operation)).and_then(|fit| fit.algorithm);
        let algorithm = self.algo.or(fitted).unwrap_or(Algorithm::Ring);
        ensure!(
            operation == Operation::AllReduce || algorithm == Algorithm::Ring,
            "only all-reduce has a {} algorithm. Leave out --algo",
            algorithm.name()
        );
        Ok(Collective { operation, algorithm, ranks, hosts })
    }
}
