//! Ties the committed eBPF objects to their sources. xtask writes the fingerprint, and a test that
//! needs no eBPF toolchain checks it.

use std::fmt::Write;
use std::path::Path;
use std::{fs, io};

pub const FILE: &str = "fingerprint.txt";

/// A checksum of each source file and object, a line each.
pub fn of_checkout(root: &Path) -> io::Result<String> {
    let mut files = Vec::from(
        [
            "probe-ebpf/Cargo.toml",
            "probe-ebpf/Cargo.lock",
            "crates/capture/ebpf/aarch64.o",
            "crates/capture/ebpf/x86_64.o",
        ]
        .map(String::from),
    );
    for folder in ["probe-abi/src", "probe-ebpf/src"] {
        for entry in fs::read_dir(root.join(folder))? {
            files.push(format!("{folder}/{}", entry?.file_name().to_string_lossy()));
        }
    }
    files.retain(|file| {
        !["/launcher.rs", "/nccl.rs", "/segment"].iter().any(|unused| file.ends_with(unused))
    });
    files.sort();
    let mut lines = String::new();
    for file in files {
        let _ = writeln!(lines, "{:08x} {file}", crc32fast::hash(&fs::read(root.join(&file))?));
    }
    Ok(lines)
}
