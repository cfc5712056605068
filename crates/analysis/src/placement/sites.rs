//! Counts each thread's posts and polls on each queue pair by the node that they were made from.
//!
//! They are judged only at the end, because a queue or a buffer may be located after its first use.

use commprobe_trace::{ConnectionId, Event, EventKind, MarkKind, Tid, Timestamp};
use rustc_hash::FxHashMap;

use super::CpuNodes;

const MAX_SITES: usize = 1 << 18;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Site {
    pub tid: Tid,
    pub qp: ConnectionId,
    pub node: u32,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Calls {
    pub posts: u64,
    pub doorbells: u64,
    /// Of the send queue's CQ, and of the receive queue's.
    pub polls: [u64; 2],
}

/// A queue pair's calls since its thread or that thread's CPU last changed.
#[derive(Clone, Copy, Default)]
struct Run {
    thread: (Tid, u16),
    calls: Calls,
}

#[derive(Default)]
pub struct Sites {
    runs: Vec<Run>,
    earlier: FxHashMap<Site, Calls>,
    /// One poll's completions share their time and thread.
    last_poll: (Timestamp, Tid),
}

impl Run {
    fn site(&self, qp: ConnectionId, nodes: &CpuNodes) -> Option<Site> {
        let (tid, cpu) = self.thread;
        Some(Site { tid, qp, node: nodes.get(cpu).filter(|_| self.calls != Calls::default())? })
    }
}

impl Sites {
    pub fn make_room(&mut self, queue_pairs: usize) {
        self.runs.resize(queue_pairs, Run::default());
    }

    #[inline(always)]
    pub fn count(
        &mut self,
        event: &Event,
        cq_users: &FxHashMap<u32, ConnectionId>,
        nodes: &CpuNodes,
    ) {
        let (qp, is_receive) = match event.kind {
            EventKind::Post(post) => return self.post(post.qp, !post.chained, event, nodes),
            EventKind::Mark(mark) if mark.kind.is_send() => {
                return self.post(mark.end, true, event, nodes);
            }
            EventKind::Mark(mark) => (mark.end, mark.kind == MarkKind::Received),
            EventKind::Completion(done) => (done.qp, done.is_receive()),
            EventKind::BareCompletion { cq, .. } => match cq_users.get(&cq) {
                Some(qp) => (*qp, false),
                None => return,
            },
            _ => return,
        };
        let poll = (event.time, event.tid);
        if std::mem::replace(&mut self.last_poll, poll) != poll
            && let Some(calls) = self.calls(qp, event, nodes)
        {
            calls.polls[usize::from(is_receive)] += 1;
        }
    }

    #[inline(always)]
    fn post(&mut self, qp: ConnectionId, rings_doorbell: bool, event: &Event, nodes: &CpuNodes) {
        if let Some(calls) = self.calls(qp, event, nodes) {
            calls.posts += 1;
            calls.doorbells += u64::from(rings_doorbell);
        }
    }

    #[inline(always)]
    fn calls(&mut self, qp: ConnectionId, event: &Event, nodes: &CpuNodes) -> Option<&mut Calls> {
        let thread = (event.tid, event.cpu);
        if self.runs.get(qp.index())?.thread != thread {
            self.begin_run(qp, thread, nodes);
        }
        Some(&mut self.runs[qp.index()].calls)
    }

    #[cold]
    fn begin_run(&mut self, qp: ConnectionId, thread: (Tid, u16), nodes: &CpuNodes) {
        let run = std::mem::replace(&mut self.runs[qp.index()], Run { thread, ..Run::default() });
        if let Some(site) = run.site(qp, nodes)
            && (self.earlier.len() < MAX_SITES || self.earlier.contains_key(&site))
        {
            let sum = self.earlier.entry(site).or_default();
            sum.posts += run.calls.posts;
            sum.doorbells += run.calls.doorbells;
            sum.polls = [0, 1].map(|queue| sum.polls[queue] + run.calls.polls[queue]);
        }
    }

    /// A site may come twice.
    pub fn iter(&self, nodes: &CpuNodes) -> impl Iterator<Item = (Site, Calls)> {
        let open = ConnectionId::first(self.runs.len())
            .zip(&self.runs)
            .filter_map(|(qp, run)| Some((run.site(qp, nodes)?, run.calls)));
        self.earlier.iter().map(|(site, calls)| (*site, *calls)).chain(open)
    }
}
