//! Facts about this host that a trace must carry.

use std::fs;
use std::path::Path;
use std::sync::OnceLock;

use commprobe_trace::{Pid, Start, Timestamp};

pub fn read(path: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned())
}

static GIVEN_NAME: OnceLock<String> = OnceLock::new();

pub fn rename(name: String) {
    let _ = GIVEN_NAME.set(name);
}

pub fn name() -> String {
    GIVEN_NAME.get().cloned().or_else(|| read("/proc/sys/kernel/hostname")).unwrap_or_default()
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
        time: Timestamp(time),
        version: env!("CARGO_PKG_VERSION").to_owned(),
        host: name(),
        kernel: kernel_release(),
        subject,
        tracer_pids: vec![Pid(std::process::id())],
        nodes: nodes(),
    }
}
