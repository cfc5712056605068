//! The socket through which a launched process hands in its rings, however short its life.
//!
//! Each offer is a connection, because thousands of those can wait, and only ten datagrams.

use std::collections::VecDeque;
use std::fs::File;
use std::io::ErrorKind;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::Path;

use anyhow::Result;
use nix::sys::socket::{getsockopt, sockopt};

use super::memory::reopen;
use crate::descriptors::{self, Letter};
use crate::readers::untrusted;
use crate::secret;

const CALLERS_AT_ONCE: usize = 4096;
/// Of those that have connected and not yet spoken.
const MOST_WAITING: usize = 128;

pub struct Doorway {
    socket: UnixListener,
    waiting: VecDeque<UnixStream>,
    name: String,
    /// Anyone can see an abstract socket's name, but only the job has this.
    token: String,
}

impl Doorway {
    pub fn open() -> Result<Self> {
        let name = format!("commprobe-{}", secret::word());
        let socket = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
        socket.set_nonblocking(true)?;
        Ok(Self { socket, waiting: VecDeque::new(), name, token: secret::word() })
    }

    pub fn setting(&self) -> String {
        format!("{}:{}", self.name, self.token)
    }

    /// Each sender's pid, as the kernel vouches for it, and its rings. Those beyond `room` wait.
    pub fn receive(&mut self, room: usize) -> Vec<(u32, File)> {
        let new = self.socket.incoming().map_while(Result::ok).take(CALLERS_AT_ONCE);
        let new = new.filter(|caller| caller.set_nonblocking(true).is_ok());
        let mut offers = Vec::new();
        let mut earlier = std::mem::take(&mut self.waiting).into_iter();
        let mut callers = earlier.by_ref().chain(new);
        while offers.len() < room
            && let Some(caller) = callers.next()
        {
            match descriptors::receive(&caller) {
                Ok(letter) => offers.extend(self.offer_in(letter, &caller)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.waiting.drain(..self.waiting.len().saturating_sub(MOST_WAITING - 1));
                    self.waiting.push_back(caller);
                }
                Err(_) => {}
            }
        }
        self.waiting.extend(earlier);
        offers
    }

    fn offer_in(&self, letter: Letter, caller: &UnixStream) -> Option<(u32, File)> {
        let sent = letter.file.filter(|_| letter.text == self.token.as_bytes())?;
        let rings = reopen(Path::new(&untrusted::path_of(&sent))).ok()?;
        Some((getsockopt(caller, sockopt::PeerCredentials).ok()?.pid() as u32, rings))
    }
}
