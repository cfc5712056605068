//! Debian's Slurm, for the tests that start a cluster of one host.

use std::fs;

use anyhow::{Context, Result};

use crate::shell::{cache, find_program};
use crate::{setup, workloads};

const PACKAGES: [&str; 4] = ["slurmctld", "slurmd", "slurm-client", "slurm-wlm-basic-plugins"];

/// Installing the packages would start their daemons.
pub fn unpack() -> Result<()> {
    let unpacked = cache("slurm")?.join("packages");
    if !unpacked.exists() && find_program("apt-get").is_some() {
        let unpacking = unpacked.with_extension("part");
        for package in PACKAGES {
            setup::unpack(package, &unpacking.join(package))
                .context("cannot get Debian's Slurm")?;
        }
        fs::rename(unpacking, &unpacked)?;
    }
    workloads::link("slurm", unpacked)
}
