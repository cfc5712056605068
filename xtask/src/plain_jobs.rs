//! Builds `tests/plain-jobs`, also inside root file systems of other C libraries, and installs torchrun.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::shell::{Run, cache, find_program, root};
use crate::{lint, setup, workloads};

const OBSERVER: &str = "tests/plain-jobs/observer.c";
const SMALL_VERBS: &str = "tests/plain-jobs/small_verbs.c";

pub fn clang_tidy() -> Command {
    // Those two would forbid `_GNU_SOURCE`, and ask for functions that glibc does not have.
    lint::clang_tidy("bugprone-reserved-identifier,-clang-analyzer-security.insecureAPI.*")
}

pub fn lint() -> Result<()> {
    clang_tidy().args([OBSERVER, SMALL_VERBS, "--"]).run()?;
    clang_tidy().args([SMALL_VERBS, "--", "-DLIBRARY"]).run()
}

pub fn compile(compiler: &str, source: &str, output: &Path) -> Command {
    let mut command = Command::new(compiler);
    command.args(["-O1", "-Wall", "-Wextra", "-Werror"]).arg(root().join(source));
    command.arg("-o").arg(output);
    command
}

/// Puts `observer` and `job` at the top of a root, with the job's library in `/lib64`.
fn build_into(folder: &Path, compiler: &str, flags: &[String]) -> Result<()> {
    let library = folder.join("lib64/libibverbs.so.1");
    let headers = ["-idirafter", "/usr/include", "-idirafter", "/usr/include/x86_64-linux-gnu"];
    fs::create_dir_all(folder.join("lib64"))?;
    compile(compiler, OBSERVER, &folder.join("observer")).args(flags).run()?;
    let shared = ["-DLIBRARY", "-shared", "-fPIC", "-Wl,-soname,libibverbs.so.1"];
    // As the real one does, it brings these two with it.
    let needed = ["-Wl,--no-as-needed", "-ldl", "-pthread"];
    compile(compiler, SMALL_VERBS, &library)
        .args(flags)
        .args(headers)
        .args(shared)
        .args(needed)
        .run()?;
    let mut job = compile(compiler, SMALL_VERBS, &folder.join("job"));
    job.args(flags).args(headers).arg(library).args(["-pthread", "-Wl,-rpath,/lib64"]).run()
}

/// Gives nothing without micromamba. The tests that need the package then skip.
pub fn from_conda(name: &str, packages: &[&str]) -> Result<Option<PathBuf>> {
    let prefix = cache("conda")?.join(name);
    if !prefix.join("complete").exists() {
        if find_program("micromamba").is_none() {
            return Ok(None);
        }
        eprintln!("xtask: fetching {}", packages.join(" "));
        let _ = fs::remove_dir_all(&prefix);
        setup::conda_create(&prefix).args(packages).run()?;
        fs::write(prefix.join("complete"), "")?;
    }
    Ok(Some(prefix))
}

fn debian_root(package: &str) -> Result<PathBuf> {
    let folder = cache("roots")?.join(package);
    if !folder.join("usr").exists() {
        setup::unpack(package, &folder)?;
    }
    Ok(folder)
}

pub fn build() -> Result<()> {
    fs::create_dir_all(workloads::folder())?;
    compile("cc", OBSERVER, &workloads::folder().join("observer")).run()?;
    if let Some(prefix) = from_conda("torch", &["pytorch-cpu", "libblas=*=*openblas"])? {
        workloads::link("torchrun", prefix.join("bin/torchrun"))?;
    }
    if !cfg!(target_arch = "x86_64") {
        return Ok(());
    }
    if let Some(prefix) = from_conda("glibc-2.17", &["sysroot_linux-64=2.17"])? {
        let folder = prefix.join("x86_64-conda-linux-gnu/sysroot");
        let shown = folder.display();
        let flags = [
            format!("--sysroot={shown}"),
            format!("-B{shown}/usr/lib64"),
            format!("-L{shown}/lib64"),
        ];
        build_into(&folder, "cc", &flags)?;
        workloads::link("root-glibc-2.17", folder)?;
    }
    setup::packages(&["musl-tools"])?;
    let musl = debian_root("musl")?;
    build_into(&musl, "musl-gcc", &[])?;
    workloads::link("root-musl", musl)?;
    workloads::link("root-32-bit", debian_root("libc6-i386")?)
}
