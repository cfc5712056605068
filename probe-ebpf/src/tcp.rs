//! Sends, reads and retransmits on the TCP connections that carry a job's collectives.

use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::macros::{fentry, fexit, map, raw_tracepoint};
use aya_ebpf::maps::{Array, LruHashMap};
use aya_ebpf::programs::{FEntryContext, FExitContext, RawTracePointContext};
use commprobe_abi::kernel::{kind, lost};
use commprobe_abi::tcp::{Flow, TcpEvent, stage};

use crate::collectives;
use crate::output::{self, QUIETLY};
use crate::task::{calls_nccl, is_traced, offset, read_field};

const AF_INET6: u16 = 10;
const MSG_DONTWAIT: u32 = 0x40;
/// NCCL's proxy is in no call as it sends. Connections that only set a job up make fewer than this.
const NCCL_SENDS: u32 = 32;

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Followed {
    /// When the present send began, or 0.
    since: u64,
    arrived: u64,
    /// The pid and tid that sent last.
    sender: u64,
    /// Its events are sent once this is 0.
    sends_left: u32,
    _padding: u32,
}

#[map]
static FLOWS: LruHashMap<Flow, Followed> = LruHashMap::with_max_entries(4096, 0);

/// Not 0 while the budget is used up.
#[map]
static TCP_PAUSED: Array<u32> = Array::with_max_entries(1, 0);

#[inline(always)]
fn is_on() -> bool {
    TCP_PAUSED.get(0) == Some(&0)
}

#[inline(always)]
fn traced_thread() -> Option<u64> {
    let thread = bpf_get_current_pid_tgid();
    (is_traced((thread >> 32) as u32) && is_on()).then_some(thread)
}

#[inline(always)]
fn outgoing(socket: u64) -> Option<Flow> {
    let [peer, own]: [u32; 2] = read_field(socket, offset!(sock_addresses))?;
    let [peer_port, own_port]: [u16; 2] = read_field(socket, offset!(sock_ports))?;
    Some(Flow { addresses: [own, peer], ports: [own_port.into(), u16::from_be(peer_port).into()] })
}

#[inline(always)]
fn incoming(socket: u64) -> Option<Flow> {
    let Flow { addresses: [own, peer], ports: [own_port, peer_port] } = outgoing(socket)?;
    Some(Flow { addresses: [peer, own], ports: [peer_port, own_port] })
}

#[inline(always)]
fn entry(flow: Flow) -> Option<&'static mut Followed> {
    // SAFETY: the pointer is to a map value, of which each end writes its own fields.
    FLOWS.get_ptr_mut(flow).map(|entry| unsafe { &mut *entry })
}

#[inline(always)]
fn followed(flow: Flow) -> Option<&'static mut Followed> {
    entry(flow).filter(|entry| entry.sends_left == 0)
}

#[inline(always)]
fn send(stage: u8, flow: Flow, thread: u64, fill: impl FnOnce(&mut TcpEvent)) {
    output::send(lost::TCP, QUIETLY, |event: &mut TcpEvent| {
        (event.kind, event.cpu, event.stage) = (kind::TCP, output::cpu() as u16, stage);
        (event.pid, event.tid, event.flow) = ((thread >> 32) as u32, thread as u32, flow);
        event.time = output::now();
        fill(event);
    });
}

#[inline(always)]
fn begin_send(socket: u64, message: u64) -> Option<()> {
    let (thread, flow) = (traced_thread()?, outgoing(socket)?);
    let entry = entry(flow).or_else(|| {
        let is_nccl = || {
            let flags = read_field::<u32>(message, offset!(msg_flags)).unwrap_or(0);
            calls_nccl((thread >> 32) as u32) && flags & MSG_DONTWAIT != 0
        };
        let sends_left =
            if collectives::is_inside() { 0 } else { is_nccl().then_some(NCCL_SENDS)? };
        FLOWS.insert(flow, Followed { sends_left, ..Followed::default() }, 0).ok()?;
        entry(flow)
    })?;
    // The tracepoint comes for each part of a send.
    if entry.since == 0 {
        (entry.since, entry.sender) = (output::now(), thread);
    }
    Some(())
}

#[inline(always)]
fn end_send(socket: u64, result: i32) -> Option<()> {
    let thread = bpf_get_current_pid_tgid();
    let flow = is_traced((thread >> 32) as u32).then(|| outgoing(socket))??;
    let entry = entry(flow)?;
    let since =
        Some(core::mem::take(&mut entry.since)).filter(|since| *since != 0 && result > 0)?;
    if entry.sends_left > 0 {
        entry.sends_left -= 1;
        return None;
    }
    send(stage::SENT, flow, thread, |event| {
        (event.since, event.bytes) = (since, result as u32);
        event.sequence = read_field(socket, offset!(tcp_write_seq)).unwrap_or(0);
        if read_field(socket, offset!(sock_family)) == Some(AF_INET6) {
            event.peer = read_field(socket, offset!(sock_v6_peer)).unwrap_or_default();
        }
    });
    Some(())
}

#[inline(always)]
fn arrive(socket: u64, segment: u64) -> Option<()> {
    const DATA_OFFSET_AT: u32 = 12;
    let entry = followed(is_on().then(|| incoming(socket))??)?;
    let header_words =
        read_field::<u8>(read_field(segment, offset!(skb_data))?, DATA_OFFSET_AT)? >> 4;
    let has_data = read_field::<u32>(segment, offset!(skb_len))? > 4 * u32::from(header_words);
    has_data.then(|| entry.arrived = output::now())
}

#[inline(always)]
fn read(socket: u64) -> Option<()> {
    let (thread, flow) = (traced_thread()?, incoming(socket)?);
    let arrived = followed(flow)?.arrived;
    let copied: u32 = read_field(socket, offset!(tcp_copied_seq))?;
    let unread = read_field::<u32>(socket, offset!(tcp_rcv_nxt))?.wrapping_sub(copied);
    send(stage::READ, flow, thread, |event| {
        (event.since, event.sequence, event.bytes) = (arrived, copied, unread);
    });
    Some(())
}

/// From Linux 6.16 on, these two tracepoints stand in for the next two programs.
#[raw_tracepoint]
pub fn tcp_sendmsg_locked(context: RawTracePointContext) {
    begin_send(context.arg(0), context.arg(1));
}

#[raw_tracepoint]
pub fn sock_send_length(context: RawTracePointContext) {
    end_send(context.arg(0), context.arg(1));
}

#[fentry(function = "tcp_sendmsg")]
pub fn tcp_send_entry(context: FEntryContext) {
    begin_send(context.arg(0), context.arg(1));
}

#[fexit(function = "tcp_sendmsg")]
pub fn tcp_send_exit(context: FExitContext) {
    end_send(context.arg(0), context.arg(3));
}

/// It comes for each segment, before that is taken in.
#[raw_tracepoint]
pub fn tcp_probe(context: RawTracePointContext) {
    arrive(context.arg(0), context.arg(1));
}

/// It comes each time that a read has copied something.
#[raw_tracepoint]
pub fn tcp_rcv_space_adjust(context: RawTracePointContext) {
    read(context.arg(0));
}

#[raw_tracepoint]
pub fn tcp_retransmit_skb(context: RawTracePointContext) {
    if let Some(flow) = outgoing(context.arg(0))
        && let Some(entry) = followed(flow)
    {
        send(stage::RETRANSMITTED, flow, entry.sender, |_| ());
    }
}
