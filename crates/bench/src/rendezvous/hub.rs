//! The coordinator's lines to the ranks.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::Child;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use nix::sys::signal::Signal;

use super::Wire;
use super::protocol::{Failure, Order, Reply};
use super::wire::await_any;
use crate::signals::SIGNALS;

/// Pings wake a thread in each rank, so there are only this many in a time limit.
const PINGS: u32 = 4;
/// After Ctrl-C, nobody wants to wait long for a rank that is silent.
const AFTER_INTERRUPT: Duration = Duration::from_secs(4);

pub struct Peer {
    pub(super) wire: Wire,
    child: Option<Child>,
    /// Its own address and the coordinator's, if it came over the network.
    addresses: Option<[IpAddr; 2]>,
    pub host: Option<String>,
    unanswered_pings: u32,
    progress: u64,
}

impl Peer {
    fn new(wire: Wire) -> Self {
        Self { wire, child: None, addresses: None, host: None, unanswered_pings: 0, progress: 0 }
    }

    pub(super) fn remote(stream: TcpStream, timeout: Duration) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_write_timeout(Some(timeout))?;
        let addresses =
            [stream.peer_addr()?, stream.local_addr()?].map(|at| at.ip().to_canonical());
        let addresses = Some(addresses).filter(|[own, _]| !own.is_loopback());
        Ok(Self { addresses, ..Self::new(Wire::new(stream)) })
    }

    /// Starts a rank as a child of this process, which the kernel kills when this one ends.
    pub fn start(rank: u32, timeout: Duration) -> Result<Self> {
        let (own, theirs) = UnixStream::pair()?;
        own.set_write_timeout(Some(timeout))?;
        let child = commprobe_host::helper::command("rank")
            .env("RANK", rank.to_string())
            // The marks say more than the tap, which would record each transfer a second time.
            .envs([commprobe_host::preload::own_without_tap()])
            .stdin(OwnedFd::from(theirs))
            .spawn()
            .with_context(|| format!("cannot start rank {rank}"))?;
        Ok(Self { child: Some(child), ..Self::new(Wire::new(own)) })
    }
}

/// Each rank's reply, or why it failed.
pub type Replies = BTreeMap<u32, Result<Reply, Failure>>;

pub struct Hub {
    /// By rank.
    pub peers: Vec<Peer>,
    timeout: Duration,
    /// How long it may be before any rank gets anything done.
    patience: Duration,
    since_ping: Duration,
    has_interrupted: bool,
}

impl Hub {
    /// `longest_pause` is how long the ranks may stand still on purpose.
    pub fn new(peers: Vec<Peer>, timeout: Duration, longest_pause: Duration) -> Self {
        let patience = timeout + longest_pause;
        Self { peers, timeout, patience, since_ping: Duration::ZERO, has_interrupted: false }
    }

    pub fn name(&self, rank: u32) -> String {
        let is_spread = self.peers.iter().any(|peer| peer.addresses.is_some());
        match self.peers[rank as usize].host.as_ref().filter(|_| is_spread) {
            Some(host) => format!("rank {rank} on {host}"),
            None => format!("rank {rank}"),
        }
    }

    /// An address at which the other ranks can reach this one.
    pub fn address(&self, rank: u32) -> IpAddr {
        let coordinators = || self.peers.iter().find_map(|peer| Some(peer.addresses?[1]));
        let own = self.peers[rank as usize].addresses.map(|[own, _]| own);
        own.or_else(coordinators).unwrap_or(Ipv4Addr::LOCALHOST.into())
    }

    /// Gives orders, and waits for all replies. When a rank fails, the others of its team are told to
    /// give up. A rank that is dead or silent is an error.
    pub fn ask(&mut self, teams: Vec<Vec<(u32, Order)>>) -> Result<Replies> {
        let mut awaited = BTreeMap::new();
        for (team, orders) in teams.into_iter().enumerate() {
            for (rank, order) in orders {
                self.send(rank, &order)?;
                awaited.insert(rank, team);
            }
        }
        let (mut replies, mut idle) = (Replies::new(), Duration::ZERO);
        while !awaited.is_empty() {
            if SIGNALS.is_interrupted.load(Relaxed) && !self.has_interrupted {
                self.has_interrupted = true;
                self.tell(0..self.peers.len() as u32, &Order::Interrupt)?;
            }
            let limit = if self.has_interrupted { AFTER_INTERRUPT } else { self.timeout };
            let period = limit.min(self.timeout) / PINGS;
            let sockets = self.peers.iter().map(|peer| peer.wire.as_fd());
            let (ready, waited) = await_any(sockets, period.saturating_sub(self.since_ping))?;
            for rank in ready.into_iter().map(|index| index as u32) {
                for reply in self.read(rank)? {
                    let peer = &mut self.peers[rank as usize];
                    peer.unanswered_pings = 0;
                    let reply = match reply {
                        Reply::Pong { progress } => {
                            if std::mem::replace(&mut peer.progress, progress) != progress {
                                idle = Duration::ZERO;
                            }
                            continue;
                        }
                        Reply::Failed(why) => Err(why),
                        reply => Ok(reply),
                    };
                    let team = awaited.remove(&rank).context("a rank spoke out of turn")?;
                    if reply.is_err() {
                        let mates = awaited.iter().filter(|other| *other.1 == team);
                        self.tell(mates.map(|mate| *mate.0), &Order::Cancel)?;
                    }
                    replies.insert(rank, reply);
                }
            }
            self.since_ping += waited;
            if self.since_ping >= period {
                idle += period;
                self.ping(idle, awaited.keys().copied().collect())?;
            }
        }
        Ok(replies)
    }

    fn ping(&mut self, idle: Duration, awaited: Vec<u32>) -> Result<()> {
        if let Some(rank) = self.peers.iter().position(|peer| peer.unanswered_pings >= PINGS - 1) {
            bail!(
                "{} stopped answering: it is suspended, or its host is cut off",
                self.name(rank as u32)
            );
        }
        if let Some(rank) = awaited.first().filter(|_| idle > self.patience + self.timeout) {
            bail!("{} is stuck in a call to a driver, and does not give up", self.name(*rank));
        }
        if idle > self.patience {
            self.tell(awaited, &Order::Cancel)?;
        }
        self.since_ping = Duration::ZERO;
        self.peers.iter_mut().for_each(|peer| peer.unanswered_pings += 1);
        self.tell(0..self.peers.len() as u32, &Order::Ping)
    }

    fn tell(&mut self, ranks: impl IntoIterator<Item = u32>, order: &Order) -> Result<()> {
        ranks.into_iter().try_for_each(|rank| self.send(rank, order))
    }

    fn send(&mut self, rank: u32, order: &Order) -> Result<()> {
        self.peers[rank as usize].wire.send(order).map_err(|error| self.obituary(rank, &error))
    }

    fn read(&mut self, rank: u32) -> Result<Vec<Reply>> {
        let wire = &mut self.peers[rank as usize].wire;
        let replies =
            wire.fill().and_then(|()| std::iter::from_fn(|| wire.take().transpose()).collect());
        replies.map_err(|error| self.obituary(rank, &error))
    }

    fn obituary(&mut self, rank: u32, error: &io::Error) -> anyhow::Error {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        let name = self.name(rank);
        if !matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof) {
            return anyhow!("the line to {name} failed: {error}");
        }
        let status = self.peers[rank as usize].child.as_mut().and_then(|child| child.wait().ok());
        match status.and_then(|status| Signal::try_from(status.signal()?).ok()) {
            Some(signal) => anyhow!("{name} was killed by {signal}"),
            None => anyhow!("{name} has died"),
        }
    }

    /// Sends the ranks home. After an error, this process's own ranks go without a word.
    pub fn close(mut self, error: Option<&anyhow::Error>) {
        let leave = Order::Leave { error: error.map(|error| format!("{error:#}")) };
        for peer in &mut self.peers {
            match &mut peer.child {
                Some(child) if error.is_some() => _ = child.kill(),
                _ => _ = peer.wire.send(&leave),
            }
        }
        self.peers.iter_mut().flat_map(|peer| &mut peer.child).for_each(|child| _ = child.wait());
    }
}
