//! What a proxy needs from a transport, and how the two ends of a connection find each other.
//!
//! A connection carries one channel one way. Its transfers count from 0.

mod shm;
mod tcp;
mod verbs;

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context as _, Result};
use commprobe_abi::Plain;
use commprobe_abi::segment::{Declaration, Stream};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::verbs::Adapter;
use super::fifo::Slots;
use super::gpu::Gpu;
use super::plan::Transport;

/// What the receiver learns with a transfer's data.
#[derive(Clone, Copy, Default)]
pub struct Label {
    pub bytes: u32,
    /// The last iteration's, if the sender knows it.
    pub tag: u32,
}

impl Label {
    fn pack(self) -> u64 {
        u64::from(self.bytes) << 32 | u64::from(self.tag)
    }

    fn unpack(word: u64) -> Self {
        Self { bytes: (word >> 32) as u32, tag: word as u32 }
    }
}

pub trait Sender: Send {
    /// How many transfers may have been written to the slots by now. It may stop looking at `wanted`.
    fn writable(&mut self, wanted: u64) -> Result<u64>;

    /// Whether the receiver has room for `transfer`.
    fn is_cleared(&self, _transfer: u64) -> bool {
        true
    }

    fn post(&mut self, transfer: u64, label: Label) -> Result<()>;

    /// Something that was posted leaves only as `writable` is called.
    fn has_backlog(&self) -> bool {
        false
    }

    /// A slot becomes writable just as the receiver's NIC acknowledges it.
    fn acknowledges(&self) -> bool {
        false
    }
}

pub trait Receiver: Send {
    /// Polls for `transfer`, the oldest that has not arrived.
    fn arrival(&mut self, transfer: u64) -> Result<Option<Label>>;

    /// A poll may take long, since it copies the data.
    fn works_as_it_polls(&self) -> bool {
        false
    }

    /// Makes sure that the device can see the data. Tells whether that took any work.
    fn flush(&mut self, _transfer: u64) -> Result<bool> {
        Ok(false)
    }

    /// Tells the sender that there is room for `transfer`.
    fn grant(&mut self, transfer: u64) -> Result<()>;
}

/// What a rank brings to its connections.
pub struct Context<'a> {
    pub slot_elements: usize,
    pub address: IpAddr,
    pub adapter: Option<&'a Adapter>,
    pub gpu: Option<&'a Gpu>,
    pub wants_gdr: bool,
    pub always_flushes: bool,
    pub timeout: Duration,
}

/// How a GPU's data reaches a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum GpuPath {
    Direct,
    DmaBuf,
    PeerMemory,
    Staged,
}

pub struct Connected<T: ?Sized> {
    pub end: Box<T>,
    pub slots: Slots,
    pub declaration: Declaration,
    pub gpu_path: GpuPath,
}

/// An end that waits for its peer's offer. Every sender must connect before any receiver of its rank.
pub struct Pending<T: ?Sized> {
    pub offer: Value,
    pub connect: Box<dyn FnOnce(Value) -> Result<Connected<T>>>,
}

impl<T: ?Sized> Pending<T> {
    fn new<Offer: DeserializeOwned>(
        offer: impl Serialize,
        connect: impl FnOnce(Offer) -> Result<Connected<T>> + 'static,
    ) -> Result<Self> {
        let connect = Box::new(|offer| connect(serde_json::from_value(offer)?));
        Ok(Self { offer: serde_json::to_value(offer)?, connect })
    }
}

pub fn sender(transport: Transport, context: &Context) -> Result<Pending<dyn Sender>> {
    match transport {
        Transport::Shm => shm::sender(context, None),
        Transport::P2p => shm::sender(context, Some(context.gpu.context("p2p needs a GPU")?)),
        Transport::Tcp => tcp::sender(context),
        Transport::Verbs => verbs::sender(context),
    }
}

pub fn receiver(transport: Transport, context: &Context) -> Result<Pending<dyn Receiver>> {
    match transport {
        Transport::Shm => shm::receiver(context, None),
        Transport::P2p => shm::receiver(context, Some(context.gpu.context("p2p needs a GPU")?)),
        Transport::Tcp => tcp::receiver(context),
        Transport::Verbs => verbs::receiver(context),
    }
}

/// One of a connection's two ends. The receiver draws the `id`, which tells it from any other in the job.
fn stream(transport: Transport, id: u64, sends: bool) -> Declaration {
    let (key, is_in_memory) = ((id | 1) << 1 | u64::from(sends), transport.is_in_memory().into());
    let mut stream = Stream { key, transport: [0; _], is_in_memory };
    stream.transport.iter_mut().zip(transport.name().bytes()).for_each(|(slot, byte)| *slot = byte);
    Declaration { stream, ..Plain::zeroed() }
}
