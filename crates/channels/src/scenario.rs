//! A job on some number of like hosts, with a rank on each GPU that it can see.

use std::collections::BTreeMap;

use commprobe_topology::nccl::{Settings, usable_nets};
use commprobe_topology::{BusId, Fabric, Link, NoSuchDevice, Topology, pci};

use crate::{Assumption, Given};

/// Of one host.
pub const MAX_GPUS: usize = 32;
pub const MAX_NETS: usize = 64;

#[derive(Clone, Debug)]
pub struct Scenario {
    pub host: Topology,
    pub settings: Settings,
    pub hosts: u32,
    pub assumptions: Vec<Assumption>,
    /// PCIe links that run below their maximum, which is all that NCCL reads.
    pub(crate) trained: BTreeMap<BusId, Link>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error(
        "the file does not say which of its devices are GPUs. Give what NCCL_TOPO_DUMP_FILE writes"
    )]
    Unidentified,
    #[error(
        "the job would have no GPU. `commprobe topo` shows the host's, and which of them a job sees"
    )]
    NoGpu,
    #[error("no NIC is both up and allowed, so a job cannot span hosts. Give --hosts 1")]
    NoNic,
    #[error(
        "these are AMD's GPUs. RCCL chooses its channels in another way, which commprobe does not follow"
    )]
    Rccl,
    #[error(
        "the search takes up to {MAX_GPUS} GPUs and {MAX_NETS} NICs on a host. Narrow them with CUDA_VISIBLE_DEVICES and NCCL_IB_HCA"
    )]
    TooLarge,
    #[error("the channels name GPUs that this topology lacks. Give that of the job's own host")]
    OtherHost,
    #[error(transparent)]
    NoSuchDevice(#[from] NoSuchDevice),
    #[error("{device} has no {link} to change")]
    NoSuchLink { device: String, link: &'static str },
}

impl Scenario {
    /// Without `hosts` they are two, or one if it has no NIC.
    pub fn new(
        host: &Topology,
        settings: &Settings,
        hosts: Option<u32>,
        given: Given,
    ) -> Result<Self, Refusal> {
        let has_xgmi = host
            .gpus
            .iter()
            .flat_map(|gpu| gpu.links.iter().flatten())
            .any(|it| it.fabric == Fabric::Xgmi);
        if has_xgmi || host.pci.iter().any(|it| it.is_gpu() && it.vendor == Some(pci::AMD)) {
            return Err(Refusal::Rccl);
        }
        if host.gpus.is_empty() && !host.unidentified.is_empty() {
            return Err(Refusal::Unidentified);
        }
        let hosts = hosts.unwrap_or(if usable_nets(host, settings).is_empty() { 1 } else { 2 });
        let (trained, host) = (downgraded_links(host), host.with_implied_tree().into_owned());
        let mut this =
            Self { host, settings: settings.clone(), hosts, assumptions: Vec::new(), trained };
        this.fill_in(given);
        Ok(this)
    }

    /// Whether something that bears on the channels is a guess. GPUDirect is the rule where the path allows it.
    pub fn is_guesswork(&self) -> bool {
        self.assumptions.iter().any(|it| *it != Assumption::GpuDirect)
    }

    /// As if NCCL were told how its links have trained, where any has trained lower.
    pub fn with_links_known(&self) -> Option<Self> {
        let mut known = self.clone();
        for device in &mut known.host.pci {
            device.max_link = known.trained.remove(&device.bus_id).unwrap_or(device.max_link);
        }
        (!self.trained.is_empty()).then_some(known)
    }
}

/// An idle GPU lowers its link's speed, and that of a switch on its own board. Virtual links are made up.
fn downgraded_links(host: &Topology) -> BTreeMap<BusId, Link> {
    let above_nics =
        Vec::from_iter(host.nics.iter().flat_map(|nic| host.ancestry(nic.device.bus_id)));
    let real = host
        .pci
        .iter()
        .filter(|it| host.processor.is_virtual != Some(true) && !it.is_virtual_function);
    let each = real.filter_map(|device| {
        let (capable, working) = (device.capable_link(), device.working_link());
        let has_nic = above_nics.iter().any(|it| it.bus_id == device.bus_id);
        let trained = Link { gt_s: if has_nic { working.gt_s } else { capable.gt_s }, ..working };
        (trained.gb_s()? < capable.gb_s()?).then_some((device.bus_id, trained))
    });
    each.collect()
}
