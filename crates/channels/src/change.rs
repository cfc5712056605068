//! What if the host or the job were otherwise.

use commprobe_topology::nccl::Rate;
use commprobe_topology::{BusId, Device, Gpu, Link, Nic};

use crate::{Refusal, Scenario};

/// A device goes by its name or its bus id.
#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    Without(String),
    Link(String, LinkState),
    /// A variable, and its value unless it is unset.
    Set(String, Option<String>),
    /// A NIC's port is up at so many Gb/s.
    PortUp(String, u8, f32),
    /// The PCIe link above this device runs at what its slot allows, or with `true` at what the device does.
    Retrained(BusId, bool),
    /// The job uses these NICs, whatever `NCCL_IB_HCA` says.
    OnlyNics(Vec<String>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LinkState {
    /// The PCIe link above the device has trained to this. What is absent stays.
    Pcie(Link),
    /// Each port of a NIC runs at so many Gb/s.
    Port(f32),
    /// So many of a GPU's NVLinks are up towards each of its peers.
    NvLinks(u32),
}

impl Scenario {
    pub fn after<'a>(
        &self,
        changes: impl IntoIterator<Item = &'a Change>,
    ) -> Result<Self, Refusal> {
        let mut changed = self.clone();
        changes.into_iter().try_for_each(|change| changed.apply(change))?;
        Ok(changed)
    }

    fn device(&self, wanted: &str) -> Result<Device, Refusal> {
        Ok(self.host.device(wanted)?.clone())
    }

    fn nic(&mut self, wanted: &str) -> Result<&mut Nic, Refusal> {
        let device = self.device(wanted)?;
        let nic = self.host.nics.iter_mut().find(|nic| nic.device == device);
        nic.ok_or(Refusal::NoSuchLink { device: device.name, link: "port" })
    }

    fn apply(&mut self, change: &Change) -> Result<(), Refusal> {
        match change {
            Change::Without(wanted) => {
                let device = self.device(wanted)?;
                self.host.nics.retain(|nic| nic.device != device);
                self.keep_gpus(|gpu| gpu.device != device);
            }
            Change::Link(wanted, LinkState::Pcie(link)) => {
                let switch = BusId::parse(wanted).filter(|it| self.host.pci_device(*it).is_some());
                let bus_id = switch
                    .map_or_else(|| self.device(wanted).map(|it| it.bus_id), |it| Ok(Some(it)))?;
                let missing = || Refusal::NoSuchLink { device: wanted.clone(), link: "PCIe link" };
                let bus_id = bus_id.ok_or_else(missing)?;
                self.train(bus_id, *link).ok_or_else(missing)?;
            }
            Change::Link(wanted, LinkState::Port(gbit_s)) => {
                self.nic(wanted)?.ports.iter_mut().for_each(|port| port.gbit_s = Some(*gbit_s));
            }
            Change::Link(wanted, LinkState::NvLinks(count)) => {
                let device = self.device(wanted)?;
                let gpu = self
                    .host
                    .gpus
                    .iter_mut()
                    .find(|gpu| gpu.device == device && gpu.link_count() > 0);
                let gpu = gpu.ok_or(Refusal::NoSuchLink { device: device.name, link: "NVLink" })?;
                gpu.links.iter_mut().flatten().for_each(|link| link.count = link.count.min(*count));
            }
            Change::Set(name, Some(value)) => {
                _ = self.settings.variables.insert(name.clone(), value.clone())
            }
            Change::Set(name, None) => _ = self.settings.variables.remove(name),
            Change::PortUp(wanted, number, gbit_s) => {
                for port in self.nic(wanted)?.ports.iter_mut().filter(|port| port.number == *number)
                {
                    (port.state, port.gbit_s) = (None, Some(*gbit_s));
                }
            }
            Change::Retrained(bus_id, has_new_slot) => {
                // The functions of a card share its link.
                for device in
                    self.host.pci.iter_mut().filter(|it| it.bus_id.slot() == bus_id.slot())
                {
                    self.trained.remove(&device.bus_id);
                    device.port.take_if(|_| *has_new_slot);
                }
            }
            Change::OnlyNics(names) => {
                self.host.nics.retain(|nic| names.contains(&nic.device.name));
                self.settings.variables.remove("NCCL_IB_HCA");
            }
        }
        Ok(())
    }

    fn train(&mut self, bus_id: BusId, link: Link) -> Option<()> {
        let capable = self.host.pci_device(bus_id)?.capable_link();
        let now = self.trained.get(&bus_id).copied().unwrap_or(capable);
        let link = Link { gt_s: link.gt_s.or(now.gt_s), width: link.width.or(now.width) };
        for device in self.host.pci.iter_mut().filter(|it| it.bus_id.slot() == bus_id.slot()) {
            // A faster link takes other hardware, which NCCL would see.
            if Rate::of_pcie(link) >= Rate::of_pcie(capable) {
                (device.max_link, device.port) = (link, None);
                self.trained.remove(&device.bus_id);
            } else {
                self.trained.insert(device.bus_id, link);
            }
        }
        Some(())
    }

    /// The job's ranks, in their order, are on those of its GPUs that pass.
    pub fn keep_gpus(&mut self, is_kept: impl Fn(&Gpu) -> bool) {
        let visible = self.settings.visible_gpus(&self.host).into_iter();
        self.host.gpus = visible.filter(|gpu| is_kept(gpu)).cloned().collect();
        self.settings.variables.retain(|name, _| !name.ends_with("_VISIBLE_DEVICES"));
    }
}
