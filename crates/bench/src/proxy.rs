//! The proxy: posts what the device has filled, and polls for what it waits for.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use commprobe_abi::call::{Call, flag, kind};
use commprobe_report::Phase;

use super::fifo::{Port, SLOTS, slot_of};
use super::signals::{self, SIGNALS};
use super::spinner::Spinner;
use super::timebase::GpuClock;
use super::transport::{Label, Receiver, Sender};

/// Looking for credits can cost a cache miss, so it waits until the device is down to this many.
const FEW_SLOTS: u64 = 2;

pub struct Outgoing {
    end: Box<dyn Sender>,
    port: Port,
    posted: u64,
    /// When the next post was last held up for want of a credit.
    uncleared: u64,
    /// Present if the transport acknowledges, and the receiver's marks are on another host's clock.
    acknowledged: Option<u64>,
    drained: u64,
}

pub struct Incoming {
    end: Box<dyn Receiver>,
    port: Port,
    received: u64,
    granted: u64,
    drained: u64,
    arrived_bytes: u32,
    flushed: [u64; SLOTS as usize],
    /// An arrival that is being held back to lengthen its flight.
    held_until: Option<Instant>,
}

#[derive(Default)]
pub struct Proxy {
    pub outgoing: Vec<Outgoing>,
    pub incoming: Vec<Incoming>,
    /// Present if the device is a GPU, whose marks the proxy then makes.
    pub gpu_clock: Option<GpuClock>,
}

impl Proxy {
    /// Posts and grants what the device has finished with.
    #[inline]
    pub fn pass_on(&mut self, spinner: &mut Spinner) -> Result<()> {
        for link in &mut self.outgoing {
            link.send(spinner, &self.gpu_clock).with_context(|| lost(&link.port))?;
        }
        for link in &mut self.incoming {
            link.grant(spinner, &self.gpu_clock).with_context(|| lost(&link.port))?;
        }
        Ok(())
    }

    /// One pass of the loop. Tells whether the device may have more to do.
    #[inline]
    pub fn progress(&mut self, spinner: &mut Spinner) -> Result<bool> {
        self.pass_on(spinner)?;
        let (polled, mut has_moved) = (spinner.stamp(), false);
        for link in &mut self.outgoing {
            let moved = link.reclaim(spinner, polled, FEW_SLOTS);
            has_moved |= moved.with_context(|| lost(&link.port))?;
        }
        for link in &mut self.incoming {
            has_moved |= link.receive(spinner, polled).with_context(|| lost(&link.port))?;
        }
        Ok(has_moved)
    }

    /// The rank for which something is filled and not yet on its way.
    #[inline]
    pub fn unsent(&self) -> Option<u32> {
        let is_behind = |link: &&Outgoing| link.posted < link.filled() || link.end.has_backlog();
        self.outgoing.iter().find(is_behind).map(|link| link.port.peer)
    }

    /// Runs until the device is done, and all that it filled has arrived.
    pub fn run(&mut self, spinner: &mut Spinner) -> Result<()> {
        loop {
            let is_done = SIGNALS.is_done.load(Acquire);
            if !self.progress(spinner)? {
                spinner.relax();
            }
            let mut awaited = None;
            for link in self.outgoing.iter_mut().filter(|_| is_done) {
                let polled = spinner.stamp();
                link.reclaim(spinner, polled, SLOTS).with_context(|| lost(&link.port))?;
                if link.port.mailbox.allowed.0.load(Relaxed) < link.filled() + SLOTS {
                    awaited = Some(link.port.peer);
                }
            }
            match awaited {
                None if is_done => return Ok(()),
                None => ensure!(!SIGNALS.is_cancelled.load(Relaxed), Cancelled(None)),
                Some(peer) => check_patience(peer)?,
            }
        }
    }
}

fn lost(port: &Port) -> String {
    format!("its connection with rank {} failed", port.peer)
}

/// A wait was called off, and for which rank it was. Any other error is the likelier cause.
#[derive(Debug, thiserror::Error)]
#[error("it waited for {}", .0.map_or("its device".to_owned(), |rank| format!("rank {rank}")))]
pub struct Cancelled(pub Option<u32>);

#[inline]
pub fn check_patience(awaited: u32) -> Result<()> {
    ensure!(!SIGNALS.is_cancelled.load(Relaxed), Cancelled(Some(awaited)));
    Ok(())
}

impl Outgoing {
    pub fn new(end: Box<dyn Sender>, port: Port, is_remote: bool) -> Self {
        let acknowledged = (is_remote && end.acknowledges()).then_some(0);
        Self { end, port, posted: 0, uncleared: 0, acknowledged, drained: 0 }
    }

    #[inline]
    fn filled(&self) -> u64 {
        self.port.mailbox.from_device.0.done.load(Acquire)
    }

    #[inline]
    fn send(&mut self, spinner: &mut Spinner, gpu_clock: &Option<GpuClock>) -> Result<()> {
        let (device, transfer) = (&self.port.mailbox.from_device.0, self.posted);
        if transfer == self.filled() {
            return Ok(());
        }
        if !self.end.is_cleared(transfer) {
            self.uncleared = spinner.stamp();
            return Ok(());
        }
        let filled_at = device.stamps[slot_of(transfer)].load(Relaxed);
        let bytes = device.bytes[slot_of(transfer)].load(Relaxed);
        spinner.delay(Phase::Pickup, transfer);
        // A thread that is its own proxy has only just stamped the slot.
        let is_own = gpu_clock.is_none() && spinner.recent_stamp() == filled_at;
        let begin = if is_own { filled_at } else { spinner.stamp() };
        spinner.delay(Phase::Doorbell, transfer);
        spinner.start_work();
        self.end.post(transfer, Label { bytes, tag: SIGNALS.last_iteration.load(Relaxed) })?;
        let end = spinner.stamp();
        let filled_at = gpu_clock.map_or(filled_at, |clock| clock.stamp_at(filled_at).min(begin));
        let key = self.port.key;
        spinner.mark(transfer, Call::new(kind::READY, key, filled_at.max(self.uncleared), end));
        let flags = if self.acknowledged.is_some() { flag::SIGNALLED } else { 0 };
        spinner.mark(transfer, Call { bytes, flags, ..Call::new(kind::SENT, key, begin, end) });
        self.posted += 1;
        signals::count(&SIGNALS.transfers);
        Ok(())
    }

    /// Gives the device the slots that are free again, if it has fewer than `wanted`.
    #[inline]
    fn reclaim(&mut self, spinner: &mut Spinner, polled: u64, wanted: u64) -> Result<bool> {
        let allowed = &self.port.mailbox.allowed.0;
        let writable = self.end.writable(self.posted + wanted)?;
        if writable == allowed.load(Relaxed) {
            self.drained = polled;
            return Ok(false);
        }
        if let Some(acknowledged) = &mut self.acknowledged {
            let seen = Call::new(kind::ACKNOWLEDGED, self.port.key, self.drained, spinner.stamp());
            (*acknowledged..writable - SLOTS).for_each(|transfer| spinner.mark(transfer, seen));
            *acknowledged = writable - SLOTS;
        }
        allowed.store(writable, Release);
        Ok(true)
    }
}

impl Incoming {
    pub fn new(end: Box<dyn Receiver>, port: Port) -> Self {
        Self {
            end,
            port,
            received: 0,
            granted: 0,
            drained: 0,
            arrived_bytes: 0,
            flushed: [0; _],
            held_until: None,
        }
    }

    #[inline]
    fn grant(&mut self, spinner: &mut Spinner, gpu_clock: &Option<GpuClock>) -> Result<()> {
        let device = &self.port.mailbox.from_device.0;
        while self.granted < device.done.load(Acquire) + SLOTS {
            if let Some((clock, taken)) = gpu_clock.zip(self.granted.checked_sub(SLOTS)) {
                let at = clock.stamp_at(device.stamps[slot_of(taken)].load(Relaxed));
                // The clocks' error must not put it before its flush, or in the future.
                let at = at.min(spinner.stamp()).max(self.flushed[slot_of(taken)]);
                spinner.mark(taken, Call::new(kind::HANDOFF, self.port.key, at, at));
            }
            spinner.start_work();
            self.end.grant(self.granted)?;
            self.granted += 1;
        }
        Ok(())
    }

    #[inline]
    fn has_arrived(&mut self, spinner: &mut Spinner) -> Result<bool> {
        if self.held_until.is_none() {
            if self.end.works_as_it_polls() {
                spinner.start_work();
            }
            let Some(Label { bytes, tag }) = self.end.arrival(self.received)? else {
                return Ok(false);
            };
            self.arrived_bytes = bytes;
            if tag != 0 {
                SIGNALS.last_iteration.store(tag, Relaxed);
            }
            let Some(hold) = spinner.delays.get(Phase::Flight, self.received) else {
                return Ok(true);
            };
            self.held_until = Some(Instant::now() + hold);
        }
        Ok(self.held_until.take_if(|until| Instant::now() >= *until).is_some())
    }

    #[inline]
    fn receive(&mut self, spinner: &mut Spinner, polled: u64) -> Result<bool> {
        let transfer = self.received;
        if transfer == self.granted || !self.has_arrived(spinner)? {
            self.drained = polled;
            return Ok(false);
        }
        spinner.delay(Phase::Poll, transfer);
        let seen = spinner.stamp();
        let has_flushed = self.end.flush(transfer)?;
        spinner.delay(Phase::Flush, transfer);
        let flushed = if has_flushed { spinner.stamp() } else { spinner.recent_stamp() };
        self.flushed[slot_of(transfer)] = flushed;
        self.received += 1;
        self.port.mailbox.allowed.0.store(self.received, Release);
        let received = Call::new(kind::RECEIVED, self.port.key, self.drained, seen);
        spinner.mark(transfer, Call { bytes: self.arrived_bytes, ..received });
        spinner.mark(transfer, Call::new(kind::FLUSH, self.port.key, seen, flushed));
        signals::count(&SIGNALS.transfers);
        Ok(true)
    }
}
