//! Other people's readers of what `export` writes, and the linter of the scripts that drive them.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::shell::{Run, cache, find_program, root, target};
use crate::{setup, workloads};

const SCRIPTS: &str = "tests/export-readers";

/// Installs the pinned packages unless the cache has them, and links them where the tests look.
pub fn install() -> Result<PathBuf> {
    if find_program("python3").is_none() {
        setup::packages(&["python3"])?;
    }
    // The packages are built for one Python, and under sudo the tests might find another.
    let question = "import sys; print(sys.implementation.cache_tag, sys.executable)";
    let answer = Command::new("python3").args(["-c", question]).text()?;
    let (version, python) = answer.trim().split_once(' ').context("python3 gave no version")?;
    let packages = cache("export-readers")?.join(version);
    let wanted = root().join(SCRIPTS).join("requirements.txt");
    let installed = packages.join("requirements.txt");
    if fs::read(&installed).ok() != Some(fs::read(&wanted)?) {
        eprintln!("xtask: fetching the readers of exports");
        let _ = fs::remove_dir_all(&packages);
        workloads::pip_install(&packages)?.arg("--requirement").arg(&wanted).run()?;
        fs::copy(wanted, installed)?;
    }
    let links = target().join("export-readers");
    let _ = fs::remove_dir_all(&links);
    fs::create_dir_all(&links)?;
    symlink(python, links.join("python"))?;
    symlink(&packages, links.join("packages"))?;
    Ok(packages)
}

pub fn lint() -> Result<()> {
    let ruff = install()?.join("bin/ruff");
    for verb in [["check"].as_slice(), &["format", "--check"]] {
        let mut command = Command::new(&ruff);
        command.args(verb).args(["--quiet", "--no-cache", SCRIPTS]).current_dir(root()).run()?;
    }
    Ok(())
}
