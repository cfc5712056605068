//! Each transfer's true times, written at exit as a line of nanoseconds: the flight and the poll
//! delay at the receiver, then the same at the sender.

use std::fmt::Write;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LazyLock, Mutex};

#[derive(Clone, Copy)]
pub enum End {
    Receiver,
    Sender,
}

/// When it was posted, and the four figures of its line.
type Transfer = (u64, [[u64; 2]; 2]);

static COUNT: AtomicUsize = AtomicUsize::new(0);
static LOG: LazyLock<Option<Mutex<Vec<Transfer>>>> = LazyLock::new(|| {
    std::env::var_os("MOCK_TRUTH")?;
    unsafe { libc::atexit(write) };
    Some(Mutex::new(Vec::with_capacity(1 << 16)))
});

/// Gives the transfer's number.
pub fn posted(time: u64) -> usize {
    LOG.iter().for_each(|log| log.lock().unwrap().push((time, Default::default())));
    COUNT.fetch_add(1, Relaxed)
}

/// The clock is read last: after a long wait, the cache misses before it take half a microsecond.
pub fn polled(number: usize, end: End, arrival: u64, now: fn() -> u64) {
    if let Some(log) = &*LOG {
        let (posted, ends) = &mut log.lock().unwrap()[number];
        ends[end as usize] = [arrival - *posted, now() - arrival];
    }
}

extern "C" fn write() {
    let mut text = String::new();
    for (_, [[flight, poll], [ack_flight, ack_poll]]) in
        LOG.as_ref().unwrap().lock().unwrap().iter()
    {
        writeln!(text, "{flight} {poll} {ack_flight} {ack_poll}").unwrap();
    }
    std::fs::write(std::env::var_os("MOCK_TRUTH").unwrap(), text).unwrap();
}
