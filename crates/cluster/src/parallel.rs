//! Spreads independent pieces of work over the CPUs.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

/// Each thread may hold an analyser, so this bounds the memory on a large host.
const MAX_THREADS: usize = 16;

/// The results are in the order of the items.
pub fn map<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let next = AtomicUsize::new(0);
    let share = || {
        let taken = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        Vec::from_iter(taken.map_while(|at| Some((at, work(items.get(at)?)))))
    };
    let cpus = thread::available_parallelism().map_or(1, usize::from);
    let mut results = thread::scope(|scope| {
        // This thread takes part, and so does the work of any that could not start.
        let others = (1..cpus.min(MAX_THREADS).min(items.len()))
            .filter_map(|_| thread::Builder::new().spawn_scoped(scope, share).ok());
        let (others, mut results) = (Vec::from_iter(others), share());
        for other in others {
            results.extend(other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        results
    });
    results.sort_by_key(|(at, _)| *at);
    results.into_iter().map(|(_, result)| result).collect()
}
