//! A fault that changes while the job runs. `support/late_job.rs` writes the file.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

const SLEEP: i64 = 1;
const SLOW_GPU: i64 = 5;
const IN_TURN: i64 = -1;
const COUNT_AT: u64 = 32;

pub struct Plan(File);

impl Plan {
    pub fn open(path: &Path) -> Self {
        Self(File::options().read(true).write(true).open(path).unwrap())
    }

    /// Delays the host, or gives by how much its GPU is to be slower.
    pub fn follow(&self, rank: usize, ranks: usize, round: usize) -> Duration {
        let (mut words, [rank, ranks, round]) =
            ([[0; 8]; 4], [rank, ranks, round].map(|it| it as i64));
        self.0.read_exact_at(words.as_flattened_mut(), 0).unwrap();
        if rank == 0 {
            self.0.write_all_at(&round.to_ne_bytes(), COUNT_AT).unwrap();
        }
        let [fault, victim, delay_us, every] = words.map(i64::from_ne_bytes);
        let is_due = fault != 0 && round.checked_rem(every) == Some(0);
        if !is_due || rank != if victim == IN_TURN { round / every % ranks } else { victim } {
            return Duration::ZERO;
        }
        let (start, delay) = (Instant::now(), Duration::from_micros(delay_us as u64));
        match fault {
            SLOW_GPU => return delay,
            SLEEP => std::thread::sleep(delay),
            _ => while start.elapsed() < delay {},
        }
        Duration::ZERO
    }
}
