//! Places a completion's arrival, which nothing can observe, and splits the time before it.

use commprobe_trace::Timestamp;

use super::pairing::Load;

/// A bracket up to this wide, plus the probes' cost, is split in the middle.
const NARROW_NS: u64 = 600;
/// One packet. No rate is needed to know that it takes little time.
pub const SMALL_BYTES: u64 = 4096;
/// A size term up to this long is known well enough from the port's nominal rate.
const SMALL_SIZE_TERM_NS: u64 = 2000;
const SAMPLES: usize = 15;

/// A hop's undisturbed flight time, from the bounds that its latest steps put on theirs.
#[derive(Default)]
pub struct Baseline {
    bounds: [[u64; 2]; SAMPLES],
    count: usize,
    estimate: Option<u64>,
    /// How wide a bracket is while the poller is undisturbed.
    usual_width: u64,
}

impl Baseline {
    #[inline]
    pub fn learn(&mut self, bounds: [u64; 2]) {
        self.bounds[self.count % SAMPLES] = bounds;
        self.count += 1;
        if self.count <= SAMPLES || self.count.is_multiple_of(SAMPLES) {
            self.estimate = None;
        }
    }

    /// The time that lies nearest to all the brackets is the median of their ends. Polls fall at
    /// random against arrivals, so even wide brackets close in on it.
    #[inline]
    pub fn get(&mut self) -> Option<u64> {
        if self.estimate.is_none() && self.count > 0 {
            let (mut ends, samples) = (self.bounds, self.count.min(SAMPLES));
            let mut widths = ends.map(|[lower, upper]| upper - lower);
            self.usual_width = *widths[..samples].select_nth_unstable(samples / 2).1;
            let ends = ends[..samples].as_flattened_mut();
            ends.sort_unstable();
            let (lower, upper) = (ends[samples - 1], ends[samples]);
            self.estimate = Some(lower + (upper - lower).min(NARROW_NS) / 2);
        }
        self.estimate
    }
}

/// What a port's earlier transfers tell about the next.
#[derive(Default)]
pub struct PortHistory {
    last_arrival: Timestamp,
    /// Decaying sums over large transfers whose arrival was well bracketed.
    busy_ns: f64,
    bytes: f64,
}

impl PortHistory {
    pub fn ns_per_byte(&self) -> Option<f64> {
        (self.bytes > 0.0).then(|| self.busy_ns / self.bytes)
    }
}

/// A transfer between the end of its post and the poll that found its completion.
pub struct Transit {
    pub start: Timestamp,
    /// The arrival lies in `earliest..=latest`, and not before `start`.
    pub earliest: Timestamp,
    pub latest: Timestamp,
    /// When the poller was last woken.
    pub woken: Timestamp,
    pub bytes: u64,
    pub load: Load,
    pub bytes_per_second: Option<u64>,
    pub probe_ns: u64,
}

/// Flight, size and queued time add up to the time from the start to the arrival.
#[derive(Debug)]
pub struct Split {
    pub arrival: Timestamp,
    pub flight: Option<u64>,
    pub size: u64,
    pub queued: u64,
    pub estimated: bool,
}

impl Transit {
    #[inline]
    pub fn split(&self, baseline: &mut Baseline, port: &mut PortHistory) -> Split {
        let nominal =
            self.bytes_per_second.map(|rate| (self.bytes as f64 * 1e9 / rate as f64) as u64);
        let is_small =
            self.bytes <= SMALL_BYTES || nominal.is_some_and(|ns| ns <= SMALL_SIZE_TERM_NS);
        let is_measured = is_small && self.load == Load::Idle;
        let learned = || port.ns_per_byte().map(|ns| (self.bytes as f64 * ns) as u64);
        let size = if is_small { nominal } else { learned().or(nominal) }.unwrap_or(0);
        let flight_to = |time: Timestamp| time.since(self.start).saturating_sub(size);

        let width = self.latest.since(self.earliest);
        let narrow_ns = NARROW_NS.saturating_add(self.probe_ns.saturating_mul(2));
        let is_narrow = width <= narrow_ns.max((self.earliest.since(self.start)) / 8);
        let middle = self.earliest + width / 2;
        // A bracket that opens at the start says only that the poller was away, or the post slow.
        if is_small && self.load != Load::Heavy && self.earliest > self.start {
            baseline.learn([self.earliest, self.latest].map(flight_to));
        }
        let usual = if is_measured && is_narrow { None } else { baseline.get() };
        let ahead = if self.load == Load::Idle { Timestamp::NEVER } else { port.last_arrival };
        let arrival = match usual {
            _ if is_narrow => middle,
            // With nothing else to go by, a poller that slept was woken by the completion.
            None if is_small && (self.earliest..self.latest).contains(&self.woken) => self.woken,
            _ => (self.start + usual.unwrap_or(0)).max(ahead) + size,
        };
        // If it was later than usual, the poll that missed it says more than the usual flight.
        let was_late = usual.is_some() && arrival < self.earliest;
        let arrival =
            if was_late { self.earliest + width.min(baseline.usual_width) / 2 } else { arrival };
        let arrival = arrival.clamp(self.earliest, self.latest);
        port.last_arrival = port.last_arrival.max(arrival);

        let transit = arrival.since(self.start);
        // How long it was the oldest transfer on the port.
        let at_head = arrival.since(ahead.max(self.start));
        let flight = match usual {
            None if is_measured => Some(flight_to(arrival)).filter(|ns| is_narrow || *ns > 0),
            _ if is_measured => Some(flight_to(arrival)),
            Some(usual) if is_small && self.load == Load::Light => {
                Some(usual.min(transit).max(at_head.saturating_sub(size)))
            }
            usual => usual.map(|usual| usual.min(transit)),
        };
        let rest = transit - flight.unwrap_or(0);
        let size = rest.min(if is_small && !is_measured { size } else { at_head });
        if is_narrow && !is_small {
            port.busy_ns = port.busy_ns * 0.98 + size as f64;
            port.bytes = port.bytes * 0.98 + self.bytes as f64;
        }
        let estimated = !is_narrow || !is_measured && flight.is_some();
        Split { arrival, flight, size, queued: rest - size, estimated }
    }
}
