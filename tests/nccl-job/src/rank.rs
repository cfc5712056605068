//! One rank of an ordinary NCCL program.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use crate::nccl::{FLOAT, Handle, Nccl, SUM, UniqueId, call};
use crate::plan::{Fault, Plan};
use crate::{Operation, Options};

const ROOT: usize = 0;
const RELAXED_CAPTURE: i32 = 2;

struct Communicator {
    handle: Handle,
    /// The job's rank of each member.
    members: Vec<usize>,
    own: usize,
}

struct Rank<'a> {
    options: &'a Options,
    nccl: &'a Nccl,
    stream: Handle,
    count: usize,
    input: Vec<f32>,
    output: Vec<f32>,
}

fn wait_for(file: &Path) {
    while !file.exists() {
        sleep(Duration::from_millis(5));
    }
}

/// Threads that it starts later inherit the CPU.
fn pin(cpu: usize) {
    unsafe {
        let mut set = std::mem::zeroed();
        libc::CPU_SET(cpu, &mut set);
        assert_eq!(libc::sched_setaffinity(0, size_of_val(&set), &set), 0);
    }
}

fn connect(options: &Options, nccl: &Nccl, rank: usize) -> Vec<Communicator> {
    let file = options.meet_in.as_ref().unwrap().join("id");
    if rank == ROOT {
        let mut id = UniqueId([0; _]);
        call!(nccl.ncclGetUniqueId(&raw mut id));
        fs::write(file.with_extension("new"), id.0).unwrap();
        fs::rename(file.with_extension("new"), &file).unwrap();
    }
    wait_for(&file);
    let (id, mut world) = (UniqueId(fs::read(file).unwrap().try_into().unwrap()), 0);
    call!(nccl.ncclCommInitRank(&raw mut world, options.ranks, id, rank));
    let mut all =
        vec![Communicator { handle: world, members: (0..options.ranks).collect(), own: rank }];
    if options.split {
        let members = Vec::from_iter((0..options.ranks).rev().filter(|it| it % 2 == rank % 2));
        let (own, mut handle) = (members.iter().position(|it| *it == rank).unwrap(), 0);
        call!(nccl.ncclCommSplit(world, rank % 2, own, &raw mut handle, 0usize));
        all.push(Communicator { handle, members, own });
    }
    all
}

/// What rank `from` contributes at a place of its input.
fn value(from: usize, place: usize, round: usize) -> f32 {
    (from + (place + round) % 101) as f32
}

impl Rank<'_> {
    fn enqueue(&mut self, communicator: &Communicator) {
        self.enqueue_of(self.count, communicator);
    }

    fn enqueue_of(&mut self, count: usize, communicator: &Communicator) {
        let (&Self { nccl, stream, .. }, &Communicator { handle, ref members, .. }) =
            (&*self, communicator);
        let (input, output) = (self.input.as_ptr(), self.output.as_mut_ptr());
        match self.options.operation {
            Operation::AllReduce => {
                call!(nccl.ncclAllReduce(input, output, count, FLOAT, SUM, handle, stream))
            }
            Operation::AllGather => {
                call!(nccl.ncclAllGather(input, output, count, FLOAT, handle, stream))
            }
            Operation::ReduceScatter => {
                call!(nccl.ncclReduceScatter(input, output, count, FLOAT, SUM, handle, stream))
            }
            Operation::Broadcast => {
                call!(nccl.ncclBroadcast(input, output, count, FLOAT, ROOT, handle, stream))
            }
            Operation::Reduce => {
                call!(nccl.ncclReduce(input, output, count, FLOAT, SUM, ROOT, handle, stream))
            }
            Operation::AllToAll => {
                call!(nccl.ncclGroupStart());
                for peer in 0..members.len() {
                    let at = peer * count;
                    call!(nccl.ncclSend(
                        input.wrapping_add(at),
                        count,
                        FLOAT,
                        peer,
                        handle,
                        stream
                    ));
                    call!(nccl.ncclRecv(
                        output.wrapping_add(at),
                        count,
                        FLOAT,
                        peer,
                        handle,
                        stream
                    ));
                }
                call!(nccl.ncclGroupEnd());
            }
        }
    }

    /// Every element would take longer than the collective, so large buffers are sampled.
    fn places(&self, parts: usize) -> impl Iterator<Item = usize> + use<> {
        let count = self.count;
        (0..count)
            .step_by((count / 256) | 1)
            .flat_map(move |at| (0..parts).map(move |n| n * count + at))
    }

    fn check(&self, &Communicator { ref members, own, .. }: &Communicator, round: usize) {
        let (size, count) = (members.len(), self.count);
        let sum = |at| (0..size).map(|from| value(from, at, round)).sum::<f32>();
        let parts = match self.options.operation {
            Operation::AllGather | Operation::AllToAll => size,
            Operation::Reduce if own != ROOT => 0,
            _ => 1,
        };
        for at in self.places(parts) {
            let expected = match self.options.operation {
                Operation::AllReduce | Operation::Reduce => sum(at),
                Operation::ReduceScatter => sum(own * count + at),
                Operation::Broadcast => value(ROOT, at, round),
                Operation::AllGather => value(at / count, at % count, round),
                Operation::AllToAll => value(at / count, own * count + at % count, round),
            };
            assert_eq!(self.output[at], expected, "element {at} of round {round}");
        }
    }
}

pub fn run(options: &Options, nccl: &Nccl, rank: usize) {
    if !options.cpus.is_empty() {
        pin(options.cpus[rank % options.cpus.len()]);
    }
    let gpu = rank % options.ranks_per_host();
    call!(nccl.cudaSetDevice(gpu));
    let communicators = connect(options, nccl, rank);
    let (count, mut stream) = (options.bytes / size_of::<f32>(), 0);
    call!(nccl.cudaStreamCreate(&raw mut stream));
    let buffer = vec![0.0; count * options.ranks];
    let mut own = Rank { options, nccl, stream, count, input: buffer.clone(), output: buffer };
    // Programs begin with a barrier.
    let word = own.output.as_mut_ptr();
    let barrier = || {
        call!(nccl.ncclAllReduce(word, word, 1usize, FLOAT, SUM, communicators[0].handle, stream));
        call!(nccl.cudaStreamSynchronize(stream));
    };
    let take_count = |peer: usize| {
        let mut count = [0u64; 2];
        call!(nccl.standInTakeCount(gpu, peer, &raw mut count));
        count
    };
    barrier();
    let graph = options.graph.then(|| {
        let mut graph: Handle = 0;
        call!(nccl.cudaStreamBeginCapture(stream, RELAXED_CAPTURE));
        own.enqueue(&communicators[0]);
        call!(nccl.cudaStreamEndCapture(stream, &raw mut graph));
        graph
    });
    if let Some(gate) = &options.gate {
        (0..options.ranks).for_each(|peer| _ = take_count(peer));
        println!("ready {rank} {}", std::process::id());
        wait_for(gate);
        barrier();
    }

    let plan = options.plan.as_deref().map(Plan::open);
    let mut sent: BTreeMap<usize, [u64; 2]> = BTreeMap::new();
    for round in (0..).take_while(|round| options.rounds == 0 || *round < options.rounds) {
        if options.late == Some(rank) && options.late_in.is_none_or(|only| only == round) {
            sleep(options.late_by);
        }
        let turn = round % communicators.len();
        let communicator = &communicators[turn];
        for at in own.places(communicator.members.len()) {
            own.input[at] = value(communicator.own, at, round);
        }
        let fault = plan.as_ref().and_then(|plan| plan.follow(rank, options.ranks, round));
        let slower = if let Some(Fault::SlowGpu(by)) = fault { by } else { Duration::ZERO };
        if let ns @ 1.. = (options.compute + slower).as_nanos() as u64 {
            call!(nccl.standInCompute(stream, ns));
        }
        match (fault, graph.filter(|_| turn == 0)) {
            // As the root it sends nothing, and awaits more than the others send: no rank gets on.
            (Some(Fault::OtherCall), _) => {
                let (&Communicator { handle, own: root, .. }, all) =
                    (communicator, own.output.as_mut_ptr());
                for _ in 0..options.ranks {
                    call!(nccl.ncclReduce(all, all, count, FLOAT, SUM, root, handle, stream));
                }
            }
            (Some(Fault::OtherSize), _) => own.enqueue_of(count / 2, communicator),
            (_, Some(graph)) => call!(nccl.cudaGraphLaunch(graph, stream)),
            _ => own.enqueue(communicator),
        }
        call!(nccl.cudaStreamSynchronize(stream));
        own.check(communicator, round);
        for (peer, to) in communicator.members.iter().enumerate() {
            let (count, total) = (take_count(peer), sent.entry(*to).or_default());
            *total = [total[0] + count[0], total[1] + count[1]];
        }
    }

    if let Some(graph) = graph {
        call!(nccl.cudaGraphDestroy(graph));
    }
    for communicator in communicators.iter().rev() {
        call!(nccl.ncclCommDestroy(communicator.handle));
    }
    for (to, [steps, bytes]) in sent.into_iter().filter(|(_, total)| total[0] > 0) {
        println!("sent {rank} {to} {steps} {bytes}");
    }
}
