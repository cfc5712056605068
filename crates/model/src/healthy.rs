//! What a healthy link gives, one way, and where a measured figure lies against that.

use serde::Serialize;

const PCIE: &str = "the trained speed and width, the buffer's NUMA node, and ACS";
const NVLINK: &str = "inactive links, and whether P2P is on";
const INFINIBAND: &str = "the NIC's PCIe link, NUMA placement, and the port's error counters";
const ROCE: &str = "PFC and ECN, the pause and discard counters, and the MTU";

/// A shortfall of less than this is within what the benchmark's own settings change.
const NEAR_SHARE: f64 = 0.95;

pub const RDMA_WRITE: UsualAlpha =
    UsualAlpha { of: "an RDMA write under one leaf switch", usual_us: [1.0, 2.0] };
pub const STEP_BETWEEN_HOSTS: UsualAlpha =
    UsualAlpha { of: "a ring step between hosts", usual_us: [5.0, 10.0] };
pub const STEP_BETWEEN_GPUS: UsualAlpha =
    UsualAlpha { of: "a step between GPUs, with and without P2P", usual_us: [2.0, 20.0] };

#[derive(Clone, Copy, Debug, Serialize)]
pub struct UsualAlpha {
    pub of: &'static str,
    pub usual_us: [f64; 2],
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Link {
    pub name: &'static str,
    pub nominal_gb_s: f64,
    pub usual_gb_s: [f64; 2],
    pub look_at: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Below,
    Near,
    Healthy,
    AboveNominal,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct ThreadState {
    #[serde(flatten)]
    pub link: Link,
    pub rails: u32,
    pub percent_of_nominal: f64,
    pub verdict: Verdict,
}

impl Link {
    const fn new(name: &'static str, nominal: f64, usual: [f64; 2], look_at: &'static str) -> Self {
        Self { name, nominal_gb_s: nominal, usual_gb_s: usual, look_at }
    }

    pub const KNOWN: [Self; 7] = [
        Self::new("pcie4", 32.0, [24.0, 27.0], PCIE),
        Self::new("pcie5", 64.0, [50.0, 55.0], PCIE),
        Self::new("nvlink-a100", 300.0, [240.0, 280.0], NVLINK),
        Self::new("nvlink-h100", 450.0, [360.0, 420.0], NVLINK),
        Self::new("hdr", 25.0, [23.0, 24.5], INFINIBAND),
        Self::new("ndr", 50.0, [46.0, 49.0], INFINIBAND),
        Self::new("roce-400", 50.0, [45.0, 49.0], ROCE),
    ];

    pub fn named(name: &str) -> Option<Self> {
        Self::KNOWN.into_iter().find(|link| link.name.eq_ignore_ascii_case(name))
    }

    /// A NIC of any rate reaches the same share of it as the known ones.
    pub fn network(nominal_gb_s: f64) -> Self {
        Self::new("network", nominal_gb_s, [0.9, 0.98].map(|it| it * nominal_gb_s), INFINIBAND)
    }

    /// What joins GPUs of this name within a host. Their PCIe cards may have no NVLink.
    pub fn between_gpus(model: &str) -> Option<Self> {
        let has = |part| model.contains(part);
        if has("A100-SXM") {
            Self::named("nvlink-a100")
        } else if has("H100 80GB HBM3") || has("H100-SXM") || model.ends_with(" H200") {
            Self::named("nvlink-h100")
        } else {
            None
        }
    }

    pub fn judge(self, beta_gb_s: f64, rails: u32) -> ThreadState {
        let each = beta_gb_s / f64::from(rails);
        let verdict = match each / self.usual_gb_s[0] {
            _ if each > self.nominal_gb_s => Verdict::AboveNominal,
            ..NEAR_SHARE => Verdict::Below,
            ..1.0 => Verdict::Near,
            _ => Verdict::Healthy,
        };
        ThreadState {
            link: self,
            rails,
            percent_of_nominal: each / self.nominal_gb_s * 100.0,
            verdict,
        }
    }
}
