//! Which sources a recording would have on this host.

use commprobe_trace::{Note, Probe, Source, State};

use super::Mode;
use super::kernel::{Kernel, explain, requirements};

/// The kernel's families are attached for a moment, with no process to follow, because only that
/// shows whether this kernel takes them.
pub fn available_sources() -> Vec<Source> {
    let (mut kernel, kernel_notes) = Kernel::start(Mode::Limited, true);
    let judged = |name: &str, obstacle: Option<String>, ready: &str| match obstacle {
        Some(why) => Source::note(name, State::Off, why),
        None => Source::note(name, State::On, ready),
    };
    let uprobe_obstacle =
        requirements::uprobe_obstacle().or(kernel.is_none().then_some("needs sched"));
    let others = [
        judged(
            Probe::Uprobe.name(),
            uprobe_obstacle.map(str::to_owned),
            "posts and polls of any running job",
        ),
        judged(
            Probe::Tap.name(),
            None,
            "in a job that is launched by commprobe, or after eval \"$(commprobe env)\"",
        ),
        judged(
            Source::CALLS,
            uprobe_obstacle.map(str::to_owned),
            "the functions of Gloo, MPI and NCCL in any job",
        ),
        judged(
            Probe::Tcp.name(),
            uprobe_obstacle
                .map(str::to_owned)
                .or_else(|| Some(explain(&kernel.as_mut()?.attach_tcp().err()?))),
            "their sends, reads and retransmits",
        ),
        judged(
            Source::STACKS,
            kernel.as_mut().map_or(Some("needs sched".to_owned()), |it| {
                Some(explain(&it.snapshots.take()?.err()?))
            }),
            "Python's and native ones, of ranks of NCCL, PyTorch and MPI",
        ),
        judged("plugin", None, "with the tap, and NCCL 2.23 or later"),
        judged("marks", None, "in the built-in collective"),
    ];
    let notes = kernel_notes.into_iter().chain(others);
    notes
        .filter_map(|note| if let Note::Source(source) = note { Some(source) } else { None })
        .collect()
}
