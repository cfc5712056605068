//! Turns a job's records into the trace's events, whichever probe wrote them.

mod fabric;
mod nccl;
mod progress;

use commprobe_abi::call::{Call, flag, kind};
use commprobe_abi::collective::{NO_SIZE, ONLY_STARTS};
use commprobe_trace::{
    Backend, CallBegin, Completion, ConnectionId, Event, EventKind, Operation, Post, Probe,
    Released, Tid, Timestamp,
};
use rustc_hash::FxHashMap;

use self::fabric::Fabric;
use self::nccl::Nccl;
use self::progress::Progress;
use super::catalogue::Catalogue;
use super::recorder::{Recorder, Stream};

const MAX_STAGED: usize = 1 << 16;

/// Who made a call, and how it was seen.
#[derive(Clone, Copy)]
pub struct Caller {
    pub pid: u32,
    pub tid: u32,
    pub probe: Probe,
    /// The process has been recorded since it started.
    pub from_start: bool,
}

/// Where the sources put what they read.
pub struct Sink {
    pub recorder: Recorder,
    pub catalogue: Catalogue,
    /// Requests of the `ibv_wr_*` API that have not been posted yet.
    staged: FxHashMap<ConnectionId, Vec<Call>>,
    staged_count: usize,
    pub(super) nccl: Nccl,
    pub(super) fabric: Fabric,
    /// By pid, how many ranks its launcher has started.
    pub job_sizes: FxHashMap<u32, u32>,
    pub(super) progress: Progress,
}

#[inline(always)]
fn post(qp: ConnectionId, request: &Call, since: u64, chained: bool) -> EventKind {
    let Call { id: wr_id, bytes, immediate, opcode, flags, .. } = *request;
    let signalled = flags & flag::SIGNALLED != 0;
    EventKind::Post(Post {
        qp,
        since: Timestamp(since),
        wr_id,
        bytes,
        immediate,
        opcode,
        signalled,
        chained,
    })
}

impl Sink {
    pub fn new(recorder: Recorder) -> Self {
        Self {
            recorder,
            catalogue: Catalogue::default(),
            staged: FxHashMap::default(),
            staged_count: 0,
            nccl: Nccl::default(),
            fabric: Fabric::default(),
            job_sizes: FxHashMap::default(),
            progress: Progress::default(),
        }
    }

    /// Forgets the processes and tasks that had already ended at the last call.
    pub fn release(
        &mut self,
        has_rings: impl Fn(u32) -> bool,
        destroyed: Vec<(u32, ConnectionId)>,
    ) -> Released {
        let (mut released, queue_pairs) = self.catalogue.release(has_rings, destroyed);
        for staged in queue_pairs.iter().filter_map(|id| self.staged.remove(id)) {
            self.staged_count -= staged.len();
        }
        self.nccl.release(&mut released);
        self.fabric.release(&released);
        released
    }

    /// Takes a record whose times are already on the trace's clock.
    #[inline(always)]
    pub fn call(&mut self, caller: Caller, call: &Call) {
        if self.translate(caller, call).is_none() {
            self.recorder.count_lost(Stream::Calls(caller.probe), 1);
        }
    }

    #[inline(always)]
    pub(super) fn emit(&mut self, caller: Caller, call: &Call, kind: EventKind) {
        let event = Event { time: Timestamp(call.time), tid: Tid(caller.tid), cpu: call.cpu, kind };
        self.recorder.event(Stream::Calls(caller.probe), event);
    }

    #[inline(always)]
    fn translate(&mut self, caller: Caller, call: &Call) -> Option<()> {
        let Call { since, id: wr_id, bytes, immediate, opcode, flags, .. } = *call;
        if matches!(call.kind, kind::CALL_BEGIN | kind::CALL_END | kind::COLLECTIVE) {
            self.progress.count(caller.pid);
        }
        let mut qp = || {
            self.catalogue.queue_pair(&mut self.recorder, (caller.pid, caller.probe), call.queue)
        };
        let kind = match call.kind {
            kind::POST => post(qp()?, call, since, flags & flag::CHAINED != 0),
            kind::POST_RECV => EventKind::PostRecv { qp: qp()?, wr_id, buffers: bytes },
            kind::COMPLETION => {
                let (drained, status) = (since, flags);
                EventKind::Completion(Completion {
                    qp: qp()?,
                    drained: Timestamp(drained),
                    wr_id,
                    bytes,
                    immediate,
                    opcode,
                    status,
                })
            }
            kind::BARE_COMPLETION => {
                // No queue pair of this CQ has posted yet, so the request was not traced either.
                let Some(cq) = self.catalogue.cq_number(caller.pid, call.queue) else {
                    return Some(());
                };
                EventKind::BareCompletion { cq, drained: Timestamp(since), wr_id, status: flags }
            }
            kind::EMPTY_POLLS => EventKind::EmptyPolls { count: call.id },
            kind::READY
            | kind::SENT
            | kind::ACKNOWLEDGED
            | kind::RECEIVED
            | kind::FLUSH
            | kind::HANDOFF => EventKind::of_mark(qp()?, call)?,
            kind::CALL_BEGIN => EventKind::CallBegin(CallBegin {
                backend: Backend::from_code(flags & !ONLY_STARTS)?,
                only_starts: flags & ONLY_STARTS != 0,
                operation: Operation::from_code(opcode)?,
                bytes: Some(call.id).filter(|bytes| *bytes != NO_SIZE),
                ranks: Some(immediate)
                    .filter(|ranks| *ranks > 0)
                    .or_else(|| self.job_sizes.get(&caller.pid).copied()),
            }),
            kind::CALL_END => EventKind::CallEnd,
            kind::COLLECTIVE_SIZE => EventKind::CollectiveSize {
                bytes: Some(call.queue).filter(|bytes| (1..NO_SIZE).contains(bytes)),
                ranks: Some(immediate).filter(|ranks| *ranks > 0),
            },
            kind::KERNEL => EventKind::Kernel {
                collective: call.id,
                gpu_ns: call.queue,
                has_ended: opcode == 1,
            },
            kind::FABRIC_POST => self.fabric_post(caller, call)?,
            kind::FABRIC_COMPLETION => return self.fabric_completion(caller, call).or(Some(())),
            kind::HICCUP => EventKind::Hiccup { since: Timestamp(since) },
            kind::SETUP => EventKind::Setup { since: Timestamp(since) },
            kind::GAP => {
                self.recorder.gap(
                    Stream::Calls(caller.probe),
                    caller.pid,
                    since.min(call.time),
                    call.time,
                );
                return Some(());
            }
            kind::STAGE | kind::STAGE_BYTES | kind::COMMIT | kind::ABORT => {
                let qp = qp()?;
                return self.stage(caller, qp, call);
            }
            kind::LABEL => {
                let qp = qp()?;
                self.label(caller, qp, call);
                return Some(());
            }
            kind::COLLECTIVE | kind::PROXY_OP | kind::PROXY_OP_END | kind::STEP_STATE => {
                return self.profiler_event(caller, call);
            }
            _ => return None,
        };
        self.emit(caller, call, kind);
        Some(())
    }

    fn stage(&mut self, caller: Caller, qp: ConnectionId, call: &Call) -> Option<()> {
        let staged = self.staged.entry(qp).or_default();
        match call.kind {
            kind::STAGE if self.staged_count == MAX_STAGED => return None,
            kind::STAGE => {
                staged.push(*call);
                self.staged_count += 1;
            }
            kind::STAGE_BYTES => {
                staged.last_mut().into_iter().for_each(|last| last.bytes = call.bytes)
            }
            _ => {
                let mut requests = std::mem::take(staged);
                self.staged_count -= requests.len();
                for (index, request) in
                    requests.iter().enumerate().filter(|_| call.kind == kind::COMMIT)
                {
                    self.emit(
                        caller,
                        call,
                        post(qp, request, call.since, index + 1 < requests.len()),
                    );
                }
                requests.clear();
                self.staged.insert(qp, requests);
            }
        }
        Some(())
    }
}
