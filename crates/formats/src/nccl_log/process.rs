//! What one process has said so far.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use commprobe_topology::MAX_DEVICES;
use commprobe_topology::cpu_list::CpuSet;
use commprobe_topology::nccl::Settings;

use super::alike::{Alike, Devices, Variables};
use super::built::{Built, Crossing, Edge};
use super::message::{Mask, Message, Stage, hexadecimal_mask};
use super::{
    Affinity, LoggedGpu, LoggedHost, Obstacle, Position, SHARED_VARIABLES, Writer, nic_name,
};

/// From this release, the affinity is a list and not a mask.
const FIRST_WITH_LISTS: (u32, u32) = (2, 27);
/// From this one, an empty affinity is logged too.
const FIRST_WITH_EMPTY: (u32, u32) = (2, 28);

#[derive(Default)]
pub struct Process {
    pub pid: u32,
    /// Of its channels.
    keeps_details: bool,
    /// How often each spelling of its host was seen. Other output can run into the name.
    pub host_names: BTreeMap<String, u64>,
    pub tids: BTreeSet<u32>,
    pub network: Option<String>,
    pub version: Option<String>,
    /// Its interface and its address.
    pub address: Option<(String, String)>,
    /// Where it last began or ended a communicator in order.
    pub was_well_at: Option<Position>,
    pub has_closed: bool,
    obstacle: Option<Obstacle>,
    has_gdr_nic: Option<bool>,
    ports: Rc<Devices>,
    merged: Rc<Devices>,
    variables: Rc<Variables>,
    /// By CUDA's number.
    gpus: BTreeMap<u32, Box<Gpu>>,
    failed_registration: Option<String>,
    failed_ports: BTreeSet<Option<String>>,
}

#[derive(Default)]
struct Gpu {
    logged: LoggedGpu,
    mask: Option<Rc<Mask>>,
    nranks: u32,
    is_past_affinity: bool,
    devices: BTreeSet<u32>,
    /// The channels of a communicator that has not started yet.
    building: Option<Box<Built>>,
    /// Newer versions connect at a collective's first use, so these belong to no communicator's start.
    crossings: BTreeMap<Edge, Crossing>,
}

impl Process {
    pub fn new(pid: u32, keeps_details: bool) -> Self {
        Self { pid, keeps_details, ..Self::default() }
    }

    pub fn host(&self) -> &str {
        self.host_names.iter().max_by_key(|entry| entry.1).map_or("", |entry| entry.0)
    }

    pub fn gpu_count(&self) -> usize {
        self.gpus.len()
    }

    pub fn lines(&self) -> u64 {
        self.host_names.values().sum()
    }

    pub fn nranks(&self) -> Option<u32> {
        self.gpus.values().map(|gpu| gpu.nranks).max().filter(|count| *count > 0)
    }

    /// A process with several GPUs has no one rank.
    pub fn writer(&self) -> Writer {
        let rank = self
            .gpus
            .values()
            .next()
            .filter(|_| self.gpus.len() == 1)
            .and_then(|gpu| gpu.logged.rank);
        Writer {
            rank,
            host: Some(self.host().to_owned()),
            pid: Some(self.pid).filter(|pid| *pid > 0),
        }
    }

    pub fn note(
        &mut self,
        mut device: Option<u32>,
        message: Message,
        position: Position,
        alike: &mut Alike,
    ) {
        if let Message::Communicator(communicator) = &message {
            device = communicator.cuda.or(device);
            self.has_closed |= matches!(communicator.stage, Stage::Destroyed | Stage::Aborted);
            if matches!(communicator.stage, Stage::Started | Stage::Destroyed) {
                self.was_well_at = Some(position);
            }
        }
        let is_known = |index: u32| (index as usize) < MAX_DEVICES;
        match message {
            Message::Network(name) => self.network = Some(name.to_owned()),
            Message::Address(interface, address) => {
                self.address = Some((interface.to_owned(), address.to_owned()))
            }
            Message::Obstacle(obstacle) => _ = self.obstacle.get_or_insert(obstacle),
            Message::GdrNic(has_it) => self.has_gdr_nic = self.has_gdr_nic.max(Some(has_it)),
            Message::Devices(list) => self.ports = alike.devices.of(list.into_iter().collect()),
            Message::Device(index, ports) if is_known(index) => {
                alike.devices.change(&mut self.ports, |all| _ = all.insert(index, ports))
            }
            Message::Merged(index, names) if is_known(index) => {
                alike.devices.change(&mut self.merged, |all| _ = all.insert(index, names));
            }
            Message::Variable(name, value)
                if Settings::VARIABLES.contains(&name) || SHARED_VARIABLES.contains(&name) =>
            {
                alike.variables.change(&mut self.variables, |all| {
                    _ = all.insert(name.to_owned(), value.to_owned())
                });
            }
            Message::Device(..) | Message::Merged(..) | Message::Variable(..) | Message::Torn => {}
            message => {
                let Some(device) = device.filter(|device| is_known(*device)) else { return };
                let logged = LoggedGpu { gpu: device, pid: self.pid, ..LoggedGpu::default() };
                self.gpus
                    .entry(device)
                    .or_insert_with(|| Box::new(Gpu { logged, ..Gpu::default() }))
                    .note(message, self.keeps_details, alike);
            }
        }
    }

    pub fn warn(&mut self, message: &str) {
        let pins = ["ibv_reg_mr", "ibv_create_cq", "ibv_create_qp", "register memory"];
        if pins.iter().any(|call| message.contains(call))
            && message.contains("Cannot allocate memory")
        {
            self.failed_registration.get_or_insert_with(|| message.chars().take(200).collect());
        }
        if message.contains("Got async")
            && message.contains("port error")
            && self.failed_ports.len() < MAX_DEVICES
        {
            let port = message.strip_prefix("NET/IB : ").and_then(|rest| rest.split(' ').next());
            self.failed_ports.insert(
                port.filter(|port| port.contains(':') && port.len() < 80).map(str::to_owned),
            );
        }
    }

    /// `release` is absent unless the whole log is of one.
    pub fn add_to(
        self,
        host: &mut LoggedHost,
        release: Option<(u32, u32)>,
        may_have_lost_affinity: bool,
        alike: &mut Alike,
    ) {
        let names = |index: &u32| -> Option<Vec<String>> {
            let listed = || {
                Some(self.ports.get(index)?.iter().map(|port| nic_name(port).to_owned()).collect())
            };
            self.merged.get(index).cloned().or_else(listed)
        };
        let is_silent_when_empty = release.is_none_or(|release| release < FIRST_WITH_EMPTY);
        for mut gpu in self.gpus.into_values() {
            let has_gap = self.network.is_some() && gpu.is_past_affinity && gpu.mask.is_none();
            // A merged device that the log does not spell out leaves the set unknown.
            let nics: Option<Vec<Vec<String>>> = gpu.devices.iter().map(names).collect();
            let mut built = gpu.logged.built.take().or(gpu.building);
            if let Some(built) = built.as_mut().filter(|_| self.keeps_details) {
                let named = self
                    .ports
                    .keys()
                    .chain(self.merged.keys())
                    .filter_map(|net| Some((*net, names(net)?.join("+"))));
                built.net_names = named
                    .filter(|_| self.network.as_deref().is_some_and(numbers_as_listed))
                    .collect();
                built.crossings = gpu.crossings;
            }
            host.gpus.push(LoggedGpu {
                built,
                skipped_affinity: has_gap && is_silent_when_empty && !may_have_lost_affinity,
                affinity: gpu
                    .mask
                    .and_then(|mask| Some(alike.affinities.of(resolve(&mask, release)?))),
                nics: nics.into_iter().flatten().flatten().collect(),
                variables: Rc::clone(&self.variables),
                ..gpu.logged
            });
        }
        host.device_lists.extend(
            Some(self.ports.values().flatten().cloned().collect::<Vec<_>>())
                .filter(|list| !list.is_empty()),
        );
        host.failed_registration = host.failed_registration.take().or(self.failed_registration);
        host.failed_ports.extend(self.failed_ports);
        host.has_started |= self.network.is_some() && self.was_well_at.is_some();
        host.versions.extend(self.version);
        host.networks.extend(self.network);
        host.obstacles.extend(self.obstacle);
        host.has_gdr_nic = host.has_gdr_nic.max(self.has_gdr_nic);
        host.variables.insert(self.variables);
    }
}

impl Gpu {
    fn note(&mut self, message: Message, keeps_details: bool, alike: &mut Alike) {
        let logged = &mut self.logged;
        match message {
            Message::Affinity(number, mask) => {
                (logged.gpu, self.mask) = (number, Some(alike.masks.of(mask)))
            }
            Message::Communicator(communicator) => {
                if communicator.nranks > self.nranks {
                    (self.nranks, logged.rank) = (communicator.nranks, Some(communicator.rank));
                }
                logged.gpu = communicator.nvml.unwrap_or(logged.gpu);
                logged.bus_id = communicator.bus_id.or(logged.bus_id);
                self.is_past_affinity |= communicator.stage == Stage::Started;
                if let Some(built) = self.building.take_if(|_| communicator.stage == Stage::Started)
                    && logged.built.as_ref().is_none_or(|kept| kept.nranks < communicator.nranks)
                {
                    logged.built.insert(built).nranks = communicator.nranks;
                }
            }
            Message::Built(line) => self.building.get_or_insert_default().note(line, keeps_details),
            Message::Channel(channel) => {
                *match (channel.has_gdr, channel.is_send) {
                    (true, _) => &mut logged.channels.gdrdma,
                    (false, true) => &mut logged.channels.staged_sends,
                    (false, false) => &mut logged.channels.staged_receives,
                } += 1;
                logged.network.get_or_insert_with(|| channel.network.to_owned());
                if channel.crossing.relay.is_none()
                    && numbers_as_listed(channel.network)
                    && self.devices.len() < MAX_DEVICES
                {
                    self.devices.insert(channel.crossing.net);
                }
                if let Some(edge) =
                    channel.edge.filter(|_| keeps_details && self.crossings.len() < MAX_DEVICES)
                {
                    self.crossings.entry(edge).or_insert(channel.crossing);
                }
                self.is_past_affinity = true;
            }
            _ => self.is_past_affinity = true,
        }
    }
}

/// Only the InfiniBand transports number their devices as the list does.
fn numbers_as_listed(network: &str) -> bool {
    ["IB", "RDMA Plugin"].iter().any(|name| network.contains(name))
}

fn resolve(mask: &Mask, release: Option<(u32, u32)>) -> Option<Affinity> {
    let cpus = match mask {
        Mask::Read(affinity) => return Some(affinity.clone()),
        Mask::Ambiguous(text) => match (release, hexadecimal_mask(text)) {
            (Some(release), mask) if release < FIRST_WITH_LISTS => mask,
            (None, Some(_)) => None,
            _ => CpuSet::from_list(text),
        },
    };
    Some(Affinity { cpus: cpus?, ..Affinity::default() })
}
