//! Builds `tests/late-jobs` for Open MPI and for MPICH.

use std::process::Command;

use anyhow::Result;

use crate::shell::{Run, root};
use crate::{export_readers, plain_jobs, workloads};

const FOLDER: &str = "tests/late-jobs";
const MPI_JOB: &str = "tests/late-jobs/mpi.c";

fn open_mpi_flags(kind: &str) -> Result<Vec<String>> {
    let flags = Command::new("mpicc.openmpi").arg(format!("--showme:{kind}")).text()?;
    Ok(flags.split_whitespace().map(String::from).collect())
}

pub fn lint() -> Result<()> {
    plain_jobs::clang_tidy().args([MPI_JOB, "--"]).args(open_mpi_flags("compile")?).run()?;
    export_readers::lint(FOLDER)
}

pub fn build() -> Result<()> {
    let compile = |name| {
        let mut command = plain_jobs::compile("cc", MPI_JOB, &workloads::folder().join(name));
        command.arg("-g");
        command
    };
    compile("open-mpi-job").args(open_mpi_flags("compile")?).args(open_mpi_flags("link")?).run()?;
    // Debian's would compete with Open MPI for the name `mpirun`.
    if let Some(prefix) = plain_jobs::from_conda("mpich", &["mpich"])? {
        let shown = prefix.display();
        let flags = [
            format!("-I{shown}/include"),
            format!("-L{shown}/lib"),
            format!("-Wl,-rpath,{shown}/lib"),
        ];
        compile("mpich-job").args(flags).arg("-lmpi").run()?;
        workloads::link("mpiexec.hydra", prefix.join("bin/mpiexec.hydra"))?;
    }
    ["ddp.py", "any_python.py", "train.py", "failing.py", "analyse_dumps.py"]
        .iter()
        .try_for_each(|name| workloads::link(name, root().join(FOLDER).join(name)))
}

/// Each release whose frames commprobe reads.
pub fn install_pythons() -> Result<()> {
    for name in (9..=14).map(|minor| format!("python3.{minor}")) {
        if let Some(prefix) = plain_jobs::from_conda(&name, &[&name.replace("python", "python=")])?
        {
            workloads::link(&name, prefix.join("bin").join(&name))?;
        }
    }
    Ok(())
}
