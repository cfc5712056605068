//! The helper processes that commprobe starts itself. They are no part of its interface.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use commprobe_trace::{Block, Reader};

#[derive(clap::Subcommand)]
pub enum Job {
    Rank,
    /// Writes the CUDA kernels' cubin for a compute capability, such as 90.
    Cubin {
        capability: u32,
    },
    Survey,
    HoldProbes,
    Inject {
        pid: u32,
        proxy: Option<u32>,
    },
    RelayFile {
        pid: u32,
    },
    SampleStacks {
        hertz: u32,
        look: i32,
        interrupt: i32,
        map: i32,
    },
    Witness {
        #[arg(last = true)]
        _command: Vec<std::ffi::OsString>,
    },
    /// Prints a trace's notes and events, for debugging.
    Dump {
        file: PathBuf,
    },
}

pub fn run(job: Job) -> Result<()> {
    match job {
        Job::Rank => commprobe_bench::run_rank(),
        Job::Cubin { capability } => {
            Ok(io::stdout().write_all(&commprobe_bench::compile_kernels(capability)?)?)
        }
        Job::Survey => commprobe_capture::survey_providers(),
        Job::HoldProbes => commprobe_capture::hold_probes(),
        Job::Inject { pid, proxy } => commprobe_inject::serve(pid, proxy),
        Job::RelayFile { pid } => commprobe_host::mapped_file::relay(pid),
        Job::SampleStacks { hertz, look, interrupt, map } => {
            commprobe_capture::sample_stacks(hertz, [look, interrupt, map])
        }
        Job::Witness { .. } => commprobe_launch::signals::bear_witness(),
        Job::Dump { file } => dump(&file),
    }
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
