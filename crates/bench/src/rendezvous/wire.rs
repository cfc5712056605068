//! Lines of JSON over a stream socket.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::Serialize;
use serde::de::DeserializeOwned;

const MAX_LINE: usize = 16 << 20;

pub struct Wire {
    socket: File,
    unread: Vec<u8>,
}

impl Wire {
    pub fn new(socket: impl Into<OwnedFd>) -> Self {
        Self { socket: File::from(socket.into()), unread: Vec::new() }
    }

    /// A second handle, for sending from another thread.
    pub fn duplicate(&self) -> io::Result<Self> {
        self.socket.try_clone().map(Self::new)
    }

    pub fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        let mut line = serde_json::to_vec(message)?;
        line.push(b'\n');
        self.socket.write_all(&line)
    }

    /// Reads what has come, which blocks unless the socket is ready.
    pub fn fill(&mut self) -> io::Result<()> {
        let mut more = [0; 1 << 16];
        match self.socket.read(&mut more) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Ok(count) => self.unread.extend(&more[..count]),
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
        if self.unread.len() > MAX_LINE { Err(ErrorKind::InvalidData.into()) } else { Ok(()) }
    }

    pub fn unread_bytes(&self) -> usize {
        self.unread.len()
    }

    /// The next message that has been read whole.
    pub fn take<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        let Some(end) = memchr::memchr(b'\n', &self.unread) else { return Ok(None) };
        let message = serde_json::from_slice(&self.unread[..end])?;
        self.unread.drain(..=end);
        Ok(Some(message))
    }

    /// Gives nothing if the peer stays silent for `limit`.
    pub fn receive<T: DeserializeOwned>(
        &mut self,
        limit: Option<Duration>,
    ) -> io::Result<Option<T>> {
        let mut waited = Duration::ZERO;
        loop {
            if let Some(message) = self.take()? {
                return Ok(Some(message));
            }
            if let Some(limit) = limit {
                let (ready, time) = await_any([self.as_fd()], (limit / 4).min(limit - waited))?;
                waited += time;
                if waited >= limit {
                    return Ok(None);
                } else if ready.is_empty() {
                    continue;
                }
            }
            self.fill()?;
        }
    }
}

impl AsFd for Wire {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Gives which sockets can be read, and how long it waited. That is never more than `limit`, so
/// that suspending a whole job does not use up its time limits.
pub fn await_any<'a>(
    sockets: impl IntoIterator<Item = BorrowedFd<'a>>,
    limit: Duration,
) -> io::Result<(Vec<usize>, Duration)> {
    let mut watched: Vec<_> =
        sockets.into_iter().map(|socket| PollFd::new(socket, PollFlags::POLLIN)).collect();
    let (start, limit_ms) = (Instant::now(), limit.as_millis() + 1);
    match poll(&mut watched, PollTimeout::try_from(limit_ms).unwrap_or(PollTimeout::MAX)) {
        Ok(_) | Err(nix::Error::EINTR) => {}
        Err(error) => return Err(error.into()),
    }
    let ready = (0..watched.len()).filter(|index| watched[*index].any() != Some(false));
    Ok((ready.collect(), start.elapsed().min(limit)))
}
