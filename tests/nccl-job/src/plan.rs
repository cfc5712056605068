//! A fault that changes while the job runs. `support/late_job.rs` writes the file.

use std::fs::File;
use std::hint::black_box;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

const SLEEP: i64 = 1;
const SLOW_GPU: i64 = 5;
const OTHER_CALL: i64 = 9;
const OTHER_SIZE: i64 = 10;
const CUT_OFF: i64 = 11;
const END: i64 = 12;
const IN_TURN: i64 = -1;
const ALL: i64 = -2;
const COUNT_AT: u64 = 32;

pub struct Plan(File);

/// What a rank has yet to do about its fault.
#[derive(Clone, Copy)]
pub enum Fault {
    SlowGpu(Duration),
    OtherCall,
    OtherSize,
}

// The tests look for these two on the stack.
#[inline(never)]
fn doze(delay: Duration) {
    std::thread::sleep(delay);
    black_box(());
}

#[inline(never)]
fn dawdle(delay: Duration) {
    let start = Instant::now();
    while start.elapsed() < delay {}
}

/// Every socket drops all that comes in.
fn cut_off() {
    let mut drop = libc::sock_filter { code: 6, jt: 0, jf: 0, k: 0 };
    let program = libc::sock_fprog { len: 1, filter: &raw mut drop };
    let (value, size) = ((&raw const program).cast(), size_of_val(&program) as u32);
    for socket in 3..1024 {
        unsafe { libc::setsockopt(socket, libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, value, size) };
    }
}

/// As a loader's worker would, a child keeps its sockets open. NCCL then sees no error.
fn end(delay: Duration) {
    unsafe {
        if libc::fork() == 0 {
            libc::sleep(delay.as_secs() as u32);
        }
        libc::_exit(0);
    }
}

impl Plan {
    pub fn open(path: &Path) -> Self {
        Self(File::options().read(true).write(true).open(path).unwrap())
    }

    pub fn follow(&self, rank: usize, ranks: usize, round: usize) -> Option<Fault> {
        let (mut words, [rank, ranks, round]) =
            ([[0; 8]; 4], [rank, ranks, round].map(|it| it as i64));
        self.0.read_exact_at(words.as_flattened_mut(), 0).unwrap();
        if rank == 0 {
            self.0.write_all_at(&round.to_ne_bytes(), COUNT_AT).unwrap();
        }
        let [fault, victim, delay_us, every] = words.map(i64::from_ne_bytes);
        let is_due = fault != 0 && round.checked_rem(every) == Some(0);
        let is_victim = || {
            [rank, ALL].contains(&if victim == IN_TURN { round / every % ranks } else { victim })
        };
        let delay = (is_due && is_victim()).then(|| Duration::from_micros(delay_us as u64))?;
        match fault {
            SLOW_GPU => return Some(Fault::SlowGpu(delay)),
            OTHER_CALL => return Some(Fault::OtherCall),
            OTHER_SIZE => return Some(Fault::OtherSize),
            SLEEP => doze(delay),
            CUT_OFF => cut_off(),
            END => end(delay),
            _ => dawdle(delay),
        }
        None
    }
}
