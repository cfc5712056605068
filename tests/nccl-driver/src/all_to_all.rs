//! The verbs calls and profiler callbacks of NCCL's all-to-all, on the null device. No rank waits for
//! another, so one core can make as many as a whole host's NICs.

use std::time::{Duration, Instant};

use commprobe_abi::Plain;
use commprobe_abi::nccl::state;
use commprobe_abi::verbs::{SEND_SIGNALED, Sge, WR_RDMA_WRITE, WR_RDMA_WRITE_WITH_IMM};

use crate::calls::Connection;
use crate::profiler::Profiler;

const STEP_BYTES: usize = 128 << 10;
const STEPS_FOR_A_PEER: usize = 8;

#[derive(clap::Args)]
pub struct Options {
    #[arg(long)]
    ranks: usize,
    /// Each sends 1 MiB to every peer in eight steps, and receives as much
    #[arg(long)]
    rounds: u32,
    /// The rounds are spread over this time
    #[arg(long, value_parser = humantime::parse_duration)]
    within: Duration,
}

fn send(profiler: &Profiler, step: u64, link: &Connection) {
    let data = Sge { length: STEP_BYTES as u32, ..Plain::zeroed() };
    profiler.state(step, state::SEND_GPU_WAIT, 0);
    profiler.state(step, state::SEND_PEER_WAIT, 0);
    link.send(&data, WR_RDMA_WRITE_WITH_IMM, SEND_SIGNALED);
    profiler.state(step, state::SEND_WAIT, STEP_BYTES);
    link.poll(1);
}

fn receive(profiler: &Profiler, step: u64, link: &Connection) {
    link.expect();
    link.send(&Sge { length: 64, ..Plain::zeroed() }, WR_RDMA_WRITE, 0);
    profiler.state(step, state::RECV_WAIT, 0);
    link.poll(1);
    profiler.state(step, state::RECV_FLUSH_WAIT, STEP_BYTES);
    profiler.state(step, state::RECV_GPU_WAIT, 0);
}

/// Prints the seconds that it took.
fn rank(options: &Options) {
    let profiler = Profiler::load(6);
    let peers = Vec::from_iter((1..options.ranks).map(|_| [(); 2].map(|()| Connection::open())));
    let start = Instant::now();
    for round in 0..options.rounds {
        for (side, transfer) in [send, receive].into_iter().enumerate() {
            let collective = profiler.collective(side, round.into());
            for (peer, links) in peers.iter().enumerate() {
                let operation = profiler.operation(collective, side, peer);
                for number in 0..STEPS_FOR_A_PEER {
                    let step = profiler.step(operation, side, number);
                    transfer(&profiler, step, &links[side]);
                    profiler.stop(step);
                }
                profiler.end_operation(operation);
            }
        }
        if round % 32 == 0 {
            let due = options.within * round / options.rounds;
            std::thread::sleep(due.saturating_sub(start.elapsed()));
        }
    }
    println!("{}", start.elapsed().as_secs_f64());
}

pub fn run(options: &Options) {
    println!("ready");
    for _ in 0..options.ranks {
        if unsafe { libc::fork() } == 0 {
            return rank(options);
        }
    }
    for mut status in (0..options.ranks).map(|_| -1) {
        assert!(unsafe { libc::wait(&mut status) } > 0 && status == 0);
    }
}
