//! What the recorder and the holder of its uprobes say to each other, a JSON line at a time.

use std::io::{BufRead, BufReader, Read, Write};
use std::sync::mpsc::{Receiver, channel};

use commprobe_trace::Cost;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::sites::Site;
use crate::kernel::Shared;

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// It comes first. Below a budget of 1, the data path is probed only in windows.
    Start {
        object: Shared,
        budget: f64,
    },
    Attach {
        pid: u32,
        sites: Vec<Site>,
    },
    Forget {
        pid: u32,
    },
    /// Takes the probes on collective libraries away, or puts them back.
    WatchCalls {
        on: bool,
    },
    /// Closes the links of the forgotten processes.
    Tidy,
    /// The recorder is still at work.
    Renew,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Attached {
        pid: u32,
    },
    Failed {
        pid: u32,
        reason: String,
    },
    Calibrated(Cost),
    Uncalibrated {
        reason: String,
    },
    CallsWatched {
        on: bool,
        time: u64,
    },
    WindowOpened {
        time: u64,
    },
    WindowClosing {
        time: u64,
        open_ns: u64,
    },
    /// The last window's probes are gone, after this long.
    Charged {
        ns: u64,
    },
    /// The probes were off in this time, because the recorder had stopped renewing.
    Lapsed {
        from: u64,
        until: u64,
    },
}

/// A reader that has gone is noticed by the end of its own messages.
pub fn send(pipe: &mut impl Write, message: &impl Serialize) {
    if let Ok(line) = serde_json::to_string(message) {
        let _ = pipe.write_all((line + "\n").as_bytes()).and_then(|()| pipe.flush());
    }
}

/// Reads messages on a thread, so that the other side never blocks on a full pipe.
pub fn listen<T: DeserializeOwned + Send + 'static>(
    pipe: impl Read + Send + 'static,
) -> std::io::Result<Receiver<T>> {
    let (sender, receiver) = channel();
    std::thread::Builder::new().spawn(move || {
        let lines = BufReader::new(pipe).lines().map_while(Result::ok);
        lines
            .filter_map(|line| serde_json::from_str(&line).ok())
            .try_for_each(|message| sender.send(message).ok())
    })?;
    Ok(receiver)
}
