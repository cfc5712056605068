//! Compares every offset and constant in `commprobe_abi::verbs` with the system's headers.

use std::mem::offset_of;

use commprobe_abi::Plain;
use commprobe_abi::verbs::{self as ours, *};
use rdma_sys::*;

/// Fields are `name`, or `name = their.path`. Those after `;` only hold a place. The pattern has no
/// `..`, so a field that is added to commprobe and not listed here is a compile error.
macro_rules! offsets {
    ($count:ident; $($ours:ident $(- $start:ident)? = $theirs:ty {
        $($field:ident $(= $($path:ident).+)?),* ; $($filler:ident)*
    })*) => {$(
        let $ours { $($field: _,)* $($filler: _),* } = Plain::zeroed();
        let base = 0 $(+ offset_of!($theirs, $start) - size_of::<$ours>())?;
        $(
            let theirs = offsets!(@theirs $theirs, $field $(, $($path).+)?);
            let name = concat!(stringify!($ours), ".", stringify!($field));
            assert_eq!(base + offset_of!($ours, $field), theirs, "{name}");
            $count += 1;
        )*
    )*};
    (@theirs $theirs:ty, $field:ident) => { offset_of!($theirs, $field) };
    (@theirs $theirs:ty, $field:ident, $($path:ident).+) => { offset_of!($theirs, $($path).+) };
}

macro_rules! equal {
    ($count:ident; $($ours:expr => $theirs:expr),* $(,)?) => {$(
        assert_eq!($ours as u64, $theirs as u64, stringify!($ours));
        $count += 1;
    )*};
}

/// Gives the number of things checked.
pub fn check() -> usize {
    let mut count = 0;
    offsets! { count;
        Device = ibv_device { name; _ops }
        Context = ibv_context {
            device, poll_cq = ops.poll_cq, post_send = ops.post_send, post_recv = ops.post_recv,
            cmd_fd, abi_compat;
            _ops_before_poll _ops_before_post _ops_after_post _async _mutex
        }
        ContextPrefix - context = verbs_context {
            create_cq_ex, create_qp_ex, sz; _flows _shared_queues
        }
        Qp = ibv_qp { context, pd, send_cq, recv_cq, handle, qp_num, state, qp_type; _user _srq }
        QpEx = ibv_qp_ex {
            qp_base, wr_id, wr_flags, wr_atomic_cmp_swp, wr_atomic_fetch_add, wr_rdma_read,
            wr_rdma_write, wr_rdma_write_imm, wr_send, wr_send_imm, wr_send_inv,
            wr_set_inline_data, wr_set_inline_data_list, wr_set_sge, wr_set_sge_list, wr_start,
            wr_complete, wr_abort;
            _mutex _cond _masks _windows _datagrams
        }
        CqEx = ibv_cq_ex {
            context, status, wr_id, start_poll, next_poll, end_poll; _base _mutex _cond _events
        }
        Sge = ibv_sge { addr, length, lkey; }
        DataBuf = ibv_data_buf { addr, length; }
        SendWrHead = ibv_send_wr {
            wr_id, next, sg_list, num_sge, opcode, send_flags,
            imm_data = imm_data_invalidated_rkey_union, remote_addr = wr.rdma.remote_addr,
            rkey = wr.rdma.rkey;
        }
        RecvWr = ibv_recv_wr { wr_id, next, sg_list, num_sge; }
        Wc = ibv_wc {
            wr_id, status, opcode, byte_len, imm_data = imm_data_invalidated_rkey_union, qp_num;
            _vendor_err _rest
        }
        Mr = ibv_mr { context, pd, addr, length, lkey, rkey; _handle }
        AhAttr = ibv_ah_attr {
            dgid = grh.dgid, sgid_index = grh.sgid_index, hop_limit = grh.hop_limit, dlid,
            is_global, port_num;
            _flow_label _traffic_class _service
        }
        QpCap = ibv_qp_cap {
            max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data;
        }
        QpAttr = ibv_qp_attr {
            qp_state, path_mtu, dest_qp_num, qp_access_flags, ah_attr, max_rd_atomic,
            max_dest_rd_atomic, min_rnr_timer, port_num, timeout, retry_cnt, rnr_retry;
            _cur_qp_state _sequences _cap _alt_ah_attr _pkeys _rest
        }
        QpInitAttrEx = ibv_qp_init_attr_ex {
            send_cq, recv_cq, cap, qp_type, sq_sig_all, comp_mask, pd, send_ops_flags;
            _user _srq _offloads
        }
        CqInitAttrEx = ibv_cq_init_attr_ex { cqe; _rest }
        PortAttr = ibv_port_attr {
            state, active_mtu, gid_tbl_len, lid, link_layer; _max_mtu _limits _subnet _rest
        }
    }
    equal! { count;
        size_of::<Context>() => size_of::<ibv_context>(),
        size_of::<SendWr>() => size_of::<ibv_send_wr>(),
        size_of::<Wc>() => size_of::<ibv_wc>(),
        size_of::<QpAttr>() => size_of::<ibv_qp_attr>(),
        size_of::<QpInitAttrEx>() => size_of::<ibv_qp_init_attr_ex>(),
        size_of::<CqInitAttrEx>() => size_of::<ibv_cq_init_attr_ex>(),
        WR_RDMA_WRITE => ibv_wr_opcode::IBV_WR_RDMA_WRITE,
        WR_RDMA_WRITE_WITH_IMM => ibv_wr_opcode::IBV_WR_RDMA_WRITE_WITH_IMM,
        WR_SEND => ibv_wr_opcode::IBV_WR_SEND,
        WR_SEND_WITH_IMM => ibv_wr_opcode::IBV_WR_SEND_WITH_IMM,
        WR_SEND_WITH_INV => ibv_wr_opcode::IBV_WR_SEND_WITH_INV,
        WR_RDMA_READ => ibv_wr_opcode::IBV_WR_RDMA_READ,
        WR_ATOMIC_CMP_AND_SWP => ibv_wr_opcode::IBV_WR_ATOMIC_CMP_AND_SWP,
        WR_ATOMIC_FETCH_AND_ADD => ibv_wr_opcode::IBV_WR_ATOMIC_FETCH_AND_ADD,
        WC_RECV => ibv_wc_opcode::IBV_WC_RECV,
        WC_RECV_RDMA_WITH_IMM => ibv_wc_opcode::IBV_WC_RECV_RDMA_WITH_IMM,
        SEND_SIGNALED => ibv_send_flags::IBV_SEND_SIGNALED.0,
        QP_DEST_QPN => ibv_qp_attr_mask::IBV_QP_DEST_QPN.0,
        QP_AV => ibv_qp_attr_mask::IBV_QP_AV.0,
        QPT_UC => ibv_qp_type::IBV_QPT_UC,
        QPS_RTR => ibv_qp_state::IBV_QPS_RTR,
        ours::PORT_ACTIVE => ibv_port_state::IBV_PORT_ACTIVE,
    }
    count
}
