//! The devices that run a schedule's steps: a CPU thread, or a CUDA kernel.

pub mod cpu;
pub mod cuda;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::fifo::{Memory, Port};
use super::proxy::{Proxy, check_patience};
use super::schedule::{Contents, Step};
use super::spinner::Spinner;

pub trait Device {
    /// The `from` and `to` of these steps index the ports.
    fn load(&mut self, channels: Vec<Vec<Step>>, contents: Contents) -> Result<()>;

    /// Does all that comes before an iteration's clock starts.
    fn prepare(&mut self, iteration: u64, worker: &mut Worker) -> Result<()>;

    fn run(&mut self, worker: &mut Worker) -> Result<()>;

    fn count_wrong(&mut self, iteration: u64) -> Result<u64>;

    /// The means since the last call.
    fn take_times(&mut self) -> Option<GpuTimes> {
        None
    }
}

/// Where a kernel's time went in one collective.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct GpuTimes {
    pub launch_ns: u64,
    pub wait_ns: u64,
    pub copy_ns: u64,
    /// How far the GPU's stamps may be off the host's clock.
    pub clock_error_ns: u64,
}

pub struct Ports {
    /// The outgoing ones come first.
    pub all: Vec<Port>,
    pub mailboxes: Arc<Memory>,
}

/// The thread that drives the device.
pub struct Worker {
    pub spinner: Spinner,
    /// Present if this thread is its own proxy.
    pub proxy: Option<Proxy>,
}

impl Worker {
    /// One turn of any wait.
    #[inline]
    pub fn poll(&mut self) -> Result<()> {
        let has_moved = match &mut self.proxy {
            Some(proxy) => proxy.progress(&mut self.spinner)?,
            None => {
                self.spinner.stamp();
                false
            }
        };
        if !has_moved {
            self.spinner.relax();
        }
        Ok(())
    }

    /// A thread that is its own proxy must not leave data unsent while it does other work.
    #[inline]
    pub fn send_the_rest(&mut self) -> Result<()> {
        while let Some(peer) = self.proxy.as_ref().and_then(Proxy::unsent) {
            check_patience(peer)?;
            self.poll()?;
        }
        Ok(())
    }

    pub fn spin_for(&mut self, length: Duration) -> Result<()> {
        if !length.is_zero() {
            let start = Instant::now();
            while start.elapsed() < length {
                self.poll()?;
            }
            // A hiccup ends the wait, and only a further stamp notices it.
            self.spinner.stamp();
        }
        Ok(())
    }
}
