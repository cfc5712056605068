//! The settings and counters of a host that are no part of its topology.

#[derive(Debug, Default)]
pub struct HostFacts {
    pub numa_balancing: Option<u32>,
    /// The active ports of hardware RoCE devices.
    pub roce_ports: Vec<RocePort>,
}

/// Its counts run from when the driver was loaded.
#[derive(Debug, Default)]
pub struct RocePort {
    pub nic: String,
    pub number: u8,
    pub sent_packets: Option<u64>,
    pub retransmissions: Option<u64>,
    /// Those that it received, as a sender.
    pub congestion_notifications: Option<u64>,
    /// On any priority. Only NVIDIA's own driver shows this.
    pub reacts_to_ecn: Option<bool>,
}
