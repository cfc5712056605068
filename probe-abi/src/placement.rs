//! What the eBPF programs tell of PCIe, the IOMMU, registered memory and CPU masks.

use crate::kernel::Task;

/// What is too frequent to send one by one is summed for each thread, under one of these.
pub mod tally {
    /// NUMA balancing's faults on pages of the thread's own node. The amount is pages.
    pub const LOCAL_HINT_FAULTS: u32 = 0;
    pub const REMOTE_HINT_FAULTS: u32 = 1;
    /// Calls that migrated pages for NUMA balancing. The amount is pages that moved.
    pub const BALANCING_MIGRATIONS: u32 = 2;
    pub const OTHER_MIGRATIONS: u32 = 3;
    /// The amount is bytes.
    pub const IOMMU_MAPS: u32 = 4;
    pub const IOMMU_UNMAPS: u32 = 5;
    /// Device events past [`super::DEVICE_EVENTS_PER_SECOND`]. They belong to no thread.
    pub const UNLISTED_DEVICE_EVENTS: u32 = 6;
}

/// For each kind of device event. A failing link can report thousands of errors a second.
pub const DEVICE_EVENTS_PER_SECOND: u64 = 64;

/// How many CPUs a [`MaskEvent`] covers.
pub const MASK_CPUS: usize = 1024;

plain! {
    struct TallyKey[12] { pid: u32, tid: u32, kind: u32 }

    struct Tally[24] { count: u64, amount: u64, ns: u64 }

    /// The kind says what `code` and `values` hold.
    struct DeviceEvent[64] {
        kind: u16,
        _padding: u16,
        code: u32,
        time: u64,
        values: [u64; 2],
        device: [u8; 32],
    }

    struct RegionEvent[64] {
        kind: u16,
        cpu: u16,
        failed: u32,
        time: u64,
        since: u64,
        /// 0 for memory without an address in the process, such as a DMA-BUF.
        address: u64,
        bytes: u64,
        task: Task,
    }

    /// Bits past the kernel's last possible CPU mean nothing.
    struct MaskEvent[168] {
        kind: u16,
        _padding: [u16; 3],
        time: u64,
        task: Task,
        mask: [u8; MASK_CPUS / 8],
    }
}
