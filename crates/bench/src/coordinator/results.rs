//! What a sweep of sizes found. This is the JSON that `bench` prints.

use commprobe_model::{Collective, Fit, Operation};
use serde::Serialize;

use super::phases::Explanation;
use super::placement::{Roster, Transports};
use super::quantile;
use crate::device::GpuTimes;
use crate::fifo::ELEMENT_BYTES;
use crate::plan::{DeviceKind, Proxy, Transport};
use crate::rendezvous::protocol::{Measured, Seat};
use crate::transport::GpuPath;

#[derive(Serialize)]
pub struct Sweep {
    pub schema: u32,
    pub benchmark: &'static str,
    #[serde(flatten)]
    pub collective: Collective,
    /// Between hosts, if there are several.
    pub transport: Transport,
    pub transport_within_hosts: Transport,
    pub device: DeviceKind,
    pub gpu_path: Option<GpuPath>,
    pub channels: usize,
    pub group: Option<usize>,
    /// The nominal rate of the slowest NIC in use.
    pub link_gb_s: Option<f64>,
    pub seats: Vec<Placed>,
    pub rows: Vec<Row>,
    pub fit: Fit,
    /// Why it ended before the last size.
    pub error: Option<String>,
}

#[derive(Serialize)]
pub struct Placed {
    pub rank: u32,
    pub host: String,
    pub gpu: Option<u32>,
    pub nic: Option<String>,
    pub nic_numa_node: Option<u32>,
    pub gid_index: Option<u8>,
    pub link_gb_s: Option<f64>,
    pub proxy: Proxy,
    pub proxy_cpu: Option<u16>,
    pub proxy_numa_node: Option<u32>,
    pub shares_cpu: bool,
}

#[derive(Serialize)]
pub struct Row {
    pub size: u64,
    pub count: usize,
    pub iterations: u64,
    pub time_us: f64,
    pub p50_us: Option<f64>,
    pub p99_us: Option<f64>,
    pub algbw_gb_s: f64,
    pub busbw_gb_s: f64,
    pub wrong: u64,
    pub phases_ns: Explanation,
    pub gpu: Option<GpuTimes>,
}

pub(super) fn place(roster: &Roster, rank: u32, seat: &Seat, transports: Transports) -> Placed {
    let facts = roster.of(rank);
    let nics = transports.network.map_or(&[][..], |transport| facts.nics(transport));
    let nic = nics
        .iter()
        .find(|nic| Some(&nic.name) == seat.nic.as_ref() || nic.address == Some(seat.address));
    Placed {
        rank,
        host: facts.host.clone(),
        gpu: seat.gpu,
        nic: nic.map(|nic| nic.name.clone()),
        nic_numa_node: nic.and_then(|nic| nic.node),
        gid_index: nic.and_then(|nic| nic.gid_index),
        link_gb_s: nic.and_then(|nic| nic.gb_s),
        proxy: seat.proxy,
        proxy_cpu: seat.proxy_cpu,
        proxy_numa_node: seat.proxy_cpu.and_then(|cpu| facts.node_of(cpu)),
        shares_cpu: seat.yields,
    }
}

/// Nothing if it was interrupted while warming up.
pub(super) fn row(
    size: u64,
    collective: Collective,
    measured: &[Measured],
    phases_ns: Explanation,
) -> Option<Row> {
    let Collective { operation, ranks, .. } = collective;
    let wrong = measured.iter().map(|rank| rank.wrong).sum();
    // Only the rank that begins a ping-pong sees a whole round trip, of which half is shown.
    let (timed, share) = match operation {
        Operation::PingPong if ranks > 1 => (measured.get(..1)?, 0.5e-3),
        _ => (measured, 1e-3),
    };
    let iterations = timed.first().map(|first| first.iterations).filter(|count| *count > 0)?;
    let total_ns: f64 = timed.iter().map(|rank| rank.total_ns as f64).sum();
    let time_us = total_ns * share / (iterations * timed.len() as u64) as f64;
    let [p50_us, p99_us] =
        [0.5, 0.99].map(|level| quantile(timed, level).map(|ns| ns as f64 * share));
    let algbw_gb_s = size as f64 / time_us.max(1e-3) / 1e3;
    let is_shared_out =
        matches!(operation, Operation::ReduceScatter | Operation::AllGather | Operation::AllToAll);
    let gpus: Vec<_> = measured.iter().filter_map(|rank| rank.gpu).collect();
    let mean =
        |field: fn(&GpuTimes) -> u64| gpus.iter().map(field).sum::<u64>() / gpus.len() as u64;
    Some(Row {
        size,
        count: (size as usize / ELEMENT_BYTES).div_ceil(if is_shared_out {
            ranks as usize
        } else {
            1
        }),
        iterations,
        time_us,
        p50_us,
        p99_us,
        algbw_gb_s,
        busbw_gb_s: algbw_gb_s * operation.bus_factor(ranks),
        wrong,
        phases_ns,
        gpu: gpus.iter().map(|gpu| gpu.clock_error_ns).max().map(|clock_error_ns| GpuTimes {
            launch_ns: mean(|gpu| gpu.launch_ns),
            wait_ns: mean(|gpu| gpu.wait_ns),
            copy_ns: mean(|gpu| gpu.copy_ns),
            clock_error_ns,
        }),
    })
}
