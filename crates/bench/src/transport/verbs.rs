//! RDMA connections, in NCCL's pattern: the receiver writes a clear-to-send, and the sender
//! answers with a write with immediate.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use anyhow::{Context as _, Result};
use commprobe_abi::Plain;
use commprobe_abi::queue_pair::flag;
use commprobe_abi::segment::Declaration;
use commprobe_abi::verbs::{self, SendWrHead, Sge};
use commprobe_host::verbs::{Cq, Endpoint, Library, Nic, Port, Qp, Region};
use serde::{Deserialize, Serialize};

use super::{Connected, Context, GpuPath, Label, Pending, Receiver, Sender};
use crate::fifo::{SLOTS, Shape, Slots};
use crate::gpu::Gpu;
use crate::signals::TAG_BITS;

/// The size of NCCL's.
const CREDIT: Shape = Shape { header_bytes: 64, elements: 0 };
/// Unsignalled requests fill the send queue until a signalled one completes.
const SIGNAL_EVERY: u64 = 16;
/// An immediate is a length, as NCCL's is, unless this marks it as a tag.
const IS_TAG: u32 = !TAG_BITS;

/// An open NIC, and the port and GID to use.
pub struct Adapter {
    pub nic: Nic,
    port: Port,
}

impl Adapter {
    /// Those that have an active port.
    pub fn all(gid_index: Option<u8>) -> Result<Vec<Self>> {
        let usable = |nic: Nic| Some(Self { port: nic.active_port(gid_index)?, nic });
        Ok(Nic::each(Arc::new(Library::load()?)).filter_map(usable).collect())
    }

    pub fn port_number(&self) -> u8 {
        self.port.number
    }

    pub fn gid_index(&self) -> Option<u8> {
        self.port.gid_index()
    }
}

/// One end of a connection, and the memory that its peer writes to.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Offer {
    endpoint: Endpoint,
    address: u64,
    rkey: u32,
}

struct Buffers {
    region: Region,
    slots: Slots,
}

impl Buffers {
    fn on_host(nic: &Nic, shape: Shape) -> Result<Self> {
        let slots = Slots::private(shape)?;
        let region = nic
            .register(slots.memory.address(), shape.bytes(), None)
            .context("raise the limit with `ulimit -l unlimited`")?;
        Ok(Self { region, slots })
    }

    /// Nothing but trying tells whether the drivers allow GPUDirect RDMA.
    fn on_gpu(nic: &Nic, gpu: &Gpu, shape: Shape) -> Option<(Self, GpuPath)> {
        let memory = gpu.allocate(shape.bytes()).ok()?;
        let register = |file| nic.register(memory.address(), memory.bytes(), file).ok();
        let file = gpu.dma_buf(&memory);
        let (region, path) = match file.as_ref().and_then(|file| register(Some(file.as_fd()))) {
            Some(region) => (region, GpuPath::DmaBuf),
            None => (register(None)?, GpuPath::PeerMemory),
        };
        Some((Self { region, slots: Slots { memory, shape } }, path))
    }

    /// A request between the slot of `transfer` and the place `remote_addr` of a peer.
    fn request(&self, transfer: u64, length: u32, peer: &Offer) -> (SendWrHead, Sge) {
        let offset = self.slots.shape.header_offset(transfer) as u64;
        let (remote_addr, rkey) = (peer.address + offset, peer.rkey);
        let head = SendWrHead { wr_id: transfer, remote_addr, rkey, ..Plain::zeroed() };
        (head, Sge { addr: self.slots.memory.address() + offset, length, lkey: self.region.lkey })
    }

    fn offer(&self, endpoint: Endpoint) -> Offer {
        Offer { endpoint, address: self.slots.memory.address(), rkey: self.region.rkey }
    }
}

/// The fields are in the order in which they must be destroyed.
struct Queues {
    qp: Qp,
    /// It is connected to itself, to read back what has just arrived.
    flush_qp: Option<Qp>,
    cq: Cq,
    data: Buffers,
    credits: Buffers,
    gpu_path: GpuPath,
    port: Port,
}

impl Queues {
    fn new(context: &Context) -> Result<Self> {
        let Adapter { nic, port } = context.adapter.context("it has no RDMA NIC")?;
        let shape = Shape { header_bytes: 0, elements: context.slot_elements };
        let gpu = context.gpu.filter(|_| context.wants_gdr);
        let (data, gpu_path) = match gpu.and_then(|gpu| Buffers::on_gpu(nic, gpu, shape)) {
            Some(direct) => direct,
            None => (Buffers::on_host(nic, shape)?, GpuPath::Staged),
        };
        let (cq, credits) = (nic.cq()?, Buffers::on_host(nic, CREDIT)?);
        Ok(Self { qp: cq.qp()?, flush_qp: None, cq, data, credits, gpu_path, port: *port })
    }

    fn connect<T: ?Sized>(
        self,
        peer: &Offer,
        boxed: impl FnOnce(Self) -> Box<T>,
    ) -> Result<Connected<T>> {
        let mut queue_pair = self.qp.connect(&self.port, &peer.endpoint)?;
        queue_pair.flags |= flag::MARKED;
        let declaration = Declaration { queue_pair, ..Plain::zeroed() };
        let (slots, gpu_path) = (self.data.slots.clone(), self.gpu_path);
        Ok(Connected { end: boxed(self), slots, declaration, gpu_path })
    }
}

struct Writer {
    queues: Queues,
    peer: Offer,
    acknowledged: u64,
}

struct Reader {
    queues: Queues,
    peer: Offer,
    /// What arrived while a flush was awaited.
    arrived: VecDeque<Label>,
    last_length: u32,
}

pub fn sender(context: &Context) -> Result<Pending<dyn Sender>> {
    let queues = Queues::new(context)?;
    Pending::new(queues.credits.offer(queues.qp.endpoint(&queues.port)), move |peer: Offer| {
        queues.connect::<dyn Sender>(&peer, |queues| {
            Box::new(Writer { queues, peer, acknowledged: 0 })
        })
    })
}

pub fn receiver(context: &Context) -> Result<Pending<dyn Receiver>> {
    let mut queues = Queues::new(context)?;
    if context.always_flushes || queues.gpu_path != GpuPath::Staged {
        let qp = queues.cq.qp()?;
        qp.connect(&queues.port, &qp.endpoint(&queues.port))?;
        queues.flush_qp = Some(qp);
    }
    Pending::new(queues.data.offer(queues.qp.endpoint(&queues.port)), move |peer: Offer| {
        queues.connect::<dyn Receiver>(&peer, |queues| {
            Box::new(Reader { queues, peer, arrived: VecDeque::new(), last_length: 0 })
        })
    })
}

impl Sender for Writer {
    fn writable(&mut self, _wanted: u64) -> Result<u64> {
        self.acknowledged += u64::from(self.queues.cq.poll()?.is_some());
        Ok(self.acknowledged + SLOTS)
    }

    fn is_cleared(&self, transfer: u64) -> bool {
        self.queues.credits.slots.header(transfer).load(Acquire) == transfer + 1
    }

    fn post(&mut self, transfer: u64, Label { bytes, tag }: Label) -> Result<()> {
        let (head, buffer) = self.queues.data.request(transfer, bytes, &self.peer);
        let (opcode, send_flags) = (verbs::WR_RDMA_WRITE_WITH_IMM, verbs::SEND_SIGNALED);
        let imm_data = if tag == 0 { bytes } else { tag | IS_TAG };
        self.queues.qp.send(SendWrHead { opcode, send_flags, imm_data, ..head }, buffer)
    }

    fn acknowledges(&self) -> bool {
        true
    }
}

impl Reader {
    /// Takes one completion, if there is any, and gives its opcode.
    fn poll(&mut self) -> Result<Option<u32>> {
        let Some(completion) = self.queues.cq.poll()? else { return Ok(None) };
        if completion.opcode == verbs::WC_RECV_RDMA_WITH_IMM {
            let is_tag = completion.imm_data & IS_TAG != 0;
            let tag = if is_tag { completion.imm_data & TAG_BITS } else { 0 };
            self.arrived.push_back(Label { bytes: completion.byte_len, tag });
        }
        Ok(Some(completion.opcode))
    }
}

impl Receiver for Reader {
    fn arrival(&mut self, _transfer: u64) -> Result<Option<Label>> {
        while self.arrived.is_empty() && self.poll()?.is_some() {}
        Ok(self.arrived.pop_front().inspect(|label| self.last_length = label.bytes))
    }

    /// A read cannot pass the NIC's earlier writes, so once it is back they have reached the GPU.
    fn flush(&mut self, transfer: u64) -> Result<bool> {
        let Queues { flush_qp: Some(qp), data, credits, .. } = &self.queues else {
            return Ok(false);
        };
        if self.last_length == 0 {
            return Ok(false);
        }
        let (head, _) = data.request(transfer, 1, &data.offer(self.peer.endpoint));
        // The byte lands beyond the part of a credit's slot that is sent.
        let addr = credits.slots.memory.address() + CREDIT.header_bytes as u64;
        let (opcode, send_flags) = (verbs::WR_RDMA_READ, verbs::SEND_SIGNALED);
        let buffer = Sge { addr, length: 1, lkey: credits.region.lkey };
        qp.send(SendWrHead { opcode, send_flags, ..head }, buffer)?;
        while self.poll()? != Some(commprobe_host::verbs::WC_RDMA_READ) {}
        Ok(true)
    }

    fn grant(&mut self, transfer: u64) -> Result<()> {
        let Queues { qp, credits, .. } = &self.queues;
        qp.expect(transfer)?;
        credits.slots.header(transfer).store(transfer + 1, Release);
        let (head, buffer) = credits.request(transfer, CREDIT.header_bytes as u32, &self.peer);
        let send_flags =
            if transfer.is_multiple_of(SIGNAL_EVERY) { verbs::SEND_SIGNALED } else { 0 };
        qp.send(SendWrHead { opcode: verbs::WR_RDMA_WRITE, send_flags, ..head }, buffer)
    }
}
