//! The data path. Data lands at once, and each completion becomes visible at its arrival time.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{LazyLock, Mutex, OnceLock};

use commprobe_abi::Plain;
use commprobe_abi::verbs::{self, Address, Context, RecvWr, SendWrHead, Sge, Wc};

use crate::port::{self, Port};
use crate::truth::{self, End};

/// Copying more would make the post call long, as no NIC does.
static COPIED_BYTES: LazyLock<u64> = LazyLock::new(|| setting("MOCK_COPIED_BYTES", 4096));

static QUEUE_PAIRS: Mutex<BTreeMap<u32, &'static Qp>> = Mutex::new(BTreeMap::new());
static FLIGHT_DELAY_NS: LazyLock<u64> = LazyLock::new(|| setting("MOCK_FLIGHT_DELAY_NS", 0));

pub fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

fn now() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

#[repr(C)]
pub struct Nic {
    pub context: Context,
    pub lid: u16,
    pub is_hidden: bool,
    pub port: Port,
}

struct Entry {
    arrival: u64,
    wc: Wc,
    transfer: Option<(usize, End)>,
}

#[repr(C)]
pub struct Cq {
    context: Address,
    rest_of_public_struct: [u64; 24],
    next_arrival: AtomicU64,
    entries: Mutex<VecDeque<Entry>>,
    /// For the null device: how many completions are waiting, their queue pair and their opcode.
    pub waiting: AtomicU64,
    pub qp_num: AtomicU32,
    pub opcode: AtomicU32,
}

impl Cq {
    pub fn new(context: Address) -> Self {
        let (next_arrival, entries) = (AtomicU64::new(u64::MAX), Mutex::default());
        Self {
            context,
            rest_of_public_struct: [0; _],
            next_arrival,
            entries,
            waiting: 0.into(),
            qp_num: 0.into(),
            opcode: 0.into(),
        }
    }

    fn complete(&self, entry: Entry) {
        let mut entries = self.entries.lock().unwrap();
        self.next_arrival.fetch_min(entry.arrival, Relaxed);
        let place = entries.partition_point(|earlier| earlier.arrival <= entry.arrival);
        entries.insert(place, entry);
    }
}

#[repr(C)]
pub struct Qp {
    pub public: verbs::Qp,
    rest_of_public_struct: [u64; 40],
    pub peer_number: AtomicU32,
    peer: OnceLock<&'static Qp>,
    receives: Mutex<VecDeque<u64>>,
    last_arrival: AtomicU64,
    doorbell: AtomicU64,
}

impl Qp {
    pub fn create(public: verbs::Qp) -> &'static Self {
        let qp = Box::leak(Box::new(Self {
            public,
            rest_of_public_struct: [0; _],
            peer_number: 0.into(),
            peer: OnceLock::new(),
            receives: Mutex::default(),
            last_arrival: 0.into(),
            doorbell: 0.into(),
        }));
        QUEUE_PAIRS.lock().unwrap().insert(public.qp_num, qp);
        qp
    }

    pub fn nic(&self) -> &Nic {
        unsafe { &*(self.public.context as *const Nic) }
    }

    pub fn cq(address: Address) -> &'static Cq {
        unsafe { &*(address as *const Cq) }
    }

    fn peer(&self) -> &Qp {
        self.peer.get_or_init(|| QUEUE_PAIRS.lock().unwrap()[&self.peer_number.load(Relaxed)])
    }
}

pub struct Request {
    pub qp: &'static Qp,
    head: SendWrHead,
    pub bytes: u32,
    /// Its number, if it completes at the receiver too.
    transfer: Option<usize>,
}

impl Request {
    /// Completes it at both ends, given when its last byte left.
    pub fn deliver(self, sent: u64) {
        let Self { qp, head: request, bytes, transfer } = self;
        let Port { flight_ns, ack_ns, .. } = qp.nic().port;
        let delay =
            if transfer.is_some_and(|number| number % 10 == 9) { *FLIGHT_DELAY_NS } else { 0 };
        // A reliable connection keeps its order.
        let arrival = qp.last_arrival.load(Relaxed).max(sent + flight_ns + delay);
        qp.last_arrival.store(arrival, Relaxed);
        if transfer.is_some() {
            let peer = qp.peer();
            let wr_id = peer.receives.lock().unwrap().pop_front().expect("a receive is posted");
            let (opcode, qp_num) = (verbs::WC_RECV_RDMA_WITH_IMM, peer.public.qp_num);
            let wc = Wc {
                wr_id,
                opcode,
                byte_len: bytes,
                imm_data: request.imm_data,
                qp_num,
                ..Plain::zeroed()
            };
            Qp::cq(peer.public.recv_cq).complete(Entry {
                arrival,
                wc,
                transfer: transfer.zip(Some(End::Receiver)),
            });
        }
        if request.send_flags & verbs::SEND_SIGNALED != 0 {
            let opcode = if request.opcode == verbs::WR_RDMA_READ { 2 } else { 1 };
            let wc = Wc {
                wr_id: request.wr_id,
                opcode,
                byte_len: 0xdead,
                qp_num: qp.public.qp_num,
                ..Plain::zeroed()
            };
            let transfer = transfer.zip(Some(End::Sender));
            Qp::cq(qp.public.send_cq).complete(Entry { arrival: arrival + ack_ns, wc, transfer });
        }
    }
}

pub unsafe extern "C" fn post_send(qp: &'static Qp, mut next: *const SendWrHead) -> i32 {
    let posted = now();
    while let Some(request) = unsafe { next.as_ref() } {
        let buffer = (request.num_sge > 0).then(|| unsafe { *(request.sg_list as *const Sge) });
        let Sge { addr, length, .. } = buffer.unwrap_or(Plain::zeroed());
        if request.opcode != verbs::WR_RDMA_READ && (1..=*COPIED_BYTES).contains(&length.into()) {
            unsafe {
                std::ptr::copy(addr as *const u8, request.remote_addr as *mut u8, length as usize)
            };
        }
        let notifies = request.opcode == verbs::WR_RDMA_WRITE_WITH_IMM;
        let transfer = notifies.then(|| truth::posted(posted));
        let taken = Request { qp, head: *request, bytes: length, transfer };
        match request.opcode {
            // A flush reads through the NIC itself, and does not wait for the wire.
            verbs::WR_RDMA_READ => taken.deliver(posted),
            _ => qp.nic().port.send(taken, posted),
        }
        next = request.next as *const SendWrHead;
    }
    qp.doorbell.store(posted, Relaxed);
    0
}

pub unsafe extern "C" fn post_recv(qp: &Qp, mut next: *const RecvWr) -> i32 {
    while let Some(request) = unsafe { next.as_ref() } {
        qp.receives.lock().unwrap().push_back(request.wr_id);
        next = request.next as *const RecvWr;
    }
    0
}

pub unsafe extern "C" fn poll_cq(cq: &Cq, room: i32, completions: *mut Wc) -> i32 {
    port::catch_up(now);
    let time = if cq.next_arrival.load(Relaxed) == u64::MAX { 0 } else { now() };
    if time < cq.next_arrival.load(Relaxed) {
        return 0;
    }
    let (mut entries, mut found) = (cq.entries.lock().unwrap(), 0);
    while found < room
        && let Some(entry) = entries.pop_front_if(|entry| entry.arrival <= time)
    {
        unsafe { completions.add(found as usize).write(entry.wc) };
        entry.transfer.inspect(|(number, end)| truth::polled(*number, *end, entry.arrival, now));
        found += 1;
    }
    cq.next_arrival.store(entries.front().map_or(u64::MAX, |entry| entry.arrival), Relaxed);
    found
}
