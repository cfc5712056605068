//! Loads the tap into a running process. `docs/internals/injection.md` says why that is safe.
//!
//! It runs in a helper process, so that neither a signal to the recorder nor a job that holds it up
//! stops it halfway.

#[cfg(target_arch = "x86_64")]
mod x86_64;

use std::io::{self, Read, Write};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use commprobe_abi::Plain;
use commprobe_abi::queue_pair::QueuePair;
use commprobe_host::helper;

#[cfg(target_arch = "x86_64")]
use self::x86_64::load;

pub struct Request {
    pub pid: u32,
    pub queue_pairs: Vec<QueuePair>,
    /// A thread that makes transfers, and is borrowed only if no other will do.
    pub proxy: Option<u32>,
}

/// Gives for how long one thread was held, or why the tap is not loaded.
pub fn inject(request: &Request) -> Result<Duration> {
    let mut command = helper::command("inject");
    command.args([request.pid].iter().chain(&request.proxy).map(u32::to_string));
    let mut helper =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    helper.stdin.take().context("no pipe")?.write_all(bytes_of(&request.queue_pairs))?;
    let answer = serde_json::from_slice(&helper.wait_with_output()?.stdout);
    let outcome: Result<_, String> = answer.context("the helper that loads it was stopped")?;
    outcome.map_err(|why| anyhow!(why))
}

/// The helper's side. The queue pairs come on its standard input.
pub fn serve(pid: u32, proxy: Option<u32>) -> Result<()> {
    let _ = nix::unistd::setsid();
    let mut bytes = Vec::new();
    io::stdin().read_to_end(&mut bytes)?;
    let queue_pairs = bytes.chunks(size_of::<QueuePair>()).filter_map(Plain::from_bytes).collect();
    let outcome = load(&Request { pid, queue_pairs, proxy }).map_err(|why| format!("{why:#}"));
    Ok(serde_json::to_writer(io::stdout(), &outcome)?)
}

#[cfg(not(target_arch = "x86_64"))]
fn load(_: &Request) -> Result<Duration> {
    Err(anyhow!("commprobe can do that only on x86-64"))
}

/// `T` must have no padding.
#[allow(unsafe_code)]
fn bytes_of<T: Plain>(values: &[T]) -> &[u8] {
    // SAFETY: the structs that this crate passes are integers without gaps.
    unsafe { std::slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) }
}
