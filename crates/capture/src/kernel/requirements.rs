//! What eBPF needs from this host and this user, and how to get it.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::host;

pub const BTF_PATH: &str = "/sys/kernel/btf/vmlinux";

const CAP_SYS_ADMIN: u32 = 21;
const CAP_PERFMON: u32 = 38;
const CAP_BPF: u32 = 39;
/// The kernel gives the host's own pid namespace this number.
const HOST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

fn has(capability: u32) -> bool {
    let status = procfs::process::Process::myself().and_then(|own| own.status());
    status.is_ok_and(|status| status.capeff >> capability & 1 == 1)
}

/// Why the tracepoints cannot be used, if they cannot.
pub fn tracepoint_obstacle() -> Option<&'static str> {
    let namespace = std::fs::metadata("/proc/self/ns/pid").map(|link| link.ino());
    if !(has(CAP_SYS_ADMIN) || has(CAP_BPF) && has(CAP_PERFMON)) {
        Some("needs root, or CAP_BPF and CAP_PERFMON: run it with sudo")
    } else if namespace.is_ok_and(|number| number != HOST_PID_NAMESPACE) {
        Some("needs the host's pids: run it on the host, or in a container with --pid=host")
    } else if !Path::new(BTF_PATH).exists() {
        Some("needs a kernel built with CONFIG_DEBUG_INFO_BTF")
    } else {
        None
    }
}

pub fn uprobe_obstacle() -> Option<&'static str> {
    if has(CAP_SYS_ADMIN) {
        tracepoint_obstacle()
    } else {
        Some("needs root, or CAP_SYS_ADMIN: run it with sudo")
    }
}

/// Vendors backport what is needed, so the version only explains a failure.
pub fn version_hint() -> &'static str {
    match host::kernel_version(&host::kernel_release()) {
        version if version < [5, 10, 0] => " (it needs Linux 5.10 or later)",
        version if version < [5, 15, 0] && !cfg!(target_arch = "x86_64") => {
            " (it needs Linux 5.15 or later)"
        }
        _ => " (-v shows more)",
    }
}
