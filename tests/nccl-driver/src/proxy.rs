//! One thread that sends and receives on every channel, in the order of NCCL's proxy loop.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use commprobe_abi::nccl::state;

use crate::main_thread::{MainThread, Submissions};
use crate::net::{Buffer, Handle, Net};
use crate::profiler::{Parent, Profiler};

/// SIGUSR1 spoils the key of a receiver's buffer, so that the next write to it is refused.
static MUST_SPOIL: AtomicBool = AtomicBool::new(false);

const SLOTS: usize = 8;
/// The mock moves no more than this.
const CHECKED_BYTES: usize = 4096;

#[derive(clap::Args)]
pub struct Options {
    library: PathBuf,
    #[arg(long, default_value = "ncclNetIb")]
    net: String,
    #[arg(long, default_value_t = 1)]
    channels: usize,
    /// Slices in flight on each channel
    #[arg(long, default_value_t = 1)]
    depth: usize,
    /// 0 runs until standard input ends
    #[arg(long, default_value_t = 10)]
    collectives: u64,
    /// Transfers on each channel in each collective
    #[arg(long, default_value_t = 10)]
    steps: usize,
    /// Each collective takes the next size
    #[arg(long, value_delimiter = ',', default_value = "512")]
    sizes: Vec<usize>,
    /// Sends in each grouped receive
    #[arg(long, default_value_t = 1)]
    group: usize,
    #[arg(long, default_value_t = 0)]
    receiver_device: u64,
    #[arg(long)]
    flush: bool,
    /// Stop polling for this long after every tenth send
    #[arg(long, value_parser = humantime::parse_duration)]
    poll_delay: Option<Duration>,
    /// Do not yield after a pass without progress
    #[arg(long)]
    spin: bool,
    /// Run the proxy in a thread of its own, beside a main thread that does this
    #[arg(long)]
    main: Option<MainThread>,
    /// Call NCCL_PROFILER_PLUGIN with this ABI version
    #[arg(long)]
    plugin: Option<u32>,
    #[arg(long)]
    pxn: bool,
    /// Hide every other collective from the plugin, as a CUDA graph does
    #[arg(long)]
    graphs: bool,
}

struct Slice {
    number: usize,
    event: u64,
    requests: Vec<Handle>,
    is_flushing: bool,
}

struct End {
    connection: Handle,
    memory: Buffer,
    operation: Parent,
    started: usize,
    waiting: VecDeque<Slice>,
    posted: VecDeque<Slice>,
}

struct Collective<'a> {
    net: &'a Net,
    profiler: &'a Profiler,
    options: &'a Options,
    sequence: u64,
    size: usize,
}

impl End {
    fn new(net: &Net, connection: Handle, options: &Options) -> Self {
        let slot = options.sizes.iter().max().unwrap().max(&1) * options.group;
        let memory = net.register(connection, slot * SLOTS);
        Self {
            connection,
            memory,
            operation: Parent::default(),
            started: 0,
            waiting: VecDeque::new(),
            posted: VecDeque::new(),
        }
    }

    fn has_room(&self, options: &Options) -> bool {
        self.started < options.steps && self.waiting.len() + self.posted.len() < options.depth
    }

    fn is_done(&self, options: &Options) -> bool {
        self.started == options.steps && self.waiting.is_empty() && self.posted.is_empty()
    }
}

impl Collective<'_> {
    fn buffer(&self, end: &End, number: usize, member: usize) -> Buffer {
        let offset = number % SLOTS * (end.memory.size / SLOTS) + member * self.size;
        Buffer {
            address: end.memory.address + offset as u64,
            size: self.size,
            memory: end.memory.memory,
        }
    }

    fn buffers(&self, end: &End, number: usize) -> Vec<Buffer> {
        (0..self.options.group).map(|member| self.buffer(end, number, member)).collect()
    }

    /// A slice's data, and the byte that it should be full of.
    fn contents(&self, end: &End, number: usize) -> (&'static mut [u8], u8) {
        let length = if self.size <= CHECKED_BYTES { self.size * self.options.group } else { 0 };
        let data = unsafe {
            std::slice::from_raw_parts_mut(self.buffer(end, number, 0).address as *mut u8, length)
        };
        (data, (self.sequence as usize * 31 + number) as u8)
    }

    /// Each of these gives whether it made progress.
    fn send(&self, end: &mut End) -> bool {
        if end.has_room(self.options) {
            let (number, event) = (end.started, self.profiler.step(end.operation, 0, end.started));
            self.profiler.state(event, state::SEND_GPU_WAIT, 0);
            let (data, byte) = self.contents(end, number);
            data.fill(byte);
            end.waiting.push_back(Slice {
                number,
                event,
                requests: Vec::with_capacity(8),
                is_flushing: false,
            });
            end.started += 1;
            return true;
        }
        if let Some(mut slice) = end.waiting.pop_front() {
            self.profiler.state(slice.event, state::SEND_PEER_WAIT, 0);
            let member = slice.requests.len();
            let request =
                self.net.send(end.connection, &self.buffer(end, slice.number, member), member);
            slice.requests.extend((request != 0).then_some(request));
            if slice.requests.len() == self.options.group {
                self.profiler.state(slice.event, state::SEND_WAIT, self.size);
                let (start, pause) =
                    (Instant::now(), self.options.poll_delay.filter(|_| slice.number % 10 == 9));
                end.posted.push_back(slice);
                while pause.is_some_and(|pause| start.elapsed() < pause) {}
                return true;
            }
            end.waiting.push_front(slice);
        }
        let Some(oldest) = end.posted.front_mut() else { return false };
        oldest.requests.retain(|request| !self.net.is_done(*request));
        end.posted
            .pop_front_if(|slice| slice.requests.is_empty())
            .inspect(|slice| self.profiler.stop(slice.event))
            .is_some()
    }

    fn receive(&self, end: &mut End) -> bool {
        if end.has_room(self.options) {
            let number = end.started;
            // NCCL starts a step again each time that it cannot post the receive.
            if number % 2 == 1 {
                self.profiler.step(end.operation, 1, number);
            }
            let event = self.profiler.step(end.operation, 1, number);
            let request = self.net.receive(end.connection, &self.buffers(end, number));
            assert_ne!(request, 0);
            self.profiler.state(event, state::RECV_WAIT, 0);
            end.posted.push_back(Slice {
                number,
                event,
                requests: vec![request],
                is_flushing: false,
            });
            end.started += 1;
            return true;
        }
        let Some(mut slice) = end.posted.pop_front_if(|slice| self.net.is_done(slice.requests[0]))
        else {
            return false;
        };
        if !std::mem::replace(&mut slice.is_flushing, true) {
            self.profiler.state(slice.event, state::RECV_FLUSH_WAIT, self.size);
            slice.requests[0] = if self.options.flush {
                self.net.flush(end.connection, &self.buffers(end, slice.number))
            } else {
                0
            };
            if slice.requests[0] != 0 {
                end.posted.push_front(slice);
                return true;
            }
        }
        self.profiler.state(slice.event, state::RECV_GPU_WAIT, 0);
        let (data, byte) = self.contents(end, slice.number);
        assert!(data.iter().all(|found| *found == byte), "wrong data");
        self.profiler.stop(slice.event);
        true
    }

    fn run(&self, channels: &mut [[End; 2]]) {
        let is_hidden = self.options.graphs && self.sequence % 2 == 1;
        let parents = [0, 1].map(|rank| {
            if is_hidden {
                Parent::default()
            } else {
                self.profiler.collective(rank, self.sequence)
            }
        });
        for (channel, ends) in channels.iter_mut().enumerate() {
            for (rank, end) in ends.iter_mut().enumerate() {
                (end.operation, end.started) =
                    (self.profiler.operation(parents[rank], rank, channel), 0);
            }
        }
        while !channels.iter().flatten().all(|end| end.is_done(self.options)) {
            let progress = channels
                .iter_mut()
                .map(|[sender, receiver]| self.send(sender) | self.receive(receiver));
            if !progress.fold(false, |any, one| any | one) && !self.options.spin {
                std::thread::yield_now();
            }
        }
        channels.iter().flatten().for_each(|end| self.profiler.end_operation(end.operation));
    }
}

pub fn run(options: &Options) {
    match options.main {
        Some(main) => main.run_beside(|submissions| serve(options, submissions)),
        None => serve(options, None),
    }
}

fn serve(options: &Options, submissions: Option<&Submissions>) {
    extern "C" fn ask_to_spoil(_: i32) {
        MUST_SPOIL.store(true, Ordering::Relaxed);
    }
    unsafe { libc::signal(libc::SIGUSR1, ask_to_spoil as *const () as usize) };
    let net = &Net::load(&options.library, &options.net);
    let mut profiler = options.plugin.map(Profiler::load).unwrap_or_default();
    profiler.is_pxn = options.pxn;
    let connect = |_| {
        <[_; 2]>::from(net.connect(0, options.receiver_device))
            .map(|end| End::new(net, end, options))
    };
    let mut channels: Vec<_> = (0..options.channels).map(connect).collect();
    let ended = (options.collectives == 0).then(crate::end_of_input);
    ended.inspect(|_| println!("ready"));
    let (mut sequence, mut bytes) = (0, 0);
    while ended.map_or(sequence < options.collectives, |ended| !ended.load(Ordering::Relaxed)) {
        submissions.inspect(|submissions| submissions.await_next());
        if MUST_SPOIL.swap(false, Ordering::Relaxed) {
            net.spoil_remote_key(&channels[0][1].memory);
        }
        let size = options.sizes[sequence as usize % options.sizes.len()];
        Collective { net, profiler: &profiler, options, sequence, size }.run(&mut channels);
        (sequence, bytes) = (sequence + 1, bytes + size * options.group);
    }
    profiler.finalize();
    let transfers = options.steps * options.channels;
    println!("{} {}", sequence as usize * transfers, bytes * transfers);
}
