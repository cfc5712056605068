//! The parts of libibverbs' public ABI that commprobe touches, for 64-bit Linux with glibc.
//!
//! Pointers are plain integers, because they often belong to another process. Fields that start
//! with an underscore only hold their place. `tests/verbs-witness` checks all the others against
//! the system's headers.

pub type Address = u64;

#[cfg(any(target_arch = "aarch64", bpf_target_arch = "aarch64"))]
type Mutex = [u64; 6];
#[cfg(not(any(target_arch = "aarch64", bpf_target_arch = "aarch64")))]
type Mutex = [u64; 5];
type Condition = [u64; 6];

pub const WR_RDMA_WRITE: u32 = 0;
pub const WR_RDMA_WRITE_WITH_IMM: u32 = 1;
pub const WR_SEND: u32 = 2;
pub const WR_SEND_WITH_IMM: u32 = 3;
pub const WR_RDMA_READ: u32 = 4;
pub const WR_ATOMIC_CMP_AND_SWP: u32 = 5;
pub const WR_ATOMIC_FETCH_AND_ADD: u32 = 6;
pub const WR_SEND_WITH_INV: u32 = 9;
pub const WC_RECV: u32 = 128;
pub const WC_RECV_RDMA_WITH_IMM: u32 = 129;
pub const SEND_SIGNALED: u32 = 2;

pub const QPT_RC: u32 = 2;
pub const QPT_UC: u32 = 3;
pub const QPS_INIT: u32 = 1;
pub const QPS_RTR: u32 = 2;
pub const QPS_RTS: u32 = 3;
pub const QP_STATE: u32 = 1;
pub const QP_ACCESS_FLAGS: u32 = 1 << 3;
pub const QP_PKEY_INDEX: u32 = 1 << 4;
pub const QP_PORT: u32 = 1 << 5;
pub const QP_AV: u32 = 1 << 7;
pub const QP_PATH_MTU: u32 = 1 << 8;
pub const QP_TIMEOUT: u32 = 1 << 9;
pub const QP_RETRY_CNT: u32 = 1 << 10;
pub const QP_RNR_RETRY: u32 = 1 << 11;
pub const QP_RQ_PSN: u32 = 1 << 12;
pub const QP_MAX_QP_RD_ATOMIC: u32 = 1 << 13;
pub const QP_MIN_RNR_TIMER: u32 = 1 << 15;
pub const QP_SQ_PSN: u32 = 1 << 16;
pub const QP_MAX_DEST_RD_ATOMIC: u32 = 1 << 17;
pub const QP_DEST_QPN: u32 = 1 << 20;
pub const QP_INIT_ATTR_PD: u32 = 1;
pub const QP_INIT_ATTR_SEND_OPS_FLAGS: u32 = 1 << 6;

pub const ACCESS_LOCAL_WRITE: u32 = 1;
pub const ACCESS_REMOTE_WRITE: u32 = 2;
pub const PORT_ACTIVE: u32 = 4;
pub const LINK_LAYER_ETHERNET: u32 = 2;

/// `Context::abi_compat` holds this when a [`ContextPrefix`] lies before the context.
pub const ABI_IS_EXTENDED: Address = u64::MAX;

plain! {
    struct Device { _ops: [u64; 3], name: [u8; 64] }

    struct Context {
        device: Address,
        _ops_before_poll: [u64; 11],
        poll_cq: Address,
        _ops_before_post: [u64; 13],
        post_send: Address,
        post_recv: Address,
        _ops_after_post: [u64; 5],
        cmd_fd: i32,
        _async: [i32; 2],
        _mutex: Mutex,
        abi_compat: Address,
    }

    /// The tail of `verbs_context`, which ends where the [`Context`] begins and grows at its front.
    struct ContextPrefix {
        create_cq_ex: Address,
        _flows: [u64; 7],
        create_qp_ex: Address,
        _shared_queues: [u64; 5],
        sz: u64,
    }

    /// The fields at the start of every queue pair.
    struct Qp[64] {
        context: Address,
        _user: Address,
        pd: Address,
        send_cq: Address,
        recv_cq: Address,
        _srq: Address,
        handle: u32,
        qp_num: u32,
        state: u32,
        qp_type: u32,
    }

    struct QpEx {
        qp_base: Qp,
        _mutex: Mutex,
        _cond: Condition,
        _masks: [u64; 2],
        wr_id: u64,
        wr_flags: u32,
        wr_atomic_cmp_swp: Address,
        wr_atomic_fetch_add: Address,
        _windows: [u64; 2],
        wr_rdma_read: Address,
        wr_rdma_write: Address,
        wr_rdma_write_imm: Address,
        wr_send: Address,
        wr_send_imm: Address,
        wr_send_inv: Address,
        _datagrams: [u64; 3],
        wr_set_inline_data: Address,
        wr_set_inline_data_list: Address,
        wr_set_sge: Address,
        wr_set_sge_list: Address,
        wr_start: Address,
        wr_complete: Address,
        wr_abort: Address,
    }

    struct CqEx {
        context: Address,
        _base: [u64; 3],
        _mutex: Mutex,
        _cond: Condition,
        _events: [u32; 3],
        status: u32,
        wr_id: u64,
        start_poll: Address,
        next_poll: Address,
        end_poll: Address,
    }

    struct Sge[16] { addr: Address, length: u32, lkey: u32 }

    struct DataBuf[16] { addr: Address, length: u64 }

    /// The fields that all send requests share, and those of an RDMA request.
    struct SendWrHead[56] {
        wr_id: u64,
        next: Address,
        sg_list: Address,
        num_sge: i32,
        opcode: u32,
        send_flags: u32,
        imm_data: u32,
        remote_addr: Address,
        rkey: u32,
    }

    struct SendWr[128] { head: SendWrHead, _rest: [u64; 9] }

    struct RecvWr[32] { wr_id: u64, next: Address, sg_list: Address, num_sge: i32 }

    struct Wc[48] {
        wr_id: u64,
        status: u32,
        opcode: u32,
        _vendor_err: u32,
        byte_len: u32,
        imm_data: u32,
        qp_num: u32,
        _rest: [u32; 4],
    }

    struct Mr[48] {
        context: Address,
        pd: Address,
        addr: Address,
        length: u64,
        _handle: u32,
        lkey: u32,
        rkey: u32,
    }

    #[repr(align(8))]
    struct AhAttr[32] {
        dgid: [u8; 16],
        _flow_label: u32,
        sgid_index: u8,
        hop_limit: u8,
        _traffic_class: u16,
        dlid: u16,
        _service: [u8; 3],
        is_global: u8,
        port_num: u8,
    }

    struct QpCap[20] {
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
    }

    struct QpAttr[144] {
        qp_state: u32,
        _cur_qp_state: u32,
        path_mtu: u32,
        _sequences: [u32; 4],
        dest_qp_num: u32,
        qp_access_flags: u32,
        _cap: QpCap,
        ah_attr: AhAttr,
        _alt_ah_attr: AhAttr,
        _pkeys: [u16; 3],
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        _rest: [u8; 7],
    }

    /// `ibv_qp_init_attr` is the start of this struct.
    struct QpInitAttrEx[136] {
        _user: Address,
        send_cq: Address,
        recv_cq: Address,
        _srq: Address,
        cap: QpCap,
        qp_type: u32,
        sq_sig_all: i32,
        comp_mask: u32,
        pd: Address,
        _offloads: [u64; 7],
        send_ops_flags: u64,
    }

    struct CqInitAttrEx[56] { cqe: u32, _rest: [u64; 6] }

    /// Longer than the struct of any release, since the library fills it.
    struct PortAttr {
        state: u32,
        _max_mtu: u32,
        active_mtu: u32,
        gid_tbl_len: i32,
        _limits: [u16; 9],
        lid: u16,
        _subnet: [u8; 10],
        link_layer: u8,
        _rest: [u8; 81],
    }
}
