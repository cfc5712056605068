//! The application's own thread, beside a proxy that has one to itself.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

/// Long enough for the proxy's CPU to go idle.
const COMPUTE: Duration = Duration::from_micros(250);

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum MainThread {
    /// Spins, as one that waits for a GPU does
    Spins,
    /// Computes, and then wakes the proxy for each collective
    Submits,
}

#[derive(Default)]
pub struct Submissions {
    is_waiting: AtomicBool,
}

impl Submissions {
    pub fn await_next(&self) {
        self.is_waiting.store(true, SeqCst);
        while self.is_waiting.load(SeqCst) {
            thread::park();
        }
    }
}

impl MainThread {
    pub fn run_beside(self, proxy: impl FnOnce(Option<&Submissions>) + Send) {
        let submissions = &Submissions::default();
        thread::scope(|scope| {
            let serve = move || proxy(Some(submissions).filter(|_| self == Self::Submits));
            let proxy =
                thread::Builder::new().name("proxy".to_owned()).spawn_scoped(scope, serve).unwrap();
            while !proxy.is_finished() {
                if submissions.is_waiting.load(SeqCst) {
                    let start = Instant::now();
                    while start.elapsed() < COMPUTE {}
                    submissions.is_waiting.store(false, SeqCst);
                    proxy.thread().unpark();
                }
            }
        });
    }
}
