//! What one run does, drawn from its seed.

use fastrand::Rng;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
pub enum Site {
    Native,
    Lab,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
pub enum Probe {
    /// The tap, or the built-in ring's marks
    Tap,
    /// eBPF alone, at the default budget
    Attach,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Single,
    Double,
    Clean,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum,
)]
pub enum Fault {
    BusyTask,
    DataLoaders,
    OneCpu,
    Migrations,
    SleepingProxy,
    Pauses,
    PausesInTurn,
    LateCompute,
    SlowLink,
    Stop,
    Kill,
    QuotaV2,
    QuotaV1,
    Interrupts,
    FarCpu,
    FarMemory,
    Balancing,
    PcieError,
    WrongKey,
    StopPeer,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Workload {
    Ring,
    Nccl,
    Perftest,
}

impl Fault {
    pub fn at(site: Site, probe: Probe) -> Vec<Self> {
        use Fault::*;
        let mut all = match site {
            Site::Native => vec![
                BusyTask,
                DataLoaders,
                OneCpu,
                Migrations,
                SleepingProxy,
                Pauses,
                PausesInTurn,
                LateCompute,
                SlowLink,
                Stop,
                Kill,
            ],
            Site::Lab => vec![
                QuotaV2, QuotaV1, Interrupts, FarCpu, FarMemory, Balancing, PcieError, WrongKey,
                StopPeer,
            ],
        };
        all.retain(|fault| probe == Probe::Tap || !fault.makes_late());
        all
    }

    pub fn cause(self) -> &'static str {
        match self {
            Self::BusyTask | Self::DataLoaders => "cpu-contention",
            Self::OneCpu => "narrow-binding",
            Self::Migrations => "migration",
            Self::SleepingProxy => "wakeup-latency",
            Self::Pauses | Self::PausesInTurn | Self::LateCompute => "late-rank",
            Self::SlowLink => "slow-link",
            Self::Stop | Self::Kill | Self::StopPeer => "stalled-rank",
            Self::QuotaV2 | Self::QuotaV1 => "cpu-throttling",
            Self::Interrupts => "irq-interference",
            Self::FarCpu => "remote-numa-cpu",
            Self::FarMemory => "remote-numa-memory",
            Self::Balancing => "numa-balancing",
            Self::PcieError => "pcie-errors",
            Self::WrongKey => "completion-error",
        }
    }

    /// Only the ring's ranks wait for one another, and only its marks show that.
    fn makes_late(self) -> bool {
        matches!(self, Self::Pauses | Self::PausesInTurn | Self::LateCompute)
    }

    fn workloads(self) -> &'static [Workload] {
        use Workload::*;
        match self {
            // The ring's launcher ends the job as soon as a rank dies.
            Self::OneCpu | Self::Migrations | Self::SleepingProxy | Self::SlowLink | Self::Kill => {
                &[Nccl]
            }
            Self::Pauses | Self::PausesInTurn | Self::LateCompute => &[Ring],
            Self::BusyTask | Self::DataLoaders | Self::Stop => &[Ring, Nccl],
            Self::WrongKey => &[Nccl],
            Self::FarMemory => &[Nccl, Perftest],
            _ => &[Ring, Nccl, Perftest],
        }
    }

    /// It needs both CPUs for one rank.
    pub fn needs_spare_cpu(self) -> bool {
        matches!(self, Self::Migrations | Self::SleepingProxy)
    }

    /// It falls on no rank in particular.
    pub fn is_on_all(self) -> bool {
        matches!(self, Self::PausesInTurn | Self::Balancing | Self::PcieError)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Injected {
    pub fault: Fault,
    /// The place of its rank among the job's two.
    pub victim: usize,
    /// From 0, the weakest that the suite injects, to 1.
    pub strength: f64,
    /// The share of the trace that passes before it begins, if it can begin at any time.
    pub onset: f64,
    pub seed: u64,
}

pub struct Plan {
    pub seed: u64,
    pub probe: Probe,
    pub workload: Workload,
    pub injected: Vec<Injected>,
}

pub fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

impl Injected {
    /// Between the two, by its strength, on a logarithmic scale.
    pub fn scaled(&self, weakest: f64, strongest: f64) -> f64 {
        weakest * (strongest / weakest).powf(self.strength)
    }
}

impl Plan {
    pub fn draw(seed: u64, site: Site, probe: Probe, kind: Kind, fault: Fault) -> Self {
        use Fault::*;
        let random = &mut Rng::with_seed(seed);
        let faults = match kind {
            Kind::Single => vec![fault],
            Kind::Clean => vec![],
            Kind::Double => {
                let mut lasting = [pick(random, &[BusyTask, DataLoaders]), OneCpu, SlowLink];
                random.shuffle(&mut lasting);
                lasting[..2].to_vec()
            }
        };
        let all = [Workload::Ring, Workload::Nccl, Workload::Perftest];
        let fits = |workload: &Workload| {
            (site == Site::Lab || *workload != Workload::Perftest)
                && faults.iter().all(|fault| fault.workloads().contains(workload))
        };
        let workload = pick(random, &all.into_iter().filter(fits).collect::<Vec<_>>());
        let first = random.usize(..2);
        let inject = |(position, fault): (usize, Fault)| Injected {
            fault,
            victim: (first + position) % 2,
            strength: random.f64(),
            onset: random.f64() * 0.4,
            seed: random.u64(..),
        };
        Self {
            seed,
            probe,
            workload,
            injected: faults.into_iter().enumerate().map(inject).collect(),
        }
    }

    /// The fault of this kind on the rank at this place.
    pub fn on(&self, place: usize, fault: Fault) -> Option<&Injected> {
        self.injected.iter().find(|injected| injected.victim == place && injected.fault == fault)
    }

    pub fn has(&self, fault: Fault) -> bool {
        self.injected.iter().any(|injected| injected.fault == fault)
    }
}
