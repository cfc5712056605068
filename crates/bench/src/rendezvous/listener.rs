//! The meeting port, at which the ranks that a launcher started report to rank 0.

use std::collections::{BTreeMap, VecDeque};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use commprobe_topology::cpu_list;
use humantime::format_duration;

use super::protocol::{Hello, Order};
use super::wire::await_any;
use super::{Launch, Peer, Wire};
use crate::signals::SIGNALS;

const MAX_HELLO: usize = 4096;
/// Beyond the ranks, this many connections may wait without having said who they are.
const MAX_STRANGERS: usize = 64;
const RETRY_AFTER: Duration = Duration::from_millis(20);

fn hello(launch: &Launch) -> Hello {
    let Launch { rank, ranks, ref job, .. } = *launch;
    Hello { job: job.clone(), version: env!("CARGO_PKG_VERSION").to_owned(), rank, ranks }
}

fn addresses(launch: &Launch) -> Result<Vec<SocketAddr>> {
    let found = (launch.host.as_str(), launch.port).to_socket_addrs();
    Ok(found.with_context(|| format!("cannot find {}: give --meet", launch.host))?.collect())
}

/// A name may lead to loopback here and elsewhere for the others, so only a literal keeps it there.
fn listen(launch: &Launch) -> Result<TcpListener> {
    let first = *addresses(launch)?.first().context("the meeting place has no address")?;
    let is_literal = launch.host == "localhost" || launch.host.parse::<IpAddr>().is_ok();
    let address = match first.ip() {
        loopback if is_literal && loopback.is_loopback() => loopback,
        IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let listener = TcpListener::bind((address, launch.port)).with_context(|| {
        format!("cannot listen on port {}: choose another with --meet HOST:PORT", launch.port)
    })?;
    // Hundreds of ranks may connect at once.
    nix::sys::socket::listen(&listener, nix::sys::socket::Backlog::MAXCONN)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// Rank 0's side: waits for all other ranks, and ignores anything else that connects.
pub fn admit(launch: &Launch, timeout: Duration) -> Result<Vec<Peer>> {
    let mut peers = BTreeMap::new();
    let admitted = fill(&mut peers, launch, timeout);
    if let Err(error) = &admitted {
        let leave = Order::Leave { error: Some(format!("{error:#}")) };
        peers.values_mut().for_each(|peer: &mut Peer| _ = peer.wire.send(&leave));
    }
    admitted.map(|()| peers.into_values().collect())
}

fn fill(peers: &mut BTreeMap<u32, Peer>, launch: &Launch, timeout: Duration) -> Result<()> {
    let (listener, own) = (listen(launch)?, hello(launch));
    let (mut strangers, mut waited) = (VecDeque::<Peer>::new(), Duration::ZERO);
    while peers.len() + 1 < launch.ranks as usize {
        ensure!(!SIGNALS.is_interrupted.load(Relaxed), "interrupted while the ranks were meeting");
        if waited >= timeout {
            let absent = (1..launch.ranks).filter(|rank| !peers.contains_key(rank));
            let absent: Vec<_> = absent.map(|rank| rank as u16).collect();
            bail!(
                "{} {} did not come to {}:{} within {}: check the launcher and the firewall, or \
                 give --meet or a longer --timeout",
                if absent.len() == 1 { "rank" } else { "ranks" },
                cpu_list::format(absent),
                launch.host,
                launch.port,
                format_duration(timeout),
            );
        }
        let sockets = strangers.iter().map(|stranger| stranger.wire.as_fd());
        let (ready, time) = await_any(sockets.chain([listener.as_fd()]), timeout / 8)?;
        // A stream of strangers must not stop the clock.
        waited += time.max(Duration::from_micros(100));
        for index in ready.into_iter().rev() {
            let Some(stranger) = strangers.get_mut(index) else { continue };
            let said = stranger.wire.fill().and_then(|()| stranger.wire.take::<Hello>());
            if matches!(said, Ok(None)) && stranger.wire.unread_bytes() < MAX_HELLO {
                continue;
            }
            if let (Ok(Some(said)), Some(peer)) = (said, strangers.remove(index))
                && (said.job == own.job && said.ranks == own.ranks)
                && (1..own.ranks).contains(&said.rank)
            {
                let (rank, version) = (said.rank, said.version);
                ensure!(
                    version == own.version,
                    "rank {rank} has commprobe {version}, and rank 0 has {}: install the same on all hosts",
                    own.version
                );
                peers.entry(rank).or_insert(peer);
            }
        }
        if let Ok(peer) = listener.accept().and_then(|(stream, _)| Peer::remote(stream, timeout)) {
            if strangers.len() > launch.ranks as usize + MAX_STRANGERS {
                strangers.pop_front();
            }
            strangers.push_back(peer);
        }
    }
    Ok(())
}

/// The other ranks' side.
pub fn connect(launch: &Launch, timeout: Duration) -> Result<Wire> {
    let (start, addresses) = (Instant::now(), addresses(launch)?);
    loop {
        let mut failure = None;
        for address in &addresses {
            match TcpStream::connect_timeout(address, timeout / 4) {
                Ok(stream) => {
                    stream.set_nodelay(true)?;
                    let mut wire = Wire::new(stream);
                    return Ok(wire.send(&hello(launch)).map(|()| wire)?);
                }
                Err(error) => failure = Some(error),
            }
        }
        if start.elapsed() >= timeout {
            bail!(
                "rank 0 did not open {}:{} within {} ({}): check that it started and the \
                 firewall, or give --meet with its host",
                launch.host,
                launch.port,
                format_duration(timeout),
                failure.map_or("no address".to_owned(), |error| error.to_string()),
            );
        }
        std::thread::sleep(RETRY_AFTER);
    }
}
