//! NCCL's profiler plugin ABI, versions 1 to 8, and the plugin's records.

use crate::verbs::Address;

/// The profiler plugins that the user had set, to which the tap's passes its events on.
pub const NEXT_PLUGIN_VARIABLE: &str = "COMMPROBE_NEXT_PROFILER";

/// Kinds of event, which are also the bits of the activation mask.
pub mod event {
    pub const GROUP: u32 = 1;
    pub const COLL: u32 = 1 << 1;
    pub const P2P: u32 = 1 << 2;
    pub const PROXY_OP: u32 = 1 << 3;
    pub const PROXY_STEP: u32 = 1 << 4;
    pub const PROXY_CONTROL: u32 = 1 << 5;
    pub const KERNEL_CHANNEL: u32 = 1 << 6;
    pub const NET_PLUGIN: u32 = 1 << 7;
    pub const GROUP_API: u32 = 1 << 8;
    pub const COLL_API: u32 = 1 << 9;
    pub const P2P_API: u32 = 1 << 10;
    pub const KERNEL_LAUNCH: u32 = 1 << 11;
    pub const COPY_ENGINE_COLL: u32 = 1 << 12;
    /// That, and its two kinds of child.
    pub const COPY_ENGINE: u32 = 7 << 12;
    pub const KERNEL_PHASE: u32 = 1 << 15;
    /// Those that have no children once they have stopped.
    pub const ON_PROXY: u32 =
        PROXY_OP | PROXY_STEP | PROXY_CONTROL | KERNEL_CHANNEL | NET_PLUGIN | KERNEL_PHASE;
}

/// What a collective's record says of its communicator, in the bits above the job's rank.
pub mod member {
    /// Its ranks are the job's.
    pub const NUMBERS_AS_JOB: u64 = 1 << 32;
    /// The process has other ranks too.
    pub const SHARES_PROCESS: u64 = 1 << 33;
    pub const SPANS_HOSTS: u64 = 1 << 34;
}

/// Where each version has its fields. Offsets count from the body, which follows the [`Descriptor`]
/// and its time stamps.
pub mod layout {
    /// Of the communicator, in a task before version 4.
    pub const HASH: usize = 8;
    /// From version 5 on.
    pub const COLL_GROUP: usize = 80;
    pub const P2P_GROUP: usize = 40;

    /// The three names are a byte each in version 1, and strings since.
    pub struct Coll {
        pub sequence: usize,
        pub function: usize,
        pub algorithm: usize,
        pub protocol: usize,
    }

    pub struct P2p {
        pub function: usize,
        pub peer: usize,
    }

    pub const fn coll(version: u32) -> Coll {
        let [sequence, function, algorithm, protocol] = match version {
            1 => [16, 24, 82, 83],
            2 => [16, 24, 88, 96],
            3 => [16, 24, 80, 88],
            _ => [0, 8, 64, 72],
        };
        Coll { sequence, function, algorithm, protocol }
    }

    /// A task's count of elements, and the name of their type. Version 1 has no names.
    pub const fn count_and_type(version: u32, is_p2p: bool) -> [usize; 2] {
        let before = if version <= 3 { 16 } else { 0 };
        if is_p2p { [before + 24, before + 16] } else { [before + 32, before + 48] }
    }

    pub const fn p2p(version: u32) -> P2p {
        if version <= 3 { P2p { function: 16, peer: 48 } } else { P2p { function: 0, peer: 32 } }
    }

    /// Before the body, and before a state's payload.
    pub const fn stamp_bytes(version: u32) -> usize {
        if version >= 8 { 16 } else { 0 }
    }

    pub const fn body_words(version: u32) -> usize {
        match version {
            1 | 3 => 12,
            2 => 13,
            4 => 10,
            5 | 6 => 11,
            _ => 14,
        }
    }

    /// The kinds of event that it has.
    pub const fn kinds(version: u32) -> u32 {
        match version {
            1 | 2 => (1 << 6) - 1,
            3 | 4 => (1 << 8) - 1,
            5 => (1 << 12) - 1,
            6 => (1 << 15) - 1,
            _ => u32::MAX,
        }
    }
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
    pub const FIRST_OF_VERSION_4: u8 = 19;
    pub const SEND_PEER_WAIT: u8 = 20;
    /// Of a kernel's channel, and no step's.
    pub const KERNEL_STOP: u8 = 22;
}

/// A record names each of these by its index. Anything else has the index past the end.
pub const FUNCTIONS: [&str; 12] = [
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
    BROADCAST_CALL,
];
/// Not NCCL's: the program asked for a broadcast. That is all that some releases tell of one.
pub const BROADCAST_CALL: &str = "call of Broadcast";
pub const ALGORITHMS: [&str; 7] =
    ["RING", "TREE", "NVLS", "NVLS_TREE", "PAT", "COLLNET_DIRECT", "COLLNET_CHAIN"];
pub const PROTOCOLS: [&str; 3] = ["LL", "LL128", "SIMPLE"];

/// A step's id is its operation's, followed by this many bits of its number.
pub const STEP_BITS: u32 = 20;

plain! {
    /// The start of every descriptor. Up to version 4, only the first byte of `kind` is defined.
    struct Descriptor[24] { kind: u64, parent: Address, rank: i32 }

    struct ProxyOp[24] { pid: i32, channel: u8, peer: i32, _sizes: [i32; 2], is_send: i32 }
}
