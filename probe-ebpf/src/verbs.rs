//! Uprobes on a provider's classic entry points, and on the call that connects a queue pair.
//!
//! Requests are read when the call returns, so that reading them does not delay the doorbell.
//!
//! The bodies of loops are exported functions, which the verifier checks once and not on each turn.
//! Its time grows with the square of a loop's turns on older kernels, so a long loop is two short ones.

use core::mem::offset_of;

use aya_ebpf::EbpfContext;
use aya_ebpf::helpers::generated::bpf_get_attach_cookie;
use aya_ebpf::helpers::{bpf_get_current_pid_tgid, bpf_probe_read_user};
use aya_ebpf::macros::{map, uprobe, uretprobe};
use aya_ebpf::maps::LruHashMap;
use aya_ebpf::programs::{ProbeContext, RetProbeContext};
use aya_log_ebpf::debug;
use commprobe_abi::call::{Call, kind, queue_key};
use commprobe_abi::kernel::{self, CallEvent, QueuePairEvent, TaskEvent, lost};
use commprobe_abi::queue_pair::field;
use commprobe_abi::verbs::{self, Address, Qp, RecvWr, SendWrHead, Sge, Wc};
use commprobe_abi::{Memory, Plain};

use crate::output::{self, QUIETLY, URGENTLY};

/// Loops must be bounded. A call of more requests than the square of this is counted as a lost event.
const TURNS: u32 = 32;
const MAX_BUFFERS: u64 = 32;

const EMPTY_POLL_SUMMARY_NS: u64 = 10_000_000;

pub struct User;

impl Memory for User {
    #[inline(always)]
    fn read<T: Plain>(&self, address: u64) -> Option<T> {
        // SAFETY: the helper checks the address, and any bit pattern is a valid `T`.
        unsafe { bpf_probe_read_user(address as *const T) }.ok()
    }
}

/// For the data path, where what cannot be read is a loss.
#[inline(always)]
pub fn read<T: Plain>(address: u64) -> Option<T> {
    let value = User.read(address);
    if value.is_none() {
        output::count_lost(lost::VERBS);
    }
    value
}

/// A thread's call in progress, and its empty polls since the last summary.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Thread {
    /// Zero outside a call. Some kernels run a return probe once for each traced process.
    pub entered: u64,
    pub arguments: [u64; 3],
    function: u64,
    empty_polls: u64,
    summarised: u64,
}

#[map]
static THREADS: LruHashMap<u64, Thread> = LruHashMap::with_max_entries(16_384, 0);

/// When each (pid, CQ) was last polled dry.
#[map]
static DRAINED: LruHashMap<[u64; 2], u64> = LruHashMap::with_max_entries(32_768, 0);

/// The (pid, queue key) pairs that the recorder has been told about.
#[map]
static DECLARED: LruHashMap<[u64; 2], u8> = LruHashMap::with_max_entries(32_768, 0);

#[inline(always)]
fn in_process(value: u64) -> [u64; 2] {
    [bpf_get_current_pid_tgid() >> 32, value]
}

#[inline(always)]
fn thread() -> Option<&'static mut Thread> {
    let ids = bpf_get_current_pid_tgid();
    let entry = THREADS.get_ptr_mut(ids).or_else(|| {
        THREADS.insert(ids, Thread::default(), 0).ok()?;
        THREADS.get_ptr_mut(ids)
    })?;
    // SAFETY: only this thread uses its entry.
    Some(unsafe { &mut *entry })
}

#[inline(always)]
pub fn cookie(context: &impl EbpfContext) -> u64 {
    // SAFETY: the helper takes the program's own context.
    unsafe { bpf_get_attach_cookie(context.as_ptr()) }
}

/// Ends the thread's call: gives its state, and when the call began. Probes go away one by one, so
/// the last entry may be another function's.
#[inline(always)]
pub fn returning(context: &RetProbeContext) -> Option<(&'static mut Thread, u64)> {
    let thread = thread().filter(|thread| thread.function == cookie(context))?;
    let entered = core::mem::take(&mut thread.entered);
    (entered != 0).then_some((thread, entered))
}

#[inline(always)]
pub fn argument(context: &ProbeContext, index: usize) -> u64 {
    // Otherwise the compiler may pick between two arguments by address, which the verifier refuses.
    core::hint::black_box(context.arg(index).unwrap_or(0))
}

#[inline(always)]
pub fn send(call: Call) {
    output::send(lost::VERBS, QUIETLY, |event: &mut CallEvent| {
        let ids = bpf_get_current_pid_tgid();
        event.kind = kernel::kind::CALL;
        event.pid = (ids >> 32) as u32;
        event.tid = ids as u32;
        event.call = call;
        event.call.cpu = output::cpu() as u16;
    });
}

#[inline(never)]
fn declare(qp: Address, key: u64, attr: Address) {
    let _ = DECLARED.insert(in_process(key), 1, 0);
    output::send(lost::VERBS, URGENTLY, |event: &mut QueuePairEvent| {
        let ids = bpf_get_current_pid_tgid();
        event.kind = kernel::kind::QUEUE_PAIR;
        event.pid = (ids >> 32) as u32;
        event.tid = ids as u32;
        event.time = output::now();
        event.queue_pair.read_local(&User, qp);
        if attr != 0 {
            event.queue_pair.read_peer(&User, attr);
        }
    });
}

#[inline(always)]
fn key_at(qp: Address) -> Option<u64> {
    let context = read(field(qp, offset_of!(Qp, context)))?;
    Some(queue_key(context, read(field(qp, offset_of!(Qp, qp_num)))?))
}

/// The key of the queue pair at `qp`, which is declared first if its connection was not seen.
#[inline(always)]
pub fn declared_key(qp: Address) -> Option<u64> {
    let key = key_at(qp)?;
    if DECLARED.get_ptr(in_process(key)).is_none() {
        declare(qp, key, 0);
    }
    Some(key)
}

/// Sums a list of `ibv_sge` or `ibv_data_buf`, which both keep their length at the same place.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn total_length(list: Address, count: u64) -> u32 {
    let mut total = 0u32;
    for index in 0..count.min(MAX_BUFFERS) {
        let at = field(list, index as usize * size_of::<Sge>() + offset_of!(Sge, length));
        total = total.wrapping_add(read(at).unwrap_or(0));
    }
    total
}

/// Books a poll that began at `entered`, and gives the last earlier one that drained the queue.
#[inline(always)]
pub fn note_poll(thread: &mut Thread, cq: Address, entered: u64, found: u32, room: u32) -> u64 {
    let key = in_process(cq);
    let drained = match DRAINED.get_ptr_mut(key) {
        // SAFETY: the pointer is to a map value. Two pollers only race to store true times.
        Some(last) => unsafe { if found < room { last.replace(entered) } else { *last } },
        None => {
            let _ = DRAINED.insert(key, if found < room { entered } else { 0 }, 0);
            0
        }
    };
    if found == 0 {
        thread.empty_polls += 1;
    }
    if thread.empty_polls > 0 && entered.wrapping_sub(thread.summarised) > EMPTY_POLL_SUMMARY_NS {
        thread.summarised = entered;
        let id = core::mem::take(&mut thread.empty_polls);
        send(Call { id, ..Call::new(kind::EMPTY_POLLS, 0, 0, entered) });
    }
    drained
}

#[uprobe]
pub fn get_device_list(_: ProbeContext) {
    output::send(lost::VERBS, URGENTLY, |event: &mut TaskEvent| {
        event.kind = kernel::kind::USES_VERBS;
        event.task.pid = (bpf_get_current_pid_tgid() >> 32) as u32;
    });
}

#[uprobe]
pub fn modify_qp(context: ProbeContext) {
    let qp = argument(&context, 0);
    if argument(&context, 2) as u32 & verbs::QP_DEST_QPN != 0
        && let Some(key) = key_at(qp)
    {
        declare(qp, key, argument(&context, 1));
        debug!(&context, "queue pair {} connects", key & 0xff_ffff);
    }
}

/// The entry of every call that has a return probe.
#[uprobe]
pub fn call_entry(context: ProbeContext) {
    if let Some(thread) = thread() {
        thread.arguments = [argument(&context, 0), argument(&context, 1), argument(&context, 2)];
        thread.function = cookie(&context);
        thread.entered = output::now();
    }
}

/// Sends the request at `wr`, and gives the next one. A request that cannot be read ends the chain.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn send_post(
    wr: Address,
    end: Address,
    key: u64,
    entered: u64,
    now: u64,
) -> Address {
    let Some(request) = read::<SendWrHead>(wr) else { return 0 };
    let bytes = total_length(request.sg_list, request.num_sge as u32 as u64);
    send(Call::new(kind::POST, key, entered, now).with_send(&request, bytes, end));
    if request.next == end { 0 } else { request.next }
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn send_receive(wr: Address, key: u64, now: u64) -> Address {
    let Some(request) = read::<RecvWr>(wr) else { return 0 };
    let call = Call::new(kind::POST_RECV, key, 0, now);
    send(Call { id: request.wr_id, bytes: request.num_sge as u32, ..call });
    request.next
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn send_completion(
    wc: Address,
    context: Address,
    drained: u64,
    now: u64,
) -> Address {
    if let Some(completion) = read::<Wc>(wc) {
        send(Call::completion(context, &completion, drained, now));
    }
    field(wc, size_of::<Wc>())
}

/// Follows a list from `next` for some turns, or until `visit` gives `end`. Gives where it stopped.
#[inline(always)]
fn walk_part(mut next: Address, end: Address, visit: impl Fn(Address) -> Address) -> Address {
    for _ in 0..TURNS {
        next = visit(next);
        if next == end {
            break;
        }
    }
    next
}

#[inline(always)]
fn walk(first: Address, end: Address, visit_part: impl Fn(Address) -> Address) {
    if walk_part(first, end, visit_part) != end {
        output::count_lost(lost::VERBS);
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn send_posts(
    wr: Address,
    end: Address,
    key: u64,
    entered: u64,
    now: u64,
) -> Address {
    walk_part(wr, 0, |wr| send_post(wr, end, key, entered, now))
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn send_receives(wr: Address, key: u64, now: u64) -> Address {
    walk_part(wr, 0, |wr| send_receive(wr, key, now))
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn send_completions(
    wc: Address,
    end: Address,
    context: Address,
    drained: u64,
    now: u64,
) -> Address {
    walk_part(wc, end, |wc| send_completion(wc, context, drained, now))
}

#[uretprobe]
pub fn post_send(context: RetProbeContext) {
    let now = output::now();
    let Some((thread, entered)) = returning(&context) else { return };
    let [qp, first, bad_wr] = thread.arguments;
    let Some(key) = declared_key(qp) else { return };
    let end = if context.ret::<i32>() == 0 { 0 } else { read(bad_wr).unwrap_or(first) };
    if first != end {
        walk(first, 0, |wr| send_posts(wr, end, key, entered, now));
    }
}

#[uprobe]
pub fn post_recv(context: ProbeContext) {
    let now = output::now();
    if let Some(key) = declared_key(argument(&context, 0)) {
        walk(argument(&context, 1), 0, |wr| send_receives(wr, key, now));
    }
}

#[uretprobe]
pub fn poll_cq(context: RetProbeContext) {
    let Ok(found) = u32::try_from(context.ret::<i32>()) else { return };
    let now = if found > 0 { output::now() } else { 0 };
    let Some((thread, entered)) = returning(&context) else { return };
    let [cq, room, first] = thread.arguments;
    let drained = note_poll(thread, cq, entered, found, room as u32);
    if found > 0 {
        let device_context = read(cq).unwrap_or(0);
        let end = field(first, found as usize * size_of::<Wc>());
        walk(first, end, |wc| send_completions(wc, end, device_context, drained, now));
    }
}
