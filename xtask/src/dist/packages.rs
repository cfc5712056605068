//! Lays a binary out with its manual, completions, unit and licences, and packs that.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::toolchain::Toolchain;
use crate::licences;
use crate::shell::{Run, root};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const UNIT: &str = "commprobe-agent.service";
const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "bash-completion/completions/commprobe"),
    ("zsh", "zsh/vendor-completions/_commprobe"),
    ("fish", "fish/vendor_completions.d/commprobe.fish"),
];
const DOCUMENTS: [&str; 7] = [
    "README.md",
    "LICENSE-MIT",
    "LICENSE-APACHE",
    "docs",
    "deploy",
    "probe-ebpf/LICENSE-GPL-2.0",
    "crates/views/src/html/vendor/echarts-LICENSE.txt",
];

fn write(path: PathBuf, contents: impl AsRef<[u8]>) -> Result<()> {
    path.parent().map(fs::create_dir_all).transpose()?;
    Ok(fs::write(path, contents)?)
}

/// Fills `prefix`, which will be installed as `installed_as`.
fn lay_out(toolchain: &Toolchain, binary: &Path, prefix: &Path, installed_as: &str) -> Result<()> {
    let (commprobe, share) = (|| toolchain.run(binary, None), prefix.join("share"));
    write(prefix.join("bin/commprobe"), fs::read(binary)?)?;
    fs::set_permissions(prefix.join("bin/commprobe"), Permissions::from_mode(0o755))?;
    commprobe().args(["man", "--dir"]).arg(share.join("man/man1")).run()?;
    Command::new("gzip").arg("-9nr").arg(share.join("man")).run()?;
    for (shell, file) in COMPLETIONS {
        write(share.join(file), commprobe().args(["completions", shell]).text()?)?;
    }
    let unit = fs::read_to_string(root().join("deploy/systemd").join(UNIT))?;
    write(prefix.join("lib/systemd/system").join(UNIT), unit.replace("/usr/local", installed_as))?;
    let documents = share.join("doc/commprobe");
    write(documents.join("THIRD-PARTY-LICENSES"), licences::notices()?)?;
    Command::new("cp").current_dir(root()).arg("-r").args(DOCUMENTS).arg(documents).run()
}

pub fn build(toolchain: &Toolchain, binary: &Path, folder: &Path) -> Result<[PathBuf; 2]> {
    let (staging, names) = (tempfile::tempdir()?, &toolchain.names);
    fs::create_dir_all(folder)?;

    let name = format!("commprobe-{VERSION}-{}-linux", names.linux);
    let tarball = folder.join(format!("{name}.tar.gz"));
    lay_out(toolchain, binary, &staging.path().join(&name), "/usr/local")?;
    let mut tar = Command::new("tar");
    tar.current_dir(&staging).args(["--owner=0", "--group=0", "--sort=name", "-czf"]);
    tar.arg(&tarball).arg(name).run()?;

    let (tree, architecture) = (staging.path().join("debian"), names.debian);
    let package = folder.join(format!("commprobe_{VERSION}_{architecture}.deb"));
    lay_out(toolchain, binary, &tree.join("usr"), "/usr")?;
    let control = format!(
        "Package: commprobe\nVersion: {VERSION}\nArchitecture: {architecture}\n\
         Maintainer: The commprobe project\nSection: admin\nPriority: optional\n\
         Depends: libc6 (>= 2.28), libgcc-s1 | libgcc1\nSuggests: libibverbs1\n\
         Description: tracer for NCCL and RDMA collectives\n \
         Shows where every microsecond of a collective's step goes, and who took it.\n"
    );
    write(tree.join("DEBIAN/control"), control)?;
    // Older versions of dpkg cannot read zstd.
    let mut dpkg = Command::new("dpkg-deb");
    dpkg.args(["--root-owner-group", "-Zxz", "--build"]).args([&tree, &package]).text()?;
    Ok([tarball, package])
}
