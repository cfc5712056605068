//! `commprobe bench`.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use super::values;
use crate::bench::{self, Delay, MAX_BYTES, MAX_RANKS, Plan, Proxy, Transport};
use crate::views::bench as view;

const DEFAULT_DURATION: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, ValueEnum)]
enum Operation {
    AllReduce,
}

/// Run the built-in ring all-reduce, and check every result
#[derive(clap::Args)]
#[command(after_help = "Example:\n  commprobe bench all-reduce --ranks 4 --transport shm -d 5s")]
pub struct Arguments {
    operation: Operation,
    /// How many processes to start [default: 2 to 4, to suit the machine]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_RANKS)))]
    ranks: Option<u32>,
    /// [default: verbs where a port is active, else shm]
    #[arg(long)]
    transport: Option<Transport>,
    /// Who moves a rank's data [default: thread where there are CPUs for it]
    #[arg(long)]
    proxy: Option<Proxy>,
    /// The size to reduce, in whole 4-byte integers
    #[arg(short, long, value_name = "SIZE", default_value = "1K", value_parser = values::bytes)]
    bytes: u64,
    /// Stop after this many all-reduces
    #[arg(short = 'n', long, value_parser = clap::value_parser!(u64).range(1..))]
    iters: Option<u64>,
    /// Stop after this long [default: 2s without -n]
    #[arg(short, long, value_name = "TIME", value_parser = values::duration)]
    duration: Option<Duration>,
    /// Spin for this long before each all-reduce, as a model would compute
    #[arg(long, value_name = "TIME", default_value = "0", value_parser = values::duration)]
    compute: Duration,
    /// Delay one phase of every tenth step at one rank, to check the ledger. May be repeated
    #[arg(long, value_name = "PHASE=TIME@RANK")]
    delay: Vec<Delay>,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let Operation::AllReduce = arguments.operation;
    let ranks = arguments.ranks.unwrap_or_else(bench::suitable_ranks);
    ensure!(
        arguments.bytes <= MAX_BYTES,
        "the size is over the limit: give -b {}M or less",
        MAX_BYTES >> 20
    );
    let is_a_rank = |delay: &Delay| delay.rank < ranks;
    ensure!(
        arguments.delay.iter().all(is_a_rank),
        "--delay must name a rank from 0 to {}",
        ranks - 1
    );
    let plan = Plan {
        ranks,
        transport: bench::check_transport(arguments.transport)?,
        proxy: arguments.proxy.unwrap_or_else(|| bench::suitable_proxy(ranks)),
        elements: arguments.bytes as usize / size_of::<u32>(),
        iterations: arguments.iters,
        duration: arguments.duration.or(arguments.iters.is_none().then_some(DEFAULT_DURATION)),
        compute: arguments.compute,
        delays: arguments.delay.clone(),
    };
    let outcome = bench::run(&plan)?;
    io::stdout().write_all(view::render(&plan, &outcome).as_bytes())?;
    ensure!(outcome.wrong_elements == 0, "{} elements came out wrong", outcome.wrong_elements);
    Ok(())
}
