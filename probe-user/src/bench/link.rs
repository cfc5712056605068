//! What a proxy needs from a transport.

use anyhow::Result;
use commprobe_abi::queue_pair::QueuePair;

use super::slots::Slots;

/// A rank's connections to the next rank and from the previous one. Transfers count from 0.
pub trait Link: Send {
    /// The outgoing and the incoming end.
    fn ends(&self) -> [(QueuePair, Slots); 2];

    /// How many transfers may have been written to the outgoing slots by now.
    fn writable(&mut self) -> Result<u64>;

    /// Whether the next rank has room for `transfer`.
    fn is_cleared(&self, transfer: u64) -> bool;

    fn post(&mut self, transfer: u64, bytes: u32) -> Result<()>;

    /// Polls for `transfer`, the oldest that has not arrived.
    fn has_arrived(&mut self, transfer: u64) -> Result<bool>;

    /// Tells the previous rank that there is room for `transfer`.
    fn grant(&mut self, transfer: u64) -> Result<()>;
}
