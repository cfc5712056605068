//! The range of each GPU's clocks, and how long they were held down for which reason.

use std::collections::BTreeMap;

use commprobe_report::{GpuClocks, add};
use commprobe_topology::{BusId, MAX_DEVICES, Topology};
use commprobe_trace::{GpuSample, Timestamp};

/// NVML's reasons, by bit.
const REASONS: [&str; 9] = [
    "idle",
    "application-clocks",
    "power-cap",
    "hardware-slowdown",
    "sync-boost",
    "thermal",
    "hardware-thermal",
    "power-brake",
    "display-clock",
];

#[derive(Default)]
struct Gpu {
    last: GpuSample,
    sm_mhz: Option<[u32; 2]>,
    memory_mhz: Option<[u32; 2]>,
    /// Up to the last sample.
    throttled_ns: Option<[u64; REASONS.len()]>,
}

fn widen(range: &mut Option<[u32; 2]>, value: Option<u32>) {
    if let Some(value) = value {
        *range = Some(range.map_or([value; 2], |[low, high]| [low.min(value), high.max(value)]));
    }
}

impl Gpu {
    fn throttled_until(&self, time: Timestamp) -> Option<[u64; REASONS.len()]> {
        let Some(reasons) = self.last.throttle_reasons else { return self.throttled_ns };
        let mut totals = self.throttled_ns.unwrap_or_default();
        for (_, total) in totals.iter_mut().enumerate().filter(|(bit, _)| reasons >> bit & 1 == 1) {
            add(total, time.since(self.last.time));
        }
        Some(totals)
    }
}

#[derive(Default)]
pub struct Gpus {
    all: BTreeMap<BusId, Gpu>,
    /// A sample from before the recording began holds from its start.
    pub start: Timestamp,
}

impl Gpus {
    pub fn add(&mut self, sample: &GpuSample) {
        if self.all.len() == MAX_DEVICES && !self.all.contains_key(&sample.bus_id) {
            return;
        }
        let (gpu, time) = (self.all.entry(sample.bus_id).or_default(), sample.time.max(self.start));
        gpu.throttled_ns = gpu.throttled_until(time);
        widen(&mut gpu.sm_mhz, sample.sm_mhz);
        widen(&mut gpu.memory_mhz, sample.memory_mhz);
        gpu.last = GpuSample { time, ..*sample };
    }

    pub fn report(&self, topology: Option<&Topology>, end: Timestamp) -> Vec<GpuClocks> {
        let entries = self.all.iter().map(|(bus_id, gpu)| GpuClocks {
            bus_id: *bus_id,
            name: topology.and_then(|topology| topology.name_of(*bus_id)).map(str::to_owned),
            sm_mhz: gpu.sm_mhz,
            memory_mhz: gpu.memory_mhz,
            max_sm_mhz: gpu.last.max_sm_mhz,
            throttled_ns: gpu
                .throttled_until(end)
                .map(|totals| REASONS.into_iter().zip(totals).filter(|(_, ns)| *ns > 0).collect()),
        });
        entries.collect()
    }
}
