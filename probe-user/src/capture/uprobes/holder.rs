//! The process that owns the uprobes.
//!
//! Attaching and detaching block for long, and a probe lasts as long as its descriptor. In a
//! process of their own, they neither hold up the recorder nor outlive a recorder that has stopped.

use std::collections::BTreeMap;
use std::io;
use std::sync::mpsc::RecvTimeoutError;
use std::time::Duration;

use anyhow::{Result, bail};

use super::calibration;
use super::links::{Attacher, Links};
use super::protocol::{self, Reply, Request};
use super::sites::{Function, Site};
use crate::capture::{clock, target};

const LEASE: Duration = Duration::from_secs(2);
/// Detaching makes other attaches wait, and a process that has ended does not mind its probes.
const STALE_LINKS_LIMIT: usize = 512;

#[derive(Default)]
struct Probed {
    sites: Vec<Site>,
    links: Links,
}

struct Holder {
    attacher: Attacher,
    processes: BTreeMap<u32, Probed>,
    stale: Links,
    is_calibrated: bool,
    lapsed_at: Option<u64>,
}

fn reply(reply: Reply) {
    protocol::send(&mut io::stdout(), &reply);
}

pub fn hold_probes() -> Result<()> {
    crate::helper::name_thread("commprobe-hold");
    // Ctrl-C and Ctrl-Z are for the recorder.
    nix::unistd::setsid()?;
    let requests = protocol::listen(io::stdin())?;
    let Ok(Request::Programs(programs)) = requests.recv() else { bail!("no programs were named") };
    let mut holder = Holder {
        attacher: Attacher::new(&programs)?,
        processes: BTreeMap::new(),
        stale: Links::default(),
        is_calibrated: false,
        lapsed_at: None,
    };
    loop {
        match requests.recv_timeout(LEASE) {
            Ok(request) => holder.serve(request),
            Err(RecvTimeoutError::Timeout) => {
                holder.lapsed_at.get_or_insert_with(clock::now);
                holder.detach_all();
            }
            Err(RecvTimeoutError::Disconnected) => break,
        }
    }
    holder.detach_all();
    Ok(())
}

impl Holder {
    fn serve(&mut self, request: Request) {
        if let Some(from) = self.lapsed_at.take() {
            for (pid, probed) in std::mem::take(&mut self.processes) {
                self.attach(pid, probed.sites);
            }
            reply(Reply::Lapsed { from, until: clock::now() });
        }
        match request {
            Request::Attach { pid, sites } => {
                let poll = sites.iter().find(|site| site.function == Function::PollCq).cloned();
                self.attach(pid, sites);
                if let Some(poll) = poll.filter(|_| !self.is_calibrated) {
                    self.is_calibrated = true;
                    if let Ok(cost) =
                        calibration::measure(&mut self.attacher, poll.emulated, &mut self.stale)
                    {
                        reply(Reply::Calibrated(cost));
                    }
                }
                reply(Reply::Attached { pid });
            }
            Request::Forget { pid } => {
                self.stale.extend(self.processes.remove(&pid).unwrap_or_default().links);
                if self.stale.len() > STALE_LINKS_LIMIT {
                    std::mem::take(&mut self.stale).close();
                }
            }
            Request::Programs(_) | Request::Renew => {}
        }
    }

    fn attach(&mut self, pid: u32, mut sites: Vec<Site>) {
        sites.sort_by_key(|site| site.function);
        let probed = self.processes.entry(pid).or_default();
        match self.attacher.attach(pid, &sites, &mut probed.links) {
            Ok(()) => probed.sites.extend(sites),
            Err(_) if !target::is_alive(pid) => {}
            Err(error) => reply(Reply::Failed { pid, reason: format!("{error:#}") }),
        }
    }

    fn detach_all(&mut self) {
        let mut all = Links::default();
        self.processes
            .values_mut()
            .for_each(|probed| all.extend(std::mem::take(&mut probed.links)));
        all.extend(std::mem::take(&mut self.stale));
        all.close();
    }
}
