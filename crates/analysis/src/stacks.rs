//! Keeps the samples of stacks, in bounded memory, and when each process last made progress.

use std::collections::BTreeMap;
use std::hash::Hash;
use std::sync::Arc;

use commprobe_report::{Sample, Sampled, Stack, StackSamples};
use commprobe_trace::{Frame, Note, Pid, Stacks, Timestamp};
use rustc_hash::FxHashSet;

const MAX_BYTES: usize = 16 << 20;
const MAX_PROCESSES: usize = 1024;
const MAX_COMMUNICATORS: usize = 256;
const MAX_DEPTH: usize = 512;
const MAX_PEERS: usize = 2048;

#[derive(Default)]
pub struct Samples {
    pub processes: BTreeMap<Pid, Sampled>,
    pub totals: Option<StackSamples>,
    /// Each process's last count of calls.
    calls: BTreeMap<Pid, Option<u64>>,
    frames: FxHashSet<Arc<Frame>>,
    stacks: FxHashSet<Stack>,
    bytes: usize,
}

fn frame_bytes(frame: &Frame) -> usize {
    2 * size_of::<Frame>() + frame.name().len() + frame.path().len()
}

fn stack_bytes(stack: &[Arc<Frame>]) -> usize {
    size_of::<Frame>() + size_of_val(stack)
}

fn shared<T: Eq + Hash + ?Sized>(
    known: &mut FxHashSet<Arc<T>>,
    new: Arc<T>,
    added: impl FnOnce(&T),
) -> Arc<T> {
    known.get(&new).cloned().unwrap_or_else(|| {
        added(&new);
        known.insert(new.clone());
        new
    })
}

/// Drops every second one of the older half. A hang shows in the latest.
fn thin<T>(all: &mut Vec<T>) {
    let (half, mut places) = (all.len() / 2, 0..);
    all.retain(|_| places.next().is_some_and(|place| place >= half || place % 2 == 1));
}

impl Samples {
    pub fn note(&mut self, note: &Note, start: Timestamp) {
        match note {
            Note::Stacks(batch)
                if self.calls.len() < MAX_PROCESSES || self.calls.contains_key(&batch.pid) =>
            {
                self.follow_counts(batch, batch.time.since(start));
                if self.bytes > MAX_BYTES {
                    self.make_room();
                }
                if self.bytes < 2 * MAX_BYTES {
                    self.add(batch, start);
                }
            }
            Note::Peers(peers) if peers.sockets.len().max(peers.gone.len()) <= MAX_PEERS => {
                self.processes.entry(peers.pid).and_modify(|it| it.peers = peers.clone());
            }
            _ => {}
        }
    }

    fn follow_counts(&mut self, batch: &Stacks, at: u64) {
        let process = self.processes.entry(batch.pid).or_default();
        let communicators =
            Vec::from_iter(batch.communicators.iter().copied().take(MAX_COMMUNICATORS));
        // Probes that have just been put in place, and have seen nothing, show no progress.
        if let Some(calls) = self.calls.insert(batch.pid, batch.calls)
            && (calls.unwrap_or(0) != batch.calls.unwrap_or(0)
                || process.communicators != communicators)
        {
            process.progress_at = Some(at);
        }
        process.counted_since = batch.calls.map(|_| process.counted_since.unwrap_or(at));
        process.communicators = communicators;
    }

    fn add(&mut self, batch: &Stacks, start: Timestamp) {
        let Self { frames, stacks, bytes, .. } = self;
        let own = batch
            .frames
            .iter()
            .map(|it| shared(frames, it.clone().into(), |it| *bytes += frame_bytes(it)));
        let own = Vec::from_iter(own);
        let own = batch.stacks.iter().map(|places| {
            let each =
                places.iter().take(MAX_DEPTH).map(|place| own.get(usize::from(*place)).cloned());
            Some(shared(stacks, each.collect::<Option<_>>()?, |it| *bytes += stack_bytes(it)))
        });
        let (own, process) = (Vec::from_iter(own), self.processes.entry(batch.pid).or_default());
        for &commprobe_trace::Sample { time, tid, stack, activity, has_run } in &batch.samples {
            let at = time.since(start).max(process.samples.last().map_or(0, |last| last.at));
            let stack = own.get(usize::from(stack)).cloned().flatten();
            process.samples.extend(stack.map(|stack| Sample { at, tid, stack, activity, has_run }));
        }
        process
            .collections
            .extend(batch.collections.iter().map(|span| span.map(|it| it.since(start))));
        *bytes += batch.samples.len() * size_of::<Sample>() + size_of_val(&batch.collections[..]);
        let totals = self.totals.get_or_insert_default();
        totals.taken += batch.samples.len() as u64;
        totals.torn += u64::from(batch.torn);
    }

    fn make_room(&mut self) {
        for process in self.processes.values_mut() {
            thin(&mut process.samples);
            // Half of them would make the others' time wrong.
            process.collections.drain(..process.collections.len() / 4);
        }
        self.stacks.retain(|stack| Arc::strong_count(stack) > 1);
        self.frames.retain(|frame| Arc::strong_count(frame) > 1);
        let own = self
            .processes
            .values()
            .map(|it| size_of_val(&it.samples[..]) + size_of_val(&it.collections[..]));
        let names = self.frames.iter().map(|frame| frame_bytes(frame));
        self.bytes =
            own.chain(names).chain(self.stacks.iter().map(|stack| stack_bytes(stack))).sum();
    }
}

#[cfg(test)]
mod tests {
    use commprobe_trace::{Activity, Tid};

    use super::*;

    #[test]
    fn endless_names_take_bounded_memory_and_the_latest_stay() {
        let mut all = Samples::default();
        for number in 0..40_000u64 {
            let frame = Frame { function: Some(format!("{number:1000}")), ..Frame::default() };
            let sample = |stack| commprobe_trace::Sample {
                time: Timestamp(number),
                tid: Tid(1),
                stack,
                activity: Activity::Running,
                has_run: true,
            };
            let (frames, stacks, samples) =
                (vec![frame], vec![vec![0], vec![7]], [0, 1, 9].map(sample).into());
            all.note(
                &Note::Stacks(Stacks { frames, stacks, samples, ..Stacks::default() }.into()),
                Timestamp(0),
            );
        }
        let kept = &all.processes[&Pid(0)].samples;
        assert!(all.frames.len() * 1000 < MAX_BYTES && kept.len() == all.frames.len());
        assert!(kept.iter().rev().map(|it| it.at).take(1000).eq((39_000..40_000).rev()));
    }
}
