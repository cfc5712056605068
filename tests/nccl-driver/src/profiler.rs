//! Calls a profiler plugin as NCCL does, in one of the ABI versions 1 to 8.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::mem::transmute;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use commprobe_abi::nccl::{event, layout, state};

const COMMUNICATOR: u64 = 0xabc_def0_1234;
/// Points at nothing, as another process's pointer does.
const FOREIGN: u64 = 0x10;
const IN_PROGRESS: u8 = 19;

static MASK: AtomicU32 = AtomicU32::new(0);

#[derive(Default)]
pub struct Profiler {
    table: Option<[u64; 6]>,
    version: u32,
    pid: u64,
    /// Rank 0 sends, and rank 1 receives.
    contexts: [u64; 2],
    /// Sends are another process's, as under PXN.
    pub is_pxn: bool,
    /// Before version 4: whether each operation sends, and its bytes so far.
    operations: Mutex<BTreeMap<u64, (bool, usize)>>,
}

/// A collective's handle, and the mask that NCCL noted when it was enqueued.
#[derive(Clone, Copy, Default)]
pub struct Parent(u64, u32);

fn text(name: &'static CStr) -> u64 {
    name.as_ptr() as u64
}

impl Profiler {
    pub fn load(version: u32) -> Self {
        let library =
            unsafe { libloading::Library::new(std::env::var("NCCL_PROFILER_PLUGIN").unwrap()) }
                .unwrap();
        let table = unsafe {
            **library.get::<*const [u64; 6]>(format!("ncclProfiler_v{version}")).unwrap()
        };
        std::mem::forget(library);
        let mut profiler =
            Self { table: Some(table), version, pid: std::process::id().into(), ..Self::default() };
        for rank in 0..2 {
            let (context, mask) = (&raw mut profiler.contexts[rank] as u64, MASK.as_ptr() as u64);
            let [a, b, c] =
                if version <= 4 { [mask, 0, COMMUNICATOR] } else { [COMMUNICATOR, mask, 0] };
            let init = unsafe {
                transmute::<u64, extern "C" fn(u64, u64, u64, u64, i32, i32, i32, u64, u64) -> i32>(
                    table[1],
                )
            };
            assert_eq!(init(context, a, b, c, 2, 2, rank as i32, 0, 0), 0);
        }
        profiler
    }

    fn call(&self, slot: usize, a: u64, b: u64, c: u64) {
        if let Some(table) = &self.table {
            assert_eq!(
                unsafe { transmute::<u64, extern "C" fn(u64, u64, u64) -> i32>(table[slot]) }(
                    a, b, c
                ),
                0
            );
        }
    }

    fn start(&self, context: u64, kind: u32, parent: u64, rank: usize, body: &[u64]) -> u64 {
        // Up to version 4, NCCL defines only the first byte of the kind.
        let noise = if self.version <= 4 { 0x5555_5555_5555_5500 } else { 0 };
        let (mut descriptor, mut handle) = ([0; 20], 0u64);
        descriptor[..3].copy_from_slice(&[noise | u64::from(kind), parent, rank as u64]);
        descriptor[3 + layout::stamp_bytes(self.version) / 8..][..body.len()].copy_from_slice(body);
        self.call(2, context, &raw mut handle as u64, descriptor.as_ptr() as u64);
        handle
    }

    fn end(&self, handle: u64) {
        if handle != 0 {
            self.call(3, handle, 0, 0);
        }
    }

    /// Ends a step.
    pub fn stop(&self, step: u64) {
        if self.version <= 3 { self.state(step, state::STOPPED, 0) } else { self.end(step) }
    }

    /// Before version 4, a step's progress is a state of its operation.
    fn old_state(&self, operation: u64, state: u8, size: usize) {
        let mut operations = self.operations.lock().unwrap();
        let (sends, total) = operations.get_mut(&operation).unwrap();
        let (code, moved) = match state {
            state::SEND_GPU_WAIT => (0, 0),
            state::SEND_PEER_WAIT => (1, 0),
            state::SEND_WAIT => (2, size),
            state::RECV_WAIT => (4, 0),
            state::RECV_FLUSH_WAIT => (5, size),
            state::RECV_GPU_WAIT => (6, 0),
            state::STOPPED => (if *sends { 3 } else { 7 }, 0),
            _ => return,
        };
        let arguments = [*total + if *sends && self.version == 1 { 0 } else { moved }, 0];
        *total += moved;
        self.call(4, operation, code, arguments.as_ptr() as u64);
    }

    pub fn state(&self, handle: u64, state: u8, size: usize) {
        if handle != 0 && self.version <= 3 {
            self.old_state(handle, state, size);
        } else if handle != 0 {
            let stamped = [0, 0, size];
            let arguments = &stamped[2 - layout::stamp_bytes(self.version) / 8..];
            self.call(4, handle, state.into(), arguments.as_ptr() as u64);
        }
    }

    /// Starts and stops a collective, which NCCL does before its proxy begins.
    pub fn collective(&self, rank: usize, sequence: u64) -> Parent {
        let (context, mask) = (self.contexts[rank], MASK.load(Ordering::Relaxed));
        if mask & (event::COLL | event::PROXY_OP | event::PROXY_STEP) == 0 {
            return Parent::default();
        }
        let api = if self.version > 4 {
            self.start(context, event::COLL_API, 0, rank, &[text(c"AllReduce")])
        } else {
            0
        };
        let group = self.start(context, event::GROUP, 0, rank, &[]);
        // As in every release up to version 4.
        if group == 0 && self.version <= 4 {
            return Parent(0, mask);
        }
        let body = [
            sequence,
            text(c"AllReduce"),
            0,
            0,
            0,
            0,
            text(c"ncclFloat32"),
            1,
            text(c"RING"),
            text(c"SIMPLE"),
            group,
        ];
        let (name, ring, simple) = (text(c"AllReduce"), text(c"RING"), text(c"SIMPLE"));
        let body = match self.version {
            1 => &[0, COMMUNICATOR, sequence, 4, 0, 0, 0, 0, 0, 0, 1 << 16 | 2 << 24][..],
            2 => &[0, COMMUNICATOR, sequence, name, 0, 0, 0, 0, 0, 0, 0, ring, simple],
            3 => &[0, COMMUNICATOR, sequence, name, 0, 0, 0, 0, 0, 0, ring, simple],
            _ => &body,
        };
        let handle = self.start(
            context,
            event::COLL,
            if self.version > 4 { api } else { group },
            rank,
            body,
        );
        [api, handle, group].into_iter().for_each(|handle| self.end(handle));
        Parent(handle, mask)
    }

    pub fn operation(
        &self,
        Parent(collective, mask): Parent,
        rank: usize,
        channel: usize,
    ) -> Parent {
        if mask & (event::PROXY_OP | event::PROXY_STEP) == 0 {
            return Parent::default();
        }
        let own = (self.contexts[rank], collective, self.pid);
        let (context, parent, pid) =
            if self.is_pxn && rank == 0 { (FOREIGN, FOREIGN, own.2 + 1) } else { own };
        let peer = 1 - rank as u64;
        let handle = self.start(
            context,
            event::PROXY_OP,
            parent,
            rank,
            &[pid | (channel as u64) << 32, peer, peer << 32],
        );
        if self.version <= 3 {
            self.operations.lock().unwrap().insert(handle, (rank == 0, 0));
        }
        self.state(handle, IN_PROGRESS, 0);
        Parent(handle, mask)
    }

    pub fn end_operation(&self, operation: Parent) {
        self.end(operation.0);
    }

    pub fn step(&self, Parent(operation, mask): Parent, rank: usize, number: usize) -> u64 {
        let context = if self.is_pxn && rank == 0 { FOREIGN } else { self.contexts[rank] };
        if mask & event::PROXY_STEP == 0 {
            return 0;
        }
        let step = self.start(context, event::PROXY_STEP, operation, rank, &[number as u64]);
        if self.version <= 3 { operation } else { step }
    }

    pub fn finalize(&self) {
        self.contexts.iter().for_each(|context| self.call(5, *context, 0, 0));
    }
}

/// The median time of a callback, over collectives of eight steps each way.
pub fn time_callbacks() -> f64 {
    const COLLECTIVES: u32 = 50;
    const CALLBACKS: u32 = 2 * (4 + 2 + 8 * 5);
    let profiler = Profiler::load(6);
    let states = [
        [state::SEND_GPU_WAIT, state::SEND_PEER_WAIT, state::SEND_WAIT],
        [state::RECV_WAIT, state::RECV_FLUSH_WAIT, state::RECV_GPU_WAIT],
    ];
    let batch = |_| {
        std::thread::sleep(Duration::from_millis(2));
        let start = Instant::now();
        for (sequence, rank) in (0..COLLECTIVES).flat_map(|sequence| [(sequence, 0), (sequence, 1)])
        {
            let operation = profiler.operation(profiler.collective(rank, sequence.into()), rank, 0);
            for number in 0..8 {
                let step = profiler.step(operation, rank, number);
                states[rank].into_iter().for_each(|state| profiler.state(step, state, 4096));
                profiler.stop(step);
            }
            profiler.end_operation(operation);
        }
        start.elapsed().as_nanos() as f64 / f64::from(COLLECTIVES * CALLBACKS)
    };
    crate::median((0..200).map(batch).collect())
}
