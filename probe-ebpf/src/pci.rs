//! PCIe errors, link changes and IOMMU faults of the whole host, and the job's IOMMU mappings.

use aya_ebpf::helpers::bpf_probe_read_kernel_str_bytes;
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::Array;
use aya_ebpf::programs::RawTracePointContext;
use commprobe_abi::kernel::{kind, lost};
use commprobe_abi::placement::{DEVICE_EVENTS_PER_SECOND, DeviceEvent, tally as sum};

use crate::output::{self, QUIETLY};
use crate::tally;
use crate::task::{offset, read_field};

const KINDS: u32 = (kind::IOMMU_FAULT - kind::PCIE_ERROR + 1) as u32;

/// For each kind: the present second, and the events in it so far.
#[map]
static DEVICE_RATES: Array<[u64; 2]> = Array::with_max_entries(KINDS, 0);

#[inline(always)]
fn is_within_rate(kind: u16, time: u64) -> bool {
    let Some(rate) = DEVICE_RATES.get_ptr_mut((kind - kind::PCIE_ERROR).into()) else {
        return false;
    };
    // SAFETY: the pointer is to a map value. A race only lets a few more events through.
    let [second, events] = unsafe { &mut *rate };
    if core::mem::replace(second, time / 1_000_000_000) != *second {
        *events = 0;
    }
    *events += 1;
    *events <= DEVICE_EVENTS_PER_SECOND
}

/// `name` is the address of the device's name.
#[inline(always)]
fn send(kind: u16, name: u64, code: u32, fill: impl FnOnce(&mut [u64; 2])) {
    let time = output::now();
    if !is_within_rate(kind, time) {
        return tally::add((0, 0), sum::UNLISTED_DEVICE_EVENTS, 0, 0);
    }
    output::send(lost::PLACEMENT, QUIETLY, |event: &mut DeviceEvent| {
        (event.kind, event.code, event.time) = (kind, code, time);
        fill(&mut event.values);
        // SAFETY: the helper checks the address. The name stays empty if it fails.
        let _ = unsafe { bpf_probe_read_kernel_str_bytes(name as *const u8, &mut event.device) };
    });
}

#[raw_tracepoint]
pub fn aer_event(context: RawTracePointContext) {
    let severity: u8 = context.arg(2);
    send(kind::PCIE_ERROR, context.arg(0), context.arg(1), |values| values[0] = severity.into());
}

#[raw_tracepoint]
pub fn pcie_link_event(context: RawTracePointContext) {
    let (bus, width): (u64, u32) = (context.arg(0), context.arg(2));
    let port = read_field::<u64>(bus, offset!(pci_bus_self));
    let name = port.and_then(|port| read_field(port, offset!(pci_dev_name)));
    send(kind::PCIE_LINK, name.unwrap_or(0), width, |values| {
        values[0] = read_field::<u8>(bus, offset!(pci_bus_speed)).unwrap_or(0).into();
        values[1] = read_field::<u8>(bus, offset!(pci_bus_max_speed)).unwrap_or(0).into();
    });
}

#[raw_tracepoint]
pub fn pci_hp_event(context: RawTracePointContext) {
    send(kind::HOT_PLUG, context.arg(0), context.arg(2), |_| ());
}

#[raw_tracepoint]
pub fn io_page_fault(context: RawTracePointContext) {
    let name = read_field(context.arg(0), offset!(device_name)).unwrap_or(0);
    let address: u64 = context.arg(1);
    send(kind::IOMMU_FAULT, name, context.arg(2), |values| values[0] = address);
}

#[inline(always)]
fn count_mapping(kind: u32, bytes: u64) {
    if let Some(thread) = tally::traced_thread() {
        tally::add(thread, kind, bytes, 0);
    }
}

#[raw_tracepoint]
pub fn iommu_map(context: RawTracePointContext) {
    count_mapping(sum::IOMMU_MAPS, context.arg(2));
}

#[raw_tracepoint]
pub fn iommu_unmap(context: RawTracePointContext) {
    count_mapping(sum::IOMMU_UNMAPS, context.arg(2));
}
