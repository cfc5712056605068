//! Jobs for commprobe's tests and benchmarks. Any failure is a panic.

mod all_to_all;
mod calls;
mod enqueue;
mod fragile;
mod library;
mod main_thread;
mod net;
mod profiler;
mod proxy;
mod topology;

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use clap::Parser;

#[derive(Parser)]
enum Job {
    /// Move checked data through NCCL's own transport, and print the transfers and bytes
    Transport(proxy::Options),
    /// Make bare verbs calls on the mock's null device
    #[command(subcommand)]
    Calls(calls::Job),
    /// Make the calls of NCCL's all-to-all on the null device, and print each rank's seconds
    AllToAll(all_to_all::Options),
    /// Make transfers on the null device, and fail at the least disturbance of a thread
    Fragile(fragile::Options),
    /// Time the profiler plugin, and print the nanoseconds of a callback
    Callbacks,
    /// Announce all-reduces through the profiler code of NCCL 2.27.5
    Enqueue { library: PathBuf, count: u32 },
    /// Print what NCCL's own code chooses for each GPU of a topology file
    Topology(topology::Options),
}

/// Becomes true once standard input ends, which is how a test ends an endless job.
fn end_of_input() -> &'static AtomicBool {
    static ENDED: AtomicBool = AtomicBool::new(false);
    std::thread::spawn(|| {
        std::io::copy(&mut std::io::stdin(), &mut std::io::sink()).unwrap();
        ENDED.store(true, Ordering::Relaxed);
    });
    &ENDED
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn main() {
    match Job::parse() {
        Job::Transport(options) => proxy::run(&options),
        Job::Calls(job) => calls::run(job),
        Job::AllToAll(options) => all_to_all::run(&options),
        Job::Fragile(options) => fragile::run(&options),
        Job::Topology(options) => topology::run(&options),
        Job::Enqueue { library, count } => enqueue::all_reduces(&library, count),
        Job::Callbacks => println!("{}", profiler::time_callbacks()),
    }
}
