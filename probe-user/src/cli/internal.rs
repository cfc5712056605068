//! The helper processes that commprobe starts itself. They are no part of its interface.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::trace::{Block, Reader};
use crate::views::json;
use crate::{bench, capture, simulation};

#[derive(clap::Subcommand)]
pub enum Job {
    Rank,
    /// Writes the CUDA kernels' cubin for a compute capability, such as 90.
    Cubin {
        capability: u32,
    },
    Survey,
    HoldProbes,
    Witness {
        #[arg(last = true)]
        _command: Vec<std::ffi::OsString>,
    },
    /// Writes the traces of a simulated cluster, and prints the truth about it.
    Simulate {
        folder: PathBuf,
        #[command(flatten)]
        plan: simulation::Plan,
    },
    /// Prints a trace's notes and events, for debugging.
    Dump {
        file: PathBuf,
    },
}

pub fn run(job: Job) -> Result<()> {
    match job {
        Job::Rank => bench::run_rank(),
        Job::Cubin { capability } => {
            Ok(io::stdout().write_all(&bench::compile_kernels(capability)?)?)
        }
        Job::Survey => capture::survey_providers(),
        Job::HoldProbes => capture::hold_probes(),
        Job::Witness { .. } => capture::signals::bear_witness(),
        Job::Simulate { folder, plan } => simulate(&folder, &plan),
        Job::Dump { file } => dump(&file),
    }
}

fn simulate(folder: &Path, plan: &simulation::Plan) -> Result<()> {
    std::fs::create_dir_all(folder)?;
    let create = |host: &str| File::create_new(folder.join(format!("{host}.trace")));
    Ok(json::write(&mut io::stdout().lock(), &simulation::run(plan, create)?.0)?)
}

fn dump(file: &Path) -> Result<()> {
    let (mut reader, mut block) = (Reader::open(File::open(file)?)?, Block::default());
    let mut out = BufWriter::new(io::stdout().lock());
    while reader.next_block(&mut block)? {
        block.notes.iter().try_for_each(|note| writeln!(out, "{note:?}"))?;
        block.events.iter().try_for_each(|event| writeln!(out, "{event:?}"))?;
    }
    Ok(out.flush()?)
}
