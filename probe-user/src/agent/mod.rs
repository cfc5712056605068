//! The always-on agent. `docs/reference/agent.md` describes it.
//!
//! The recorder writes to a pipe, which `watch` analyses onto the `board`, which `http` serves.
//! Each has a thread, as do the `log` and the `dumps`, so that a slow client, reader or disk holds
//! up nothing else.

mod board;
mod dumps;
mod hangs;
mod http;
mod log;
mod losses;
mod news;
mod own_cost;
mod store;
mod watch;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{future, io};

use anyhow::{Context, Result, anyhow};
use commprobe_capture::Options;
use commprobe_launch::signals;
use commprobe_launch::signals::Scope;
use nix::fcntl::{FcntlArg, fcntl};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

use self::board::Board;
use self::dumps::Dumps;
use self::log::{Entry, Log};
use self::watch::Watch;

/// Some hundred thousand events, by which the analysis may lag before the recorder has to wait.
const PIPE_BYTES: i32 = 1 << 20;
/// How long the end waits for a disk or a reader.
const PATIENCE: Duration = Duration::from_secs(3);

pub struct Settings {
    pub listen: SocketAddr,
    pub dump_dir: Option<PathBuf>,
    pub dump_quota: u64,
    pub dump_every: Duration,
    pub keep: Duration,
    pub spike: Duration,
}

fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<JoinHandle<T>> {
    thread::Builder::new().spawn(work).context("cannot start a thread")
}

fn outcome(thread: JoinHandle<Result<()>>) -> Result<()> {
    thread.join().unwrap_or_else(|_| Err(anyhow!("one of the agent's threads failed")))
}

/// Returns once a signal has ended the recording.
pub fn run(options: Options, settings: &Settings) -> Result<()> {
    own_cost::map_large_blocks();
    signals::watch(Scope::Stops)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        let mut dump_signals = signal(SignalKind::user_defined1())?;
        let listener = TcpListener::bind(settings.listen).await.with_context(|| {
            format!("cannot listen on {} (--listen takes another address)", settings.listen)
        })?;
        let address = listener.local_addr()?;
        let (board, (log, log_written)) = (Arc::new(Board::new()), Log::start()?);
        let dumps = Dumps::start(settings, &board, &log)?;

        let (pipe, pipe_in) = io::pipe()?;
        let _ = fcntl(&pipe, FcntlArg::F_SETPIPE_SZ(PIPE_BYTES));
        let ((announce, begun), (end, ended)) = (oneshot::channel(), oneshot::channel::<()>());
        let watch = Watch::new(settings, Arc::clone(&board), log.clone(), dumps);
        let recorder = spawn(move || {
            let (pid, version) = (std::process::id(), env!("CARGO_PKG_VERSION"));
            commprobe_capture::record_until_stopped(&options, pipe_in, move || {
                log.write(&Entry::Listening { address, pid, version });
                let _ = announce.send(());
            })
        })?;
        let watcher = spawn(move || {
            let _end = end;
            watch.follow(pipe).context("cannot follow the recording")
        })?;

        if begun.await.is_ok() {
            let ask_for_dumps = async {
                while dump_signals.recv().await.is_some() {
                    board.ask_for_dump();
                }
                future::pending::<()>().await;
            };
            tokio::select! {
                _ = ended => {}
                () = ask_for_dumps => {}
                () = http::serve(listener, Arc::clone(&board)) => {}
            }
        }
        let (watched, recorded) = (outcome(watcher), outcome(recorder));
        // The dumps' thread holds the log open until it is done.
        let _ = tokio::time::timeout(PATIENCE, log_written).await;
        // To `main`, a broken pipe is a reader that has seen enough, and no failure.
        recorded.map_err(|error| anyhow!("{error:#}")).and(watched)
    })
}
