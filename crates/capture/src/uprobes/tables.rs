//! Finds a provider's functions through the tables in its objects, since providers are stripped.

use commprobe_abi::Memory;
use commprobe_abi::verbs::{self, Address, Context, CqEx, Qp, QpEx};
use commprobe_host::code::Code;
use commprobe_host::reasons::OrLog;

use super::sites::{Function, Site};

pub fn context_sites(memory: &impl Memory, code: &Code, context: Address) -> Vec<Site> {
    let Some(context) = memory.read::<Context>(context) else { return Vec::new() };
    let functions = [
        (Function::PostSend, context.post_send),
        (Function::PostRecv, context.post_recv),
        (Function::PollCq, context.poll_cq),
    ];
    functions
        .into_iter()
        .filter_map(|(function, address)| Site::of_verbs(code, function, address))
        .collect()
}

/// The sites for every call that can be made on a queue pair and its completion queues.
pub fn queue_pair_sites(memory: &impl Memory, code: &Code, address: Address) -> Option<Vec<Site>> {
    let qp: Qp = memory.read(address).or_log(code.pid, "a queue pair cannot be read")?;
    let provider = memory.read::<Context>(qp.context).and_then(|it| code.mapping(it.post_send));
    let provider = provider.or_log(code.pid, "a queue pair's provider was not found")?;
    // Nothing public says that an object is extended, but only then is it full of such pointers.
    let is_in_provider =
        |address: &Address| (provider.address.0..provider.address.1).contains(address);
    let mut functions = Vec::new();
    if let Some(qp) = memory.read::<QpEx>(address)
        && [qp.wr_start, qp.wr_complete, qp.wr_abort].iter().all(is_in_provider)
    {
        functions.extend([
            (Function::WrComplete, qp.wr_complete),
            (Function::WrAbort, qp.wr_abort),
            (Function::WrSetSge, qp.wr_set_sge),
            (Function::WrSetInline, qp.wr_set_inline_data),
            (Function::WrSetList, qp.wr_set_sge_list),
            (Function::WrSetList, qp.wr_set_inline_data_list),
            (Function::WrBegin(verbs::WR_RDMA_WRITE), qp.wr_rdma_write),
            (Function::WrBegin(verbs::WR_RDMA_WRITE_WITH_IMM), qp.wr_rdma_write_imm),
            (Function::WrBegin(verbs::WR_SEND), qp.wr_send),
            (Function::WrBegin(verbs::WR_SEND_WITH_IMM), qp.wr_send_imm),
            (Function::WrBegin(verbs::WR_SEND_WITH_INV), qp.wr_send_inv),
            (Function::WrBegin(verbs::WR_RDMA_READ), qp.wr_rdma_read),
            (Function::WrBegin(verbs::WR_ATOMIC_CMP_AND_SWP), qp.wr_atomic_cmp_swp),
            (Function::WrBegin(verbs::WR_ATOMIC_FETCH_AND_ADD), qp.wr_atomic_fetch_add),
        ]);
    }
    for cq in [qp.send_cq, qp.recv_cq].into_iter().filter_map(|cq| memory.read::<CqEx>(cq)) {
        if [cq.start_poll, cq.next_poll, cq.end_poll].iter().all(is_in_provider) {
            functions.extend([cq.start_poll, cq.next_poll].map(|at| (Function::PollExtended, at)));
        }
    }
    let extended = functions.into_iter().filter(|(_, address)| is_in_provider(address));
    let extended =
        extended.filter_map(|(function, address)| Site::of_verbs(code, function, address));
    Some(context_sites(memory, code, qp.context).into_iter().chain(extended).collect())
}
