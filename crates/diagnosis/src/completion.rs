//! The statuses of failed completions.

/// Follows any other error on a queue pair, and its orderly end too.
pub const FLUSHED: u8 = 5;
pub const RETRIES_RAN_OUT: u8 = 12;

/// What it means, and what to do at the next launch.
pub fn meaning(status: u8) -> (&'static str, &'static str) {
    const MEMORY: &str = "keep buffers registered for as long as they are in use. With GPUDirect, check ACS and the IOMMU with `commprobe doctor`";
    match status {
        1 => (
            "a message was larger than its buffer",
            "give both ends the same sizes, NCCL version and NCCL_* variables",
        ),
        4 | 8 => ("the NIC may not use the local buffer", MEMORY),
        FLUSHED => {
            ("the queue pair was already closed or broken", "nothing, if the job was ending")
        }
        9 | 11 => (
            "the other end could not carry out the request",
            "give both ends the same sizes, NCCL version and NCCL_* variables",
        ),
        10 => ("the other end refused access to its buffer", MEMORY),
        RETRIES_RAN_OUT | 20 => (
            "the retries ran out, so the other end is gone, or the path to it is",
            "check the GID index, and the fabric's links and RoCE routing. `NCCL_IB_TIMEOUT=22` rides out short outages",
        ),
        13 => (
            "the other end had posted no receive",
            "post receives earlier, or allow more retries for them",
        ),
        _ => (
            "the NIC could not carry out the request",
            "check the NIC's firmware and its driver's log",
        ),
    }
}
