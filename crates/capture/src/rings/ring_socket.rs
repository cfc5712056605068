//! The sockets through which a launched process hands in its rings, however short its life.
//!
//! Each offer is a connection, because thousands of those can wait, and only ten datagrams.

use std::collections::VecDeque;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use anyhow::Result;
use commprobe_abi::segment::Invitation;
use commprobe_host::descriptors::FdMessage;
use commprobe_host::reasons::OrLog;
use commprobe_host::{descriptors, secret, untrusted};
use commprobe_launch::as_invoker;
use nix::sys::socket::{getsockopt, sockopt};

use super::memory::reopen;
use crate::host;

const CALLERS_AT_ONCE: usize = 4096;
/// Of those that have connected and not yet spoken.
const MAX_WAITING: usize = 128;

/// A process's pid, as the kernel vouches for it, and its rings unless it could not send them.
pub type Offer = (u32, Option<File>);

pub struct RingSocket {
    sockets: Vec<UnixListener>,
    waiting: VecDeque<UnixStream>,
    name: String,
    /// Holds the socket for processes in other network namespaces.
    folder: Option<PathBuf>,
    token: String,
    /// The kernel turns callers away once more than this many wait.
    most_queued: usize,
    /// How many have been let in since none was left.
    in_a_row: usize,
}

/// Hosts may share the folder, and each can tell only of its own sockets whether they are dead.
fn prefix() -> String {
    let boot = host::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    format!("commprobe-{}-", boot.split('-').next().unwrap_or_default())
}

fn listen_in(folder: &Path, name: &str) -> io::Result<UnixListener> {
    // A socket's address is too short for some folders.
    let pinned = untrusted::pin(folder).ok_or(ErrorKind::NotFound)?;
    let (folder, prefix) = (PathBuf::from(untrusted::path_of(&pinned)), prefix());
    let entries = fs::read_dir(&folder)?.flatten();
    for entry in
        entries.filter(|it| it.file_name().as_encoded_bytes().starts_with(prefix.as_bytes()))
    {
        // A live socket would say that it is of another type.
        let tried = UnixDatagram::unbound()?.connect(entry.path());
        if tried.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused) {
            let _ = fs::remove_file(entry.path());
        }
    }
    let socket = UnixListener::bind(folder.join(name))?;
    fs::set_permissions(folder.join(name), Permissions::from_mode(0o666))?;
    Ok(socket)
}

impl RingSocket {
    /// A process that has loaded the tap can see its `folder`.
    pub fn open(folder: Option<&Path>) -> Result<Self> {
        let name = prefix() + &secret::word()?;
        let mut sockets = vec![UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?];
        sockets.extend(folder.and_then(|folder| {
            as_invoker(|| listen_in(folder, &name)).or_log(
                std::process::id(),
                "jobs in other network namespaces are found only by looking",
            )
        }));
        sockets.iter().try_for_each(|socket| socket.set_nonblocking(true))?;
        let most_queued = host::read("/proc/sys/net/core/somaxconn").and_then(|it| it.parse().ok());
        Ok(Self {
            folder: folder.filter(|_| sockets.len() > 1).map(Path::to_owned),
            sockets,
            waiting: VecDeque::new(),
            name,
            token: secret::word()?,
            most_queued: most_queued.unwrap_or(CALLERS_AT_ONCE),
            in_a_row: 0,
        })
    }

    pub fn invitation(&self, chunks: u32) -> String {
        let folder = self.folder.as_deref().and_then(Path::to_str).unwrap_or_default();
        let counts_cycles = commprobe_tap::clock::choose();
        Invitation { token: &self.token, counts_cycles, chunks, socket: &self.name, folder }
            .to_string()
    }

    pub fn wakeups(&self) -> impl Iterator<Item = io::Result<OwnedFd>> {
        self.sockets.iter().map(|socket| socket.try_clone().map(OwnedFd::from))
    }

    pub fn awaits_offers(&self) -> bool {
        !self.waiting.is_empty() || self.in_a_row > 0
    }

    pub fn may_have_turned_away(&self) -> bool {
        self.in_a_row > self.most_queued
    }

    /// Those beyond `room` wait.
    pub fn receive(&mut self, room: usize) -> Vec<Offer> {
        let mut let_in = 0;
        let new = self.sockets.iter().flat_map(|socket| socket.incoming().map_while(Result::ok));
        let new = new.take(CALLERS_AT_ONCE).inspect(|_| let_in += 1);
        let new = new.filter(|caller| caller.set_nonblocking(true).is_ok());
        let mut offers = Vec::new();
        let mut earlier = std::mem::take(&mut self.waiting).into_iter();
        let mut callers = earlier.by_ref().chain(new);
        while offers.len() < room
            && let Some(caller) = callers.next()
        {
            match descriptors::receive(&caller) {
                Ok(message) => offers.extend(self.offer_in(message, &caller)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.waiting.drain(..self.waiting.len().saturating_sub(MAX_WAITING - 1));
                    self.waiting.push_back(caller);
                }
                Err(error) => log::info!("a process's rings did not arrive: {error}"),
            }
        }
        self.waiting.extend(earlier);
        self.in_a_row += let_in;
        let is_empty = offers.len() < room && let_in < CALLERS_AT_ONCE;
        if is_empty && !self.may_have_turned_away() {
            self.in_a_row = 0;
        }
        offers
    }

    fn offer_in(&self, message: FdMessage, caller: &UnixStream) -> Option<Offer> {
        let pid = getsockopt(caller, sockopt::PeerCredentials).ok()?.pid() as u32;
        (message.text == self.token.as_bytes())
            .then_some(())
            .or_log(pid, "it has the wrong token")?;
        let rings = message.file.and_then(|sent| {
            reopen(Path::new(&untrusted::path_of(&sent))).or_log(pid, "its rings cannot be opened")
        });
        Some((pid, rings))
    }
}

impl Drop for RingSocket {
    fn drop(&mut self) {
        if let Some(folder) = &self.folder {
            let _ = as_invoker(|| fs::remove_file(folder.join(&self.name)));
        }
    }
}
