//! The traces that a cluster would write, with known clocks and faults, for tests and benchmarks.
//!
//! Each rail is a ring through one rank of every host, with NCCL's traffic: eight slots, and a credit
//! before each transfer. A host begins a collective once all its ranks have ended the last one.

mod host;
mod ring;
pub mod topologies;

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use clap::Parser;

use self::host::Host;

const COMMUNICATOR: u64 = 0x51;
const MICROSECOND: u64 = 1000;
const MILLISECOND: u64 = 1000 * MICROSECOND;

#[derive(Clone, Parser)]
pub struct Plan {
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u32).range(2..=4096))]
    pub hosts: u32,
    /// Ranks on each host
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u32).range(1..=16))]
    pub rails: u32,
    #[arg(long, default_value_t = 100)]
    pub collectives: u32,
    /// In each collective. A step is five events for each rank
    #[arg(long, default_value_t = 16, value_parser = clap::value_parser!(u32).range(1..=65536))]
    pub steps: u32,
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
    /// This rank's proxy loses its CPU for 3 ms in every 20
    #[arg(long)]
    pub starved: Option<u32>,
    /// This rank is 2 ms late for every fourth collective
    #[arg(long)]
    pub late: Option<u32>,
    /// This rank's NIC adds 20 µs to all that it sends and receives
    #[arg(long)]
    pub slow_nic: Option<u32>,
    /// NCCL's profiler names each step
    #[arg(long)]
    pub plugin: bool,
    /// Each host's recording begins at another moment of the running job
    #[arg(long)]
    pub attached: bool,
    /// Calls are seen only in windows of 5 ms in every 20
    #[arg(long, requires = "attached")]
    pub windows: bool,
    /// Each clock's drift changes by up to 20 ppm every second
    #[arg(long)]
    pub slewed: bool,
}

impl Plan {
    /// Reads flags, such as `--hosts 2 --starved 1`.
    pub fn of(flags: &str) -> Self {
        Self::parse_from(["simulate"].into_iter().chain(flags.split_whitespace()))
    }
}

pub struct Truth {
    pub events: u64,
    pub clocks: Vec<Clock>,
}

/// A host's monotonic clock, as a function of the true time.
#[derive(Clone)]
pub struct Clock {
    pub at_zero_ns: u64,
    /// For each second. The last one lasts.
    pub drifts_ppm: Vec<f64>,
    pub wall_lead_ns: u64,
}

impl Clock {
    #[inline]
    pub fn at(&self, time: u64) -> u64 {
        let (mut left, mut gained) = (time as f64, 0.0);
        for (second, ppm) in self.drifts_ppm.iter().enumerate() {
            let part = if second + 1 < self.drifts_ppm.len() { left.min(1e9) } else { left };
            (left, gained) = (left - part, gained + part * ppm / 1e6);
        }
        (self.at_zero_ns + time).saturating_add_signed(gained as i64)
    }
}

/// SplitMix64.
struct Random(u64);

impl Random {
    #[inline]
    fn below(&mut self, limit: u64) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((u128::from(mixed ^ mixed >> 31) * u128::from(limit)) >> 64) as u64
    }
}

/// `create` gives the output for the host of that name.
pub fn run<W: Write>(
    plan: &Plan,
    mut create: impl FnMut(&str) -> io::Result<W>,
) -> io::Result<(Truth, Vec<W>)> {
    let mut random = Random(plan.seed);
    let hosts = (0..plan.hosts).map(|number| Host::new(number, plan, &mut random, &mut create));
    let mut hosts = hosts.collect::<io::Result<Vec<_>>>()?;
    for sequence in 0..plan.collectives {
        for host in &mut hosts {
            host.begins = host.busy_until + 500 * MICROSECOND + random.below(100 * MICROSECOND);
        }
        (0..plan.rails)
            .for_each(|rail| ring::collective(plan, (sequence, rail), &mut hosts, &mut random));
        hosts.iter_mut().try_for_each(Host::write)?;
    }
    let truth = Truth {
        events: hosts.iter().map(|host| host.written).sum(),
        clocks: hosts.iter().map(|host| host.clock.clone()).collect(),
    };
    Ok((truth, hosts.into_iter().map(Host::finish).collect::<io::Result<_>>()?))
}

/// Writes a file for each host.
pub fn write(folder: &Path, plan: &Plan) -> io::Result<Truth> {
    fs::create_dir_all(folder)?;
    Ok(run(plan, |host| File::create_new(folder.join(format!("{host}.trace"))))?.0)
}
