//! The signals of a commprobe that records.
//!
//! They are blocked, and one thread takes them in order. So no disposition changes, and they are
//! answered even while a disk holds the other threads up.

mod relay;
mod witness;

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Sender;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{io, thread};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd, siginfo};
use nix::time::ClockId;
use nix::unistd::{Pid, getppid};
use tokio::sync::Notify;

use self::relay::{End, Relay};
pub use self::witness::bear_witness;
use super::inheritance::{Descriptors, Inheritance, set_ignored, set_parent_death_signal};

const STOPS: [Signal; 3] = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP];
/// From a signal that comes when there is nothing left to stop, for a short report to be printed.
const LAST_MOMENT: Duration = Duration::from_secs(1);
/// After SIGTERM, this long with next to no work means that a disk or a reader does not answer.
const STUCK_AFTER: Duration = Duration::from_secs(4);
const LEAST_WORK: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    /// Those that end a recording.
    Stops,
    /// All, for a command that is about to be launched.
    All,
    /// As that, but for changes of the window's size, which a view needs.
    AllButResizing,
}

struct Deadline {
    signal: i32,
    time: Instant,
    /// This process's CPU time, if more work puts the deadline off.
    work: Option<Duration>,
}

struct State {
    relay: Option<Relay>,
    /// Those that came before the command existed.
    early: Vec<siginfo>,
    end: Option<End>,
    is_recording_over: bool,
    first_stop: Option<Instant>,
    deadline: Option<Deadline>,
}

static STATE: Mutex<State> = Mutex::new(State {
    relay: None,
    early: Vec::new(),
    end: None,
    is_recording_over: false,
    first_stop: None,
    deadline: None,
});
static COMMAND_ENDED: Condvar = Condvar::new();
static HAS_COMMAND_ENDED: AtomicBool = AtomicBool::new(false);
static IS_STOP_REQUESTED: AtomicBool = AtomicBool::new(false);
static STOP_REQUESTED: Notify = Notify::const_new();

fn state() -> MutexGuard<'static, State> {
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Call it once, before any other thread or process is started.
pub fn watch(scope: Scope) -> io::Result<()> {
    let mut signals = if scope == Scope::Stops { SigSet::from_iter(STOPS) } else { SigSet::all() };
    if scope == Scope::AllButResizing {
        signals.remove(Signal::SIGWINCH);
    }
    signals.thread_block()?;
    let source = SignalFd::with_flags(&signals, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
    let parent = getppid();
    thread::Builder::new().spawn(move || {
        if scope != Scope::Stops {
            set_parent_death_signal(libc::SIGCHLD);
        }
        take_signals(&source, parent)
    })?;
    // Otherwise the kernel would discard a child's exit status.
    set_ignored(libc::SIGCHLD, false);
    if scope != Scope::Stops {
        set_parent_death_signal(0);
        Descriptors::get();
    }
    Ok(())
}

/// It is safe in a signal handler.
pub fn request_stop() {
    IS_STOP_REQUESTED.store(true, Relaxed);
}

pub fn is_stop_requested() -> bool {
    IS_STOP_REQUESTED.load(Relaxed)
}

pub async fn stop_requested() {
    STOP_REQUESTED.notified().await;
}

/// The trace is stored. From now on, a signal that ends a recording ends this process, unless a command still runs.
pub fn note_end_of_recording() {
    state().is_recording_over = true;
}

pub(super) fn relay_to(pid: u32, words: &[OsString], lifeline: Sender<()>) {
    let (mut state, relay) = (state(), Relay::new(pid, words, lifeline));
    state.early.drain(..).for_each(|signal| relay.send(&signal));
    state.relay = Some(relay);
    state.follow_command();
}

pub(super) fn has_command_ended() -> bool {
    HAS_COMMAND_ENDED.load(Relaxed)
}

pub(super) fn await_command_end() {
    drop(COMMAND_ENDED.wait_while(state(), |state| state.end.is_none()));
}

/// Lets one signal have its default effect on this process.
#[allow(unsafe_code)]
fn suffer(signal: i32) {
    let mut only = *SigSet::empty().as_ref();
    set_ignored(signal, false);
    // SAFETY: the set is valid, and no handler runs.
    unsafe {
        libc::sigaddset(&mut only, signal);
        libc::raise(signal);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &only, std::ptr::null_mut());
        libc::pthread_sigmask(libc::SIG_BLOCK, &only, std::ptr::null_mut());
    }
}

/// A core dump of this process could take the place of the command's.
pub(super) fn die_of(signal: i32) -> ! {
    let _ = nix::sys::prctl::set_dumpable(false);
    suffer(signal);
    // A container's first process is deaf to its own signals.
    std::process::exit(128 + signal)
}

fn cpu_time() -> Duration {
    ClockId::CLOCK_PROCESS_CPUTIME_ID.now().map_or(Duration::ZERO, Duration::from)
}

fn take_signals(source: &SignalFd, mut parent: Pid) {
    loop {
        let wait =
            state().deadline.as_ref().map(|it| it.time.saturating_duration_since(Instant::now()));
        let timeout = wait.and_then(|wait| wait.try_into().ok()).unwrap_or(PollTimeout::NONE);
        let _ = poll(&mut [PollFd::new(source.as_fd(), PollFlags::POLLIN)], timeout);
        let signals = Vec::from_iter(std::iter::from_fn(|| source.read_signal().ok()?));
        let (mut state, arrived) = (state(), Instant::now());
        for signal in &signals {
            let is_child = signal.ssi_signo == libc::SIGCHLD as u32;
            let is_parents =
                signal.ssi_code == libc::SI_USER && signal.ssi_pid == parent.as_raw() as u32;
            if is_child && (is_parents || getppid() != parent) {
                parent = getppid();
                state.lose_parent(*signal);
            } else if !is_child || signal.ssi_code <= libc::SI_USER {
                state.take(signal, arrived);
            }
        }
        // Only now, so that the signal that has ended a command is always known before its end.
        if signals.iter().any(|signal| signal.ssi_signo == libc::SIGCHLD as u32) {
            state.follow_command();
        }
        state.relay.as_mut().and_then(Relay::stop_signal).inspect(|signal| suffer(*signal));
        state.keep_deadline();
    }
}

/// Under `nohup` a hangup is none of a recording's business, nor is Ctrl-C in a script's background.
fn ends_recording(signal: &siginfo) -> bool {
    let number = signal.ssi_signo as i32;
    let is_meant = number != libc::SIGHUP && signal.ssi_code != libc::SI_KERNEL;
    STOPS.iter().any(|stop| *stop as i32 == number)
        && (is_meant || !Inheritance::get().ignores(number))
}

impl State {
    fn take(&mut self, signal: &siginfo, arrived: Instant) {
        let number = signal.ssi_signo as i32;
        // These tell of commprobe's own limits and pipes.
        if signal.ssi_pid == std::process::id()
            || number == libc::SIGXCPU && signal.ssi_code == libc::SI_KERNEL
        {
            return;
        }
        if ends_recording(signal) {
            // `timeout` and a closing terminal each send theirs twice.
            let is_idle = match self.first_stop {
                Some(first) => arrived > first + LAST_MOMENT,
                None => self.is_recording_over,
            };
            self.first_stop.get_or_insert(arrived);
            if self.relay.is_none() && is_idle {
                let sooner =
                    self.deadline.take().map(|it| it.time).unwrap_or(arrived + LAST_MOMENT);
                let time = sooner.min(arrived + LAST_MOMENT);
                self.deadline = Some(Deadline { signal: number, time, work: None });
            } else if (number == libc::SIGTERM || self.end.is_some()) && self.deadline.is_none() {
                self.deadline = Some(Deadline::if_stuck(number));
            }
            request_stop();
            STOP_REQUESTED.notify_one();
        }
        match &mut self.relay {
            Some(relay) => relay.pass_on(signal, arrived),
            None if self.end.is_none() => self.early.push(*signal),
            None if number == libc::SIGQUIT => die_of(number),
            None if number == libc::SIGTSTP => suffer(number),
            None => {}
        }
    }

    fn lose_parent(&mut self, notice: siginfo) {
        match (&mut self.relay, Inheritance::get().parent_death_signal) {
            (Some(relay), _) => relay.lifeline = None,
            (None, 0) => {}
            (None, signal) => {
                let mut early = notice;
                (early.ssi_signo, early.ssi_code) = (signal as u32, libc::SI_USER);
                self.early.push(early);
            }
        }
    }

    fn follow_command(&mut self) {
        if let Some(end) = self.relay.as_ref().and_then(Relay::end) {
            (self.end, self.relay) = (Some(end), None);
            self.deadline = self.deadline.take().map(|it| Deadline::if_stuck(it.signal));
            HAS_COMMAND_ENDED.store(true, Relaxed);
            COMMAND_ENDED.notify_all();
        }
    }

    fn keep_deadline(&mut self) {
        let Some(due) = self.deadline.take_if(|it| it.time <= Instant::now()) else { return };
        match self.end {
            _ if self.relay.is_some()
                || due.work.is_some_and(|then| cpu_time() > then + LEAST_WORK) =>
            {
                self.deadline = Some(Deadline::if_stuck(due.signal));
            }
            Some(End::Exited(code)) if code != 0 => std::process::exit(code),
            Some(End::Killed(signal)) => die_of(signal),
            _ => die_of(due.signal),
        }
    }
}

impl Deadline {
    fn if_stuck(signal: i32) -> Self {
        Self { signal, time: Instant::now() + STUCK_AFTER, work: Some(cpu_time()) }
    }
}
