//! What a stack says: which frames are the user's, which collective it is in, and what it does.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use commprobe_report::{Sample, Stack};
use commprobe_trace::{Activity, Backend, Frame, Operation, Origin};

use crate::{Reason, StackFrame, StackGroup};

pub type Frames = [Arc<Frame>];

const INSTALLED: [&str; 2] = ["/site-packages/", "/dist-packages/"];
const STANDARD_LIBRARY: [&str; 2] = ["/lib/python3", "/lib64/python3"];
/// What compilers put into a program beside its own code.
const RUNTIME_NAMES: [&str; 6] = ["std::", "core::", "alloc::", "__", "_start", "<"];
const RUNTIME_SOURCES: [&str; 2] = ["/rustc/", "/usr/include/"];

/// A longer name comes before one that it contains. MPI's calls have the same ones.
const OPERATIONS: [(&str, Operation); 12] = [
    ("reduce_scatter", Operation::ReduceScatter),
    ("reducescatter", Operation::ReduceScatter),
    ("allreduce", Operation::AllReduce),
    ("allgather", Operation::AllGather),
    ("alltoall", Operation::AllToAll),
    ("barrier", Operation::Barrier),
    ("broadcast", Operation::Broadcast),
    ("bcast", Operation::Broadcast),
    ("reduce", Operation::Reduce),
    ("gather", Operation::Gather),
    ("scatter", Operation::Scatter),
    ("work::wait", Operation::Wait),
];

/// A call in which a thread waits for other ranks, or may.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Inside {
    /// NCCL stands for any wait for the GPU.
    pub backend: Backend,
    pub operation: Operation,
    pub name: String,
}

fn package(frame: &Frame) -> Option<&str> {
    let inside = INSTALLED.iter().find_map(|folder| Some(frame.path().split_once(folder)?.1))?;
    inside.split('/').next()
}

/// Whether each frame is the user's. Installed code is, if nothing else is: the first package that
/// the command called.
pub fn own(stack: &Frames) -> Vec<bool> {
    let is_loose = |frame: &Frame| {
        let is_generated = frame.path().starts_with('<');
        package(frame).is_none()
            && !is_generated
            && !STANDARD_LIBRARY.iter().any(|it| frame.path().contains(it))
    };
    let is_source = |frame: &Frame| is_loose(frame) && frame.path().ends_with(".py");
    let has_source = stack.iter().any(|frame| is_source(frame));
    let first = stack.iter().filter_map(|frame| package(frame)).find(|name| *name != "torch");
    let each = stack.iter().map(|frame| match (frame.origin, first) {
        (Origin::Python, Some(first)) if !has_source => package(frame) == Some(first),
        (Origin::Python, _) => is_loose(frame),
        (Origin::Program, _) => {
            !RUNTIME_NAMES.iter().any(|it| frame.name().starts_with(it))
                && !RUNTIME_SOURCES.iter().any(|it| frame.path().starts_with(it))
        }
        (Origin::Library, _) => false,
    });
    each.collect()
}

/// The outermost first.
pub fn own_frames(stack: &Frames) -> impl DoubleEndedIterator<Item = &Frame> {
    stack.iter().zip(own(stack)).filter(|(_, own)| *own).map(|(frame, _)| &**frame)
}

fn inside_frame(frame: &Frame) -> Option<Inside> {
    let name = Some(frame.name()).filter(|_| frame.origin != Origin::Python)?;
    let operation = || {
        let lower = name.to_ascii_lowercase();
        OPERATIONS.iter().find(|(word, _)| lower.contains(word)).map(|(_, operation)| *operation)
    };
    let of_mpi = name.strip_prefix("PMPI_").or(name.strip_prefix("MPI_"));
    let is_gpus = ["cu", "hip"].iter().any(|it| name.starts_with(it))
        && ["Synchronize", "Memcpy"].iter().any(|it| name.contains(it));
    let (backend, operation, name) = if let Some(call) = of_mpi.filter(|it| *it != "Wtime") {
        (Backend::Mpi, operation().unwrap_or(Operation::Wait), format!("MPI_{call}"))
    } else if is_gpus
        || name.starts_with("c10d::ProcessGroupNCCL::WorkNCCL::") && name.ends_with("::wait")
    {
        (Backend::Nccl, Operation::Wait, "a wait for the GPU".to_owned())
    } else if name.starts_with("gloo::") || name.starts_with("c10d::ProcessGroupGloo::") {
        let operation = operation()?;
        (Backend::Gloo, operation, format!("Gloo's {operation}"))
    } else {
        return None;
    };
    Some(Inside { backend, operation, name })
}

/// The outermost such call, and how many frames lead up to it and include it.
pub fn inside(stack: &Frames) -> Option<(Inside, usize)> {
    stack.iter().zip(1..).find_map(|(frame, depth)| Some((inside_frame(frame)?, depth)))
}

/// Without what lies inside that call.
pub fn up_to_call(stack: &Frames) -> &Frames {
    &stack[..inside(stack).map_or(stack.len(), |(_, depth)| depth)]
}

/// Absent while it waits for other ranks, or for something that the stack does not tell.
pub fn reason(activity: Activity, stack: &Frames) -> Option<Reason> {
    let has = |is_it: fn(&Frame) -> bool| stack.iter().any(|frame| is_it(frame));
    let is_in_worker = has(Frame::is_loader_worker);
    Some(match activity {
        Activity::Stopped => Reason::Stopped,
        _ if inside(stack).is_some() => return None,
        Activity::Collecting => Reason::Gc,
        _ if !is_in_worker && has(Frame::is_in_loader) => Reason::DataLoader,
        Activity::Running => Reason::Compute,
        // PyTorch's own threads, of which one may be in a collective.
        Activity::Locked
            if has(|it| {
                it.name().starts_with("c10d::") || it.name().starts_with("torch::autograd::")
            }) =>
        {
            return None;
        }
        Activity::Locked
            if has(|it| it.path().contains("omp.so") || it.path().contains("libgomp")) =>
        {
            Reason::Compute
        }
        Activity::Locked => Reason::Lock,
        Activity::Sleeping => Reason::Sleep,
        Activity::Io => Reason::Io,
        Activity::Blocked => return None,
    })
}

impl Reason {
    /// It follows "it is".
    pub(super) fn doing(self) -> &'static str {
        match self {
            Self::Gc => "collecting garbage",
            Self::DataLoader => "waiting for its data loader",
            Self::Io => "busy with a file or a socket",
            Self::Sleep => "asleep",
            Self::Lock => "waiting for a lock or another thread",
            Self::Compute => "computing",
            Self::Gpu => "waiting for its GPU",
            Self::Stopped => "stopped",
        }
    }
}

/// Each distinct stack and activity with its number of samples, the commonest first.
pub fn tally<'a>(
    samples: impl IntoIterator<Item = &'a Sample>,
) -> Vec<(&'a Stack, Activity, usize)> {
    let mut all = BTreeMap::new();
    for Sample { stack, activity, .. } in samples {
        all.entry((Arc::as_ptr(stack).addr(), *activity)).or_insert((stack, *activity, 0)).2 += 1;
    }
    let mut all = Vec::from_iter(all.into_values());
    all.sort_by_key(|&(stack, activity, count)| (Reverse(count), stack, activity));
    all
}

pub fn group(ranks: Vec<u32>, share: f64, stack: &Frames) -> StackGroup {
    let frames = stack.iter().zip(own(stack)).rev().map(|(frame, own)| StackFrame::new(frame, own));
    StackGroup { ranks, share, workers: false, inside: None, frames: frames.collect() }
}
