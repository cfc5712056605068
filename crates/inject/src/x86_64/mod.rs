//! Finds a thread that can be borrowed, and has it start the one that loads the tap.

mod frame;
mod libraries;
mod safe_point;
mod seccomp;
mod stub;
mod thread;

use std::fs::{self, File};
use std::io::Write;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use commprobe_abi::injection::outcome;
use commprobe_abi::verbs::Address;
use commprobe_abi::{Memory, TAP_PREFIX};
use commprobe_host::heap::ProcessMemory;
use commprobe_host::{descriptors, process, untrusted};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};

use self::libraries::Libraries;
use self::seccomp::Filter;
use self::stub::{Block, Image, PAGE};
use self::thread::{Borrowed, Stopped};
use crate::Request;

const TO_FIND_A_THREAD: Duration = Duration::from_secs(2);
const TO_LOAD: Duration = Duration::from_secs(5);
const BETWEEN_LOOKS: Duration = Duration::from_millis(1);

pub fn load(request: &Request) -> Result<Duration> {
    load_under(request, Vec::new())
}

/// `tried` are seccomp filters under which loading is known to do no harm.
fn load_under(request: &Request, mut tried: Vec<Filter>) -> Result<Duration> {
    let pid = request.pid;
    let memory = ProcessMemory::open(pid).context("its memory cannot be read")?;
    let libraries = Libraries::of(pid, &memory)?;
    thread::take_precedence();
    let mut deadline = Instant::now() + TO_FIND_A_THREAD;
    while Instant::now() < deadline {
        ensure!(!process::is_stopped(pid), "it is stopped");
        for tid in safe_point::candidates(request, &libraries, &memory) {
            let Some(status) = untrusted::status(tid) else { continue };
            ensure!(status.tracerpid == 0, "a debugger is attached to it");
            ensure!(status.seccomp != Some(1), "it is in seccomp's strict mode");
            ensure!(!has_shadow_stack(tid), "it has a shadow stack");
            let room = safe_point::Stacks::of(pid).context("its maps cannot be read")?;
            let Some(thread) = Stopped::interrupt(pid, tid, &memory)? else { continue };
            if !safe_point::is_at_one(&thread, &status, &libraries, &room) {
                continue;
            }
            let filters = if status.seccomp == Some(2) { thread.filters()? } else { Vec::new() };
            if !filters.is_empty() && filters != tried {
                drop(thread);
                seccomp::rehearse(&filters)?;
                (tried, deadline) = (filters, Instant::now() + TO_FIND_A_THREAD);
                continue;
            }
            let own_tid = status.nspid.and_then(|ids| ids.last().copied()).unwrap_or(tid as i32);
            let began = thread.since;
            let block = start(thread.borrow(&libraries)?, own_tid, request, &libraries)?;
            return Ok(await_end(block, &memory)?.duration_since(began).unwrap_or_default());
        }
        std::thread::sleep(BETWEEN_LOOKS);
    }
    bail!("none of its threads came to a point at which it can be borrowed safely")
}

/// The processor would refuse the return through a signal frame that the kernel has not made.
fn has_shadow_stack(tid: u32) -> bool {
    let status = fs::read(format!("/proc/{tid}/status")).unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    status.lines().any(|line| line.starts_with("x86_Thread_features:") && line.contains("shstk"))
}

/// Gives the address of the block through which the new thread answers.
fn start(
    mut thread: Borrowed,
    own_tid: i32,
    request: &Request,
    libraries: &Libraries,
) -> Result<Address> {
    let image = Image::new(&request.queue_pairs, libraries, &format!("{TAP_PREFIX}.so"));
    let [data, code] = [libc::PROT_WRITE, libc::PROT_EXEC].map(|it| (libc::PROT_READ | it) as u64);
    let (bytes, private) = (image.len(), (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS) as u64);
    let base = thread.call(libc::SYS_mmap, [0, bytes, data, private, u64::MAX, 0]);
    let base = base.context("it can map no memory")?;
    let mut fd = None;
    let mut prepare = || -> Result<()> {
        // The file's name is in the image, and the file's number goes into it afterwards.
        thread.write(base, &image.at(base, 0, ""))?;
        thread
            .call(libc::SYS_mprotect, [base, PAGE, code, 0, 0, 0])
            .context("it may run no new code")?;
        let flags = (libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING).into();
        let made = thread.call(libc::SYS_memfd_create, [Image::file_name(base), flags, 0, 0, 0, 0]);
        let fd = *fd.insert(made.context("it can make no file in memory")?);
        fill(descriptors::copy_from(request.pid, fd as i32)?)?;
        // The loader would answer a path that it has seen before with the library of that time.
        let path = format!("/proc/self/task/{own_tid}/fd/{fd}");
        thread.write(base + PAGE, &image.at(base, fd, &path)[PAGE as usize..])
    };
    if let Err(error) = prepare() {
        fd.map(|fd| thread.call(libc::SYS_close, [fd, 0, 0, 0, 0, 0]));
        let _ = thread.call(libc::SYS_munmap, [base, bytes, 0, 0, 0, 0]);
        return Err(error);
    }
    thread.release_into(base).map(|()| base + PAGE)
}

fn fill(mut file: File) -> Result<()> {
    // Another of the job's threads may have put some other file under that number.
    let is_new = fcntl(&file, FcntlArg::F_GET_SEALS)? & libc::F_SEAL_SEAL == 0;
    ensure!(is_new && file.metadata()?.len() == 0, "its new file was swapped for another");
    file.write_all(commprobe_tap::LIBRARY)?;
    let seals = SealFlag::F_SEAL_SEAL
        | SealFlag::F_SEAL_SHRINK
        | SealFlag::F_SEAL_GROW
        | SealFlag::F_SEAL_WRITE;
    Ok(fcntl(&file, FcntlArg::F_ADD_SEALS(seals)).map(drop)?)
}

/// Gives when the borrowed thread went back to its work.
fn await_end(block: Address, memory: &ProcessMemory) -> Result<SystemTime> {
    let deadline = Instant::now() + TO_LOAD;
    while Instant::now() < deadline {
        std::thread::sleep(BETWEEN_LOOKS);
        let block: Block = memory.read(block).context("it has ended")?;
        match (block.outcome, block.released()) {
            (outcome::PENDING, _) | (outcome::JOINED, None) => {}
            (outcome::JOINED, Some(released)) => return Ok(released),
            (outcome::NO_THREAD, _) => bail!("it can start no thread"),
            (outcome::NO_RINGS, _) => bail!("the tap could get no memory for its rings"),
            _ => bail!("its loader says \"{}\"", block.error()),
        }
    }
    bail!("its loader did not answer within {TO_LOAD:?}")
}
