//! Builds the eBPF objects that commprobe embeds.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::setup::{self, LLVM_PREFIX};
use crate::shell::{Run, cargo, root, target};

#[path = "../../crates/capture/ebpf/fingerprint.rs"]
mod fingerprint;

pub const WRAPPER: &str = "xtask/src/fixed-metadata.sh";
const COMPILER_FILE: &str = "compiler.txt";
const ARCHITECTURES: [&str; 2] = ["x86_64", "aarch64"];

pub struct Toolchain {
    /// Linting needs none.
    linker: Option<PathBuf>,
    core_sources: PathBuf,
}

impl Toolchain {
    pub fn install() -> Result<Self> {
        Ok(Self { linker: Some(setup::bpf_linker()?), core_sources: setup::core_sources()? })
    }

    fn cargo(&self, verb: &str, architecture: &str) -> Command {
        let mut flags = vec![
            format!("--cfg=bpf_target_arch=\"{architecture}\""),
            "-Clink-arg=--btf".to_owned(),
        ];
        flags.extend(self.linker.iter().map(|linker| format!("-Clinker={}", linker.display())));
        // The objects keep line numbers for the verifier's log, but not this machine's paths.
        let cargo_home = std::env::var_os("CARGO_HOME").map(PathBuf::from);
        let cargo_home = cargo_home.or_else(|| Some(std::env::home_dir()?.join(".cargo")));
        let registries = cargo_home.and_then(|home| fs::read_dir(home.join("registry/src")).ok());
        let prefixes = registries.into_iter().flatten().flatten().map(|entry| entry.path());
        for prefix in prefixes.chain([root(), self.core_sources.clone()]) {
            flags.push(format!("--remap-path-prefix={}=", prefix.display()));
        }
        let mut command = cargo();
        command
            .current_dir(root().join("probe-ebpf"))
            .args([verb, "--quiet", "--release", "--target=bpfel-unknown-none", "-Zbuild-std=core"])
            .env("CARGO_TARGET_DIR", build_folder(architecture))
            .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
            .env("RUSTC_BOOTSTRAP", "1")
            .env("__CARGO_TESTS_ONLY_SRC_ROOT", &self.core_sources);
        command
    }

    fn build(&self, architecture: &str) -> Result<PathBuf> {
        // The paths to hide are known only once the registry has been unpacked.
        cargo().current_dir(root().join("probe-ebpf")).args(["fetch", "--quiet"]).run()?;
        self.cargo("build", architecture).env("RUSTC_WRAPPER", root().join(WRAPPER)).run()?;
        let built = build_folder(architecture).join("bpfel-unknown-none/release/commprobe-ebpf");
        let stripped = built.with_extension("o");
        let mut strip = Command::new(format!("{LLVM_PREFIX}/bin/llvm-objcopy"));
        strip.arg("--strip-debug").arg(&built).arg(&stripped).run()?;
        Ok(stripped)
    }
}

pub fn lint() -> Result<()> {
    let toolchain = Toolchain { linker: None, core_sources: setup::core_sources()? };
    toolchain.cargo("clippy", ARCHITECTURES[0]).args(["--", "-Dwarnings"]).run()
}

fn build_folder(architecture: &str) -> PathBuf {
    target().join("ebpf").join(architecture)
}

fn committed(name: &str) -> PathBuf {
    root().join("crates/capture/ebpf").join(name)
}

fn compiler() -> Result<String> {
    Command::new("rustc").arg("--version").text()
}

pub fn update() -> Result<()> {
    let toolchain = Toolchain::install()?;
    for architecture in ARCHITECTURES {
        let object = fs::read(toolchain.build(architecture)?)?;
        fs::write(committed(&format!("{architecture}.o")), object)?;
    }
    fs::write(committed(COMPILER_FILE), compiler()?)?;
    Ok(fs::write(committed(fingerprint::FILE), fingerprint::of_checkout(&root())?)?)
}

pub fn check() -> Result<()> {
    let recorded = fs::read_to_string(committed(fingerprint::FILE)).context("no fingerprint")?;
    ensure!(
        recorded == fingerprint::of_checkout(&root())?,
        "the eBPF objects are stale: run `cargo xtask ebpf` and commit them"
    );
    Ok(())
}

/// A checksum that is committed with the objects cannot show that they came from these sources.
pub fn compare_with_rebuilt() -> Result<()> {
    let theirs = fs::read_to_string(committed(COMPILER_FILE))?;
    if theirs != compiler()? {
        println!("skipped: only {} builds the committed eBPF objects again", theirs.trim());
        return Ok(());
    }
    let toolchain = Toolchain::install()?;
    for architecture in ARCHITECTURES {
        let name = format!("{architecture}.o");
        ensure!(
            fs::read(toolchain.build(architecture)?)? == fs::read(committed(&name))?,
            "{name} is not what its sources build to: run `cargo xtask ebpf` and commit it"
        );
    }
    Ok(())
}
