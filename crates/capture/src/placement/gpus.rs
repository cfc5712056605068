//! Samples NVIDIA's GPUs through NVML, which is loaded only where a driver has installed it.

use std::collections::BTreeMap;

use commprobe_host::nvml;
use commprobe_topology::BusId;
use commprobe_trace::{GpuSample, Note, Source, State, Timestamp, placement_source as source};
use nvml_wrapper::Nvml;
use nvml_wrapper::enum_wrappers::device::Clock;
use nvml_wrapper::error::NvmlError;

use super::worker::{Finding, Outbox};
use crate::clock;

const MAX_GPUS: u32 = 64;

pub struct Gpus {
    nvml: Nvml,
    last: BTreeMap<BusId, GpuSample>,
}

impl Gpus {
    /// Also gives a note on the source's state.
    pub fn open() -> (Option<Self>, Note) {
        let state = |state, detail: &str| Source::note(source::NVML, state, detail);
        match nvml::load() {
            Ok(nvml) => (
                Some(Self { nvml, last: BTreeMap::new() }),
                state(State::On, "GPU clocks, throttle reasons and processes, each second"),
            ),
            Err(NvmlError::LibloadingError(_) | NvmlError::DriverNotLoaded) => {
                (None, state(State::Off, "no NVIDIA driver"))
            }
            Err(error) => (None, state(State::Failed, &error.to_string())),
        }
    }

    /// Reports the GPUs whose state has changed, and which GPU each process uses.
    pub fn sample(&mut self, outbox: &Outbox) {
        let mut users: BTreeMap<u32, Option<BusId>> = BTreeMap::new();
        let indices = 0..self.nvml.device_count().unwrap_or(0).min(MAX_GPUS);
        for device in indices.filter_map(|index| self.nvml.device_by_index(index).ok()) {
            let bus_id = device.pci_info().ok().and_then(|pci| BusId::parse(&pci.bus_id));
            let Some(bus_id) = bus_id else { continue };
            for process in device.running_compute_processes().unwrap_or_default() {
                let gpu = users.entry(process.pid).or_insert(Some(bus_id));
                gpu.take_if(|gpu| *gpu != bus_id);
            }
            let state = GpuSample {
                time: Timestamp::NEVER,
                bus_id,
                sm_mhz: device.clock_info(Clock::SM).ok(),
                max_sm_mhz: device.max_clock_info(Clock::SM).ok(),
                memory_mhz: device.clock_info(Clock::Memory).ok(),
                throttle_reasons: device.current_throttle_reasons().ok().map(|all| all.bits()),
            };
            if self.last.insert(bus_id, state) != Some(state) {
                outbox.note(Note::GpuSample(GpuSample { time: Timestamp(clock::now()), ..state }));
            }
        }
        users.into_iter().for_each(|(pid, gpu)| outbox.send(Finding::Uses { pid, gpu }));
    }
}
