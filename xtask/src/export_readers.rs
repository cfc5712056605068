//! Other people's readers of what `export` writes, and the linter of the scripts that drive them.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::shell::{Run, root};
use crate::{python, web};

pub const SCRIPTS: &str = "tests/export-readers";

pub fn install() -> Result<PathBuf> {
    // It brings Node.js, for Perfetto's trace processor.
    web::install_unless_found("npm")?;
    python::install_pinned("export-readers")
}

pub fn lint(folder: &str) -> Result<()> {
    let ruff = install()?.join("bin/ruff");
    for verb in [["check"].as_slice(), &["format", "--check"]] {
        let mut command = Command::new(&ruff);
        command.args(verb).args(["--quiet", "--no-cache", folder]).current_dir(root()).run()?;
    }
    Ok(())
}
