//! What the tap is told of a process into which it is loaded while that runs.

use core::ffi::CStr;

use crate::verbs::Address;

/// The tap's function that takes a [`Handover`], and gives an [`outcome`].
pub const JOIN: &CStr = c"commprobe_join";

/// The functions of libibverbs that a preloaded tap stands in for.
pub const HOOKS: [&CStr; 3] =
    [c"ibv_cmd_modify_qp", c"ibv_cmd_modify_qp_ex", c"ibv_cmd_destroy_qp"];

pub mod outcome {
    pub const PENDING: u64 = 0;
    pub const JOINED: u64 = 1;
    pub const NO_THREAD: u64 = 2;
    pub const NOT_LOADED: u64 = 3;
    pub const NO_RINGS: u64 = 4;
}

plain! {
    /// The word through which a provider calls one of [`HOOKS`].
    struct Import[16] { address: Address, hook: u32, is_read_only: u32 }

    /// Where a list of `QueuePair` and one of [`Import`] are.
    struct Handover[32] {
        queue_pairs: Address,
        queue_pair_count: u64,
        imports: Address,
        import_count: u64,
    }
}
