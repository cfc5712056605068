//! The process that owns the uprobes, and opens and closes their windows.
//!
//! Attaching and detaching block for long, and a probe lasts as long as its descriptor. In a
//! process of their own, they neither hold up the recorder nor outlive a recorder that has stopped.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::mpsc::RecvTimeoutError;
use std::time::Duration;

use anyhow::{Result, bail};
use commprobe_host::process;

use super::calibration;
use super::data_path::DataPath;
use super::links::{Attacher, Links};
use super::protocol::{Reply, Request};
use super::sites::{Function, Group, Site};
use super::windows::Schedule;
use crate::clock::SECOND;
use crate::{clock, messages};

const LEASE_NS: u64 = 2 * SECOND;
/// Detaching makes other attaches wait, and a process that has ended does not mind its probes.
const MAX_STALE_LINKS: usize = 512;

#[derive(Default)]
struct Probed {
    /// Those that stay on.
    steady: Vec<Site>,
    links: Links,
    groups: BTreeMap<Group, Budgeted>,
    windowed: Option<DataPath>,
}

#[derive(Default)]
struct Budgeted {
    sites: Vec<Site>,
    links: Links,
}

impl Probed {
    fn end_windows(&mut self) {
        self.windowed.take().map(|windowed| windowed.end().close());
    }

    /// It keeps the sites, for the probes to be attached again.
    fn give_links_to(&mut self, all: &mut Links) {
        all.take_from(&mut self.links);
        if let Some(windowed) = self.windowed.take() {
            self.steady.extend_from_slice(&windowed.sites);
            all.take_from(&mut windowed.end());
        }
        self.groups.values_mut().for_each(|group| all.take_from(&mut group.links));
    }
}

enum Window {
    /// Nothing needs one.
    None,
    Due {
        at: u64,
        length: u64,
    },
    Open {
        began: u64,
        opened: u64,
        until: u64,
    },
}

struct Holder {
    attacher: Attacher,
    processes: BTreeMap<u32, Probed>,
    schedule: Option<Schedule>,
    window: Window,
    stale: Links,
    is_calibrated: bool,
    paused: BTreeSet<Group>,
    renewed: u64,
    lapsed_at: Option<u64>,
}

fn reply(reply: Reply) {
    messages::send(&mut io::stdout(), &reply);
}

fn report_failure(pid: u32, error: &anyhow::Error) {
    if pid == 0 || process::is_alive(pid) {
        reply(Reply::Failed { pid, reason: format!("{error:#}") });
    }
}

/// Tells whether it could. The samples still show a collector that cannot be probed.
fn attach(attacher: &mut Attacher, pid: u32, group: &[Site], links: &mut Links) -> bool {
    let failure = attacher.attach(pid, group, links).err();
    if group.iter().any(|site| site.function.is_call()) {
        failure.iter().for_each(|error| report_failure(pid, error));
    }
    failure.is_none()
}

#[allow(unsafe_code)]
pub fn hold_probes() -> Result<()> {
    // Ctrl-C and Ctrl-Z are for the recorder.
    nix::unistd::setsid()?;
    // SAFETY: the call takes integers. On a busy host a window would otherwise close late.
    unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, -20) };
    let requests = messages::listen(io::stdin())?;
    let Ok(Request::Start { object, budget }) = requests.recv() else {
        bail!("no object was named")
    };
    let mut holder = Holder {
        attacher: Attacher::new(&object).inspect_err(|error| report_failure(0, error))?,
        processes: BTreeMap::new(),
        schedule: (budget < 1.0).then(|| Schedule::new(budget, clock::now())),
        window: Window::None,
        stale: Links::default(),
        is_calibrated: false,
        paused: BTreeSet::new(),
        renewed: clock::now(),
        lapsed_at: None,
    };
    loop {
        match requests.recv_timeout(holder.time_to_act()) {
            Ok(request) => holder.serve(request),
            Err(RecvTimeoutError::Timeout) if holder.has_lapsed() => {
                holder.lapsed_at.get_or_insert_with(clock::now);
                holder.detach_all();
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => break,
        }
        holder.turn_window();
    }
    holder.detach_all();
    Ok(())
}

impl Holder {
    fn has_lapsed(&self) -> bool {
        !self.processes.is_empty() && clock::now() > self.renewed + LEASE_NS
    }

    fn time_to_act(&self) -> Duration {
        let limit = match self.window {
            Window::None => LEASE_NS,
            Window::Due { at, .. } | Window::Open { until: at, .. } => {
                at.saturating_sub(clock::now())
            }
        };
        Duration::from_nanos(limit.min(LEASE_NS / 4))
    }

    fn serve(&mut self, request: Request) {
        if let Some(from) = self.lapsed_at.take() {
            for (pid, probed) in std::mem::take(&mut self.processes) {
                let grouped = probed.groups.into_values().flat_map(|group| group.sites);
                self.add(pid, grouped.chain(probed.steady).collect());
            }
            reply(Reply::Lapsed { from, until: clock::now() });
        }
        match request {
            Request::Attach { pid, sites } => {
                // The budget is charged for all the time that a window is open, so work ends it.
                self.close_window();
                let is_timed =
                    |it: &&Site| it.function == Function::PollCq || it.function.is_call();
                let timed = sites.iter().find(is_timed).map(|site| site.emulated);
                self.add(pid, sites);
                timed.into_iter().for_each(|is_emulated| self.calibrate_once(is_emulated));
                reply(Reply::Attached { pid });
            }
            Request::Forget { pid } => {
                self.processes.remove(&pid).unwrap_or_default().give_links_to(&mut self.stale);
                if self.stale.len() > MAX_STALE_LINKS {
                    self.stale.close();
                }
            }
            Request::DetachVerbs { pid } => {
                if let Some(probed) = self.processes.get_mut(&pid) {
                    probed.end_windows();
                    probed.steady.clear();
                    probed.links.close();
                }
            }
            Request::LookOut { pid, on } => {
                let windowed = self.processes.get_mut(&pid).and_then(|it| it.windowed.as_mut());
                windowed.into_iter().for_each(|windowed| windowed.look_out(on));
            }
            Request::Lengthen => {
                self.schedule.iter_mut().for_each(Schedule::lengthen);
                if let Window::Due { .. } = self.window {
                    self.window = Window::None;
                }
            }
            Request::Watch { group, on } => self.watch(group, on),
            Request::Tidy => _ = self.stale.close(),
            Request::Start { .. } | Request::Renew => {}
        }
        self.renewed = clock::now();
    }

    fn calibrate_once(&mut self, is_emulated: bool) {
        if !std::mem::replace(&mut self.is_calibrated, true) {
            reply(match calibration::measure(&mut self.attacher, is_emulated, &mut self.stale) {
                Ok(cost) => Reply::Calibrated(cost),
                Err(error) => Reply::Uncalibrated { reason: format!("{error:#}") },
            });
        }
    }

    fn add(&mut self, pid: u32, mut sites: Vec<Site>) {
        let probed = self.processes.entry(pid).or_default();
        for group in [Group::Calls, Group::Garbage] {
            let new = Vec::from_iter(sites.extract_if(.., |it| it.function.group() == Some(group)));
            if !new.is_empty() {
                let budgeted = probed.groups.entry(group).or_default();
                if self.paused.contains(&group)
                    || attach(&mut self.attacher, pid, &new, &mut budgeted.links)
                {
                    budgeted.sites.extend(new);
                }
            }
        }
        let (windowed, steady): (Vec<_>, Vec<_>) = sites
            .into_iter()
            .partition(|site| self.schedule.is_some() && site.function.is_on_data_path());
        match self.attacher.attach(pid, &steady, &mut probed.links) {
            Ok(()) => probed.steady.extend(steady),
            Err(error) => return report_failure(pid, &error),
        }
        if !windowed.is_empty() {
            let data_path = probed.windowed.get_or_insert_with(|| DataPath::of(pid));
            if let Err(error) = data_path.add(&mut self.attacher, windowed) {
                report_failure(pid, &error);
                probed.end_windows();
            }
        }
    }

    fn watch(&mut self, group: Group, on: bool) {
        _ = if on { self.paused.remove(&group) } else { self.paused.insert(group) };
        let mut closing = Links::default();
        for (pid, probed) in &mut self.processes {
            let Some(Budgeted { sites, links }) = probed.groups.get_mut(&group) else { continue };
            closing.take_from(links);
            if on && !attach(&mut self.attacher, *pid, sites, links) {
                sites.clear();
            }
        }
        if group == Group::Calls {
            reply(Reply::CallsWatched { on, time: clock::now() });
        }
        closing.close();
    }

    fn turn_window(&mut self) {
        match self.window {
            Window::Due { at, length } if clock::now() >= at => self.open_window(length),
            Window::Open { until, .. } if clock::now() >= until => self.close_window(),
            _ => {}
        }
        if let (Window::None, Some(schedule), None) = (&self.window, &self.schedule, self.lapsed_at)
            && self.processes.values().any(|probed| probed.windowed.is_some())
        {
            let (at, length) = schedule.next(clock::now(), clock::unix_ns());
            self.window = Window::Due { at, length };
        }
    }

    fn open_window(&mut self, length: u64) {
        let began = clock::now();
        for (pid, probed) in &mut self.processes {
            let opened = probed.windowed.as_mut().map(|it| it.open_window(&mut self.attacher));
            if let Some(Err(error)) = opened {
                report_failure(*pid, &error);
                probed.end_windows();
            }
        }
        let opened = clock::now();
        reply(Reply::WindowOpened { time: opened });
        self.window = Window::Open { began, opened, until: opened + length };
    }

    fn close_window(&mut self) {
        let Window::Open { began, opened, .. } = self.window else { return };
        let time = clock::now();
        let open_ns = time - opened;
        self.window = Window::None;
        let mut all = Vec::from_iter(self.processes.values_mut().flat_map(|it| &mut it.windowed));
        let closers = Vec::from_iter(all.iter_mut().flat_map(|it| it.close_window()));
        reply(Reply::WindowClosing { time, open_ns });
        while !closers.iter().all(|closer| closer.is_finished())
            && all.iter().any(|it| it.is_detaching())
        {
            std::thread::sleep(Duration::from_micros(100));
        }
        let ns = clock::now() - began;
        self.schedule.iter_mut().for_each(|schedule| schedule.learn(open_ns, ns));
        reply(Reply::Charged { ns });
    }

    fn detach_all(&mut self) {
        self.close_window();
        self.window = Window::None;
        let mut all = Links::default();
        self.processes.values_mut().for_each(|probed| probed.give_links_to(&mut all));
        all.take_from(&mut self.stale);
        all.close().into_iter().for_each(|closer| _ = closer.join());
    }
}
