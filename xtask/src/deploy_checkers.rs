//! Other people's programs that check `deploy`: Prometheus, promtool and Kubernetes' schemas.

use std::fs;
use std::os::unix::fs::symlink;

use anyhow::{Context, Result};

use crate::shell::{cache, find_program, target};
use crate::{python, setup};

const NAME: &str = "deploy-checkers";

pub fn install() -> Result<()> {
    python::install_pinned(NAME)?;
    // Installing the package would start a server.
    let unpacked = cache(NAME)?.join("prometheus");
    if !unpacked.exists() && find_program("apt-get").is_some() {
        let unpacking = unpacked.with_extension("part");
        setup::unpack("prometheus", &unpacking).context("cannot get Debian's prometheus")?;
        fs::rename(unpacking, &unpacked)?;
    }
    for name in ["prometheus", "promtool"] {
        let debians = Some(unpacked.join("usr/bin").join(name)).filter(|path| path.exists());
        match debians.or_else(|| find_program(name)) {
            Some(program) => symlink(program, target().join(NAME).join(name))?,
            None => eprintln!("xtask: the tests of deploy/ need {name}"),
        }
    }
    Ok(())
}
