//! Connections over TCP. A slot is sent with its header, which holds its label. The
//! socket's own flow control stands for credits.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail, ensure};
use commprobe_host::secret;
use serde::{Deserialize, Serialize};

use super::{Connected, Context, GpuPath, Label, Pending, Receiver, Sender};
use crate::fifo::{ELEMENT_BYTES, SLOTS, Shape, Slots, slot_of};
use crate::plan::Transport;

const HEADER_BYTES: usize = 16;
/// A sender has written its token before it reports that it is connected.
const TOKEN_WAIT: Duration = Duration::from_millis(500);

#[derive(Serialize, Deserialize)]
struct Offer {
    id: u64,
    address: SocketAddr,
    token: u64,
}

struct End {
    stream: TcpStream,
    slots: Slots,
    /// How much of the oldest unfinished frame has been written or read.
    offset: usize,
    posted: u64,
    written: u64,
    lengths: [usize; SLOTS as usize],
}

fn connected<T: ?Sized>(
    stream: TcpStream,
    elements: usize,
    (id, sends): (u64, bool),
    boxed: fn(End) -> Box<T>,
) -> Result<Connected<T>> {
    stream.set_nodelay(true)?;
    stream.set_nonblocking(true)?;
    let slots = Slots::private(Shape { header_bytes: HEADER_BYTES, elements })?;
    let end =
        End { stream, slots: slots.clone(), offset: 0, posted: 0, written: 0, lengths: [0; _] };
    let declaration = super::stream(Transport::Tcp, id, sends);
    Ok(Connected { end: boxed(end), slots, declaration, gpu_path: GpuPath::Staged })
}

pub fn sender(context: &Context) -> Result<Pending<dyn Sender>> {
    let (elements, timeout) = (context.slot_elements, context.timeout / 2);
    Pending::new((), move |Offer { id, address, token }| {
        let mut stream = TcpStream::connect_timeout(&address, timeout)
            .with_context(|| format!("cannot reach {address}: choose an interface with --nic"))?;
        stream.write_all(&token.to_le_bytes())?;
        connected::<dyn Sender>(stream, elements, (id, true), |end| Box::new(end))
    })
}

pub fn receiver(context: &Context) -> Result<Pending<dyn Receiver>> {
    let listener = TcpListener::bind((context.address, 0))
        .with_context(|| format!("cannot listen on {}", context.address))?;
    listener.set_nonblocking(true)?;
    let (id, token, address) = (secret::number()?, secret::number()?, listener.local_addr()?);
    let (elements, timeout) = (context.slot_elements, context.timeout * 3 / 4);
    Pending::new(Offer { id, address, token }, move |()| {
        let stream = accept(&listener, token, Instant::now() + timeout)?;
        connected::<dyn Receiver>(stream, elements, (id, false), |end| Box::new(end))
    })
}

/// Passes over any connection that does not begin with `token`.
fn accept(listener: &TcpListener, token: u64, deadline: Instant) -> Result<TcpStream> {
    while Instant::now() < deadline {
        let Ok((mut stream, _)) = listener.accept() else {
            std::thread::sleep(Duration::from_micros(200));
            continue;
        };
        let mut said = [0; 8];
        stream.set_read_timeout(Some(TOKEN_WAIT))?;
        if stream.read_exact(&mut said).is_ok() && said == token.to_le_bytes() {
            return Ok(stream);
        }
    }
    bail!("it did not reach {}: check the firewall, or give --nic", listener.local_addr()?)
}

/// How many bytes a call on a non-blocking socket moved.
fn moved(result: io::Result<usize>) -> Result<usize> {
    match result {
        Ok(0) => bail!("the peer closed it"),
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
            Ok(0)
        }
        other => Ok(other?),
    }
}

impl End {
    fn write_backlog(&mut self) -> Result<()> {
        while self.has_backlog() {
            let frame = self.slots.frame(self.written, self.lengths[slot_of(self.written)]);
            self.offset += moved(self.stream.write(&frame[self.offset..]))?;
            if self.offset < frame.len() {
                break;
            }
            (self.offset, self.written) = (0, self.written + 1);
        }
        Ok(())
    }

    /// Tells whether the frame of `transfer` is there up to `bytes` of its data.
    fn read_up_to(&mut self, transfer: u64, bytes: usize) -> Result<bool> {
        let frame = self.slots.frame(transfer, bytes);
        if self.offset < frame.len() {
            self.offset += moved(self.stream.read(&mut frame[self.offset..]))?;
        }
        Ok(self.offset >= frame.len())
    }
}

impl Sender for End {
    fn writable(&mut self, _wanted: u64) -> Result<u64> {
        self.write_backlog()?;
        Ok(self.written + SLOTS)
    }

    fn post(&mut self, transfer: u64, label: Label) -> Result<()> {
        self.slots.header(transfer).store(label.pack().to_le(), Relaxed);
        self.lengths[slot_of(transfer)] = label.bytes as usize;
        self.posted = transfer + 1;
        self.write_backlog()
    }

    fn has_backlog(&self) -> bool {
        self.written < self.posted
    }
}

impl Receiver for End {
    fn arrival(&mut self, transfer: u64) -> Result<Option<Label>> {
        if !self.read_up_to(transfer, 0)? {
            return Ok(None);
        }
        let label = Label::unpack(u64::from_le(self.slots.header(transfer).load(Relaxed)));
        let bytes = label.bytes as usize;
        ensure!(bytes <= self.slots.shape.elements * ELEMENT_BYTES, "its data is garbled");
        if !self.read_up_to(transfer, bytes)? {
            return Ok(None);
        }
        self.offset = 0;
        Ok(Some(label))
    }

    fn works_as_it_polls(&self) -> bool {
        true
    }

    fn grant(&mut self, _transfer: u64) -> Result<()> {
        Ok(())
    }
}
