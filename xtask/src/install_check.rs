//! `cargo xtask install-check`: both ways of `cargo install` give a binary that works by itself.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::shell::{Run, cargo, root, target};
use crate::workloads;

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Unoptimised, since this checks what is in the sources and not how fast they are.
fn install(outside: &Path, name: &str) -> Command {
    let mut install = cargo();
    install.current_dir(outside).args(["install", "--quiet", "--root", name]);
    install.env("CARGO_TARGET_DIR", target().join("install-check"));
    install.envs([("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0"), ("CARGO_PROFILE_RELEASE_LTO", "off")]);
    install
}

fn published() -> Result<Vec<String>> {
    let mut names = Vec::from(["commprobe", "commprobe-abi", "commprobe-tap"].map(String::from));
    for entry in fs::read_dir(root().join("crates"))? {
        names.push(format!("commprobe-{}", entry?.file_name().display()));
    }
    Ok(names)
}

pub fn run() -> Result<()> {
    let outside = tempfile::tempdir()?;
    let outside = outside.path();
    workloads::build("dev", "debug")?;
    let url = format!("file://{}", root().display());
    install(outside, "git").args(["--locked", "--git", &url, "commprobe"]).run()?;
    runs_the_main_job(&outside.join("git/bin/commprobe"))?;

    let crates = published()?;
    let packages = crates.iter().map(|name| format!("--package={name}"));
    cargo().args(["package", "--quiet", "--no-verify"]).args(packages).run()?;
    let mut from_crates = install(outside, "crates");
    for name in &crates {
        let archive = target().join(format!("package/{name}-{VERSION}.crate"));
        Command::new("tar").arg("-xf").arg(archive).current_dir(outside).run()?;
        from_crates.arg(match name.as_str() {
            "commprobe" => format!("--path={name}-{VERSION}"),
            _ => format!("--config=patch.crates-io.{name}.path='{name}-{VERSION}'"),
        });
    }
    from_crates.run()?;
    runs_the_main_job(&outside.join("crates/bin/commprobe"))
}

/// Traces the built-in ring, and a verbs program through the tap, in an empty folder.
pub fn runs_the_main_job(commprobe: &Path) -> Result<()> {
    let (folder, driver) = (tempfile::tempdir()?, workloads::folder().join("nccl-driver"));
    let driver = driver.to_str().context("the checkout's path is not text")?;
    for (source, job) in
        [("marks", &["-d", "0.3"][..]), ("tap", &["--", driver, "calls", "count", "9"])]
    {
        let mut trace = Command::new(commprobe);
        trace.current_dir(&folder).args(["trace", "collective", "--json"]).args(job);
        trace.env("XDG_CACHE_HOME", folder.path());
        if source == "tap" {
            trace.envs(workloads::mock_environment());
        }
        let report: Value = serde_json::from_str(&trace.text()?)?;
        let sources = report["capture"]["sources"].as_array().context("no sources")?;
        let is_on = sources.iter().any(|it| it["name"] == source && it["state"] == "on");
        ensure!(is_on && report["hops"][0]["steps"].as_u64() >= Some(9), "no steps from {source}");
    }
    let bytes = fs::metadata(commprobe)?.len();
    println!("{} ({} MB) runs the main job, and the tap", commprobe.display(), bytes / 1_000_000);
    Ok(())
}
