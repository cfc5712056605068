//! Compilers that link against glibc 2.28, from conda-forge, and running what they build.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::setup;
use crate::shell::{Run, built_executable, cache, cargo, find_program};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Architecture {
    #[value(name = "x86_64")]
    X86_64,
    Aarch64,
}

/// What each party calls an architecture.
pub struct Names {
    pub linux: &'static str,
    pub debian: &'static str,
    conda: &'static str,
    loader: &'static str,
}

impl Architecture {
    pub const ALL: [Self; 2] = [Self::X86_64, Self::Aarch64];

    pub fn names(self) -> Names {
        let [linux, debian, conda, loader] = match self {
            Self::X86_64 => ["x86_64", "amd64", "linux-64", "ld-linux-x86-64.so.2"],
            Self::Aarch64 => ["aarch64", "arm64", "linux-aarch64", "ld-linux-aarch64.so.1"],
        };
        Names { linux, debian, conda, loader }
    }

    pub fn is_native(self) -> bool {
        self.names().linux == std::env::consts::ARCH
    }
}

pub struct Toolchain {
    pub names: Names,
    prefix: PathBuf,
    /// Where its libgcc and its specs are.
    support: PathBuf,
    emulator: Option<PathBuf>,
}

impl Toolchain {
    pub fn install(architecture: Architecture) -> Result<Self> {
        let names @ Names { linux, conda, .. } = architecture.names();
        let (prefix, qemu) = (cache("glibc-2.28")?.join(linux), cache("qemu-user")?);
        let emulator = qemu.join(format!("usr/bin/qemu-{linux}-static"));
        let emulator = Some(emulator).filter(|_| !architecture.is_native());
        if emulator.as_ref().is_some_and(|emulator| !emulator.exists()) {
            // Installing it would register it with the kernel.
            setup::unpack("qemu-user-static", &qemu)?;
        }
        let mut toolchain = Self { names, prefix, support: PathBuf::new(), emulator };
        if !toolchain.tool("gcc").exists() {
            find_program("micromamba").context(
                "this needs micromamba, for conda-forge's compilers: see mamba.readthedocs.io",
            )?;
            setup::conda_create(&toolchain.prefix)
                .args([format!("gcc_impl_{conda}=14"), format!("sysroot_{conda}=2.28")])
                .run()?;
        }
        if !architecture.is_native() {
            Command::new("rustup").args(["--quiet", "target", "add", &toolchain.triple()]).run()?;
        }
        let specs = Command::new(toolchain.tool("gcc")).arg("-print-file-name=specs").text()?;
        let specs = Path::new(specs.trim());
        // conda-forge's gcc would have every binary look for libraries in this cache.
        let search_path = format!("%{{!static:-rpath {}/lib}}", toolchain.prefix.display());
        fs::write(specs, fs::read_to_string(specs)?.replace(&search_path, ""))?;
        toolchain.support = specs.with_file_name("");
        Ok(toolchain)
    }

    fn triple(&self) -> String {
        format!("{}-unknown-linux-gnu", self.names.linux)
    }

    fn tool(&self, name: &str) -> PathBuf {
        self.prefix.join(format!("bin/{}-conda-linux-gnu-{name}", self.names.linux))
    }

    pub fn build(&self) -> Result<PathBuf> {
        let (mut build, key) = (cargo(), self.triple().replace('-', "_"));
        build.args([
            "build",
            "--release",
            "--locked",
            "--package=commprobe",
            "--target",
            &self.triple(),
        ]);
        build.env(format!("CARGO_TARGET_{}_LINKER", key.to_uppercase()), self.tool("gcc"));
        build.env(format!("CC_{key}"), self.tool("gcc")).env(format!("AR_{key}"), self.tool("ar"));
        built_executable(build.env("CARGO_PROFILE_RELEASE_STRIP", "true"), "commprobe")
    }

    /// The libraries that it needs, and where it looks for them.
    pub fn dynamic_section(&self, file: &Path) -> Result<String> {
        Command::new(self.tool("readelf")).arg("--dynamic").arg(file).text()
    }

    /// Runs it with the old glibc's own loader and libraries.
    pub fn run(&self, binary: &Path, preload: Option<&Path>) -> Command {
        let own = self.prefix.join(format!("{}-conda-linux-gnu", self.names.linux));
        let loader = own.join("sysroot/lib64").join(self.names.loader);
        let preload = preload.map(|library| format!("LD_PRELOAD={}", library.display()));
        let mut command = Command::new(self.emulator.as_deref().unwrap_or("env".as_ref()));
        command.args(self.emulator.iter().zip(&preload).map(|_| "-E")).args(preload);
        let libraries = format!("{}/sysroot/lib64:{}", own.display(), self.support.display());
        command.arg(loader).args(["--inhibit-cache", "--library-path", &libraries]).arg(binary);
        command
    }
}
