//! `cargo xtask dist`: a tarball and a Debian package for each architecture.

mod packages;
mod toolchain;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use self::toolchain::{Architecture, Toolchain};
use crate::shell::{Run, root, target};
use crate::{install_check, licences, workloads};

#[derive(clap::Args)]
pub struct Options {
    /// Build only for this architecture
    #[arg(long)]
    arch: Option<Architecture>,
}

pub fn run(options: &Options) -> Result<()> {
    licences::check()?;
    let folder = target().join("dist");
    for architecture in options.arch.map_or(Architecture::ALL.to_vec(), |only| vec![only]) {
        let toolchain = Toolchain::install(architecture)?;
        let binary = toolchain.build()?;
        loads_on_the_oldest_glibc(&toolchain, &binary)?;
        if architecture.is_native() {
            workloads::build("dev", "debug")?;
            install_check::runs_the_main_job(&binary)?;
        }
        for package in packages::build(&toolchain, &binary, &folder)? {
            println!("{}", package.display());
        }
    }
    Ok(())
}

/// The binary reads a trace with its own tap preloaded. The loader would only warn of a bad one.
fn loads_on_the_oldest_glibc(toolchain: &Toolchain, binary: &Path) -> Result<()> {
    let folder = tempfile::tempdir()?;
    toolchain.run(binary, None).args(["env", "--dir"]).arg(folder.path()).text()?;
    let mut files = fs::read_dir(&folder)?.flatten().map(|entry| entry.path());
    let tap = files.find(|path| path.is_file()).context("it wrote no tap")?;
    for (file, unwanted) in [(binary, "PATH)"), (&tap, "PATH)"), (&tap, "libgcc_s")] {
        let section = toolchain.dynamic_section(file)?;
        ensure!(!section.contains(unwanted), "{} needs too much:\n{section}", file.display());
    }
    let mut report = toolchain.run(binary, Some(&tap));
    let output = report.arg("report").arg(root().join("tests/fixtures/v1-nccl.trace")).output()?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success() && complaint.is_empty(), "on glibc 2.28: {complaint}");
    println!("{} and its tap load on glibc 2.28", binary.display());
    Ok(())
}
