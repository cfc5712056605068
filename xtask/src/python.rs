//! The Python packages that a folder of `tests` pins.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::shell::{Run, cache, find_program, root, target};
use crate::{setup, workloads};

/// Installs `tests/NAME/requirements.txt` unless the cache has it, and links the packages and their
/// Python in `target/NAME`, where the tests look.
pub fn install_pinned(name: &str) -> Result<PathBuf> {
    if find_program("python3").is_none() {
        setup::packages(&["python3"])?;
    }
    // The packages are built for one Python, and under sudo the tests might find another.
    let question = "import sys; print(sys.implementation.cache_tag, sys.executable)";
    let answer = Command::new("python3").args(["-c", question]).text()?;
    let (version, python) = answer.trim().split_once(' ').context("python3 gave no version")?;
    let packages = cache(name)?.join(version);
    let wanted = root().join("tests").join(name).join("requirements.txt");
    let installed = packages.join("requirements.txt");
    if fs::read(&installed).ok() != Some(fs::read(&wanted)?) {
        eprintln!("xtask: fetching the packages of tests/{name}");
        let _ = fs::remove_dir_all(&packages);
        workloads::pip_install(&packages)?.arg("--requirement").arg(&wanted).run()?;
        fs::copy(wanted, installed)?;
    }
    let links = target().join(name);
    let _ = fs::remove_dir_all(&links);
    fs::create_dir_all(&links)?;
    symlink(python, links.join("python"))?;
    symlink(&packages, links.join("packages"))?;
    Ok(packages)
}
