//! Links Debian's static NCCL, as it is, to the stand-in CUDA runtime of `tests/nccl-job`.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};

use crate::lint::clang_tidy;
use crate::setup::{self, Sources};
use crate::shell::{Run, cache, root};
use crate::workloads::{self, link};

/// Unstable's NCCL has the profiler plugin, and stable's is older than that.
const SUITES: [&str; 2] = ["unstable", "stable"];
const CUDA_HEADERS: [(&str, &str); 3] =
    [("runtime", "12.8.90"), ("nvcc", "12.8.93"), ("cccl", "12.8.90")];

const INSPECTOR_DRIVER: &str = "tests/nccl-job/inspector-driver.c";

fn stand_in() -> PathBuf {
    root().join("tests/nccl-job/stand-in")
}

/// One release of NCCL: its archive and `nccl.h` below `usr`, and its own headers below `src`.
struct Release(PathBuf);

impl Release {
    /// Whichever version the suite has, with the sources of that same version.
    fn fetch(suite: &str) -> Result<Self> {
        let folder = cache("debian-nccl")?.join(suite);
        if folder.exists() {
            return Ok(Self(folder));
        }
        let part = folder.with_extension("part");
        let _ = fs::remove_dir_all(&part);
        let sources =
            Sources::new(&part.join("apt"), &[("deb", suite), ("deb-src", suite)], "contrib")?;
        let apt = |program| {
            let mut apt = Command::new(program);
            apt.args(sources.options()).args(["-qq", "-oDir::Cache=apt"]).current_dir(&part);
            apt
        };
        apt("apt-get").arg("update").run()?;
        let shown = apt("apt-cache").args(["show", "--no-all-versions", "libnccl-dev"]).text()?;
        let version = shown.lines().find_map(|line| line.strip_prefix("Version: "));
        let version = version.with_context(|| format!("Debian {suite} has no libnccl-dev"))?;
        eprintln!("xtask: fetching NCCL {version} from Debian {suite}");
        let package = format!("libnccl-dev={version}");
        apt("apt-get").args(["download", &package]).run()?;
        // Only the upstream tarball is needed. A line has a quoted URI, a name, a size and a hash.
        let files = apt("apt-get").args(["source", "--print-uris", &package]).text()?;
        let tarball = files.lines().find(|line| line.contains(".orig.tar")).unwrap_or_default();
        let [uri, _, _, hash] = &shell_words::split(tarball)?[..] else {
            bail!("Debian {suite} has no sources of {package}");
        };
        apt("/usr/lib/apt/apt-helper").args(["download-file", uri, "sources.tar", hash]).text()?;
        let package = find(&part, "libnccl-dev_")?;
        Command::new("dpkg-deb").arg("--extract").args([&package, &part]).run()?;
        let unpack = ["--extract", "--file=sources.tar", "--strip-components=1"];
        Command::new("tar")
            .args(unpack)
            .args(["--wildcards", "*/src/include"])
            .current_dir(&part)
            .run()?;
        fs::remove_file(package)?;
        fs::rename(part, &folder)?;
        Ok(Self(folder))
    }

    fn compiler_flags(&self) -> Result<Vec<String>> {
        let own = ["usr/include", "src/include", "src/include/plugin"].map(|it| self.0.join(it));
        let cuda = CUDA_HEADERS.map(|(name, version)| {
            workloads::wheel(
                &format!("cuda-{name}"),
                version,
                &format!("nvidia/cuda_{name}/include"),
            )
        });
        let folders = own.map(Ok).into_iter().chain(cuda);
        let includes = folders.map(|folder| Ok(format!("-isystem{}", folder?.display())));
        ["-std=c++17", "-DNCCL_OS_LINUX"]
            .map(|it| Ok(it.to_owned()))
            .into_iter()
            .chain(includes)
            .collect()
    }

    fn build(&self, folder: &Path, has_net_plugin: bool) -> Result<()> {
        let libraries = find(&self.0.join("usr/lib"), "-linux-")?;
        let archive = libraries.join("libnccl_static.a");
        let compiler = |program| {
            let mut compiler = Command::new(program);
            compiler.args(["-O2", "-fPIC", "-fno-strict-aliasing"]).current_dir(folder);
            compiler
        };
        compiler("gcc")
            .args(["-c", "-fvisibility=hidden"])
            .arg(stand_in().join("glibc.c"))
            .run()?;
        let nvml = ["-shared", "-o", "libnvidia-ml.so.1"];
        compiler("g++").args(nvml).arg(stand_in().join("nvml.cc")).run()?;

        // Some builds register each of their device objects through a function of its own.
        let wanted =
            Command::new("nm").args(["--undefined-only", "--quiet"]).arg(&archive).text()?;
        let hooks =
            wanted.split_whitespace().filter(|it| it.starts_with("__cudaRegisterLinkedBinary"));
        let hooks = BTreeSet::from_iter(hooks).into_iter();
        let parts =
            ["runtime.cc", "kernel.cc"].into_iter().chain(has_net_plugin.then_some("nics.cc"));
        compiler("g++")
            .args(self.compiler_flags()?)
            .args(parts.map(|part| stand_in().join(part)))
            .args(hooks.map(|hook| format!("-Wl,--defsym={hook}=__cudaRegisterFunction")))
            // NCCL finds the stand-in's NVML beside itself, where the tracer does not look.
            .args(["glibc.o", "-shared", "-Wl,-soname,libnccl.so.2,-rpath,$ORIGIN"])
            .arg("-Wl,--wrap=access,--wrap=recv")
            // Relaxing, binutils 2.40 turns a newer assembler's push through the GOT into a call.
            .args(["-Wl,--no-undefined,--no-relax,--whole-archive"])
            .arg(archive)
            .args(["-Wl,--no-whole-archive", "-pthread", "-ldl", "-lrt", "-o", "libnccl.so.2"])
            .run()
    }
}

fn find(folder: &Path, part_of_name: &str) -> Result<PathBuf> {
    let mut paths = fs::read_dir(folder)?.flatten().map(|entry| entry.path());
    let has_it = |name: &OsStr| name.to_string_lossy().contains(part_of_name);
    let found = paths.find(|path| path.file_name().is_some_and(has_it));
    found.with_context(|| format!("{} has no *{part_of_name}*", folder.display()))
}

/// Builds each suite's `libnccl.so.2`, unless the cache has it from the same sources.
pub fn build_libraries() -> Result<()> {
    setup::packages(&["g++", "debian-archive-keyring"])?;
    let files = BTreeSet::from_iter(fs::read_dir(stand_in())?.flatten().map(|entry| entry.path()));
    let mut checksum = crc32fast::Hasher::new();
    checksum.update(include_bytes!("nccl_job.rs"));
    for file in files {
        checksum.update(&fs::read(file)?);
    }
    let checksum = checksum.finalize().to_string();
    for suite in SUITES {
        let release = Release::fetch(suite)?;
        let (folder, stamp) = (release.0.join("linked"), release.0.join("linked/checksum"));
        if fs::read_to_string(&stamp).ok().as_ref() != Some(&checksum) {
            eprintln!("xtask: linking the NCCL of Debian {suite} to the stand-in GPU");
            let _ = fs::remove_dir_all(&folder);
            fs::create_dir(&folder)?;
            release.build(&folder, suite == SUITES[0])?;
            fs::write(stamp, &checksum)?;
        }
        link(&format!("nccl-{suite}"), folder)?;
    }
    Ok(())
}

/// Builds NCCL's own Inspector plugin as `inspector/inspector.so`, to measure beside the tap.
pub fn build_inspector() -> Result<()> {
    let release = Release::fetch(SUITES[0])?;
    let folder = release.0.join("inspector");
    fs::create_dir_all(&folder)?;
    let command = |program, words: &str| {
        let mut command = Command::new(program);
        command.args(words.split(' ')).current_dir(&folder);
        command
    };
    command("tar", "-xf ../sources.tar --strip-components=4 --wildcards */profiler/inspector")
        .run()?;
    command("gcc", "-shared -fPIC -o libcuda.so").arg(root().join(INSPECTOR_DRIVER)).run()?;
    let sources = fs::read_dir(&folder)?.flatten().map(|entry| entry.path());
    command("g++", "-O2 -shared -fPIC -Inccl -o inspector.so -Wl,-rpath,$ORIGIN:$ORIGIN/../linked")
        .args(release.compiler_flags()?)
        .args(sources.filter(|path| path.extension().is_some_and(|it| it == "cc")))
        .args(["-L.", "-lcuda", "../linked/libnccl.so.2"])
        .run()?;
    link("inspector", folder)
}

pub fn lint() -> Result<()> {
    let sources =
        ["runtime.cc", "kernel.cc", "nics.cc", "nvml.cc"].map(|name| stand_in().join(name));
    // The names are CUDA's and glibc's.
    let lint = || clang_tidy("bugprone-reserved-identifier");
    lint().args(sources).arg("--").args(Release::fetch(SUITES[0])?.compiler_flags()?).run()?;
    lint().args([stand_in().join("glibc.c"), root().join(INSPECTOR_DRIVER)]).arg("--").run()
}
