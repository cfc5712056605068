//! The guest's hardware.

use std::path::Path;
use std::process::Command;

use super::Options;

/// QEMU reads a comma in an option's value as a separator unless it is doubled.
fn escaped(path: &Path) -> String {
    path.to_string_lossy().replace(',', ",,")
}

const QEMU: &str = "qemu-system-x86_64";

pub fn qemu_version() -> Option<(u32, u32)> {
    let banner =
        String::from_utf8(Command::new(QEMU).arg("--version").output().ok()?.stdout).ok()?;
    let mut numbers = banner.split_once("version ")?.1.split('.').map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

pub fn command(
    options: &Options,
    index: u8,
    kernel: &Path,
    shared: &Path,
    scratch: &Path,
) -> Command {
    let mut qemu = Command::new(QEMU);
    let mut set = |flag: &str, value: &str| {
        qemu.args([flag, value]);
    };
    set("-machine", "q35");
    // With a thread for each CPU, one can run code that another has patched. The guest then dies
    // with `Oops: int3` when any tracepoint is switched, or hangs.
    set("-accel", "tcg,thread=single");
    if options.guests == 1 {
        // The CPUs then take turns between timer ticks, and not every 100 ms, and a busy host only
        // slows the guest's clock. Two guests' clocks must keep in step.
        set("-icount", "shift=3");
    }
    set("-cpu", "max");
    let node_cpus = if options.guests == 1 { 2 } else { 1 };
    set("-smp", &format!("{},sockets=2", 2 * node_cpus));
    set("-m", "4G");
    set("-display", "none");
    if options.iommu {
        set("-device", "intel-iommu");
    }
    // Each node has its CPUs, a host bridge, and a NIC behind a switch. No link leaves the lab.
    for node in 0..2 {
        let (cpu, chassis, bus) = (node * node_cpus, node * 2 + 1, 0x40 * (node + 1));
        set("-object", &format!("memory-backend-ram,id=ram{node},size=2G"));
        set(
            "-numa",
            &format!("node,nodeid={node},memdev=ram{node},cpus={cpu}-{}", cpu + node_cpus - 1),
        );
        let cable = format!(
            "addr.type=unix,addr.abstract=on,addr.path=commprobe-lab-{}-{node}",
            std::process::id()
        );
        set(
            "-netdev",
            &match (options.guests, index) {
                (1, _) => format!("user,id=net{node},restrict=on,ipv6=off"),
                (_, 0) => format!("stream,id=net{node},server=on,{cable}"),
                _ => format!("stream,id=net{node},server=off,{cable}"),
            },
        );
        if (index, node) == (1, 1) {
            // A slow rail, for `bench --pairs` to find.
            set("-object", "filter-buffer,id=slow,netdev=net1,interval=150000");
        }
        // Soft-RoCE keeps a packet for its own MAC address to itself.
        let mac = format!("52:54:00:77:0{node}:0{index}");
        for device in [
            format!("pxb-pcie,id=host{node},bus=pcie.0,bus_nr={bus},numa_node={node}"),
            format!("pcie-root-port,id=root{node},bus=host{node},chassis={chassis}"),
            format!("x3130-upstream,id=up{node},bus=root{node}"),
            format!("xio3130-downstream,id=down{node},bus=up{node},chassis={}", chassis + 1),
            format!("virtio-net-pci,bus=down{node},netdev=net{node},aer=on,romfile=,mac={mac}"),
        ] {
            set("-device", &device);
        }
    }
    let sharing = "security_model=none,multidevs=remap";
    set("-fsdev", &format!("local,id=root,path=/,readonly=on,{sharing}"));
    set("-fsdev", &format!("local,id=shared,path={},{sharing}", escaped(shared)));
    set("-device", "virtio-9p-pci,bus=pcie.0,fsdev=root,mount_tag=root");
    set("-device", "virtio-9p-pci,bus=pcie.0,fsdev=shared,mount_tag=shared");

    // The kernel's messages go to a file, and only the job's output to the user.
    set("-chardev", &format!("file,id=log,path={}", escaped(&scratch.join("console.log"))));
    set("-serial", "chardev:log");
    let signals = if options.command.is_empty() { "off" } else { "on" };
    set("-chardev", &format!("stdio,id=job,signal={signals}"));
    set("-device", "virtio-serial-pci,bus=pcie.0");
    set("-device", "virtconsole,chardev=job");

    let iommu = if options.iommu { " intel_iommu=on" } else { "" };
    let settings = "console=ttyS0 quiet panic=-1 mitigations=off numa_balancing=enable";
    set("-append", &format!("{settings}{iommu}"));
    qemu.args(["-nodefaults", "-no-reboot", "-kernel"]).arg(kernel);
    qemu.arg("-initrd").arg(scratch.join("initramfs"));
    qemu
}
