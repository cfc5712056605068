//! `commprobe model`.

mod fit;
mod place;
mod predict;
mod record;
pub mod values;

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use commprobe_formats::host_file;
use commprobe_host::job::Job;
use commprobe_topology::Topology;
use commprobe_topology::nccl::Settings;
use commprobe_views::json;

/// Fit α and β to measurements, and predict from them. Needs no root
#[derive(clap::Args)]
#[command(after_help = "A collective takes steps × α + bytes / β.

Examples:
  commprobe model fit all_reduce_perf.log
  commprobe model predict all-reduce --ranks 8 --bytes 1GB --alpha 5us --beta 25GB/s
  commprobe model place --group 0,2 --group 1,3")]
pub struct Arguments {
    #[command(subcommand)]
    task: Task,
    /// Print one JSON object
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Task {
    Fit(fit::Arguments),
    Record(record::Record),
    Export(record::Export),
    Predict(predict::Arguments),
    Place(place::Arguments),
}

/// A host other than this one.
#[derive(clap::Args)]
struct Host {
    /// Read the topology from NCCL's XML, nvidia-smi's matrix, a trace or topo's JSON. - is standard input
    #[arg(long, value_name = "FILE")]
    from: Option<PathBuf>,
    /// Read the topology from a copy of a host's /sys and /proc. / is this host
    #[arg(long, value_name = "DIR", conflicts_with = "from")]
    sysroot: Option<PathBuf>,
}

impl Host {
    fn read(&self) -> Result<Option<(Topology, Settings)>> {
        let (topology, root) = match (&self.from, &self.sysroot) {
            (Some(file), _) => return host_file::read(file).map(Some),
            (_, Some(root)) if root.as_os_str() == "/" => (commprobe_host::topology(), root),
            (_, Some(root)) => (commprobe_host::sysfs::read_copy(root)?, root),
            (None, None) => return Ok(None),
        };
        Ok(Some((topology, Job::from_this_shell(root).settings)))
    }
}

pub fn run(arguments: &Arguments) -> Result<u8> {
    use commprobe_views::model as text;
    match &arguments.task {
        Task::Fit(task) => arguments.print(&task.assess()?, text::fit::write),
        Task::Record(task) => arguments.print(&task.record()?, text::record::write_receipt),
        Task::Export(task) => arguments.print(&task.medians()?, text::record::write_medians),
        Task::Predict(task) => arguments.print(&task.predict()?, text::predict::write),
        Task::Place(task) => arguments.print(&task.place()?, text::place::write),
    }
}

impl Arguments {
    fn print<T: serde::Serialize>(
        &self,
        result: &T,
        as_text: fn(&mut dyn Write, &T) -> io::Result<()>,
    ) -> Result<u8> {
        super::conclude(io::stdout().lock(), false, |out| match self.json {
            true => json::write(out, result),
            false => as_text(out, result),
        })
    }
}
