//! Packs events into two columns of variable-length integers.
//!
//! The shapes repeat and compress to almost nothing, as long as the noisy timings stay out of them.

use super::{
    Backend, CallBegin, Collective, Completion, ConnectionId, Event, EventKind, Leave, Mark,
    MarkKind, Member, Message, Operation, Post, ProxyOp, Stage, Summed, SummedTransfers, Tcp,
    TcpStage,
};
use crate::{Pid, Tid, Timestamp};

/// Later times are damage. The limit keeps sums of a few times from overflowing.
pub const TIME_LIMIT: Timestamp = Timestamp(1 << 60);

/// Set in a tag when the thread or CPU differs from the last event's.
const NEW_THREAD: u64 = 1;

mod tag {
    pub const POST: u64 = 0;
    pub const POST_RECV: u64 = 1;
    pub const COMPLETION: u64 = 2;
    pub const BARE_COMPLETION: u64 = 3;
    pub const EMPTY_POLLS: u64 = 4;
    pub const READY: u64 = 5;
    pub const FLUSH: u64 = 6;
    pub const HANDOFF: u64 = 7;
    pub const HICCUP: u64 = 8;
    pub const SWITCH: u64 = 9;
    pub const WAKE: u64 = 10;
    pub const MIGRATE: u64 = 11;
    pub const IRQ: u64 = 12;
    pub const SPAWN: u64 = 13;
    pub const EXIT: u64 = 14;
    pub const FOUND: u64 = 15;
    pub const SCHED_GAP: u64 = 16;
    pub const CALL_GAP: u64 = 17;
    pub const WINDOW: u64 = 18;
    pub const COLLECTIVE: u64 = 19;
    pub const PROXY_OP: u64 = 20;
    pub const STEP_STATE: u64 = 21;
    pub const LABEL: u64 = 22;
    // Version 2.
    pub const ALLOWED: u64 = 23;
    pub const NUMA_SCAN: u64 = 24;
    pub const NUMA_MOVE: u64 = 25;
    pub const REGISTRATION: u64 = 26;
    pub const SUM: u64 = 27;
    // Version 3. The first three are 19 to 21 with further fields.
    pub const MEMBERS_COLLECTIVE: u64 = 28;
    pub const DIRECTED_PROXY_OP: u64 = 29;
    pub const SIZED_STEP_STATE: u64 = 30;
    pub const MESSAGE: u64 = 31;
    pub const SETUP: u64 = 32;
    // Version 4.
    pub const MARK: u64 = 33;
    pub const CALL_BEGIN: u64 = 34;
    pub const CALL_END: u64 = 35;
    pub const CALLS_WATCHED: u64 = 36;
    pub const COLLECTIVE_SIZE: u64 = 37;
    pub const KERNEL: u64 = 38;
    pub const TCP: u64 = 39;
    pub const TCP_WATCHED: u64 = 40;
    // Version 5.
    pub const SUMMING: u64 = 41;
    pub const SUMMED_TRANSFERS: u64 = 42;
}

/// What both directions remember inside one block.
struct Context {
    time: Timestamp,
    thread: (Tid, u16),
    /// Ids often count up, so each is stored as a difference from the last one like it.
    counts: [u64; 256],
}

impl Default for Context {
    fn default() -> Self {
        Self { time: Timestamp::NEVER, thread: (Tid::IDLE, 0), counts: [0; 256] }
    }
}

impl Context {
    #[inline(always)]
    fn last_count(&mut self, qp: u32, tag: u64) -> &mut u64 {
        &mut self.counts[(qp as usize * 4 + tag as usize) % 256]
    }
}

#[inline(always)]
fn zigzag(new: u64, old: u64) -> u64 {
    let difference = new.wrapping_sub(old) as i64;
    (difference << 1 ^ difference >> 63) as u64
}

#[inline(always)]
fn unzigzag(code: u64, old: u64) -> u64 {
    old.wrapping_add(code >> 1 ^ (code & 1).wrapping_neg())
}

/// 0 stands for none.
#[inline(always)]
fn optional(value: Option<u32>) -> u64 {
    value.map_or(0, |value| u64::from(value) + 1)
}

#[inline(always)]
fn put(column: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        column.push(value as u8 | 0x80);
        value >>= 7;
    }
    column.push(value as u8);
}

#[derive(Default)]
pub struct Encoder {
    pub shapes: Vec<u8>,
    pub timings: Vec<u8>,
    context: Context,
}

impl Encoder {
    pub fn clear(&mut self) {
        self.shapes.clear();
        self.timings.clear();
        self.context = Context::default();
    }

    #[inline(always)]
    fn begin<const N: usize>(&mut self, tag: u64, event: &Event, fields: [u64; N]) {
        let thread = (event.tid, event.cpu);
        let changed = thread != self.context.thread;
        put(&mut self.shapes, tag << 1 | if changed { NEW_THREAD } else { 0 });
        if changed {
            put(&mut self.shapes, event.tid.0.into());
            put(&mut self.shapes, event.cpu.wrapping_add(1).into());
        }
        put(&mut self.timings, zigzag(event.time.0, self.context.time.0));
        (self.context.time, self.context.thread) = (event.time, thread);
        for field in fields {
            put(&mut self.shapes, field);
        }
    }

    #[inline(always)]
    fn earlier(&mut self, time: Timestamp) {
        let code = time.known().map_or(0, |time| self.context.time.since(time) + 1);
        put(&mut self.timings, code);
    }

    #[inline(always)]
    fn counter(&mut self, qp: u32, tag: u64, value: u64) {
        let last = std::mem::replace(self.context.last_count(qp, tag), value);
        put(&mut self.shapes, zigzag(value, last));
    }

    #[inline]
    pub fn push(&mut self, event: &Event) {
        match event.kind {
            EventKind::Post(post) => {
                let mode = u64::from(post.opcode) << 2
                    | u64::from(post.chained) << 1
                    | u64::from(post.signalled);
                let fields = [post.qp.0.into(), mode, post.bytes.into(), post.immediate.into()];
                self.begin(tag::POST, event, fields);
                self.counter(post.qp.0, tag::POST, post.wr_id);
                self.earlier(post.since);
            }
            EventKind::PostRecv { qp, wr_id, buffers } => {
                self.begin(tag::POST_RECV, event, [qp.0.into(), buffers.into()]);
                self.counter(qp.0, tag::POST_RECV, wr_id);
            }
            EventKind::Completion(done) => {
                let mode = u64::from(done.status) << 8 | u64::from(done.opcode);
                let fields = [done.qp.0.into(), mode, done.bytes.into(), done.immediate.into()];
                self.begin(tag::COMPLETION, event, fields);
                self.counter(done.qp.0, tag::COMPLETION, done.wr_id);
                self.earlier(done.drained);
            }
            EventKind::BareCompletion { cq, drained, wr_id, status } => {
                self.begin(tag::BARE_COMPLETION, event, [cq.into(), status.into()]);
                self.counter(cq, tag::BARE_COMPLETION, wr_id);
                self.earlier(drained);
            }
            EventKind::EmptyPolls { count } => self.begin(tag::EMPTY_POLLS, event, [count]),
            EventKind::Ready { qp, since } => self.lasting(tag::READY, event, [qp.0.into()], since),
            EventKind::Flush { qp, since } => self.lasting(tag::FLUSH, event, [qp.0.into()], since),
            EventKind::Handoff { qp } => self.begin(tag::HANDOFF, event, [qp.0.into()]),
            EventKind::Hiccup { since } => self.lasting(tag::HICCUP, event, [], since),
            EventKind::Setup { since } => self.lasting(tag::SETUP, event, [], since),
            EventKind::Switch { next, leave } => {
                self.begin(tag::SWITCH, event, [next.0.into(), leave as u64]);
            }
            EventKind::Wake { throttled } => self.begin(tag::WAKE, event, [throttled.into()]),
            EventKind::Migrate { to } => self.begin(tag::MIGRATE, event, [to.into()]),
            EventKind::Irq { irq, since } => self.lasting(tag::IRQ, event, [irq.into()], since),
            EventKind::Spawn => self.begin(tag::SPAWN, event, []),
            EventKind::Exit => self.begin(tag::EXIT, event, []),
            EventKind::Found { runnable } => self.begin(tag::FOUND, event, [runnable.into()]),
            EventKind::SchedGap { until } => self.begin(tag::SCHED_GAP, event, [until.0]),
            EventKind::CallGap { pid, until } => {
                self.begin(tag::CALL_GAP, event, [pid.0.into(), until.0])
            }
            EventKind::Summing { pid, until } => {
                self.begin(tag::SUMMING, event, [pid.0.into(), until.0])
            }
            EventKind::SummedTransfers(SummedTransfers { qp, sent, sent_bytes, received }) => {
                self.begin(tag::SUMMED_TRANSFERS, event, [qp.0.into(), sent, sent_bytes, received])
            }
            EventKind::Window { open } => self.begin(tag::WINDOW, event, [open.into()]),
            EventKind::Collective(Collective { id, kind, sequence, member }) => {
                let tag = member.map_or(tag::COLLECTIVE, |_| tag::MEMBERS_COLLECTIVE);
                self.begin(tag, event, [kind.into()]);
                self.counter(0, tag::COLLECTIVE, id);
                self.counter(kind, tag::PROXY_OP, sequence.into());
                if let Some(member) = member {
                    let flags = u64::from(member.numbers_as_job)
                        | u64::from(member.shares_process) << 1
                        | u64::from(member.spans_hosts) << 2;
                    for field in [member.rank.into(), optional(member.job_rank), flags] {
                        put(&mut self.shapes, field);
                    }
                }
            }
            EventKind::CallBegin(CallBegin { backend, operation, bytes, ranks, only_starts }) => {
                let bytes = bytes.map_or(0, |bytes| bytes.wrapping_add(1));
                let fields =
                    [backend as u64, operation as u64, bytes, optional(ranks), only_starts.into()];
                self.begin(tag::CALL_BEGIN, event, fields);
            }
            EventKind::CallEnd => self.begin(tag::CALL_END, event, []),
            EventKind::CallsWatched { on } => self.begin(tag::CALLS_WATCHED, event, [on.into()]),
            EventKind::CollectiveSize { bytes, ranks } => {
                let bytes = bytes.map_or(0, |bytes| bytes.wrapping_add(1));
                self.begin(tag::COLLECTIVE_SIZE, event, [bytes, optional(ranks)]);
            }
            EventKind::Kernel { collective, gpu_ns, has_ended } => {
                self.begin(tag::KERNEL, event, [has_ended.into()]);
                self.counter(0, tag::COLLECTIVE, collective);
                self.counter(0, tag::KERNEL, gpu_ns);
            }
            EventKind::ProxyOp(op) => {
                let fields = [op.channel.into(), op.rank.into(), op.peer.into()];
                self.begin(tag::DIRECTED_PROXY_OP, event, fields);
                self.counter(0, tag::COLLECTIVE, op.collective);
                self.counter(0, tag::STEP_STATE, op.op.into());
                self.counter(0, tag::DIRECTED_PROXY_OP, op.communicator);
                put(&mut self.shapes, op.is_send.into());
            }
            EventKind::StepState { op, step, state, bytes } => {
                let tag = bytes.map_or(tag::STEP_STATE, |_| tag::SIZED_STEP_STATE);
                self.begin(tag, event, [step.into(), state.into()]);
                self.counter(0, tag::STEP_STATE, op.into());
                bytes.into_iter().for_each(|bytes| put(&mut self.shapes, bytes.into()));
            }
            EventKind::Message(Message { end, stage, op, step, bytes, since }) => {
                let fields = [end.0.into(), stage as u64, step.into(), optional(bytes)];
                self.lasting(tag::MESSAGE, event, fields, since);
                self.counter(0, tag::STEP_STATE, op.into());
            }
            EventKind::Mark(Mark { end, kind, number, bytes, since }) => {
                self.lasting(tag::MARK, event, [end.0.into(), kind as u64, bytes.into()], since);
                self.counter(end.0, kind as u64, number);
            }
            EventKind::Tcp(Tcp { end, stage, sequence, bytes, since }) => {
                self.lasting(tag::TCP, event, [end.0.into(), stage as u64, bytes.into()], since);
                self.counter(end.0, tag::TCP, sequence.into());
            }
            EventKind::TcpWatched { on } => self.begin(tag::TCP_WATCHED, event, [on.into()]),
            EventKind::Label { qp, op, step } => {
                self.begin(tag::LABEL, event, [qp.0.into(), step.into()]);
                self.counter(0, tag::STEP_STATE, op.into());
            }
            EventKind::Allowed { cpu_set, exact } => {
                self.begin(tag::ALLOWED, event, [cpu_set.into(), exact.into()]);
            }
            EventKind::NumaScan { since } => self.lasting(tag::NUMA_SCAN, event, [], since),
            EventKind::NumaMove { to } => self.begin(tag::NUMA_MOVE, event, [to.into()]),
            EventKind::Registration { since, bytes, failed } => {
                self.lasting(tag::REGISTRATION, event, [bytes, failed.into()], since);
            }
            EventKind::Sum { kind, count, amount, ns } => {
                self.begin(tag::SUM, event, [kind as u64, count, amount, ns]);
            }
        }
    }

    #[inline(always)]
    fn lasting<const N: usize>(
        &mut self,
        tag: u64,
        event: &Event,
        fields: [u64; N],
        since: Timestamp,
    ) {
        self.begin(tag, event, fields);
        self.earlier(since);
    }
}

#[inline(always)]
fn take(column: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let (&byte, rest) = column.split_first()?;
        *column = rest;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

struct Decoder<'a> {
    shapes: &'a [u8],
    timings: &'a [u8],
    context: Context,
}

/// Appends a block's events to `events`, or gives `None` if they are malformed or over `limit`.
pub fn decode(shapes: &[u8], timings: &[u8], limit: usize, events: &mut Vec<Event>) -> Option<()> {
    let mut decoder = Decoder { shapes, timings, context: Context::default() };
    while !decoder.shapes.is_empty() && events.len() < limit {
        events.push(decoder.event()?);
    }
    (decoder.shapes.is_empty() && decoder.timings.is_empty()).then_some(())
}

impl Decoder<'_> {
    #[inline(always)]
    fn field<T: TryFrom<u64>>(&mut self) -> Option<T> {
        take(&mut self.shapes)?.try_into().ok()
    }

    #[inline(always)]
    fn connection(&mut self) -> Option<ConnectionId> {
        self.field().map(ConnectionId)
    }

    fn flag(&mut self) -> Option<bool> {
        Some(self.field::<u8>()? != 0)
    }

    fn optional(&mut self) -> Option<Option<u32>> {
        self.field::<u64>()?.checked_sub(1).map(u32::try_from).transpose().ok()
    }

    fn member(&mut self) -> Option<Member> {
        let (rank, job_rank, flags): (_, _, u8) = (self.field()?, self.optional()?, self.field()?);
        let [numbers_as_job, shares_process, spans_hosts] = [1, 2, 4].map(|bit| flags & bit != 0);
        Some(Member { rank, job_rank, numbers_as_job, shares_process, spans_hosts })
    }

    fn later(&mut self) -> Option<Timestamp> {
        self.field().map(Timestamp).filter(|time| *time < TIME_LIMIT)
    }

    #[inline(always)]
    fn earlier(&mut self) -> Option<Timestamp> {
        match take(&mut self.timings)? {
            0 => Some(Timestamp::NEVER),
            code => self.context.time.0.checked_sub(code - 1).map(Timestamp),
        }
    }

    #[inline(always)]
    fn counter(&mut self, qp: u32, tag: u64) -> Option<u64> {
        let code = self.field()?;
        let last = self.context.last_count(qp, tag);
        *last = unzigzag(code, *last);
        Some(*last)
    }

    #[inline(always)]
    fn event(&mut self) -> Option<Event> {
        let head: u64 = self.field()?;
        if head & NEW_THREAD != 0 {
            self.context.thread = (Tid(self.field()?), self.field::<u16>()?.wrapping_sub(1));
        }
        self.context.time = Timestamp(unzigzag(take(&mut self.timings)?, self.context.time.0));
        let Context { time, thread: (tid, cpu), .. } = self.context;
        let kind = self.kind(head >> 1)?;
        (time < TIME_LIMIT).then_some(Event { time, tid, cpu, kind })
    }

    #[inline(always)]
    fn kind(&mut self, tag: u64) -> Option<EventKind> {
        Some(match tag {
            tag::POST => {
                let (qp, mode): (_, u16) = (self.connection()?, self.field()?);
                EventKind::Post(Post {
                    qp,
                    opcode: (mode >> 2) as u8,
                    chained: mode & 2 != 0,
                    signalled: mode & 1 != 0,
                    bytes: self.field()?,
                    immediate: self.field()?,
                    wr_id: self.counter(qp.0, tag)?,
                    since: self.earlier()?,
                })
            }
            tag::POST_RECV => {
                let qp = self.connection()?;
                EventKind::PostRecv { qp, buffers: self.field()?, wr_id: self.counter(qp.0, tag)? }
            }
            tag::COMPLETION => {
                let (qp, mode): (_, u16) = (self.connection()?, self.field()?);
                EventKind::Completion(Completion {
                    qp,
                    status: (mode >> 8) as u8,
                    opcode: mode as u8,
                    bytes: self.field()?,
                    immediate: self.field()?,
                    wr_id: self.counter(qp.0, tag)?,
                    drained: self.earlier()?,
                })
            }
            tag::BARE_COMPLETION => {
                let (cq, status) = (self.field()?, self.field()?);
                let wr_id = self.counter(cq, tag)?;
                EventKind::BareCompletion { cq, status, wr_id, drained: self.earlier()? }
            }
            tag::EMPTY_POLLS => EventKind::EmptyPolls { count: self.field()? },
            tag::READY => EventKind::Ready { qp: self.connection()?, since: self.earlier()? },
            tag::FLUSH => EventKind::Flush { qp: self.connection()?, since: self.earlier()? },
            tag::HANDOFF => EventKind::Handoff { qp: self.connection()? },
            tag::HICCUP => EventKind::Hiccup { since: self.earlier()? },
            tag::SETUP => EventKind::Setup { since: self.earlier()? },
            tag::SWITCH => EventKind::Switch {
                next: Tid(self.field()?),
                leave: *Leave::ALL.get(self.field::<usize>()?)?,
            },
            tag::WAKE => EventKind::Wake { throttled: self.flag()? },
            tag::MIGRATE => EventKind::Migrate { to: self.field()? },
            tag::IRQ => EventKind::Irq { irq: self.field()?, since: self.earlier()? },
            tag::SPAWN => EventKind::Spawn,
            tag::EXIT => EventKind::Exit,
            tag::FOUND => EventKind::Found { runnable: self.flag()? },
            tag::SCHED_GAP => EventKind::SchedGap { until: self.later()? },
            tag::CALL_GAP => EventKind::CallGap { pid: Pid(self.field()?), until: self.later()? },
            tag::WINDOW => EventKind::Window { open: self.flag()? },
            tag::COLLECTIVE | tag::MEMBERS_COLLECTIVE => {
                let (kind, id) = (self.field()?, self.counter(0, tag::COLLECTIVE)?);
                let sequence = self.counter(kind, tag::PROXY_OP)? as u32;
                let member = if tag == tag::COLLECTIVE { None } else { Some(self.member()?) };
                EventKind::Collective(Collective { id, kind, sequence, member })
            }
            tag::PROXY_OP | tag::DIRECTED_PROXY_OP => EventKind::ProxyOp(ProxyOp {
                channel: self.field()?,
                rank: self.field()?,
                peer: self.field()?,
                collective: self.counter(0, tag::COLLECTIVE)?,
                op: self.counter(0, tag::STEP_STATE)? as u32,
                communicator: if tag == tag::PROXY_OP { 0 } else { self.counter(0, tag)? },
                is_send: tag != tag::PROXY_OP && self.flag()?,
            }),
            tag::STEP_STATE | tag::SIZED_STEP_STATE => EventKind::StepState {
                step: self.field()?,
                state: self.field()?,
                op: self.counter(0, tag::STEP_STATE)? as u32,
                bytes: if tag == tag::STEP_STATE { None } else { Some(self.field()?) },
            },
            tag::MESSAGE => EventKind::Message(Message {
                end: self.connection()?,
                stage: *Stage::ALL.get(self.field::<usize>()?)?,
                step: self.field()?,
                bytes: self.optional()?,
                since: self.earlier()?,
                op: self.counter(0, tag::STEP_STATE)? as u32,
            }),
            tag::MARK => {
                let (end, kind) = (self.connection()?, *MarkKind::ALL.get(self.field::<usize>()?)?);
                let (bytes, since) = (self.field()?, self.earlier()?);
                EventKind::Mark(Mark {
                    end,
                    kind,
                    number: self.counter(end.0, kind as u64)?,
                    bytes,
                    since,
                })
            }
            tag::CALL_BEGIN => EventKind::CallBegin(CallBegin {
                backend: Backend::from_code(self.field()?)?,
                operation: Operation::from_code(self.field()?)?,
                bytes: self.field::<u64>()?.checked_sub(1),
                ranks: self.optional()?,
                only_starts: self.flag()?,
            }),
            tag::TCP => {
                let (end, stage) =
                    (self.connection()?, *TcpStage::ALL.get(self.field::<usize>()?)?);
                let (bytes, since) = (self.field()?, self.earlier()?);
                EventKind::Tcp(Tcp {
                    end,
                    stage,
                    sequence: self.counter(end.0, tag)? as u32,
                    bytes,
                    since,
                })
            }
            tag::SUMMING => EventKind::Summing { pid: Pid(self.field()?), until: self.later()? },
            tag::SUMMED_TRANSFERS => EventKind::SummedTransfers(SummedTransfers {
                qp: self.connection()?,
                sent: self.field()?,
                sent_bytes: self.field()?,
                received: self.field()?,
            }),
            tag::TCP_WATCHED => EventKind::TcpWatched { on: self.flag()? },
            tag::CALL_END => EventKind::CallEnd,
            tag::CALLS_WATCHED => EventKind::CallsWatched { on: self.flag()? },
            tag::COLLECTIVE_SIZE => EventKind::CollectiveSize {
                bytes: self.field::<u64>()?.checked_sub(1),
                ranks: self.optional()?,
            },
            tag::KERNEL => EventKind::Kernel {
                has_ended: self.flag()?,
                collective: self.counter(0, tag::COLLECTIVE)?,
                gpu_ns: self.counter(0, tag)?,
            },
            tag::LABEL => {
                let (qp, step) = (self.connection()?, self.field()?);
                EventKind::Label { qp, step, op: self.counter(0, tag::STEP_STATE)? as u32 }
            }
            tag::ALLOWED => EventKind::Allowed { cpu_set: self.field()?, exact: self.flag()? },
            tag::NUMA_SCAN => EventKind::NumaScan { since: self.earlier()? },
            tag::NUMA_MOVE => EventKind::NumaMove { to: self.field()? },
            tag::REGISTRATION => EventKind::Registration {
                bytes: self.field()?,
                failed: self.flag()?,
                since: self.earlier()?,
            },
            tag::SUM => EventKind::Sum {
                kind: *Summed::ALL.get(self.field::<usize>()?)?,
                count: self.field()?,
                amount: self.field()?,
                ns: self.field()?,
            },
            _ => return None,
        })
    }
}
