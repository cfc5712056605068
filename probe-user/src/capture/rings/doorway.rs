//! The socket through which a launched process hands in its rings, however short its life.

use std::fs::File;
use std::io::Read;
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::Path;

use anyhow::Result;
use nix::sys::socket::{setsockopt, sockopt};

use super::segment::reopen;
use crate::descriptors;

const MESSAGES_AT_ONCE: usize = 64;

pub struct Doorway {
    socket: UnixDatagram,
    name: String,
    /// Anyone can see an abstract socket's name, but only the job has this.
    token: String,
}

fn random_word() -> Result<String> {
    let mut bytes = [0; 16];
    File::open("/dev/urandom")?.read_exact(&mut bytes)?;
    Ok(format!("{:032x}", u128::from_ne_bytes(bytes)))
}

impl Doorway {
    pub fn open() -> Result<Self> {
        let name = format!("commprobe-{}", random_word()?);
        let socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
        setsockopt(&socket, sockopt::PassCred, &true)?;
        socket.set_nonblocking(true)?;
        Ok(Self { socket, name, token: random_word()? })
    }

    pub fn setting(&self) -> String {
        format!("{}:{}", self.name, self.token)
    }

    /// The next sender's pid, as the kernel vouches for it, and its rings.
    pub fn receive(&self) -> Option<(u32, File)> {
        for _ in 0..MESSAGES_AT_ONCE {
            let letter = descriptors::receive(&self.socket).ok()?;
            if let Some((pid, sent)) = letter.pid.zip(letter.file)
                && letter.text == self.token.as_bytes()
                && let Ok(file) = reopen(Path::new(&format!("/proc/self/fd/{}", sent.as_raw_fd())))
            {
                return Some((pid, file));
            }
        }
        None
    }
}
