//! Two connected queue pairs on the lab's device. Any failure is a panic.

use std::mem::{offset_of, zeroed};
use std::ptr::null_mut;

use rdma_sys::*;

const GID_INDEX: u8 = 1;
const DEPTH: u32 = 64;
pub const BUFFER_BYTES: u32 = 8192;

pub struct Loopback {
    pub sender: *mut ibv_qp,
    pub receiver: *mut ibv_qp,
    pub cq: *mut ibv_cq_ex,
    pub mr: ibv_mr,
}

impl Loopback {
    pub unsafe fn open(extended: bool) -> Self {
        unsafe {
            let context = ibv_open_device(*ibv_get_device_list(null_mut()));
            let pd = ibv_alloc_pd(context);
            // The wrappers in rdma-sys look for these functions in the wrong place.
            let extensions =
                &*context.byte_sub(offset_of!(verbs_context, context)).cast::<verbs_context>();
            let buffer = vec![0u8; BUFFER_BYTES as usize].leak();
            let mr = ibv_reg_mr(pd, buffer.as_mut_ptr().cast(), buffer.len(), 7).read();
            let cq = match extended {
                true => extensions.create_cq_ex.unwrap()(
                    context,
                    &mut ibv_cq_init_attr_ex { cqe: DEPTH, ..zeroed() },
                ),
                false => ibv_create_cq(context, DEPTH as i32, null_mut(), null_mut(), 0).cast(),
            };
            let [sender, receiver] = [(); 2].map(|()| {
                let mut attributes = ibv_qp_init_attr_ex {
                    send_cq: cq.cast(),
                    recv_cq: cq.cast(),
                    cap: ibv_qp_cap {
                        max_send_wr: DEPTH,
                        max_recv_wr: DEPTH,
                        max_send_sge: 3,
                        max_recv_sge: 1,
                        max_inline_data: 48,
                    },
                    qp_type: ibv_qp_type::IBV_QPT_RC,
                    comp_mask: 0x41,
                    pd,
                    send_ops_flags: 0x1f,
                    ..zeroed()
                };
                match extended {
                    true => extensions.create_qp_ex.unwrap()(context, &mut attributes),
                    false => ibv_create_qp(pd, (&raw mut attributes).cast()),
                }
            });
            connect(sender, receiver);
            connect(receiver, sender);
            Self { sender, receiver, cq, mr }
        }
    }

    pub fn buffer(&self, length: u32) -> ibv_sge {
        ibv_sge { addr: self.mr.addr as u64, length, lkey: self.mr.lkey }
    }

    pub unsafe fn post_receive(&self, wr_id: u64) {
        let mut buffer = self.buffer(BUFFER_BYTES);
        let mut request = ibv_recv_wr { wr_id, next: null_mut(), sg_list: &mut buffer, num_sge: 1 };
        assert_eq!(unsafe { ibv_post_recv(self.receiver, &mut request, &mut null_mut()) }, 0);
    }
}

unsafe fn connect(qp: *mut ibv_qp, peer: *mut ibv_qp) {
    unsafe {
        let mut attributes = ibv_qp_attr {
            path_mtu: ibv_mtu::IBV_MTU_1024,
            dest_qp_num: (*peer).qp_num,
            qp_access_flags: 7,
            port_num: 1,
            max_rd_atomic: 1,
            max_dest_rd_atomic: 1,
            timeout: 18,
            retry_cnt: 7,
            rnr_retry: 7,
            ..zeroed()
        };
        let path = &mut attributes.ah_attr;
        (path.is_global, path.port_num, path.grh.sgid_index, path.grh.hop_limit) =
            (1, 1, GID_INDEX, 1);
        assert_eq!(ibv_query_gid((*qp).context, 1, GID_INDEX.into(), &mut path.grh.dgid), 0);
        // The attributes that the specification requires for INIT, RTR and RTS.
        for (state, mask) in [(1, 0x39), (2, 0x12_9181), (3, 0x1_2e01)] {
            attributes.qp_state = state;
            assert_eq!(ibv_modify_qp(qp, &mut attributes, mask), 0);
        }
    }
}
