//! Opens and connects the ends that a rank's schedule needs.

use std::collections::BTreeMap;

use anyhow::{Context as _, Result};

use crate::device::Ports;
use crate::fifo::{Mailbox, Port};
use crate::proxy::{Incoming, Outgoing, Proxy};
use crate::rendezvous::protocol::{Edge, End, Offer, Session};
use crate::transport;
use crate::transport::{Connected, Context, GpuPath, Pending, Receiver, Sender};

pub struct Opened {
    session: Session,
    senders: Vec<(End, Pending<dyn Sender>)>,
    receivers: Vec<(End, Pending<dyn Receiver>)>,
}

pub struct Connections {
    pub session: Session,
    pub proxy: Proxy,
    pub ports: Ports,
    /// In the order of the ports.
    pub ends: Vec<End>,
    /// The least direct of them.
    pub gpu_path: Option<GpuPath>,
}

impl Session {
    fn is_remote(&self, edge: Edge) -> bool {
        self.members[edge.from].host != self.members[edge.to].host
    }

    fn peer(&self, end: End) -> u32 {
        self.members[end.opposite().position()].rank
    }
}

impl Opened {
    pub fn new(session: Session, context: &Context) -> Result<(Self, Vec<Offer>)> {
        let (own, [to, from]) = (session.position, session.schedule.peers(session.position));
        let (mut senders, mut receivers, mut offers) = (Vec::new(), Vec::new(), Vec::new());
        let transport = |edge| match session.is_remote(edge) {
            true => session.between_hosts,
            false => session.within_host,
        };
        for channel in 0..session.schedule.channels {
            for edge in to.iter().map(|to| Edge { from: own, to: *to, channel }) {
                let (end, new) =
                    (End { edge, sends: true }, transport::sender(transport(edge), context)?);
                offers.push(Offer { addressee: end.opposite(), content: new.offer.clone() });
                senders.push((end, new));
            }
            for edge in from.iter().map(|from| Edge { from: *from, to: own, channel }) {
                let (end, new) =
                    (End { edge, sends: false }, transport::receiver(transport(edge), context)?);
                offers.push(Offer { addressee: end.opposite(), content: new.offer.clone() });
                receivers.push((end, new));
            }
        }
        Ok((Self { session, senders, receivers }, offers))
    }

    pub fn connect(self, offers: Vec<Offer>) -> Result<Connections> {
        let Self { session, senders, receivers } = self;
        let (mailboxes, unused) = Mailbox::allocate(senders.len() + receivers.len())?;
        let mut joiner = Joiner {
            offers: offers.into_iter().map(|offer| (offer.addressee, offer.content)).collect(),
            unused,
            made: Connections {
                session,
                proxy: Proxy::default(),
                ports: Ports { all: Vec::new(), mailboxes },
                ends: Vec::new(),
                gpu_path: None,
            },
        };
        for (end, pending) in senders {
            let (sender, port) = joiner.join(end, pending)?;
            let is_remote = joiner.made.session.is_remote(end.edge);
            joiner.made.proxy.outgoing.push(Outgoing::new(sender, port, is_remote));
        }
        for (end, pending) in receivers {
            let (receiver, port) = joiner.join(end, pending)?;
            joiner.made.proxy.incoming.push(Incoming::new(receiver, port));
        }
        Ok(joiner.made)
    }
}

struct Joiner {
    offers: BTreeMap<End, serde_json::Value>,
    unused: &'static [Mailbox],
    made: Connections,
}

impl Joiner {
    fn join<T: ?Sized>(&mut self, end: End, pending: Pending<T>) -> Result<(Box<T>, Port)> {
        let peer = self.made.session.peer(end);
        let offer = self.offers.remove(&end).context("it made no offer");
        let Connected { end: connected, slots, declaration, gpu_path } = offer
            .and_then(pending.connect)
            .with_context(|| format!("it cannot connect with rank {peer}"))?;
        commprobe_tap::declare(&declaration);
        let (mailbox, key) = (&self.unused[self.made.ends.len()], declaration.key());
        let port = Port { mailbox, slots, key, peer };
        self.made.ports.all.push(port.clone());
        self.made.ends.push(end);
        self.made.gpu_path = self.made.gpu_path.max(Some(gpu_path));
        Ok((connected, port))
    }
}
