//! A whole NCCL job without a GPU: Debian's own build of NCCL, on the CUDA runtime in `stand-in`.
//!
//! Each rank checks every result. At the end it prints `sent FROM TO STEPS BYTES` for each rank that
//! its GPU sent to over the network, which is the truth for a tracer. Any failure is a panic.

mod launch;
mod nccl;
mod plan;
mod rank;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Parser, ValueEnum};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Operation {
    AllReduce,
    AllGather,
    ReduceScatter,
    Broadcast,
    Reduce,
    AllToAll,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Net {
    /// NCCL's sockets, on loopback
    Socket,
    /// The in-memory verbs library. All ranks are threads of one process
    Mock,
    /// Soft-RoCE, in the lab
    Rxe,
    /// None: all ranks are on one host, and their GPUs reach each other's memory
    Local,
    /// Sockets behind two pretended NICs on each host, so that a GPU sends through its neighbour's
    Pxn,
}

/// Runs real NCCL collectives between ranks whose GPUs are threads. Each rank pretends to have a
/// host of its own, or under PXN to share it with one other.
#[derive(Parser)]
struct Options {
    #[arg(default_value = "all-reduce")]
    operation: Operation,
    #[arg(long, default_value_t = 2)]
    ranks: usize,
    #[arg(long, default_value = "socket")]
    net: Net,
    /// Use NCCL's trees for all-reduce, and not its rings
    #[arg(long)]
    tree: bool,
    /// What each rank contributes
    #[arg(long, default_value_t = 4096)]
    bytes: usize,
    /// With 0 it runs until it is killed
    #[arg(long, default_value_t = 5000)]
    rounds: usize,
    /// Capture the collective in a graph, and replay that
    #[arg(long)]
    graph: bool,
    /// Run every second round among the even ranks and among the odd ones, each numbered in reverse
    #[arg(long)]
    split: bool,
    /// Run all ranks as threads of one process
    #[arg(long)]
    threads: bool,
    /// With --play, so many ranks have one host
    #[arg(long, requires = "play")]
    per_host: Option<usize>,
    /// The CPU of each rank. The list repeats
    #[arg(long, value_delimiter = ',')]
    cpus: Vec<usize>,
    /// This rank sleeps before each round
    #[arg(long, value_name = "RANK")]
    late: Option<usize>,
    #[arg(long, value_parser = humantime::parse_duration, default_value = "1ms")]
    late_by: Duration,
    /// It does so only before this round
    #[arg(long, value_name = "ROUND")]
    late_in: Option<usize>,
    /// What each GPU computes before each round
    #[arg(long, value_parser = humantime::parse_duration, default_value = "0s")]
    compute: Duration,
    /// Take a fault from this file, and count the rounds in it, as the jobs in `tests/late-jobs` do
    #[arg(long, value_name = "FILE")]
    plan: Option<PathBuf>,
    /// Once connected, print `ready RANK PID`, and wait until this file exists. What was sent before is not counted
    #[arg(long)]
    gate: Option<PathBuf>,
    /// Use the NCCL of Debian stable, and not of unstable
    #[arg(long)]
    stable: bool,
    /// Start only this rank. All must be given the same empty folder to meet in
    #[arg(long, requires = "meet_in")]
    only: Option<usize>,
    #[arg(long, value_name = "FOLDER")]
    meet_in: Option<PathBuf>,
    /// Be the ranks that the launcher has set the environment up for
    #[arg(long, hide = true, value_delimiter = ',')]
    play: Vec<usize>,
}

impl Options {
    fn is_one_process(&self) -> bool {
        self.threads || self.net == Net::Mock
    }

    fn ranks_per_host(&self) -> usize {
        self.per_host.unwrap_or(match self.net {
            Net::Pxn => 2,
            Net::Local => self.ranks,
            _ if self.is_one_process() => self.ranks,
            _ => 1,
        })
    }
}

fn main() -> ExitCode {
    let options = Options::parse();
    if options.play.is_empty() {
        return launch::all(&options);
    }
    // A rank that fails must not leave the others' threads waiting.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort()
    }));
    let nccl = nccl::Nccl::load(&launch::library(&options));
    match options.play[..] {
        [only] => rank::run(&options, &nccl, only),
        ref all => std::thread::scope(|scope| {
            let (options, nccl) = (&options, &nccl);
            all.iter().for_each(|&one| _ = scope.spawn(move || rank::run(options, nccl, one)));
        }),
    }
    ExitCode::SUCCESS
}
