//! The part of a job's environment that steers NCCL's choices.

use std::collections::BTreeMap;

use super::Distance;
use crate::cpu_list::CpuSet;
use crate::{BusId, Gpu, Topology};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    /// Those of [`VARIABLES`](Self::VARIABLES) that are set.
    pub variables: BTreeMap<String, String>,
    /// The CPUs that the launcher left the job.
    pub allowed_cpus: Option<CpuSet>,
    /// The N of each `/dev/nvidiaN` in the job's container.
    pub gpu_minors: Option<Vec<u32>>,
    /// NICs that a GPU's process was seen to use.
    pub observed_nics: Vec<(BusId, String)>,
}

/// How many of its equally good NICs a GPU prefers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NicPolicy {
    Shared,
    All,
    AtMost(usize),
}

impl Settings {
    pub const VARIABLES: [&str; 26] = [
        "CUDA_VISIBLE_DEVICES",
        "HIP_VISIBLE_DEVICES",
        "ROCR_VISIBLE_DEVICES",
        "NCCL_CROSS_NIC",
        "NCCL_GRAPH_FILE",
        "NCCL_IB_DISABLE",
        "NCCL_IB_HCA",
        "NCCL_IB_MERGE_NICS",
        "NCCL_IGNORE_CPU_AFFINITY",
        "NCCL_MAX_CTAS",
        "NCCL_MAX_NCHANNELS",
        "NCCL_MAX_NRINGS",
        "NCCL_MIN_CTAS",
        "NCCL_MIN_NCHANNELS",
        "NCCL_MIN_NRINGS",
        "NCCL_NETDEVS_POLICY",
        "NCCL_NET_DISABLE_INTRA",
        "NCCL_NET_GDR_LEVEL",
        "NCCL_NVB_DISABLE",
        "NCCL_P2P_DISABLE",
        "NCCL_P2P_LEVEL",
        "NCCL_PROXY_CPUSET",
        "NCCL_PXN_DISABLE",
        "NCCL_SHM_DISABLE",
        "NCCL_SOCKET_IFNAME",
        "NCCL_TOPO_FILE",
    ];

    /// Keeps the variables that matter. Of two with one name, the later wins.
    pub fn from_variables<K: AsRef<str>, V: Into<String>>(
        all: impl IntoIterator<Item = (K, V)>,
    ) -> Self {
        let kept = all.into_iter().filter(|pair| Self::VARIABLES.contains(&pair.0.as_ref()));
        let variables =
            kept.map(|(name, value)| (name.as_ref().to_owned(), value.into())).collect();
        Self { variables, ..Self::default() }
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.variables.get(name).map(String::as_str)
    }

    pub fn is_on(&self, name: &str) -> bool {
        self.number(name).is_some_and(|number| number != 0)
    }

    pub fn number(&self, name: &str) -> Option<u64> {
        self.get(name).and_then(leading_number)
    }

    pub fn nic_policy(&self) -> NicPolicy {
        let value = self.get("NCCL_NETDEVS_POLICY").unwrap_or_default().to_ascii_uppercase();
        match value.strip_prefix("MAX:").and_then(|most| most.parse().ok()) {
            Some(most @ 1..) => NicPolicy::AtMost(most),
            _ if value == "ALL" => NicPolicy::All,
            _ => NicPolicy::Shared,
        }
    }

    /// A level by its name or its old number. NCCL ignores anything else.
    pub fn level(&self, name: &str) -> Option<Distance> {
        use Distance::{Loc, Phb, Pix, Pxb, Sys};
        let value = self.get(name)?;
        let by_number = || {
            Some([Loc, Pix, Pxb, Phb, Sys][usize::try_from(leading_number(value)?.min(4)).ok()?])
        };
        Distance::parse(value).filter(|level| *level <= Sys).or_else(by_number)
    }

    /// Whether a list such as `NCCL_IB_HCA` lets this port through. Its names are prefixes unless it
    /// starts with `=`, and a leading `^` turns it round.
    pub fn allows(&self, variable: &str, device: &str, port: u8) -> bool {
        let list = self.get(variable).unwrap_or_default();
        let (excludes, list) = list.strip_prefix('^').map_or((false, list), |rest| (true, rest));
        let (is_exact, list) = list.strip_prefix('=').map_or((false, list), |rest| (true, rest));
        let mut entries = list.split(',').filter(|entry| !entry.is_empty()).peekable();
        let matches = |entry: &str| {
            let (name, wanted_port) =
                entry.split_once(':').map_or((entry, None), |(name, port)| (name, Some(port)));
            let is_port =
                wanted_port.is_none_or(|wanted| leading_number(wanted) == Some(port.into()));
            is_port && if is_exact { device == name } else { device.starts_with(name) }
        };
        (entries.peek().is_none() || entries.any(matches)) != excludes
    }

    /// The CPUs that NCCL reads out of `NCCL_PROXY_CPUSET`: the number at the start of each entry,
    /// in C's notation.
    pub fn proxy_cpuset(&self) -> Option<CpuSet> {
        let entries = self.get("NCCL_PROXY_CPUSET")?.split(',').filter(|entry| !entry.is_empty());
        let cpus =
            entries.filter_map(|entry| u16::try_from(leading_number(entry).unwrap_or(0)).ok());
        Some(cpus.collect::<CpuSet>()).filter(|cpus| !cpus.is_empty())
    }

    /// The GPUs that the job can use, in the order that it numbers them.
    pub fn visible_gpus<'a>(&self, topology: &'a Topology) -> Vec<&'a Gpu> {
        let is_passed_in = |gpu: &&Gpu| match (&self.gpu_minors, gpu.minor) {
            (Some(minors), Some(minor)) => minors.contains(&minor),
            _ => true,
        };
        let mut gpus: Vec<_> = topology.gpus.iter().filter(is_passed_in).collect();
        let runtime = self.get("HIP_VISIBLE_DEVICES").or(self.get("CUDA_VISIBLE_DEVICES"));
        for list in [self.get("ROCR_VISIBLE_DEVICES"), runtime].into_iter().flatten() {
            let by_uuid = |entry: &str| entry.starts_with("GPU-") || entry.starts_with("MIG-");
            let has_uuid =
                |gpu: &&Gpu, entry| gpu.uuid.as_ref().is_some_and(|uuid| uuid.starts_with(entry));
            // A UUID that cannot be looked up here says nothing about which GPU is meant.
            if list
                .split(',')
                .any(|entry| by_uuid(entry) && !gpus.iter().any(|gpu| has_uuid(gpu, entry)))
            {
                continue;
            }
            // The runtime stops at the first entry that names no GPU.
            let mut named: Vec<&Gpu> = Vec::new();
            for entry in list.split(',').map(str::trim) {
                let gpu = match entry.parse::<usize>() {
                    Ok(position) => gpus.get(position),
                    Err(_) => gpus.iter().find(|gpu| by_uuid(entry) && has_uuid(gpu, entry)),
                };
                match gpu {
                    Some(gpu) if named.iter().all(|other| other.index != gpu.index) => {
                        named.push(gpu)
                    }
                    _ => break,
                }
            }
            gpus = named;
        }
        gpus
    }
}

/// What C's `strtol` with base 0 reads.
fn leading_number(text: &str) -> Option<u64> {
    let text = text.trim_start();
    let (digits, radix) = match text.strip_prefix("0x") {
        Some(digits) => (digits, 16),
        None => (text, if text.starts_with('0') { 8 } else { 10 }),
    };
    u64::from_str_radix(digits.split(|c: char| !c.is_digit(radix)).next()?, radix).ok()
}
