//! A step on TCP: the send call, the way to the receiver's socket, and the time until it is read.

use commprobe_report::{Basis, Cause, Phase, add};
use commprobe_trace::Timestamp;

use super::{Entries, Ledger, slot};
use crate::flight::Baseline;
use crate::pairing::{Span, Transfer};

/// A thread outside any call that runs for longer than this before it reads was not waiting to.
const PROMPT_NS: u64 = 200_000;
/// Copying this much takes about 2 µs.
const TCP_SMALL_BYTES: u64 = 16 << 10;

impl Ledger {
    pub(super) fn book_tcp(&mut self, entries: &mut Entries, transfer: &Transfer) -> Option<()> {
        let (call, hop) = (transfer.posted?.call, entries.step.hop);
        let [usual_send, usual_read] = slot(&mut self.usual_tcp, hop);
        let end = transfer.seen.map_or(call.end, |seen| seen.drained.min(call.end));
        let has_doorbell = entries.book_copy(Phase::Doorbell, Span { end, ..call }, usual_send);
        entries.step.complete = has_doorbell && transfer.basis == Basis::SenderAck;
        let seen = transfer.seen?;

        let (sent, arrived) = (entries.step.end, seen.drained.max(entries.step.end));
        // Large ones may wait for the window, which is no latency of the hop's.
        if entries.step.bytes <= Some(TCP_SMALL_BYTES) {
            entries.step.phases[Phase::Flight as usize] = Some(arrived.since(sent));
            entries
                .step
                .causes
                .iter_mut()
                .for_each(|it| it[Cause::Running as usize] += arrived.since(sent));
        } else {
            add(&mut entries.step.size_ns, arrived.since(sent));
        }
        let reader = entries.threads.get(seen.tid);
        let woken = reader.as_ref().map(|it| it.last_woken).filter(|time| *time <= seen.time);
        let asked = seen.expected.max(woken.unwrap_or_default()).max(arrived);
        let start = std::mem::replace(slot(&mut self.last_messages, hop), seen.time).max(asked);
        let stalled = reader.map_or(0, |reader| reader.stalled_between(start, seen.time));
        let ran = seen.time.since(start).saturating_sub(stalled);
        (entries.step.waited_ns, entries.step.queued_ns) =
            (asked.since(arrived), start.since(asked));
        entries.step.end = arrived;
        (seen.expected != Timestamp::NEVER || ran <= PROMPT_NS).then_some(())?;
        let read = Span { tid: seen.tid, start, end: seen.time };
        entries.step.complete = entries.book_copy(Phase::Poll, read, usual_read) && has_doorbell;
        Some(())
    }
}

impl Entries<'_> {
    /// A thread copies the data, so of a large step only its stalls and a small one's time are α.
    fn book_copy(&mut self, phase: Phase, span: Span, usual: &mut Baseline) -> bool {
        if self.step.bytes <= Some(TCP_SMALL_BYTES) {
            self.book(phase, span);
            usual.learn([self.step.phases[phase as usize].unwrap_or(0); 2]);
            return true;
        }
        let (start, end) = self.advance(span.start, span.end, |it| &mut it.bytes_ns);
        add(&mut self.step.size_ns, end.since(start));
        let Some(usual) = usual.get() else { return false };
        // The kernel moves the data in interrupts too, and a sender sleeps while its socket is full.
        let mut stalled = 0;
        if let Some((causes, thread)) = self.step.causes.as_mut().zip(self.threads.get(span.tid)) {
            thread.timeline.overlaps(start, end, |stretch| {
                if !matches!(stretch.cause, Cause::Irq | Cause::Wakeup) {
                    stalled += stretch.end.since(stretch.start);
                    causes[stretch.cause as usize] += stretch.end.since(stretch.start);
                }
            });
        }
        let running = usual.min(end.since(start) - stalled);
        self.step.causes.iter_mut().for_each(|causes| causes[Cause::Running as usize] += running);
        self.step.phases[phase as usize] = Some(running + stalled);
        self.step.size_ns -= running + stalled;
        self.step.estimated = true;
        true
    }
}
