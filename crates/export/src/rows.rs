//! The three tables: steps, calls, and threads' states.

use std::io;

use commprobe_analysis::replay::{Moment, TimedCall, TimedStep};
use commprobe_analysis::spells::Spell;
use commprobe_report::{Cause, NcclStep, Phase, Report};
use commprobe_trace::{Pid, UNKNOWN_CPU};
use rustc_hash::FxHashMap;

use super::Source;
use super::columns::{Column, Row, flag, number, origin, text};

impl Row for TimedStep {
    fn columns() -> Vec<Column<Self>> {
        of_steps()
    }

    fn each(source: &Source, visit: impl FnMut(&Self) -> io::Result<()>) -> io::Result<Report> {
        source.each_step(visit)
    }
}

fn nccl(name: &str, read: fn(&NcclStep) -> Option<u32>) -> Column<TimedStep> {
    number(name, move |_, step: &TimedStep| read(step.entry.nccl.as_ref()?).map(u64::from))
}

fn of_steps() -> Vec<Column<TimedStep>> {
    let mut columns = origin::<TimedStep>();
    columns.extend([
        text("hop", |_, step: &TimedStep| Some(&step.entry.hop)),
        // The report's `from` and `to` are reserved words in SQL.
        text("sender", |_, step: &TimedStep| step.entry.from.as_deref()),
        text("receiver", |_, step: &TimedStep| step.entry.to.as_deref()),
        text("basis", |_, step: &TimedStep| Some(step.entry.basis.name())),
        number("start_ns", |_, step: &TimedStep| step.entry.start_ns),
        number("start_unix_ns", |source, step: &TimedStep| {
            source.origin_unix_ns?.checked_add(step.entry.start_ns?)
        }),
        number("bytes", |_, step: &TimedStep| step.entry.bytes),
        flag("timed", |step: &TimedStep| step.is_timed),
        number("alpha_ns", |_, step: &TimedStep| step.entry.alpha_ns),
    ]);
    columns.extend(Phase::ALL.map(|phase| {
        number(&format!("{}_ns", phase.name()), move |_, step: &TimedStep| {
            step.entry.phases.0[phase as usize]
        })
    }));
    columns.extend(Cause::ALL.map(|cause| {
        number(&format!("{}_ns", cause.name()), move |_, step: &TimedStep| {
            Some(step.entry.causes.as_ref()?.0[cause as usize])
        })
    }));
    columns.extend([
        text("culprit", |_, step: &TimedStep| step.entry.culprit.as_deref()),
        number("size_ns", |_, step: &TimedStep| step.entry.size_ns),
        number("queued_ns", |_, step: &TimedStep| step.entry.queued_ns),
        flag("estimated", |step: &TimedStep| step.entry.estimated),
        flag("perturbed", |step: &TimedStep| step.entry.perturbed),
        number("poster_tid", |_, step: &TimedStep| step.poster.map(|tid| tid.0.into())),
        number("poller_tid", |_, step: &TimedStep| step.poller.map(|tid| tid.0.into())),
        number("consumer_tid", |_, step: &TimedStep| step.consumer.map(|tid| tid.0.into())),
        text("nccl_communicator", |_, step: &TimedStep| {
            step.entry.nccl.as_ref()?.communicator.as_deref()
        }),
        text("nccl_function", |_, step: &TimedStep| step.entry.nccl.as_ref()?.function.as_deref()),
        nccl("nccl_sequence", |label| label.sequence),
        nccl("nccl_channel", |label| Some(label.channel.into())),
        nccl("nccl_rank", |label| Some(label.rank)),
        nccl("nccl_peer", |label| Some(label.peer)),
        nccl("nccl_step", |label| Some(label.step)),
    ]);
    columns
}

fn span<R: 'static>(read: fn(&R) -> [u64; 2]) -> [Column<R>; 3] {
    [
        number("start_ns", move |_, row| Some(read(row)[0])),
        number("start_unix_ns", move |source, row| {
            source.origin_unix_ns?.checked_add(read(row)[0])
        }),
        number("duration_ns", move |_, row| read(row)[1].checked_sub(read(row)[0])),
    ]
}

pub struct CallRow {
    call: TimedCall,
    backend: String,
    function: String,
    communicator: Option<String>,
}

impl Row for CallRow {
    fn columns() -> Vec<Column<Self>> {
        let own = [
            number("rank", |_, row: &Self| row.call.caller.rank.map(u64::from)),
            number("pid", |_, row: &Self| Some(row.call.caller.pid.0.into())),
            text("backend", |_, row: &Self| Some(&row.backend)),
            text("function", |_, row: &Self| Some(&row.function)),
            text("communicator", |_, row: &Self| row.communicator.as_deref()),
            number("sequence", |_, row: &Self| row.call.sequence.map(u64::from)),
            number("bytes", |_, row: &Self| row.call.kind.bytes),
        ];
        origin()
            .into_iter()
            .chain(own)
            .chain(span(|row: &Self| [row.call.start_ns, row.call.end_ns]))
            .collect()
    }

    fn each(source: &Source, mut visit: impl FnMut(&Self) -> io::Result<()>) -> io::Result<Report> {
        source.each_moment(|moment| {
            let Moment::Call(call) = moment else { return Ok(()) };
            let (backend, function) =
                (call.kind.backend.to_string(), call.kind.operation.to_string());
            let communicator = call.kind.communicator.map(|hash| format!("{hash:#x}"));
            visit(&Self { call, backend, function, communicator })
        })
    }
}

pub struct StateRow {
    spell: Spell,
    rank: Option<u32>,
    pid: Option<Pid>,
    name: Option<String>,
    role: Option<String>,
}

impl Row for StateRow {
    fn columns() -> Vec<Column<Self>> {
        let own = [
            number("rank", |_, row: &Self| row.rank.map(u64::from)),
            number("pid", |_, row: &Self| row.pid.map(|pid| pid.0.into())),
            number("tid", |_, row: &Self| Some(row.spell.tid.0.into())),
            text("thread", |_, row: &Self| row.name.as_deref()),
            text("role", |_, row: &Self| row.role.as_deref()),
            text("state", |_, row: &Self| Some(row.spell.state.name())),
            number("cpu", |_, row: &Self| {
                Some(row.spell.cpu).filter(|cpu| *cpu != UNKNOWN_CPU).map(u64::from)
            }),
        ];
        origin()
            .into_iter()
            .chain(own)
            .chain(span(|row: &Self| [row.spell.start_ns, row.spell.end_ns]))
            .collect()
    }

    fn each(source: &Source, mut visit: impl FnMut(&Self) -> io::Result<()>) -> io::Result<Report> {
        // Roles and ranks are known only at a trace's end, so it is read twice.
        let report = source.diagnose()?.report;
        let threads =
            FxHashMap::from_iter(report.threads.iter().map(|thread| (thread.tid, thread)));
        source.each_moment(|moment| {
            let Moment::Spell(spell) = moment else { return Ok(()) };
            let thread = threads.get(&spell.tid);
            let (rank, pid, name) =
                thread.map(|it| (it.rank, it.pid, it.name.clone())).unwrap_or_default();
            visit(&Self { spell, rank, pid, name, role: thread.map(|it| it.role.to_string()) })
        })
    }
}
