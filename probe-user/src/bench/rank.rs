//! One rank's process: connects, starts its threads and runs the iterations.

use std::fs::File;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use anyhow::{Context, Result, anyhow};
use commprobe_abi::call::queue_key;
use commprobe_abi::queue_pair::{QueuePair, flag};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::Pid;

use super::board::Board;
use super::compute::Compute;
use super::delay::Delays;
use super::link::Link;
use super::proxy::{Mailbox, Proxy};
use super::shm::Shm;
use super::spinner::Spinner;
use super::verbs::Verbs;
use super::{Plan, Transport};
use crate::helper::name_thread;

const THIS_THREAD: Pid = Pid::from_raw(0);

pub fn run(plan: &Plan) -> Result<()> {
    let rank: u32 = env::var("RANK")?.parse()?;
    name_thread(&format!("rank{rank}"));
    nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
    // The launcher hears these too, and ends the run in good order.
    SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM]).thread_block()?;
    take_part(plan, rank).with_context(|| format!("rank {rank}"))
}

/// With no CPU to spare, the scheduler would now and then put two spinning threads on one.
fn own_cpus(plan: &Plan) -> Vec<usize> {
    let allowed = sched_getaffinity(THIS_THREAD).unwrap_or_default();
    let cpus: Vec<_> =
        (0..CpuSet::count()).filter(|cpu| allowed.is_set(*cpu) == Ok(true)).collect();
    if cpus.len() == plan.threads() as usize { cpus } else { Vec::new() }
}

fn settle(cpu: Option<&usize>) -> Result<()> {
    if let Some(cpu) = cpu {
        let mut only = CpuSet::new();
        only.set(*cpu)?;
        sched_setaffinity(THIS_THREAD, &only)?;
    }
    commprobe_tap::prepare_thread();
    Ok(())
}

fn take_part(plan: &Plan, rank: u32) -> Result<()> {
    let shared = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let board = &*Box::leak(Box::new(Board::open(&shared, plan)?));
    let link: Box<dyn Link> = match plan.transport {
        Transport::Shm => Box::new(Shm::connect(board, rank)?),
        Transport::Verbs => Box::new(Verbs::connect(board, rank, plan.slot_elements())?),
    };
    let [(_, outgoing), (incoming_end, incoming)] = link.ends();
    for (end, _) in link.ends() {
        commprobe_tap::declare(&QueuePair { flags: end.flags | flag::MARKED, ..end });
    }
    let mailbox = &*Box::leak(Box::<Mailbox>::default());
    let spinner = Spinner::new(plan.threads() > super::cpus(), Delays::of_rank(&plan.delays, rank));
    let mut compute = Compute {
        rank: rank as usize,
        ranks: plan.ranks as usize,
        values: vec![0; plan.elements],
        mailbox,
        outgoing,
        incoming,
        incoming_key: queue_key(incoming_end.context, incoming_end.number),
        spinner: spinner.clone(),
        proxy: Some(Proxy::new(link, mailbox)),
        transfers: 0,
    };
    let cpus = own_cpus(plan);
    settle(cpus.get(rank as usize))?;
    board.barrier();
    let proxy_thread = compute.proxy.take_if(|_| plan.proxy == super::Proxy::Thread).map(|proxy| {
        start_proxy(proxy, spinner, rank, cpus.get((plan.ranks + rank) as usize).copied())
    });
    iterate(&mut compute, plan, board, rank)?;
    mailbox.from_compute.0.done.store(true, Release);
    match (compute.proxy.as_mut(), proxy_thread) {
        (Some(proxy), _) => proxy.run(&mut compute.spinner)?,
        (_, Some(thread)) => thread?.join().map_err(|_| anyhow!("its proxy panicked"))?,
        (None, None) => {}
    }
    // A neighbour may still be receiving from this rank's memory.
    board.barrier();
    Ok(())
}

fn start_proxy(
    mut proxy: Proxy<'static>,
    mut spinner: Spinner,
    rank: u32,
    cpu: Option<usize>,
) -> io::Result<thread::JoinHandle<()>> {
    thread::Builder::new().name(format!("rank{rank}-proxy")).spawn(move || {
        if let Err(error) = settle(cpu.as_ref()).and_then(|()| proxy.run(&mut spinner)) {
            // The compute thread would wait for ever.
            eprintln!("commprobe: rank {rank}: {error:#}");
            std::process::exit(1);
        }
    })
}

fn iterate(compute: &mut Compute, plan: &Plan, board: &Board, rank: u32) -> Result<()> {
    let (control, start) = (board.control(), Instant::now());
    let (mut iterations, mut wrong, mut elapsed) = (0, 0, Duration::ZERO);
    while iterations == 0 || iterations != control.last_iteration.load(Acquire) {
        iterations += 1;
        // No rank can finish an iteration before rank 0 has begun it, so all see this in time.
        if rank == 0
            && (plan.iterations == Some(iterations)
                || plan.duration.is_some_and(|duration| start.elapsed() >= duration)
                || control.stopping.load(Relaxed) != 0)
        {
            control.last_iteration.store(iterations, Release);
        }
        compute.fill(iterations);
        compute.busy_for(plan.compute)?;
        let began = Instant::now();
        compute.all_reduce()?;
        elapsed += began.elapsed();
        wrong += compute.count_wrong(iterations);
    }
    let seat = board.seat(rank);
    seat.iterations.store(iterations, Relaxed);
    seat.wrong_elements.store(wrong, Relaxed);
    seat.elapsed_ns.store(elapsed.as_nanos() as u64, Relaxed);
    Ok(())
}
