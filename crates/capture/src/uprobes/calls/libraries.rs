//! The functions of Gloo, MPI and NCCL that get probes.

use commprobe_abi::TAP_PREFIX;
use commprobe_abi::collective::{Cookie, ONLY_STARTS, layout};
use commprobe_host::code::{Code, TORCH};
use commprobe_host::elf;
use commprobe_host::reasons::OrLog;
use commprobe_trace::Backend;
use commprobe_trace::Operation::{self, *};

use crate::uprobes::sites::{Function, Site};

/// Each with where its arguments have its size.
const GLOO: [(&str, Operation, u8, u8); 12] = [
    ("_ZN4gloo9allreduceERKNS_16AllreduceOptionsE", AllReduce, layout::GLOO_ELEMENTS, 0),
    ("_ZN4gloo9allgatherERNS_16AllgatherOptionsE", AllGather, layout::GLOO_BUFFERS, 0),
    ("_ZN4gloo8alltoallERNS_15AlltoallOptionsE", AllToAll, layout::GLOO, 0),
    ("_ZN4gloo7barrierERNS_14BarrierOptionsE", Barrier, layout::GLOO, 0),
    ("_ZN4gloo10allgathervERNS_17AllgathervOptionsE", AllGatherV, layout::GLOO, 0),
    ("_ZN4gloo9alltoallvERNS_16AlltoallvOptionsE", AllToAllV, layout::GLOO, 0),
    ("_ZN4gloo9broadcastERNS_16BroadcastOptionsE", Broadcast, layout::GLOO_BUFFERS, 1),
    ("_ZN4gloo6reduceERNS_13ReduceOptionsE", Reduce, layout::GLOO_BUFFERS, 1),
    ("_ZN4gloo6gatherERNS_13GatherOptionsE", Gather, layout::GLOO_BUFFERS, 0),
    ("_ZN4gloo7scatterERNS_14ScatterOptionsE", Scatter, layout::GLOO_BUFFERS, 1),
    (
        "_ZN4c10d16ProcessGroupGloo8SendWork4waitENSt6chrono8durationIlSt5ratioILl1ELl1000EEEE",
        Send,
        layout::NONE,
        0,
    ),
    (
        "_ZN4c10d16ProcessGroupGloo8RecvWork4waitENSt6chrono8durationIlSt5ratioILl1ELl1000EEEE",
        Recv,
        layout::NONE,
        0,
    ),
];
/// Gloo throws when a peer dies, and an exception cannot pass a return probe: the process would
/// abort. PyTorch calls one of these as soon as Gloo has returned.
const AFTER_GLOO: [&str; 2] = [
    "_ZN4c10d16ProcessGroupGloo9AsyncWork14finishWorkGlooEv",
    "_ZN4c10d4Work14finishAndThrowENSt15__exception_ptr13exception_ptrE",
];

/// Each with the argument that counts its elements. Fortran calls these names too.
const MPI: [(&str, Operation, Option<u8>); 22] = [
    ("PMPI_Allreduce", AllReduce, Some(2)),
    ("PMPI_Allgather", AllGather, Some(4)),
    ("PMPI_Reduce_scatter", ReduceScatter, None),
    ("PMPI_Reduce_scatter_block", ReduceScatter, Some(2)),
    ("PMPI_Alltoall", AllToAll, None),
    ("PMPI_Barrier", Barrier, None),
    ("PMPI_Allgatherv", AllGatherV, None),
    ("PMPI_Alltoallv", AllToAllV, None),
    ("PMPI_Bcast", Broadcast, Some(1)),
    ("PMPI_Reduce", Reduce, Some(2)),
    ("PMPI_Gather", Gather, None),
    ("PMPI_Gatherv", Gather, None),
    ("PMPI_Scatter", Scatter, None),
    ("PMPI_Scatterv", Scatter, None),
    ("PMPI_Send", Send, Some(1)),
    ("PMPI_Ssend", Send, Some(1)),
    ("PMPI_Recv", Recv, Some(1)),
    ("PMPI_Sendrecv", SendRecv, Some(1)),
    ("PMPI_Probe", Wait, None),
    ("PMPI_Wait", Wait, None),
    ("PMPI_Waitall", Wait, None),
    ("PMPI_Waitany", Wait, None),
];
const MPI_STARTS: [(&str, Operation, Option<u8>); 5] = [
    ("PMPI_Iallreduce", AllReduce, Some(2)),
    ("PMPI_Iallgather", AllGather, Some(4)),
    ("PMPI_Ireduce_scatter_block", ReduceScatter, Some(2)),
    ("PMPI_Ialltoall", AllToAll, None),
    ("PMPI_Ibarrier", Barrier, None),
];
/// These only enqueue.
const NCCL: [(&str, Operation, u8); 8] = [
    ("ncclAllReduce", AllReduce, 2),
    ("ncclAllGather", AllGather, 2),
    ("ncclReduceScatter", ReduceScatter, 2),
    ("ncclAlltoAll", AllToAll, 2),
    ("ncclBroadcast", Broadcast, 2),
    ("ncclReduce", Reduce, 2),
    ("ncclSend", Send, 1),
    ("ncclRecv", Recv, 1),
];
/// It came in the same release as the profiler.
const ONLY_WITH_PROFILER: &str = "ncclCommInitRankScalable";
const ONLY_IN_OPEN_MPI: &str = "ompi_mpi_comm_world";

fn function(name: &str, mpi_layout: u8) -> Option<Function> {
    let starting = |backend: Backend| backend as u8 | ONLY_STARTS;
    let cookie = |backend: u8, operation: Operation, layout, argument| {
        Cookie { backend, operation: operation as u8, layout, argument }.pack()
    };
    if let Some(&(_, operation, layout, argument)) = GLOO.iter().find(|it| it.0 == name) {
        Some(Function::CallBegin(cookie(Backend::Gloo as u8, operation, layout, argument)))
    } else if let Some(&(_, operation, count)) = MPI.iter().find(|it| it.0 == name) {
        let layout = count.map_or(layout::NONE, |_| mpi_layout);
        Some(Function::Call(cookie(Backend::Mpi as u8, operation, layout, count.unwrap_or(0))))
    } else if let Some(&(_, operation, count)) = MPI_STARTS.iter().find(|it| it.0 == name) {
        let (layout, count) = (count.map_or(layout::NONE, |_| mpi_layout), count.unwrap_or(0));
        Some(Function::CallBegin(cookie(starting(Backend::Mpi), operation, layout, count)))
    } else if let Some(&(_, operation, count)) = NCCL.iter().find(|it| it.0 == name) {
        Some(Function::CallBegin(cookie(starting(Backend::Nccl), operation, layout::NCCL, count)))
    } else {
        AFTER_GLOO.contains(&name).then_some(Function::CallEnd)
    }
}

/// The sites in the process's library of this name.
pub fn sites(code: &Code, library: &str, uses_tap: bool) -> Option<Vec<Site>> {
    let map = code.library(library)?;
    let is_wanted = |name: &str| {
        [ONLY_IN_OPEN_MPI, ONLY_WITH_PROFILER].contains(&name)
            || function(name, layout::NONE).is_some()
    };
    let exports = elf::exports(code.open(map)?, is_wanted)
        .or_log(code.pid, format_args!("the symbols of {library} cannot be read"))?;
    let has = |wanted: &str| exports.iter().any(|(name, _)| name == wanted);
    if library == TORCH && !AFTER_GLOO.into_iter().all(has) {
        log::info!("pid {}: this PyTorch does not show where Gloo's calls end", code.pid);
        return None;
    }
    // The plugin sees the same calls and steps, and more of them. An injected tap is no plugin.
    if has(ONLY_WITH_PROFILER) && uses_tap && code.library(TAP_PREFIX).is_some() {
        return None;
    }
    let mpi_layout = if has(ONLY_IN_OPEN_MPI) { layout::OPEN_MPI } else { layout::MPICH };
    let each = exports.iter().filter_map(|(name, offset)| {
        let address = code.address_of(map.inode, (*offset)?)?;
        Some(Site::in_any_file(code, function(name, mpi_layout)?, address)?.0)
    });
    Some(each.collect())
}
