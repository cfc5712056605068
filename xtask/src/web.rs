//! The HTML report's scripts: their linter, their type checker, and the browser that tests them.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::shell::{Run, find_program, root};
use crate::{export_readers, setup};

const FOLDER: &str = "crates/views/src/html";

/// A browser or a Node.js from elsewhere serves as well as Debian's, and may conflict with it.
pub fn install_unless_found(program: &str) -> Result<()> {
    if find_program(program).is_some() { Ok(()) } else { setup::packages(&[program]) }
}

pub fn install_browser() -> Result<()> {
    install_unless_found("chromium")
}

fn npm(words: &str) -> Result<()> {
    Command::new("npm").args(words.split(' ')).current_dir(root().join(FOLDER)).run()
}

pub fn install_linters() -> Result<()> {
    install_unless_found("npm")?;
    let lock = fs::read(root().join(FOLDER).join("package-lock.json"))?;
    let installed = root().join(FOLDER).join("node_modules/.installed-lock");
    if fs::read(&installed).ok().as_ref() != Some(&lock) {
        npm("ci --ignore-scripts --no-audit --no-fund")?;
        fs::write(installed, lock)?;
    }
    Ok(())
}

pub fn lint() -> Result<()> {
    install_linters()?;
    npm("run --silent check")?;
    let biome = root().join(FOLDER).join("node_modules/.bin/biome");
    Command::new(biome)
        .args(["ci", "--error-on-warnings"])
        .current_dir(root().join(export_readers::SCRIPTS))
        .run()?;
    let read = |path: &str| {
        fs::read(root().join(FOLDER).join(path))
            .with_context(|| format!("cannot read {FOLDER}/{path}"))
    };
    let package: serde_json::Value =
        serde_json::from_slice(&read("node_modules/echarts/package.json")?)?;
    let version = package["version"].as_str().context("ECharts has no version")?;
    let (bundled, published) =
        (format!("vendor/echarts-{version}.min.js"), "node_modules/echarts/dist/echarts.min.js");
    ensure!(read(&bundled)? == read(published)?, "in {FOLDER}, copy {published} to {bundled}");
    Ok(())
}
