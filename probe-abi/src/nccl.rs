//! NCCL's profiler plugin ABI, versions 4 to 6, and the plugin's records.

use crate::verbs::Address;

/// The profiler plugin that the user had set, to which the tap's passes its events on.
pub const NEXT_PLUGIN_VARIABLE: &str = "COMMPROBE_NEXT_PROFILER";

/// Kinds of event, which are also the bits of the activation mask.
pub mod event {
    pub const GROUP: u32 = 1;
    pub const COLL: u32 = 1 << 1;
    pub const P2P: u32 = 1 << 2;
    pub const PROXY_OP: u32 = 1 << 3;
    pub const PROXY_STEP: u32 = 1 << 4;
    pub const KERNEL_CHANNEL: u32 = 1 << 6;
    pub const NET_PLUGIN: u32 = 1 << 7;
    pub const GROUP_API: u32 = 1 << 8;
    pub const COLL_API: u32 = 1 << 9;
    pub const P2P_API: u32 = 1 << 10;
    pub const KERNEL_LAUNCH: u32 = 1 << 11;
}

/// A step's states. Each marks the start of the wait that it names.
pub mod state {
    /// Not NCCL's: the step has ended.
    pub const STOPPED: u8 = 0;
    pub const SEND_GPU_WAIT: u8 = 8;
    pub const SEND_WAIT: u8 = 9;
    pub const RECV_WAIT: u8 = 10;
    pub const RECV_FLUSH_WAIT: u8 = 11;
    pub const RECV_GPU_WAIT: u8 = 12;
    pub const SEND_PEER_WAIT: u8 = 20;
}

/// A record names each of these by its index. Anything else has the index past the end.
pub const FUNCTIONS: [&str; 11] = [
    "AllReduce",
    "AllGather",
    "ReduceScatter",
    "Broadcast",
    "Reduce",
    "Send",
    "Recv",
    "SendRecv",
    "AlltoAll",
    "Gather",
    "Scatter",
];
pub const ALGORITHMS: [&str; 7] =
    ["RING", "TREE", "NVLS", "NVLS_TREE", "PAT", "COLLNET_DIRECT", "COLLNET_CHAIN"];
pub const PROTOCOLS: [&str; 3] = ["LL", "LL128", "SIMPLE"];

/// A step's id is its operation's, followed by this many bits of its number.
pub const STEP_BITS: u32 = 20;

plain! {
    /// The start of every descriptor. Version 4 defines only the first byte of `kind`.
    struct Descriptor[24] { kind: u64, parent: Address, rank: i32 }

    /// Versions 5 and 6 follow this and [`P2p`] with the group's handle.
    struct Coll[80] {
        sequence: u64,
        function: Address,
        _buffers_and_sizes: [u64; 6],
        algorithm: Address,
        protocol: Address,
    }

    struct P2p[40] { function: Address, _buffer_and_peer: [u64; 4] }

    struct ProxyOp[24] { pid: i32, channel: u8, peer: i32, _sizes: [i32; 2], is_send: i32 }
}
