//! The guest's first file system: busybox, the drivers and the scripts that bring the lab up.

use std::fs::{self, File};
use std::io::{BufWriter, Cursor};
use std::path::Path;

use anyhow::{Context, Result};
use cpio::NewcBuilder;

use super::kernel::Installed;

const MODULES: &[&str] = &[
    "virtio_pci",
    "virtio_console",
    "virtio_net",
    "9pnet_virtio",
    "9p",
    "crc32_generic",
    "rdma_rxe",
    "rdma_ucm",
    "aer_inject",
];

pub struct Job {
    /// Run by bash inside the host's root.
    pub script: String,
    /// The variables of `init.sh`.
    pub settings: String,
}

pub fn write(path: &Path, kernel: &Installed, job: &Job) -> Result<()> {
    let busybox = fs::read("/bin/busybox").context("/bin/busybox: install busybox-static")?;
    let mut files = vec![
        ("busybox".to_owned(), busybox),
        ("init".to_owned(), include_bytes!("init.sh").to_vec()),
        ("settings".to_owned(), job.settings.clone().into_bytes()),
        ("job".to_owned(), job.script.clone().into_bytes()),
    ];
    for (index, module) in kernel.modules(MODULES)?.into_iter().enumerate() {
        files.push((format!("{index:03}.ko"), module));
    }
    let entries = files
        .into_iter()
        .map(|(name, bytes)| (NewcBuilder::new(&name).mode(0o100_755), Cursor::new(bytes)));
    cpio::write_cpio(entries, BufWriter::new(File::create(path)?))?.into_inner()?;
    Ok(())
}
