//! Reads a file that a job has mapped, also where only the job's user may.
//!
//! FUSE turns away all other users, and root too. A helper then becomes that user, and reads on request.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Stdio};

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns};
use nix::unistd::{self, Gid, Uid};

use crate::{helper, untrusted};

const MAX_PIECE_BYTES: u64 = 1 << 20;

/// A device and an inode, unless the file system does not tell this process.
pub type Identity = Option<(u64, u64)>;

pub fn identity(pinned: &File) -> Identity {
    pinned.metadata().ok().map(|metadata| (metadata.dev(), metadata.ino()))
}

pub enum MappedFile {
    Open(File),
    Relayed(Relay),
}

pub struct Relay {
    helper: Child,
    socket: UnixStream,
    length: u64,
    position: u64,
}

fn read_word(socket: &mut impl Read) -> io::Result<u64> {
    let mut bytes = [0; 8];
    socket.read_exact(&mut bytes).map(|()| u64::from_ne_bytes(bytes))
}

impl MappedFile {
    pub fn open(pid: u32, path: &Path) -> Option<Self> {
        let pinned = untrusted::pin(path)?;
        match identity(&pinned) {
            Some(_) => untrusted::open(&pinned).map(Self::Open),
            None => Relay::start(pid, pinned).ok().map(Self::Relayed),
        }
    }

    pub fn identity(&self) -> Identity {
        if let Self::Open(file) = self { identity(file) } else { None }
    }
}

impl Relay {
    fn start(pid: u32, pinned: File) -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        let helper = helper::command("relay-file")
            .arg(pid.to_string())
            .stdin(pinned)
            .stdout(OwnedFd::from(theirs))
            .stderr(Stdio::null())
            .spawn()?;
        let mut relay = Self { helper, socket, length: 0, position: 0 };
        relay.length = read_word(&mut relay.socket)?;
        Ok(relay)
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        let _ = self.helper.kill().and_then(|()| self.helper.wait());
    }
}

impl Read for MappedFile {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let relay = match self {
            Self::Open(file) => return file.read(bytes),
            Self::Relayed(relay) => relay,
        };
        let left = relay.length.saturating_sub(relay.position);
        let count = left.min(bytes.len() as u64).min(MAX_PIECE_BYTES);
        relay.socket.write_all([relay.position, count].map(u64::to_ne_bytes).as_flattened())?;
        relay.socket.read_exact(&mut bytes[..count as usize])?;
        relay.position += count;
        Ok(count as usize)
    }
}

impl Seek for MappedFile {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let relay = match self {
            Self::Open(file) => return file.seek(to),
            Self::Relayed(relay) => relay,
        };
        relay.position = match to {
            SeekFrom::Start(position) => position,
            SeekFrom::End(by) => relay.length.saturating_add_signed(by),
            SeekFrom::Current(by) => relay.position.saturating_add_signed(by),
        };
        Ok(relay.position)
    }
}

fn become_user_of(pid: u32) -> Result<()> {
    let status = untrusted::status(pid).context("the process has gone")?;
    let (uid, gid) = (Uid::from_raw(status.euid), Gid::from_raw(status.egid));
    let namespace = File::open(format!("/proc/{pid}/ns/user"))?;
    // SAFETY: it takes no pointer. Entering the namespace needs the capabilities that this keeps.
    unsafe { libc::prctl(libc::PR_SET_SECUREBITS, libc::SECBIT_NO_SETUID_FIXUP as libc::c_ulong) };
    unistd::setgroups(&[])?;
    unistd::setresgid(gid, gid, gid)?;
    unistd::setresuid(uid, uid, uid)?;
    // It fails for the namespace that this process is in already.
    let _ = setns(namespace, CloneFlags::CLONE_NEWUSER);
    Ok(())
}

/// The helper's side. Its standard input names the file, and its standard output is the socket.
pub fn relay(pid: u32) -> Result<()> {
    become_user_of(pid)?;
    let pinned = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let file = untrusted::open(&pinned).context("the file cannot be opened")?;
    let mut socket = UnixStream::from(io::stdout().as_fd().try_clone_to_owned()?);
    socket.write_all(&file.metadata()?.len().to_ne_bytes())?;
    while let Ok(position) = read_word(&mut socket) {
        let mut bytes = vec![0; read_word(&mut socket)?.min(MAX_PIECE_BYTES) as usize];
        file.read_exact_at(&mut bytes, position)?;
        socket.write_all(&bytes)?;
    }
    Ok(())
}
