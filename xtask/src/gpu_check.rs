//! `cargo xtask gpu-check`: a folder to copy to a GPU host.

use std::fs;

use anyhow::Result;

use crate::shell::{built_executable, cargo, target};
use crate::{run, workloads};

#[derive(clap::Args)]
pub struct Options {
    /// Leave out NCCL and NVRTC, for a host that has its own on LD_LIBRARY_PATH
    #[arg(long)]
    small: bool,
    /// Use the dev build, which compiles faster
    #[arg(long)]
    dev: bool,
}

pub fn build(options: &Options) -> Result<()> {
    let (folder, profile) =
        (target().join("gpu-check"), if options.dev { "dev" } else { "release" });
    let _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(folder.join("lib"))?;
    fs::copy(run::build(profile)?, folder.join("commprobe"))?;
    let check = built_executable(
        cargo().args(["build", "-p", "gpu-check", "--profile", profile]),
        "gpu-check",
    )?;
    fs::copy(check, folder.join("gpu-check"))?;
    if !options.small {
        workloads::fetch()?;
        fs::copy(workloads::folder().join("libnccl-2.27.5.so"), folder.join("lib/libnccl.so.2"))?;
        for entry in fs::read_dir(workloads::folder().join("nvrtc"))? {
            let (path, name) = entry.map(|entry| (entry.path(), entry.file_name()))?;
            if name.to_str().is_some_and(|name| name.contains(".so") && !name.contains(".alt.")) {
                fs::copy(path, folder.join("lib").join(name))?;
            }
        }
    }
    println!("Copy {} to a GPU host, and run gpu-check in it.", folder.display());
    Ok(())
}
