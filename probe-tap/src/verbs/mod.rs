//! Gets between a job and its verbs provider.
//!
//! A job may reach libibverbs by `dlvsym`, which no preloading affects. But every provider calls
//! back into libibverbs through the dynamic linker as it sets a queue pair up, and there the tap
//! swaps the entries of the provider's tables. Those calls are private to rdma-core, so only their
//! first, public arguments are read, and the rest is passed through.

#![allow(unsafe_code)]

mod calls;
pub mod injected;
mod polls;
mod sums;
mod wrappers;

use std::ffi::CStr;
use std::mem::{offset_of, transmute};

use commprobe_abi::queue_pair::{QueuePair, field, flag};
use commprobe_abi::segment::Declaration;
use commprobe_abi::verbs::{self, Address, Context, CqEx, PortAttr, Qp, QpAttr, QpEx};
use commprobe_abi::{Memory, Plain};

use self::calls::{Abort, Begin, Complete, PostRecv, PostSend, SetInline, SetList, SetSge};
use self::polls::{PollCq, PollExtended};
use self::wrappers::wrap;
use crate::sys::Prober;
use crate::writer::setting_up;
use crate::{fabric, segment, sys};

const ENOSYS: i32 = 38;

type Command = unsafe extern "C" fn(Address, Address, u32, u64, u64, u64, u64, u64) -> i32;

/// The job's own memory, at addresses that libibverbs vouches for.
struct Own;

impl Memory for Own {
    fn read<T: Plain>(&self, address: u64) -> Option<T> {
        // SAFETY: it is used only on the objects that a provider passes.
        Some(unsafe { sys::read(address) })
    }
}

/// An address inside the provider of `qp`: its own `post_send`.
fn provider_of(qp: Address) -> Option<Address> {
    let context = Own.read::<Qp>(qp)?.context;
    Some(wrappers::original::<PostSend>(Own.read(field(context, offset_of!(Context, post_send)))?))
}

fn libibverbs(qp: Address, name: &CStr) -> Option<Address> {
    // This is the order in which the provider would have found it.
    sys::keeping_errno(|| {
        sys::next_symbol(name).or_else(|| sys::symbol_seen_from(provider_of(qp)?, name))
    })
}

macro_rules! modify_hooks {
    ($($name:ident = $text:literal),*) => {$(
        /// # Safety
        /// As for the function of libibverbs that it stands in for.
        #[cfg_attr(preload, unsafe(no_mangle))]
        pub unsafe extern "C" fn $name(
            qp: Address, attr: Address, mask: u32, a: u64, b: u64, c: u64, d: u64, e: u64,
        ) -> i32 {
            let Some(real) = libibverbs(qp, $text) else { return ENOSYS };
            // SAFETY: all its arguments are integers, and it ignores those that it does not have.
            let code = unsafe { transmute::<Address, Command>(real)(qp, attr, mask, a, b, c, d, e) };
            // Its steps are counted as libfabric's.
            if code == 0 && !fabric::is_inside() {
                setting_up(|| modified(qp, attr, mask));
            }
            code
        }
    )*};
}

modify_hooks!(
    ibv_cmd_modify_qp = c"ibv_cmd_modify_qp",
    ibv_cmd_modify_qp_ex = c"ibv_cmd_modify_qp_ex"
);

/// # Safety
/// As for the function of libibverbs that it stands in for.
#[cfg_attr(preload, unsafe(no_mangle))]
pub unsafe extern "C" fn ibv_cmd_destroy_qp(qp: Address, a: u64, b: u64) -> i32 {
    let Some(real) = libibverbs(qp, c"ibv_cmd_destroy_qp") else { return ENOSYS };
    segment::retire(qp);
    // SAFETY: as for the hooks above.
    unsafe { transmute::<Address, unsafe extern "C" fn(Address, u64, u64) -> i32>(real)(qp, a, b) }
}

fn modified(address: Address, attr: Address, mask: u32) -> Option<()> {
    let connects = mask & verbs::QP_DEST_QPN != 0;
    let state: u32 = Own.read(field(attr, offset_of!(QpAttr, qp_state)))?;
    // Receives are posted from INIT on, and a datagram queue pair never connects.
    if !connects && (mask & verbs::QP_STATE == 0 || state != verbs::QPS_INIT) {
        return None;
    }
    let mut queue_pair = QueuePair::zeroed();
    queue_pair.read_local(&Own, address)?;
    if connects {
        queue_pair.read_peer(&Own, attr)?;
    }
    let mut declaration = Declaration { queue_pair, ..Plain::zeroed() };
    if connects {
        add_own_address(&mut declaration);
    }
    take_up(&declaration)
}

/// Tells the recorder of a queue pair, and wraps all the functions that can be called on it.
fn take_up(declaration: &Declaration) -> Option<()> {
    let (queue_pair, address) = (&declaration.queue_pair, declaration.queue_pair.address);
    segment::declare(declaration);
    let provider = provider_of(address)?;
    // SAFETY: these are the entries of those functions, in a live context.
    unsafe {
        wrap::<PostSend>(field(queue_pair.context, offset_of!(Context, post_send)));
        wrap::<PostRecv>(field(queue_pair.context, offset_of!(Context, post_recv)));
        wrap::<PollCq>(field(queue_pair.context, offset_of!(Context, poll_cq)));
    }
    let prober = Prober::new()?;
    let is_extended = |first| has_entries_of(provider, first, &prober);
    wrap_extended_cq(queue_pair.send_cq, is_extended);
    if queue_pair.recv_cq != queue_pair.send_cq {
        wrap_extended_cq(queue_pair.recv_cq, is_extended);
    }
    wrap_extended_qp(address, is_extended)
}

/// The recorder's sysfs may lack the device, and then could not tell a peer here from one elsewhere.
fn add_own_address(Declaration { queue_pair, gid, lid, .. }: &mut Declaration) -> Option<()> {
    type QueryGid = unsafe extern "C" fn(Address, u8, i32, &mut [u8; 16]) -> i32;
    type QueryPort = unsafe extern "C" fn(Address, u8, &mut [PortAttr; 2]) -> i32;
    let QueuePair { address, context, port, gid_index, flags, .. } = *queue_pair;
    if flags & flag::GLOBAL != 0 {
        let query = libibverbs(address, c"ibv_query_gid")?;
        // SAFETY: that is the function's type. It leaves the GID as it is if it fails.
        unsafe { transmute::<Address, QueryGid>(query)(context, port, gid_index.into(), gid) };
    } else {
        // A newer library may fill a longer struct.
        let (query, mut found) = (libibverbs(address, c"ibv_query_port")?, [PortAttr::zeroed(); 2]);
        // SAFETY: that is the function's type.
        unsafe { transmute::<Address, QueryPort>(query)(context, port, &mut found) };
        *lid = found[0].lid;
    }
    Some(())
}

/// Whether the three entries from `first` on are the provider's. Only an extended object has them.
/// A classic one may end before them, so the kernel reads them, where that cannot fault.
fn has_entries_of(provider: Address, first: Address, prober: &Prober) -> bool {
    let is_providers = |entry: &Address| *entry != 0 && sys::in_same_file(*entry, provider);
    prober.read::<[Address; 3]>(first).is_some_and(|entries| entries.iter().all(is_providers))
}

fn wrap_extended_qp(qp: Address, is_extended: impl Fn(Address) -> bool) -> Option<()> {
    // libibverbs alone would read past the end of a queue pair of bnxt_re, erdma or siw.
    is_extended(field(qp, offset_of!(QpEx, wr_start))).then_some(())?;
    let to_extended = libibverbs(qp, c"ibv_qp_to_qp_ex")?;
    // SAFETY: that is the function's type. It gives null for a classic queue pair.
    let qp = unsafe { transmute::<Address, extern "C" fn(Address) -> Address>(to_extended)(qp) };
    macro_rules! wrap_all {
        ($($entry:ident: $wrapper:ty),*) => {$(
            // SAFETY: this is the entry of that function, in a live extended queue pair.
            unsafe { wrap::<$wrapper>(field(qp, offset_of!(QpEx, $entry))) };
        )*};
    }
    (qp != 0).then(|| {
        wrap_all!(
            wr_rdma_write: Begin<{ verbs::WR_RDMA_WRITE }>,
            wr_rdma_write_imm: Begin<{ verbs::WR_RDMA_WRITE_WITH_IMM }>,
            wr_send: Begin<{ verbs::WR_SEND }>,
            wr_send_imm: Begin<{ verbs::WR_SEND_WITH_IMM }>,
            wr_send_inv: Begin<{ verbs::WR_SEND_WITH_INV }>,
            wr_rdma_read: Begin<{ verbs::WR_RDMA_READ }>,
            wr_atomic_cmp_swp: Begin<{ verbs::WR_ATOMIC_CMP_AND_SWP }>,
            wr_atomic_fetch_add: Begin<{ verbs::WR_ATOMIC_FETCH_AND_ADD }>,
            wr_set_sge: SetSge,
            wr_set_inline_data: SetInline,
            wr_set_sge_list: SetList,
            wr_set_inline_data_list: SetList,
            wr_complete: Complete,
            wr_abort: Abort
        );
    })
}

fn wrap_extended_cq(cq: Address, is_extended: impl Fn(Address) -> bool) -> Option<()> {
    let [start, next] =
        [offset_of!(CqEx, start_poll), offset_of!(CqEx, next_poll)].map(|at| field(cq, at));
    (cq != 0 && is_extended(start)).then(|| {
        // SAFETY: these are the entries of those functions, in a live extended CQ.
        [start, next].into_iter().for_each(|entry| unsafe { wrap::<PollExtended>(entry) });
    })
}

#[cfg(test)]
mod tests {
    use super::wrappers::Wrapper;
    use super::*;

    extern "C" fn provided(_: u64, _: u64, _: u64, _: u64, _: u64) -> u64 {
        0
    }

    fn provider() -> Address {
        (provided as wrappers::Function) as usize as Address
    }

    #[test]
    fn a_classic_queue_pairs_neighbours_are_not_taken_for_entries() {
        let heap = Box::new([0u64; 4]);
        let entries = [[provider(); 3], [provider(), heap.as_ptr() as Address, provider()], [0; 3]];
        let prober = Prober::new().unwrap();
        let found = entries
            .each_ref()
            .map(|it| has_entries_of(provider(), it.as_ptr() as Address, &prober));
        assert_eq!(found, [true, false, false]);
    }

    #[test]
    fn an_entry_that_the_provider_has_replaced_is_wrapped_again() {
        let mut qp = QpEx { wr_complete: provider(), ..Plain::zeroed() };
        // SAFETY: the queue pair is whole, and its function takes anything.
        unsafe { Begin::<0>::recorded(&raw mut qp as Address, 0, 0, 0, 0, provided) };
        assert_ne!(qp.wr_complete, provider());
        assert_eq!(wrappers::original::<Complete>(qp.wr_complete), provider());
    }
}
