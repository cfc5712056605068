//! The pipe to the holder of the uprobes, which keeps them only while it hears from the recorder.
//!
//! The recording thread can be busy for seconds on a slow host, so a second one renews that lease.

use std::process::ChildStdin;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{io, thread};

use super::protocol::Request;
use crate::messages;

const RENEW_EVERY: Duration = Duration::from_millis(500);
/// A recording thread that is blocked for longer than this may never come back.
const MAX_BLOCKED: Duration = Duration::from_secs(30);

/// With when the recording thread last showed that it is at work.
pub struct Requests(Arc<Mutex<(ChildStdin, Instant)>>);

impl Requests {
    pub fn start(mut pipe: ChildStdin, first: &Request) -> io::Result<Self> {
        messages::send(&mut pipe, first);
        let shared = Arc::new(Mutex::new((pipe, Instant::now())));
        let weak = Arc::downgrade(&shared);
        let renew = move || {
            let shared = weak.upgrade()?;
            let (pipe, at_work) = &mut *shared.lock().ok()?;
            if at_work.elapsed() < MAX_BLOCKED {
                messages::send(pipe, &Request::Renew);
            }
            Some(())
        };
        thread::Builder::new().spawn(move || {
            while renew().is_some() {
                thread::sleep(RENEW_EVERY);
            }
        })?;
        Ok(Self(shared))
    }

    pub fn send(&self, request: &Request) {
        if let Ok(mut shared) = self.0.lock() {
            messages::send(&mut shared.0, request);
        }
    }

    pub fn note_work(&self) {
        if let Ok(mut shared) = self.0.lock() {
            shared.1 = Instant::now();
        }
    }
}
