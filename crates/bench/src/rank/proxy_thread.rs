//! A proxy in a thread of its own, as NCCL has. It sleeps between runs.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;

use anyhow::{Context, Result};
use commprobe_abi::call::Call;

use crate::proxy::Proxy;
use crate::signals::SIGNALS;
use crate::spinner::Spinner;

pub struct ProxyThread {
    starts: Sender<()>,
    ends: Receiver<Result<Vec<Call>>>,
}

impl ProxyThread {
    pub fn new(
        mut proxy: Proxy,
        mut spinner: Spinner,
        rank: u32,
        cpu: Option<u16>,
    ) -> Result<Self> {
        let ((starts, started), (ended, ends)) = (channel(), channel());
        thread::Builder::new().name(format!("rank{rank}-proxy")).spawn(move || {
            let pinned = super::pin(cpu).map(|()| Vec::new());
            commprobe_tap::prepare_thread();
            let _ = ended.send(pinned);
            for () in started {
                spinner.start_work();
                // The device would wait for ever.
                let ran = proxy
                    .run(&mut spinner)
                    .inspect_err(|_| SIGNALS.is_cancelled.store(true, Relaxed));
                let _ = ended.send(ran.map(|()| spinner.take_marks()));
            }
        })?;
        let thread = Self { starts, ends };
        thread.finish().map(|_| thread)
    }

    pub fn start(&self) {
        let _ = self.starts.send(());
    }

    /// Waits for the run to end, and gives its latest marks.
    pub fn finish(&self) -> Result<Vec<Call>> {
        self.ends.recv().context("its proxy thread has ended")?
    }
}
