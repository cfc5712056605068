//! One process's probes on its posts and polls, which are on only in windows.
//!
//! Before Linux 6.10, detaching takes a grace period for each probe, one after another. So on x86-64
//! the links stay, and a window only swaps the first byte of each function between the file's own
//! and the kernel's breakpoint. The kernel cleans up after either, however this process ends.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::thread::JoinHandle;

use anyhow::Result;
use commprobe_abi::verbs::Address;
use commprobe_host::code::Code;
use commprobe_host::reasons::OrLog;

use super::links::{Attacher, Links};
use super::sites::Site;

const BREAKPOINT: u8 = 0xcc;
/// A long `nop` starts so, and the kernel may rewrite all of one into a call.
const LONG_NOPS: [u8; 2] = [0x0f, 0x66];

/// Which of the probes are on.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Off,
    Posts,
    All,
}

impl Stage {
    fn includes(self, site: &Site) -> bool {
        self == Self::All || self == Self::Posts && site.function.is_post()
    }
}

#[derive(Default)]
struct Breakpoints {
    memory: Option<File>,
    /// Those in libraries that the process has mapped.
    places: Vec<(Address, Site)>,
}

impl Breakpoints {
    /// Absent if some other code is there now.
    fn is_set(&self, address: Address, site: &Site) -> Option<bool> {
        let mut found = [0; 8];
        self.memory.as_ref()?.read_exact_at(&mut found, address).ok()?;
        let mut pairs = found.iter().zip(site.code);
        pairs.all(|(found, own)| [own, BREAKPOINT].contains(found)).then(|| found[0] == BREAKPOINT)
    }

    fn is_wanted(&self, address: Address, stage: Stage) -> bool {
        self.places.iter().any(|(at, site)| *at == address && stage.includes(site))
    }

    /// Switching would blind another tracer's probes at the same places.
    fn are_ours_alone(&self, stage: Stage) -> bool {
        let Some(memory) = &self.memory else { return false };
        // Each commprobe holds a share of this lock.
        let is_alone = memory.try_lock().is_ok();
        let _ = memory.try_lock_shared();
        is_alone
            && self.places.iter().all(|(address, site)| {
                site.pin_file().is_some()
                    && self.is_set(*address, site) == Some(self.is_wanted(*address, stage))
            })
    }

    /// Every place must have a link, or its breakpoint would kill the job.
    fn switch(&self, stage: Stage) -> Option<()> {
        self.places.iter().try_for_each(|(address, site)| {
            let is_wanted = self.is_wanted(*address, stage);
            if self.is_set(*address, site)? != is_wanted {
                let byte = if is_wanted { BREAKPOINT } else { site.code[0] };
                self.memory.as_ref()?.write_all_at(&[byte], *address).ok()?;
            }
            Some(())
        })
    }
}

pub struct DataPath {
    pid: u32,
    pub sites: Vec<Site>,
    breakpoints: Breakpoints,
    links: Links,
    /// The links stay between windows.
    is_switched: bool,
    stage: Stage,
    between_windows: Stage,
}

impl DataPath {
    pub fn of(pid: u32) -> Self {
        let open = |may_write| {
            File::options().read(true).write(may_write).open(format!("/proc/{pid}/mem"))
        };
        let memory = open(true).or_else(|_| open(false)).or_log(pid, "its memory cannot be read");
        Self {
            pid,
            sites: Vec::new(),
            breakpoints: Breakpoints { memory, places: Vec::new() },
            links: Links::default(),
            is_switched: cfg!(target_arch = "x86_64"),
            stage: Stage::Off,
            between_windows: Stage::Off,
        }
    }

    /// No window may be open. After an error it must be ended.
    pub fn add(&mut self, attacher: &mut Attacher, sites: Vec<Site>) -> Result<()> {
        attacher.prepare(&sites)?;
        self.switch(Stage::Off);
        let code = Code::of(self.pid);
        let places = &mut self.breakpoints.places;
        places.extend(sites.iter().filter_map(|site| site.in_process(code.as_ref()?)));
        self.sites.extend_from_slice(&sites);
        if places.len() < self.sites.len()
            || sites.iter().any(|site| LONG_NOPS.contains(&site.code[0]))
            || !self.breakpoints.are_ours_alone(Stage::Off)
        {
            self.stop_switching();
        }
        if self.is_switched {
            let switch_off = || _ = self.breakpoints.switch(Stage::Off);
            attacher.attach_and(self.pid, &sites, &mut self.links, switch_off)?;
            self.switch(Stage::Off);
            self.check_and_switch(self.between_windows);
        }
        Ok(())
    }

    fn switch(&mut self, stage: Stage) {
        self.stage = stage;
        if self.is_switched && self.breakpoints.switch(stage).is_none() {
            self.stop_switching();
        }
    }

    fn check_and_switch(&mut self, stage: Stage) {
        if !self.breakpoints.are_ours_alone(self.stage) {
            self.stop_switching();
        }
        self.switch(stage);
    }

    fn stop_switching(&mut self) {
        if std::mem::take(&mut self.is_switched) {
            log::info!("pid {}: its probes are attached anew for each window", self.pid);
            self.links.close();
        }
    }

    /// Keeps the probes on its posts on between windows, where that takes no attaching.
    pub fn look_out(&mut self, on: bool) {
        self.between_windows = if on { Stage::Posts } else { Stage::Off };
        if self.stage != Stage::All {
            self.check_and_switch(self.between_windows);
        }
    }

    pub fn open_window(&mut self, attacher: &mut Attacher) -> Result<()> {
        self.check_and_switch(Stage::All);
        if self.is_switched {
            Ok(())
        } else {
            attacher.attach(self.pid, &self.sites, &mut self.links)
        }
    }

    /// Gives the threads that are closing its links.
    pub fn close_window(&mut self) -> Vec<JoinHandle<()>> {
        self.switch(self.between_windows);
        if self.is_switched { Vec::new() } else { self.links.close() }
    }

    /// The job pays until its own code is back, which is long before the links have closed.
    pub fn is_detaching(&self) -> bool {
        let Breakpoints { places, .. } = &self.breakpoints;
        !self.is_switched
            && places.iter().any(|(at, site)| self.breakpoints.is_set(*at, site) == Some(true))
    }

    pub fn end(mut self) -> Links {
        self.switch(Stage::Off);
        self.links
    }
}
