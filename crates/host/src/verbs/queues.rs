//! Completion queues and reliable connections.

use std::mem::transmute;

use anyhow::{Result, ensure};
use commprobe_abi::Plain;
use commprobe_abi::queue_pair::QueuePair;
use commprobe_abi::verbs::{
    self, Address, ContextPrefix, CqInitAttrEx, QpAttr, QpCap, QpInitAttrEx, RecvWr, SendWr,
    SendWrHead, Sge, Wc,
};

use super::{Nic, Port, created, read, succeeded};

const DEPTH: u32 = 64;

type Poll = unsafe extern "C" fn(Address, i32, &mut Wc) -> i32;
type Post<T> = unsafe extern "C" fn(Address, &mut T, &mut Address) -> i32;
type Create<T> = unsafe extern "C" fn(Address, &mut T) -> Address;

pub struct Cq {
    nic: Nic,
    pub address: Address,
}

pub struct Qp {
    nic: Nic,
    pub address: Address,
}

/// What a peer needs in order to connect.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub struct Endpoint {
    number: u32,
    lid: u16,
    gid: [u8; 16],
    mtu: u32,
}

impl Nic {
    pub fn cq(&self) -> Result<Cq> {
        // SAFETY: the context is open, and the zeros stand for no cookie, channel or vector.
        let address = unsafe { (self.library.create_cq)(self.context, 2 * DEPTH as i32, 0, 0, 0) };
        Ok(Cq { nic: self.clone(), address: created(address, "create a completion queue")? })
    }

    fn extensions(&self) -> Option<ContextPrefix> {
        let length = size_of::<ContextPrefix>() as u64;
        // SAFETY: an extended context has its size just before it, and the prefix within that size.
        unsafe {
            let is_extended = self.operations().abi_compat == verbs::ABI_IS_EXTENDED
                && read::<u64>(self.context - 8) >= length + size_of::<verbs::Context>() as u64;
            is_extended.then(|| read(self.context - length))
        }
    }

    /// Calls one of the context's optional constructors.
    fn create_extended<T>(&self, function: Address, attributes: &mut T) -> Option<Address> {
        // SAFETY: both callers pass the function that takes a `T`.
        let create = unsafe { transmute::<Address, Option<Create<T>>>(function) }?;
        // SAFETY: the context is open.
        Some(unsafe { create(self.context, attributes) }).filter(|address| *address != 0)
    }

    pub fn extended_cq(&self) -> Option<Cq> {
        let mut attributes = CqInitAttrEx { cqe: 2 * DEPTH, ..Plain::zeroed() };
        let address = self.create_extended(self.extensions()?.create_cq_ex, &mut attributes)?;
        Some(Cq { nic: self.clone(), address })
    }
}

impl Drop for Cq {
    fn drop(&mut self) {
        // SAFETY: the queue is never used again. The call refuses while a queue pair uses it.
        unsafe { (self.nic.library.destroy_cq)(self.address) };
    }
}

impl Drop for Qp {
    fn drop(&mut self) {
        // SAFETY: the queue pair is live, and never used again.
        unsafe { (self.nic.library.destroy_qp)(self.address) };
    }
}

impl Cq {
    fn qp_attributes(&self) -> QpInitAttrEx {
        let cap = QpCap {
            max_send_wr: DEPTH,
            max_recv_wr: DEPTH,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: 0,
        };
        let (send_cq, recv_cq) = (self.address, self.address);
        QpInitAttrEx { send_cq, recv_cq, cap, qp_type: verbs::QPT_RC, ..Plain::zeroed() }
    }

    /// A queue pair whose sends and receives both complete here.
    pub fn qp(&self) -> Result<Qp> {
        // SAFETY: the classic attributes are the start of the extended ones.
        let address =
            unsafe { (self.nic.library.create_qp)(self.nic.domain, &mut self.qp_attributes()) };
        Ok(Qp { nic: self.nic.clone(), address: created(address, "create a queue pair")? })
    }

    /// A queue pair with the `ibv_wr_*` functions of these `IBV_QP_EX_WITH_*` flags.
    pub fn extended_qp(&self, send_ops_flags: u64) -> Option<Qp> {
        let comp_mask = verbs::QP_INIT_ATTR_PD | verbs::QP_INIT_ATTR_SEND_OPS_FLAGS;
        let mut attributes =
            QpInitAttrEx { comp_mask, pd: self.nic.domain, send_ops_flags, ..self.qp_attributes() };
        let address =
            self.nic.create_extended(self.nic.extensions()?.create_qp_ex, &mut attributes)?;
        Some(Qp { nic: self.nic.clone(), address })
    }

    pub fn poll(&self) -> Result<Option<Wc>> {
        let mut wc = Wc::zeroed();
        // SAFETY: this is the context's own function, and there is room for one completion.
        let found = unsafe {
            transmute::<Address, Poll>(self.nic.operations().poll_cq)(self.address, 1, &mut wc)
        };
        ensure!(found >= 0, "cannot poll {}", self.nic.name);
        ensure!(
            wc.status == 0,
            "a transfer on {} failed with {}",
            self.nic.name,
            commprobe_text::names::status_name(wc.status as u8)
        );
        Ok((found > 0).then_some(wc))
    }
}

impl Qp {
    fn fields(&self) -> verbs::Qp {
        // SAFETY: the queue pair is live.
        unsafe { read(self.address) }
    }

    pub fn endpoint(&self, port: &Port) -> Endpoint {
        Endpoint {
            number: self.fields().qp_num,
            lid: port.lid,
            mtu: port.mtu,
            gid: port.gid.unwrap_or_default().1,
        }
    }

    fn modify(&self, mask: u32, mut attributes: QpAttr) -> Result<()> {
        // SAFETY: the queue pair is live, and the struct is whole.
        let code = unsafe {
            (self.nic.library.modify_qp)(self.address, &mut attributes, verbs::QP_STATE | mask)
        };
        succeeded(code, &format!("connect a queue pair on {}", self.nic.name))
    }

    /// Connects to `peer`, and describes the connection.
    pub fn connect(&self, port: &Port, peer: &Endpoint) -> Result<QueuePair> {
        use verbs::*;
        let ah_attr = AhAttr {
            dgid: peer.gid,
            sgid_index: port.gid.unwrap_or_default().0,
            hop_limit: 64,
            dlid: peer.lid,
            is_global: port.gid.is_some().into(),
            port_num: port.number,
            ..Plain::zeroed()
        };
        let all = QpAttr {
            path_mtu: port.mtu.min(peer.mtu),
            dest_qp_num: peer.number,
            qp_access_flags: super::REMOTE_ACCESS,
            ah_attr,
            max_rd_atomic: 1,
            max_dest_rd_atomic: 1,
            min_rnr_timer: 12,
            port_num: port.number,
            timeout: 18,
            retry_cnt: 7,
            rnr_retry: 7,
            ..Plain::zeroed()
        };
        let to_receive = QP_AV | QP_PATH_MTU | QP_DEST_QPN | QP_RQ_PSN | QP_MAX_DEST_RD_ATOMIC;
        for (qp_state, mask) in [
            (QPS_INIT, QP_PKEY_INDEX | QP_PORT | QP_ACCESS_FLAGS),
            (QPS_RTR, to_receive | QP_MIN_RNR_TIMER),
            (QPS_RTS, QP_TIMEOUT | QP_RETRY_CNT | QP_RNR_RETRY | QP_SQ_PSN | QP_MAX_QP_RD_ATOMIC),
        ] {
            self.modify(mask, QpAttr { qp_state, ..all })?;
        }
        let mut description =
            QueuePair::local(self.address, &self.fields(), self.nic.name.as_bytes());
        description.set_peer(peer.number, &ah_attr);
        Ok(description)
    }

    fn post<T>(&self, function: Address, mut request: T) -> Result<()> {
        // SAFETY: both callers pass the context's own function for a `T`. Keys guard the buffers.
        let code =
            unsafe { transmute::<Address, Post<T>>(function)(self.address, &mut request, &mut 0) };
        succeeded(code, "post a request")
    }

    /// Posts `head`, with `buffer` as its only buffer unless that is empty.
    pub fn send(&self, head: SendWrHead, buffer: Sge) -> Result<()> {
        let (sg_list, num_sge) = (&raw const buffer as Address, (buffer.length > 0).into());
        let request = SendWr { head: SendWrHead { sg_list, num_sge, ..head }, ..Plain::zeroed() };
        self.post(self.nic.operations().post_send, request)
    }

    /// Posts a receive without a buffer, for a write with immediate.
    pub fn expect(&self, wr_id: u64) -> Result<()> {
        self.post(self.nic.operations().post_recv, RecvWr { wr_id, ..Plain::zeroed() })
    }
}
