//! What `topo` shows of one host. Its JSON is this value.

use std::collections::BTreeMap;

use serde::Serialize;

use super::nccl::{self, Choice, Settings};
use super::{Class, Device, Gpu, Nic, Path, Topology};

#[derive(Serialize)]
pub struct Description<'a> {
    schema: u32,
    /// Absent, like `nics`, if the source does not say which devices they are.
    pub gpus: Option<Vec<GpuEntry<'a>>>,
    nics: Option<&'a [Nic]>,
    paths: Vec<PathEntry<'a>>,
    /// NCCL's and the GPU runtime's variables that were taken into account.
    pub settings: &'a BTreeMap<String, String>,
    /// The whole model, which `--from` reads back.
    pub topology: &'a Topology,
}

#[derive(Serialize)]
pub struct GpuEntry<'a> {
    #[serde(flatten)]
    pub gpu: &'a Gpu,
    pub nearest_nics: Vec<&'a str>,
    pub nearest_class: Option<Class>,
    /// Absent if the job cannot see this GPU.
    pub nccl: Option<Choice>,
}

#[derive(Serialize)]
pub struct PathEntry<'a> {
    pub from: &'a str,
    pub to: &'a str,
    #[serde(flatten)]
    pub path: Path,
}

impl<'a> PathEntry<'a> {
    pub fn new(topology: &Topology, from: &'a Device, to: &'a Device) -> Self {
        Self { from: &from.name, to: &to.name, path: topology.path(from, to) }
    }
}

impl<'a> Description<'a> {
    pub fn new(topology: &'a Topology, settings: &'a Settings) -> Self {
        let choices = nccl::choices(topology, settings);
        let gpus = topology.gpus.iter().map(|gpu| {
            let (class, nics) = topology.nearest_nics(&gpu.device).unzip();
            GpuEntry {
                gpu,
                nearest_nics: nics
                    .into_iter()
                    .flatten()
                    .map(|nic| nic.device.name.as_str())
                    .collect(),
                nearest_class: class,
                nccl: choices.iter().find(|choice| choice.gpu == gpu.device.name).cloned(),
            }
        });
        let paths = topology.devices().enumerate().flat_map(|(position, from)| {
            topology.devices().skip(position + 1).map(move |to| PathEntry::new(topology, from, to))
        });
        let is_known = |count: usize| count > 0 || topology.unidentified.is_empty();
        Self {
            schema: 1,
            gpus: is_known(topology.gpus.len()).then(|| gpus.collect()),
            nics: is_known(topology.nics.len()).then_some(&topology.nics),
            paths: paths.collect(),
            settings: &settings.variables,
            topology,
        }
    }
}
