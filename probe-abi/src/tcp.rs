//! What the eBPF programs tell of a rank's TCP connections.

/// The order is that of the codes in a trace.
pub mod stage {
    /// A call that began at `since` has sent `bytes`, up to `sequence`.
    pub const SENT: u8 = 0;
    /// The receiver has read up to `sequence`. `bytes` more had come, the last of them at `since`.
    pub const READ: u8 = 1;
    pub const RETRANSMITTED: u8 = 2;
}

plain! {
    /// One direction of a connection, the sender first. Under IPv6 only the ports tell it from others.
    struct Flow[16] { addresses: [u32; 2], ports: [u32; 2] }

    struct TcpEvent[72] {
        kind: u16,
        cpu: u16,
        stage: u8,
        _padding: [u8; 3],
        pid: u32,
        tid: u32,
        time: u64,
        since: u64,
        sequence: u32,
        bytes: u32,
        flow: Flow,
        /// The peer's IPv6 address, or zeros.
        peer: [u8; 16],
    }
}
