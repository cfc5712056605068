//! Connections within a host. The device writes straight into the receiver's slots, in shared memory
//! or on its GPU, so only the doorbell travels.

use std::fs::File;
use std::io::IoSlice;
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use anyhow::{Context as _, Result};
use commprobe_host::{descriptors, secret};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use serde::{Deserialize, Serialize};

use super::{Connected, Context, GpuPath, Label, Pending, Receiver, Sender, stream};
use crate::fifo::{LINE_BYTES, Memory, Shape, Slots};
use crate::gpu::Gpu;
use crate::plan::Transport;

/// The doorbell shares a cache line with the first data, so a small transfer costs one miss.
const CPU_HEADER_BYTES: usize = 16;

#[derive(Serialize, Deserialize)]
struct Offer {
    id: u64,
    /// Where to send the shared memory, and with what.
    socket: String,
    token: u64,
    gpu_handle: Option<Vec<u8>>,
}

/// Each slot's header is its doorbell and its label, and the credits follow the slots.
struct End {
    shared: Slots,
    known_credits: u64,
}

impl End {
    fn shape(context: &Context, is_direct: bool) -> Shape {
        let header_bytes = if context.gpu.is_some() { LINE_BYTES } else { CPU_HEADER_BYTES };
        Shape { header_bytes, elements: if is_direct { 0 } else { context.slot_elements } }
    }

    fn map(file: &File, shape: Shape) -> Result<Self> {
        let memory = Memory::shared(file, shape.bytes() + LINE_BYTES)?;
        Ok(Self { shared: Slots { memory, shape }, known_credits: 0 })
    }

    #[inline]
    fn credits(&self) -> &AtomicU64 {
        self.shared.memory.word(self.shared.shape.bytes())
    }

    #[inline]
    fn label(&self, transfer: u64) -> &AtomicU64 {
        self.shared.memory.word(self.shared.shape.header_offset(transfer) + size_of::<u64>())
    }

    fn connected<T: ?Sized>(
        self,
        on_gpu: Option<Slots>,
        (id, sends): (u64, bool),
        boxed: fn(Self) -> Box<T>,
    ) -> Connected<T> {
        let (transport, gpu_path) = match on_gpu {
            Some(_) => (Transport::P2p, GpuPath::Direct),
            None => (Transport::Shm, GpuPath::Staged),
        };
        let slots = on_gpu.unwrap_or_else(|| self.shared.clone());
        let declaration = stream(transport, id, sends);
        Connected { end: boxed(self), slots, declaration, gpu_path }
    }
}

pub fn sender(context: &Context, gpu: Option<&Gpu>) -> Result<Pending<dyn Sender>> {
    let (shape, gpu) = (End::shape(context, gpu.is_some()), gpu.cloned());
    let gpu_shape = Shape { header_bytes: 0, elements: context.slot_elements };
    Pending::new((), move |offer: Offer| {
        let file = File::from(memfd_create(c"commprobe-bench", MFdFlags::MFD_CLOEXEC)?);
        file.set_len((shape.bytes() + LINE_BYTES) as u64)?;
        let socket = UnixDatagram::unbound()?;
        socket.connect_addr(&SocketAddr::from_abstract_name(&offer.socket)?)?;
        sendmsg::<()>(
            socket.as_raw_fd(),
            &[IoSlice::new(&offer.token.to_le_bytes())],
            &[ControlMessage::ScmRights(&[file.as_raw_fd()])],
            MsgFlags::MSG_DONTWAIT,
            None,
        )?;
        let memory =
            gpu.zip(offer.gpu_handle).map(|(gpu, peers)| gpu.import(&peers, gpu_shape.bytes()));
        let on_gpu = memory.transpose()?.map(|memory| Slots { memory, shape: gpu_shape });
        let end = End::map(&file, shape)?;
        Ok(end.connected::<dyn Sender>(on_gpu, (offer.id, true), |end| Box::new(end)))
    })
}

pub fn receiver(context: &Context, gpu: Option<&Gpu>) -> Result<Pending<dyn Receiver>> {
    let (id, shape, token) =
        (secret::number()?, End::shape(context, gpu.is_some()), secret::number()?);
    let name = format!("commprobe-bench-{:x}", secret::number()?);
    let socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
    socket.set_read_timeout(Some(context.timeout))?;
    let gpu_shape = Shape { header_bytes: 0, elements: context.slot_elements };
    let memory = gpu.map(|gpu| gpu.allocate(gpu_shape.bytes())).transpose()?;
    let gpu_handle = gpu.zip(memory.as_ref()).map(|(gpu, own)| gpu.export(own)).transpose()?;
    Pending::new(Offer { id, socket: name, token, gpu_handle }, move |()| {
        let file = loop {
            let message =
                descriptors::receive(&socket).context("its shared memory did not come")?;
            if let Some(file) = message.file.filter(|_| message.text == token.to_le_bytes()) {
                break file;
            }
        };
        let on_gpu = memory.map(|memory| Slots { memory, shape: gpu_shape });
        let end = End::map(&file, shape)?;
        Ok(end.connected::<dyn Receiver>(on_gpu, (id, false), |end| Box::new(end)))
    })
}

impl Sender for End {
    fn writable(&mut self, wanted: u64) -> Result<u64> {
        // Each look takes the line from the receiver.
        if self.known_credits < wanted {
            self.known_credits = self.credits().load(Acquire);
        }
        Ok(self.known_credits)
    }

    fn post(&mut self, transfer: u64, label: Label) -> Result<()> {
        self.label(transfer).store(label.pack(), Relaxed);
        self.shared.header(transfer).store(transfer + 1, Release);
        Ok(())
    }
}

impl Receiver for End {
    fn arrival(&mut self, transfer: u64) -> Result<Option<Label>> {
        let has_rung = self.shared.header(transfer).load(Acquire) == transfer + 1;
        Ok(has_rung.then(|| Label::unpack(self.label(transfer).load(Relaxed))))
    }

    fn grant(&mut self, transfer: u64) -> Result<()> {
        self.credits().store(transfer + 1, Release);
        Ok(())
    }
}
