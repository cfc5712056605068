//! What is known about a queue pair when it is first seen.

use core::mem::offset_of;

use crate::verbs::{Address, AhAttr, Context, Device, QPS_RTR, QPT_RC, QPT_UC, Qp, QpAttr};
use crate::{Memory, Plain};

pub mod flag {
    /// The peer's number and address are filled in.
    pub const HAS_PEER: u8 = 1;
    /// The peer is addressed by GID, not by LID.
    pub const GLOBAL: u8 = 2;
    /// Its events are step marks, which also cover pickup, flush and handoff.
    pub const MARKED: u8 = 4;
    /// It had a peer before it was first seen.
    pub const WAS_CONNECTED: u8 = 16;
}

plain! {
    struct QueuePair[128] {
        address: Address,
        context: Address,
        send_cq: Address,
        recv_cq: Address,
        number: u32,
        peer_number: u32,
        peer_gid: [u8; 16],
        peer_lid: u16,
        gid_index: u8,
        port: u8,
        flags: u8,
        _padding: [u8; 3],
        device: [u8; 64],
    }
}

impl QueuePair {
    pub fn local(address: Address, qp: &Qp, device: &[u8]) -> Self {
        let mut described = Self::zeroed();
        described.set_local(address, qp);
        described.device.iter_mut().zip(device).for_each(|(slot, byte)| *slot = *byte);
        described
    }

    #[inline(always)]
    fn set_local(&mut self, address: Address, qp: &Qp) {
        self.address = address;
        self.context = qp.context;
        self.send_cq = qp.send_cq;
        self.recv_cq = qp.recv_cq;
        self.number = qp.qp_num;
        if qp.state >= QPS_RTR && (qp.qp_type == QPT_RC || qp.qp_type == QPT_UC) {
            self.flags |= flag::WAS_CONNECTED;
        }
    }

    /// Fills in this end from the `ibv_qp` at `address`. It works in place to spare eBPF's stack.
    #[inline(always)]
    pub fn read_local(&mut self, memory: &impl Memory, address: Address) -> Option<()> {
        let qp: Qp = memory.read(address)?;
        self.set_local(address, &qp);
        let device: Address = memory.read(field(qp.context, offset_of!(Context, device)))?;
        self.device = memory.read(field(device, offset_of!(Device, name)))?;
        Some(())
    }

    /// Fills in the far end from the `ibv_qp_attr` that connects the queue pair.
    #[inline(always)]
    pub fn read_peer(&mut self, memory: &impl Memory, attr: Address) -> Option<()> {
        let number = memory.read(field(attr, offset_of!(QpAttr, dest_qp_num)))?;
        self.set_peer(number, &memory.read(field(attr, offset_of!(QpAttr, ah_attr)))?);
        Some(())
    }

    #[inline(always)]
    pub fn set_peer(&mut self, number: u32, path: &AhAttr) {
        self.peer_number = number;
        self.peer_lid = path.dlid;
        self.port = path.port_num;
        self.flags |= flag::HAS_PEER;
        if path.is_global != 0 {
            self.flags |= flag::GLOBAL;
            self.peer_gid = path.dgid;
            self.gid_index = path.sgid_index;
        }
    }
}

/// The address of a field of the struct at `base`.
#[inline(always)]
pub const fn field(base: Address, offset: usize) -> Address {
    base.wrapping_add(offset as u64)
}
