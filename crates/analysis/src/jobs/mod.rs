//! Each job of a recording without an end, analysed as it comes and in bounded memory.
//!
//! A job has two analysers. Its `meter` lives long, so that it pairs and counts every step. Its
//! `period` begins afresh at each look, so that each moment is in exactly one report.

mod meter;
mod period;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::io;

use commprobe_trace::recent::{Earlier, Excerpt, Split, Totals};
use commprobe_trace::{Block, JobId, Note, Pid, Timestamp};

use self::meter::Meter;
pub use self::meter::{BUCKET_EDGES_NS, Distribution, Steps};
use self::period::Period;
pub use self::period::{PeriodReport, Sums};

/// The meters are replaced once they hold this much that has ended, and no less of what has not.
const STALE_NOTES: usize = 2048;
const STALE_QUEUE_PAIRS: usize = 64;

#[derive(Default)]
pub struct Jobs {
    earlier: Earlier,
    meters: Split<Meter>,
    periods: Split<Period>,
    /// The recording's own, as the periods began.
    totals: Totals,
}

impl Jobs {
    pub fn push(&mut self, block: &Block) {
        self.meters.feed(block);
        for note in &block.notes {
            self.earlier.note(note);
            self.periods.note(&self.totals.taken_from(note));
        }
        for event in &block.events {
            self.earlier.event(event);
            self.periods.event(event);
        }
    }

    /// The processes that have a rank, a queue pair or an RDMA device.
    pub fn ranks(&mut self) -> Vec<Pid> {
        self.periods.lanes().flat_map(|(_, period)| period.ranks()).collect()
    }

    /// Gives each job's time and steps since the last look. `closing` says how things stand `now`.
    pub fn look(
        &mut self,
        now: Timestamp,
        closing: &[Note],
    ) -> (Vec<(JobId, PeriodReport)>, BTreeMap<JobId, Steps>) {
        self.earlier.expire(now);
        self.totals = self.earlier.totals();
        let opening = self.earlier.restated(now);
        let mut periods = std::mem::take(&mut self.periods);
        closing.iter().chain([&Note::End { time: now }]).for_each(|note| periods.note(note));
        let looks = periods.into_lanes().map(|(id, period)| (id, period.close())).collect();
        self.periods = Split::opening_with(&opening);

        let mut ended = self.meters.take_ended();
        if self.meters_are_stale() {
            let fresh = Split::opening_with(&opening);
            ended.extend(std::mem::replace(&mut self.meters, fresh).into_lanes());
        }
        let mut all = BTreeMap::<_, Steps>::new();
        let ended = ended.into_iter().map(|(id, meter)| (id, meter.close()));
        for (id, steps) in ended.chain(self.meters.lanes().map(|(id, it)| (id.clone(), it.take())))
        {
            if steps.count > 0 {
                all.entry(id).or_default().add(&steps);
            }
        }
        (looks, all)
    }

    /// The periods have just begun, so they hold only what has not ended.
    fn meters_are_stale(&self) -> bool {
        let (stale, live) = self.meters.queue_pairs();
        stale >= STALE_QUEUE_PAIRS.max(live)
            || self.meters.shared_notes() >= 2 * self.periods.shared_notes() + STALE_NOTES
    }
}

/// Each job's whole time in an excerpt.
pub fn look_back(excerpt: &Excerpt) -> io::Result<Vec<(JobId, PeriodReport)>> {
    let mut periods = Split::<Period>::default();
    excerpt.each_block(|block| {
        periods.feed(block);
        Ok(())
    })?;
    Ok(periods.into_lanes().map(|(id, period)| (id, period.close())).collect())
}
