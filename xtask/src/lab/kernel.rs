//! Debian's kernels, unpacked without being installed.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::setup::{self, Sources};
use crate::shell::{Run, cache, find_program};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Kernel {
    #[value(name = "5.10")]
    V5_10,
    #[value(name = "6.1")]
    V6_1,
    #[value(name = "6.12")]
    V6_12,
}

pub struct Installed {
    pub image: PathBuf,
    root: PathBuf,
    release: String,
}

impl Kernel {
    pub const ALL: [Self; 3] = [Self::V5_10, Self::V6_1, Self::V6_12];

    pub fn version(self) -> &'static str {
        match self {
            Self::V5_10 => "5.10",
            Self::V6_1 => "6.1",
            Self::V6_12 => "6.12",
        }
    }

    fn metapackage(self) -> &'static str {
        match self {
            Self::V5_10 | Self::V6_1 => "linux-image-amd64",
            Self::V6_12 => "linux-image-6.12-amd64",
        }
    }

    pub fn install(self) -> Result<Installed> {
        let root = cache("kernels")?.join(self.version());
        if !root.exists() {
            let unpacking = root.with_file_name(format!("{}.part", self.version()));
            self.unpack(&unpacking).with_context(|| {
                format!("cannot get Debian's Linux {} into {}", self.version(), root.display())
            })?;
            fs::rename(unpacking, &root)?;
        }
        let release = release_in(&root)?;
        Ok(Installed { image: root.join(format!("boot/vmlinuz-{release}")), root, release })
    }

    fn unpack(self, root: &Path) -> Result<()> {
        setup::update_package_lists();
        let mut options = Vec::new();
        if self == Self::V5_10 {
            let folder = cache("bullseye")?;
            options.extend(Sources::new(&folder, &[("deb", "bullseye")], "main")?.options());
            options.push(format!("-oDir::Cache={}", folder.display()));
            Command::new("apt-get").args(&options).args(["-qq", "update"]).run()?;
        }
        let mut query = Command::new("apt-cache");
        query.args(&options).args(["depends", self.metapackage()]);
        let depends = query.text()?;
        let package = depends
            .lines()
            .find_map(|line| line.trim().strip_prefix("Depends: "))
            .context("apt does not know the package")?;
        setup::unpack_from(&options, package, root)?;
        if !root.join("lib").exists() {
            std::os::unix::fs::symlink("usr/lib", root.join("lib"))?;
        }
        system_program("depmod")?.arg("--basedir").arg(root).arg(release_in(root)?).run()
    }
}

fn release_in(root: &Path) -> Result<String> {
    let entry = fs::read_dir(root.join("lib/modules"))?.next().context("no modules")??;
    Ok(entry.file_name().to_string_lossy().into_owned())
}

fn system_program(name: &str) -> Result<Command> {
    Ok(Command::new(
        find_program(name).with_context(|| format!("{name} is missing: install kmod"))?,
    ))
}

impl Installed {
    /// The uncompressed modules, with all that they depend on, in loading order.
    pub fn modules(&self, names: &[&str]) -> Result<Vec<Vec<u8>>> {
        let listing = system_program("modprobe")?
            .args(["--show-depends", "--all", "--set-version", &self.release, "--dirname"])
            .arg(&self.root)
            .args(names)
            .text()?;
        let mut paths = Vec::new();
        for path in listing.lines().filter_map(|line| line.trim().strip_prefix("insmod ")) {
            if !paths.contains(&path) {
                paths.push(path);
            }
        }
        let unpack =
            |path| Command::new("xz").args(["--decompress", "--stdout", "--force", path]).output();
        paths.into_iter().map(|path| Ok(unpack(path)?.stdout)).collect()
    }
}
