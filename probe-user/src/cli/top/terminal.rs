//! Takes over the terminal, passes its keys to the screen, and gives it back on every way out.

use std::io::{self, IsTerminal};
use std::mem::ManuallyDrop;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::Duration;
use std::{panic, thread};

use anyhow::{Context, Result, ensure};
use commprobe_capture::Output;
use commprobe_launch::signals;
use commprobe_text::escape::say;
use commprobe_text::terminal::{has_styles, is_dumb};
use commprobe_text::units::time;
use commprobe_trace::recent::Excerpt;
use commprobe_views::top::{Origin, Request, Screen};
use nix::poll::{PollFd, PollFlags, poll};
use ratatui::Terminal;
use ratatui::backend::CrosstermBackend;
use ratatui::crossterm::event::{self, Event};
use ratatui::crossterm::{cursor, execute, terminal};

use super::feed::Update;

const TICK_MS: u8 = 50;

static IS_TAKEN: AtomicBool = AtomicBool::new(false);
static MUST_LEAVE: AtomicBool = AtomicBool::new(false);

fn must_leave() -> bool {
    MUST_LEAVE.load(Relaxed) || signals::is_stop_requested()
}

pub fn is_usable() -> bool {
    io::stdin().is_terminal() && io::stdout().is_terminal() && !is_dumb()
}

struct Taken;

impl Taken {
    #[allow(unsafe_code)]
    fn new() -> io::Result<Self> {
        // SAFETY: the function is safe in a signal handler.
        unsafe { signal_hook_registry::register(libc::SIGQUIT, signals::request_stop) }?;
        let tell_of_panic = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            give_back();
            tell_of_panic(panic);
        }));
        IS_TAKEN.store(true, Relaxed);
        let taken = Self;
        terminal::enable_raw_mode()?;
        execute!(io::stdout(), terminal::EnterAlternateScreen)?;
        Ok(taken)
    }
}

impl Drop for Taken {
    fn drop(&mut self) {
        give_back();
    }
}

fn give_back() {
    MUST_LEAVE.store(true, Relaxed);
    if IS_TAKEN.swap(false, Relaxed) {
        let _ = execute!(io::stdout(), terminal::LeaveAlternateScreen, cursor::Show);
        let _ = terminal::disable_raw_mode();
    }
}

/// crossterm waits for the rest of a broken escape sequence, and spins on a terminal that has gone.
/// So it has a thread of its own, and is asked only while the terminal is there.
fn read_input(events: &Sender<Event>) -> Option<()> {
    let stdin = io::stdin();
    while !must_leave() {
        let mut watched = [PollFd::new(stdin.as_fd(), PollFlags::POLLIN)];
        let _ = poll(&mut watched, TICK_MS);
        watched[0].revents().filter(|state| state.difference(PollFlags::POLLIN).is_empty())?;
        while !must_leave() && event::poll(Duration::from_millis(1)).ok()? {
            events.send(event::read().ok()?).ok()?;
        }
    }
    Some(())
}

fn save(excerpt: Option<&Excerpt>, saved: &mut Vec<PathBuf>) -> Result<String> {
    let excerpt = excerpt.context("there is nothing to save yet")?;
    let output = Output::create_default().context("cannot save")?;
    let path = output.path.display();
    excerpt
        .write(&output.file)
        .inspect_err(|_| output.discard())
        .with_context(|| format!("cannot write {path}: make room, and press w again"))?;
    saved.push(output.path.clone());
    Ok(format!("Saved {} as {path}", time(excerpt.end.since(excerpt.start))))
}

pub fn show(updates: Receiver<Result<Update>>, origin: Origin) -> Result<()> {
    let mut saved = Vec::new();
    let shown = Taken::new()
        .context("cannot take over the terminal: pipe the output for plain lines")
        .and_then(|_taken| interact(&updates, origin, &mut saved));
    saved.iter().for_each(|path| say(&format!("a trace is in {}", path.display())));
    shown
}

fn interact(
    updates: &Receiver<Result<Update>>,
    origin: Origin,
    saved: &mut Vec<PathBuf>,
) -> Result<()> {
    // Dropping it would panic if the terminal has gone.
    let mut terminal = ManuallyDrop::new(Terminal::new(CrosstermBackend::new(io::stdout()))?);
    let (sender, events) = channel();
    thread::Builder::new().spawn(move || read_input(&sender))?;
    let mut screen = Screen::new(origin, has_styles());
    let (mut excerpt, mut waiting, mut is_stale) = (None, None::<Update>, true);
    while !must_leave() {
        if (origin == Origin::Live || !screen.is_paused())
            && let Ok(update) = updates.try_recv()
        {
            let update = update?;
            screen.remember(&update.snapshot);
            waiting = Some(update);
        }
        if let Some(update) = waiting.take_if(|_| !screen.is_paused()) {
            screen.show(update.snapshot);
            (excerpt, is_stale) = (Some(update.excerpt), true);
        }
        if std::mem::take(&mut is_stale) {
            let drawn = terminal.draw(|frame| screen.draw(frame)).map(drop);
            drawn.or_else(|error| if must_leave() { Ok(()) } else { Err(error) })?;
        }
        let first = match events.recv_timeout(Duration::from_millis(TICK_MS.into())) {
            Ok(event) => event,
            Err(RecvTimeoutError::Timeout) => continue,
            Err(RecvTimeoutError::Disconnected) => break,
        };
        is_stale = true;
        let keys = [first].into_iter().chain(events.try_iter());
        for key in keys.filter_map(|event| event.as_key_press_event()) {
            match screen.press(key) {
                Some(Request::Quit) => return Ok(()),
                Some(Request::Save) => {
                    screen
                        .tell(save(excerpt.as_ref(), saved).unwrap_or_else(|it| format!("{it:#}")));
                }
                None => {}
            }
        }
    }
    ensure!(IS_TAKEN.load(Relaxed), "the view failed");
    Ok(())
}
