//! A finding, as every command reports it.

use commprobe_topology::nccl::Rate;
use commprobe_trace::{Pid, Tid};
use serde::Serialize;
use strum::{Display, EnumString, IntoStaticStr, VariantArray};

use crate::wording::capitalised;
use crate::{Counts, Fix, StackGroup};

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Display,
    EnumString,
    IntoStaticStr,
    VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum FindingKind {
    NarrowBinding,
    EmptyAffinity,
    ProxyCpusetSyntax,
    FarNic,
    SharedNic,
    NoGdr,
    AcsRedirect,
    IommuTranslation,
    LinkDowngrade,
    UnknownNuma,
    NumaBalancing,
    MemlockLimit,
    PortDown,
    RoceCongestion,
    NvlinkInactive,
    DuplicateGpu,
    ShmFull,
    OutOfMemory,
    GpuError,
    NetworkSetup,
    ConnectFailed,
    RankError,
    JobEnded,
    NcclWarning,
    HostMismatch,
    SlowChannels,
    RailMismatch,
    CpuContention,
    Migration,
    RemoteNumaCpu,
    RemoteNumaMemory,
    CpuThrottling,
    IrqInterference,
    WakeupLatency,
    LateRank,
    SlowLink,
    StalledRank,
    CallMismatch,
    CompletionError,
    PcieErrors,
}

impl FindingKind {
    /// Whether `doctor` can find it.
    pub fn is_configuration(self) -> bool {
        self <= Self::RailMismatch
            || self.is_standstill()
            || matches!(self, Self::CpuThrottling | Self::RemoteNumaCpu | Self::CompletionError)
    }

    /// Whether a trace can show it.
    pub fn is_traceable(self) -> bool {
        self > Self::RailMismatch
            || matches!(self, Self::NarrowBinding | Self::NumaBalancing | Self::MemlockLimit)
    }

    pub fn is_standstill(self) -> bool {
        matches!(self, Self::StalledRank | Self::CallMismatch)
    }
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Display,
    EnumString,
    IntoStaticStr,
    VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Severity {
    Info,
    Warning,
    Critical,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reason {
    Gc,
    DataLoader,
    Io,
    Sleep,
    Lock,
    Compute,
    Gpu,
    Stopped,
}

/// In a finding on several subjects, a field that they do not all share is absent.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    pub cause: FindingKind,
    pub severity: Severity,
    pub host: Option<String>,
    pub rank: Option<u32>,
    pub pid: Option<Pid>,
    pub tid: Option<Tid>,
    /// A task's or an IRQ's name.
    pub culprit: Option<String>,
    /// Why a rank was late or hangs, where that was observed.
    pub reason: Option<Reason>,
    pub cost_ns: Option<u64>,
    pub device: Option<String>,
    pub evidence: String,
    /// The heart of the evidence, in sentences that need no manual.
    #[serde(skip)]
    pub gist: String,
    /// The place of its trace among several.
    #[serde(skip)]
    pub trace: usize,
    pub fix: Fix,
    /// What the fix gives up.
    pub risk: Option<String>,
    /// Every subject, of which the evidence may name only the first.
    pub affected: Vec<Subject>,
    /// The commonest stacks of its ranks, and then of the others.
    pub stacks: Vec<StackGroup>,
    /// Many more of them, for the same two sides.
    #[serde(skip)]
    pub profiles: [Vec<StackGroup>; 2],
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub counts: Vec<Counts>,
    /// Only a trace's findings have one.
    #[serde(flatten)]
    pub price: Option<Price>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bandwidth: Option<Bandwidth>,
}

/// The bus bandwidth of NCCL's rings, by its search for channels.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Bandwidth {
    pub now_gb_s: Rate,
    pub mended_gb_s: Rate,
}

/// How sure a cost is, and who paid it.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Price {
    pub cost_basis: Option<CostBasis>,
    pub cost_at_least_ns: Option<u64>,
    /// Of the time in which it could have arisen, from 0 to 1.
    pub cost_share: Option<f64>,
    /// The ranks that only waited.
    pub victims: Vec<u32>,
    pub steps: Vec<StepReference>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum CostBasis {
    Measured,
    UpperBound,
    Estimate,
}

/// Finds a step among those that `--steps` lists.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct StepReference {
    pub hop: String,
    pub start_ns: Option<u64>,
    pub alpha_ns: Option<u64>,
}

/// A host, or a process or a device on it.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Subject {
    pub host: Option<String>,
    pub rank: Option<u32>,
    pub pid: Option<Pid>,
    pub device: Option<String>,
    /// What was seen of this one alone.
    pub detail: Option<String>,
}

/// Findings that share it are one fault, seen at different times.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Identity {
    cause: FindingKind,
    pid: Option<Pid>,
    culprit: Option<String>,
    device: Option<String>,
}

impl Finding {
    pub fn identity(&self) -> Identity {
        let (culprit, device) = (self.culprit.clone(), self.device.clone());
        Identity { cause: self.cause, pid: self.pid, culprit, device }
    }

    /// A job that only keeps polling may be waiting for its GPU.
    pub fn is_hang(&self) -> bool {
        self.cause.is_standstill() && self.severity >= Severity::Warning
    }

    /// One that is on nothing in particular.
    pub fn new(cause: FindingKind, severity: Severity, evidence: String) -> Self {
        Self {
            cause,
            severity,
            host: None,
            rank: None,
            pid: None,
            tid: None,
            culprit: None,
            reason: None,
            cost_ns: None,
            device: None,
            gist: capitalised(&evidence),
            trace: 0,
            evidence,
            fix: Fix::default(),
            risk: None,
            affected: Vec::new(),
            stacks: Vec::new(),
            profiles: Default::default(),
            counts: Vec::new(),
            price: None,
            bandwidth: None,
        }
    }
}
