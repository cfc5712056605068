//! Facts about this host that a trace must carry.

use std::fs;
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};

use crate::trace::Start;

pub fn read(path: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned())
}

pub fn kernel_release() -> String {
    read("/proc/sys/kernel/osrelease").unwrap_or_default()
}

/// The major, minor and patch number of a kernel release.
pub fn kernel_version(release: &str) -> [u32; 3] {
    let mut numbers =
        release.split(|c: char| !c.is_ascii_digit()).map(|part| part.parse().unwrap_or(0));
    [(); 3].map(|()| numbers.next().unwrap_or(0))
}

/// Each NUMA node's number and list of CPUs.
pub fn nodes() -> Vec<(u32, String)> {
    let entries = fs::read_dir("/sys/devices/system/node").into_iter().flatten().flatten();
    let nodes = entries.filter_map(|entry| {
        let number = entry.file_name().to_str()?.strip_prefix("node")?.parse().ok()?;
        Some((number, read(entry.path().join("cpulist"))?))
    });
    nodes.collect()
}

pub fn start_note(time: u64, subject: String) -> Start {
    Start {
        time,
        version: env!("CARGO_PKG_VERSION").to_owned(),
        host: read("/proc/sys/kernel/hostname").unwrap_or_default(),
        kernel: kernel_release(),
        subject,
        tracer_pids: vec![std::process::id()],
        nodes: nodes(),
    }
}

pub fn gid_address(gid: Ipv6Addr) -> String {
    gid.to_canonical().to_string()
}

pub fn lid_address(lid: u16) -> String {
    format!("lid:{lid}")
}

/// An RDMA port's folder in sysfs.
pub struct Port(PathBuf);

impl Port {
    /// The name comes from a job, so it must not lead anywhere else.
    pub fn find(device: &str, port: u8) -> Option<Self> {
        let is_plain = !device.starts_with('.') && !device.contains('/');
        let ports = Path::new("/sys/class/infiniband").join(device).join("ports");
        // A queue pair whose port is not known, which is 0, can only be on a device's one port.
        let port = if port == 0 && !ports.join("2").exists() { 1 } else { port };
        let folder = ports.join(port.to_string());
        (is_plain && folder.is_dir()).then_some(Self(folder))
    }

    pub fn gid(&self, index: u8) -> Option<String> {
        let gid: Ipv6Addr = read(self.0.join(format!("gids/{index}")))?.parse().ok()?;
        (!gid.is_unspecified()).then(|| gid_address(gid))
    }

    pub fn lid(&self) -> Option<String> {
        let lid = u16::from_str_radix(read(self.0.join("lid"))?.strip_prefix("0x")?, 16).ok()?;
        (lid != 0).then(|| lid_address(lid))
    }

    /// Absent for a software device, whose stated rate is a placeholder.
    pub fn bytes_per_second(&self) -> Option<u64> {
        if self.0.join("../../parent").exists() {
            return None;
        }
        let gigabits: f64 = read(self.0.join("rate"))?.split(' ').next()?.parse().ok()?;
        Some((gigabits * 1e9 / 8.0) as u64).filter(|rate| *rate > 0)
    }
}
