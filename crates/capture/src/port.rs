//! An RDMA port's address and rate, from sysfs.

use std::env;
use std::fs::File;
use std::io::{Read, read_to_string};
use std::net::Ipv6Addr;
use std::path::Path;

use commprobe_host::process::Environment;
use commprobe_host::untrusted;

/// libibverbs looks there instead of in `/sys`.
const SYSFS_VARIABLE: &str = "SYSFS_PATH";
const MAX_VALUE: u64 = 256;

pub fn gid_address(gid: Ipv6Addr) -> Option<String> {
    (!gid.is_unspecified()).then(|| gid.to_canonical().to_string())
}

pub fn lid_address(lid: u16) -> Option<String> {
    (lid != 0).then(|| format!("lid:{lid}"))
}

/// Of a device whose folder a job may control.
pub struct Port {
    /// Held open, since the way to it ends with the job.
    device: File,
    number: u8,
}

impl Port {
    /// A device that belongs to the job's network namespace shows only in the job's own sysfs.
    pub fn find(pid: u32, device: &str, port: u8) -> Option<Self> {
        let is_plain = !device.is_empty() && !device.starts_with('.') && !device.contains('/');
        let inside = |root: String, sysfs: Option<String>| {
            let folder = Path::new(sysfs.as_deref().unwrap_or("/sys")).join("class/infiniband");
            let second = Self {
                device: untrusted::pin_inside(root.as_ref(), &folder.join(device))?,
                number: 2,
            };
            // A queue pair whose port is not known, which is 0, can only be on a device's one port.
            let number = if port == 0 && second.pin("").is_none() { 1 } else { port };
            Some(Self { number, ..second }).filter(|port| port.pin("").is_some())
        };
        is_plain.then_some(())?;
        inside(
            format!("/proc/{pid}/root"),
            Environment::of(pid).unwrap_or_default().get(SYSFS_VARIABLE).map(str::to_owned),
        )
        .or_else(|| inside("/".to_owned(), env::var(SYSFS_VARIABLE).ok()))
    }

    fn pin(&self, name: &str) -> Option<File> {
        let path = format!("/ports/{}/{name}", self.number);
        untrusted::pin_inside(untrusted::path_of(&self.device).as_ref(), path.as_ref())
    }

    fn read(&self, name: &str) -> Option<String> {
        let file = untrusted::open_attribute(&self.pin(name)?)?;
        Some(read_to_string(file.take(MAX_VALUE)).ok()?.trim().to_owned())
    }

    pub fn gid(&self, index: u8) -> Option<String> {
        gid_address(self.read(&format!("gids/{index}"))?.parse().ok()?)
    }

    pub fn lid(&self) -> Option<String> {
        lid_address(u16::from_str_radix(self.read("lid")?.strip_prefix("0x")?, 16).ok()?)
    }

    /// Absent for a software device, whose stated rate is a placeholder.
    pub fn bytes_per_second(&self) -> Option<u64> {
        if self.pin("../../parent").is_some() {
            return None;
        }
        let gigabits: f64 = self.read("rate")?.split(' ').next()?.parse().ok()?;
        Some((gigabits * 1e9 / 8.0) as u64).filter(|rate| *rate > 0)
    }
}
