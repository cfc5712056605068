//! The steps of Gloo, MPI and NCCL on TCP, from the kernel's events.

use std::net::{IpAddr, Ipv6Addr};
use std::time::Instant;

use commprobe_abi::tcp::{Flow, TcpEvent};
use commprobe_host::reasons::OrLog;
use commprobe_trace::{
    Connection, ConnectionId, Cost, Event, EventKind, NetEnd, Note, Pid, Probe, Released, Source,
    State, Tcp, TcpStage, Tid, Timestamp, UNKNOWN_CPU,
};
use rustc_hash::FxHashMap;

use crate::budget::Budget;
use crate::clock;
use crate::kernel::{Kernel, KernelEvent, explain};
use crate::recorder::Stream;
use crate::sink::Sink;
use crate::source::EventSource;

const STREAM: Stream = Stream::Calls(Probe::Tcp);
/// An estimate for one send or read, with the hooks that send no event.
const EVENT_NS: u64 = 500;

/// A process, a flow's addresses and ports, and whether this is its sending end.
type End = (u32, [[u32; 2]; 2], bool);

pub struct Sockets {
    budget: Budget,
    /// When its programs had been loaded, or had failed to.
    pub loaded: Option<Instant>,
    ends: FxHashMap<End, ConnectionId>,
}

fn describe(event: &TcpEvent, sends: bool) -> Connection {
    let Flow { addresses: [from, to], ports: [from_port, to_port] } = event.flow;
    let peer = match Ipv6Addr::from(event.peer) {
        Ipv6Addr::UNSPECIFIED => IpAddr::from(to.to_ne_bytes()),
        address => address.to_canonical(),
    };
    let connection = format!("tcp/{:x}:{from_port}>{:x}:{to_port}", from.to_be(), to.to_be());
    Connection {
        pid: Pid(event.pid),
        probe: Probe::Tcp,
        device: Some(Probe::Tcp.name().to_owned()),
        peer_address: sends.then(|| peer.to_string()),
        net: Some(NetEnd { connection, sends }),
        ..Connection::default()
    }
}

impl Sockets {
    pub fn new(budget: f64) -> Self {
        Self { budget: Budget::new(budget, EVENT_NS), loaded: None, ends: FxHashMap::default() }
    }

    /// Attaches the programs the first time, and then keeps them within their budget.
    pub fn watch(&mut self, kernel: &mut Kernel, sink: &mut Sink) {
        if self.loaded.is_none() {
            let (state, detail) = match kernel.attach_tcp() {
                Ok(()) => (State::On, "sends, reads and retransmits of those libraries".to_owned()),
                Err(error) => (State::Off, explain(&error)),
            };
            self.loaded = Some(Instant::now());
            sink.recorder.note(&Source::note(Probe::Tcp.name(), state, detail));
            let cost = Cost { call_ns: EVENT_NS, ..Cost::default() };
            sink.recorder.note(&Note::Cost { probe: Probe::Tcp, cost });
        }
        if let Some(on) = self.budget.charge(clock::unix_ns()) {
            kernel.pause_tcp(!on).or_log(std::process::id(), "TCP's probes cannot be paused");
            let (time, kind) = (Timestamp(clock::now()), EventKind::TcpWatched { on });
            sink.recorder.event(STREAM, Event { time, tid: Tid::IDLE, cpu: UNKNOWN_CPU, kind });
        }
    }

    fn take(&mut self, sink: &mut Sink, event: &TcpEvent) -> Option<()> {
        let TcpEvent { pid, tid, flow, sequence, bytes, since, .. } = *event;
        // libfabric's own provider for TCP has had the same transfers.
        if sink.fabric.pids.contains(&pid) {
            self.budget.count(pid);
            return Some(());
        }
        let stage = *TcpStage::ALL.get(usize::from(event.stage))?;
        let key = (pid, [flow.addresses, flow.ports], stage != TcpStage::Read);
        let end = match self.ends.get(&key) {
            Some(end) => *end,
            None if stage == TcpStage::Retransmitted => return Some(()),
            None => {
                let end = sink.catalogue.net_end(&mut sink.recorder, describe(event, key.2))?;
                *self.ends.entry(key).or_insert(end)
            }
        };
        self.budget.count(pid);
        sink.catalogue.thread(&mut sink.recorder, pid, tid);
        let kind = EventKind::Tcp(Tcp { end, stage, sequence, bytes, since: Timestamp(since) });
        let (time, tid, cpu) = (Timestamp(event.time), Tid(tid), event.cpu);
        sink.recorder.event(STREAM, Event { time, tid, cpu, kind });
        Some(())
    }
}

impl EventSource for Sockets {
    #[inline]
    fn react(&mut self, sink: &mut Sink, kernel_event: &KernelEvent) {
        if let KernelEvent::Tcp(event) = kernel_event
            && self.take(sink, event).is_none()
        {
            sink.recorder.count_lost(STREAM, 1);
        }
    }

    fn release(&mut self, _: &Sink, released: &mut Released) {
        self.ends.retain(|(pid, ..), _| !released.pids.contains(&Pid(*pid)));
    }
}
