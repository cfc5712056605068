//! What the recorder and the holder of its uprobes say to each other.

use commprobe_trace::Cost;
use serde::{Deserialize, Serialize};

use super::sites::{Group, Site};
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
    /// Takes away the probes on its verbs calls.
    DetachVerbs {
        pid: u32,
    },
    /// Keeps the probes on its posts on between windows, or no longer.
    LookOut {
        pid: u32,
        on: bool,
    },
    /// Makes the windows fewer and longer.
    Lengthen,
    /// Takes these probes away, or puts them back.
    Watch {
        group: Group,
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
