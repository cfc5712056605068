//! Installs what a task lacks.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use anyhow::{Context, Result, bail, ensure};

use crate::shell::{Run, as_root, cache, cargo, find_program};
use crate::{
    deploy_checkers, ebpf, export_readers, lab, late_jobs, plain_jobs, slurm, test, web, workloads,
};

pub const LLVM_PREFIX: &str = "/usr/lib/llvm-22";
const LINKER_VERSION: &str = "0.13.0";

pub fn everything() -> Result<()> {
    packages(test::PACKAGES)?;
    web::install_browser()?;
    web::install_linters()?;
    lab::install()?;
    ebpf::Toolchain::install()?;
    workloads::fetch()?;
    workloads::build("dev", "debug")?;
    plain_jobs::build()?;
    late_jobs::build()?;
    slurm::unpack()?;
    export_readers::install()?;
    deploy_checkers::install()?;
    lab::Kernel::ALL.iter().try_for_each(|kernel| kernel.install().map(drop))
}

pub fn c_compiler() -> Result<()> {
    if find_program("cc").is_some() { Ok(()) } else { packages(&["gcc", "libc6-dev"]) }
}

fn is_installed(package: &str) -> bool {
    Command::new("dpkg-query")
        .args(["--show", "--showformat=${db:Status-Status}", package])
        .output()
        .is_ok_and(|output| output.stdout == b"installed")
}

pub fn update_package_lists() {
    static UPDATED: OnceLock<()> = OnceLock::new();
    if UPDATED.set(()).is_ok() {
        // One unreachable source fails the update, though the others may have all that is needed.
        if let Err(error) = apt_get().arg("update").run() {
            eprintln!("xtask: {error:#}");
        }
    }
}

/// Installs Debian packages. Without apt it prints them, and trusts that they are there.
pub fn packages(wanted: &[&str]) -> Result<()> {
    if find_program("apt-get").is_none() {
        eprintln!("xtask: this needs your system's versions of Debian's {}", wanted.join(", "));
        return Ok(());
    }
    let missing: Vec<_> = wanted.iter().copied().filter(|name| !is_installed(name)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    eprintln!("xtask: installing {}", missing.join(" "));
    update_package_lists();
    apt_get()
        .arg("install")
        .args(&missing)
        .text()
        .with_context(|| format!("cannot install {}", missing.join(" ")))?;
    Ok(())
}

/// Puts a Debian package's files in a new `folder`. None of its scripts runs, so no service starts.
pub fn unpack(package: &str, folder: &Path) -> Result<()> {
    unpack_from(&[], package, folder)
}

/// With the options of other [`Sources`].
pub fn unpack_from(options: &[String], package: &str, folder: &Path) -> Result<()> {
    update_package_lists();
    eprintln!("xtask: unpacking {package}");
    let _ = std::fs::remove_dir_all(folder);
    std::fs::create_dir_all(folder)?;
    Command::new("apt-get")
        .args(options)
        .args(["download", "-qq", "-oAPT::Sandbox::User=root", package])
        .current_dir(folder)
        .run()?;
    let archive = std::fs::read_dir(folder)?.next().context("apt downloaded nothing")??.path();
    Command::new("dpkg-deb").arg("--extract").arg(&archive).arg(folder).run()?;
    Ok(std::fs::remove_file(archive)?)
}

/// Suites of the host's own Debian mirror, which are not added to the system's sources.
pub struct Sources(PathBuf);

impl Sources {
    /// Each suite comes after `deb` or `deb-src`. Their state is kept in `folder`.
    pub fn new(folder: &Path, suites: &[(&str, &str)], component: &str) -> Result<Self> {
        const KEYS: &str = "[signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]";
        update_package_lists();
        let query = ["indextargets", "--format", "$(REPO_URI)", "Label: Debian"];
        let mirrors = Command::new("apt-get").args(query).text()?;
        let mirror = mirrors.lines().next().unwrap_or("http://deb.debian.org/debian");
        let line = |(kind, suite): &(_, _)| format!("{kind} {KEYS} {mirror} {suite} {component}\n");
        for part in ["lists/partial", "archives/partial"] {
            std::fs::create_dir_all(folder.join(part))?;
        }
        std::fs::write(folder.join("sources.list"), String::from_iter(suites.iter().map(line)))?;
        Ok(Self(folder.to_owned()))
    }

    pub fn options(&self) -> [String; 4] {
        [
            format!("-oDir::Etc::SourceList={}/sources.list", self.0.display()),
            format!("-oDir::State::Lists={}/lists", self.0.display()),
            "-oDir::Etc::SourceParts=-".to_owned(),
            "-oAPT::Sandbox::User=root".to_owned(),
        ]
    }
}

/// Installs a package from Debian 12's backports.
pub fn backport(package: &str) -> Result<()> {
    let release = std::fs::read_to_string("/etc/os-release").unwrap_or_default();
    ensure!(release.contains("VERSION_CODENAME=bookworm"), "this is not Debian 12");
    let suites = [("deb", "bookworm"), ("deb", "bookworm-backports")];
    let options = Sources::new(&cache("backports")?, &suites, "main")?.options();
    eprintln!("xtask: installing {package} from bookworm-backports");
    apt_get().args(&options).arg("update").run()?;
    let install = ["install", "--target-release=bookworm-backports", package];
    apt_get().args(&options).args(install).text().map(drop)
}

fn apt_get() -> Command {
    let mut apt = as_root("env");
    apt.args([
        "DEBIAN_FRONTEND=noninteractive",
        "apt-get",
        "-qq",
        "--yes",
        "--no-install-recommends",
    ]);
    apt
}

/// Takes the names of conda-forge's packages.
pub fn conda_create(prefix: &Path) -> Command {
    let mut command = Command::new("micromamba");
    command
        .args(["create", "--yes", "--quiet", "--channel", "conda-forge", "--prefix"])
        .arg(prefix);
    command
}

pub fn bpf_linker() -> Result<PathBuf> {
    packages(&["llvm-22-dev"])?;
    let prefix = cache(&format!("bpf-linker-{LINKER_VERSION}"))?;
    let linker = prefix.join("bin/bpf-linker");
    if !linker.exists() {
        let path = std::env::var("PATH").unwrap_or_default();
        cargo()
            .args(["install", "--quiet", "--locked", "--no-default-features"])
            .args(["--features=llvm-22", &format!("bpf-linker@{LINKER_VERSION}"), "--root"])
            .arg(&prefix)
            .env("LLVM_PREFIX", LLVM_PREFIX)
            .env("PATH", format!("{LLVM_PREFIX}/bin:{path}"))
            .run()?;
    }
    Ok(linker)
}

fn rust_version() -> Result<String> {
    let banner = Command::new("rustc").arg("--version").text()?;
    Ok(banner.split_whitespace().nth(1).context("rustc gave no version")?.to_owned())
}

/// The sources of `core`, which the eBPF target has no binary of.
pub fn core_sources() -> Result<PathBuf> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    let sysroot = Command::new("rustc").args(["--print", "sysroot"]).text()?;
    let own = PathBuf::from(sysroot.trim()).join(LIBRARY);
    let version = rust_version()?;
    let prefix = cache("rust-src")?.join(&version);
    let packaged = prefix.join(LIBRARY);
    let found = || [&own, &packaged].into_iter().find(|path| path.exists()).cloned();

    let mut rustup = Command::new("timeout");
    rustup.args(["60", "rustup", "component", "add", "rust-src"]);
    let mut conda = conda_create(&prefix);
    conda.args(["--no-deps", &format!("rust-src={version}")]);
    for mut installer in [rustup, conda] {
        if found().is_none()
            && let Err(error) = installer.run()
        {
            eprintln!("xtask: {error:#}");
        }
    }
    match found() {
        Some(path) => Ok(path),
        None => bail!("the sources of Rust {version} are missing: rustup component add rust-src"),
    }
}
