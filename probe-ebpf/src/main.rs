//! commprobe's eBPF programs, one module for each family. One object runs on Linux 5.15 and later.

#![no_std]
#![no_main]

mod affinity;
mod collectives;
mod garbage;
mod irq;
mod numa;
mod output;
mod pci;
mod registration;
mod sched;
mod snapshots;
mod tally;
mod task;
mod tcp;
mod verbs;
mod verbs_extended;

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses this loop, so a program that can panic never loads.
    loop {}
}
