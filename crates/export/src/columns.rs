//! The columns of a step's row, which Parquet and CSV share.

use commprobe_analysis::replay::TimedStep;
use commprobe_report::{Cause, NcclStep, Phase};

use super::Source;

pub struct Column {
    pub name: String,
    pub value: Value,
}

/// How to read a column's value, which is absent where it was not seen.
pub enum Value {
    /// It comes from the job, so a writer must make it inert.
    Text(for<'a> fn(&'a Source, &'a TimedStep) -> Option<&'a str>),
    Number(Box<ReadNumber>),
    Flag(fn(&TimedStep) -> bool),
}

type ReadNumber = dyn Fn(&Source, &TimedStep) -> Option<u64>;

fn text(name: &str, read: for<'a> fn(&'a Source, &'a TimedStep) -> Option<&'a str>) -> Column {
    Column { name: name.to_owned(), value: Value::Text(read) }
}

fn number(name: &str, read: impl Fn(&Source, &TimedStep) -> Option<u64> + 'static) -> Column {
    Column { name: name.to_owned(), value: Value::Number(Box::new(read)) }
}

fn flag(name: &str, read: fn(&TimedStep) -> bool) -> Column {
    Column { name: name.to_owned(), value: Value::Flag(read) }
}

fn nccl(name: &str, read: fn(&NcclStep) -> Option<u32>) -> Column {
    number(name, move |_, step| read(step.entry.nccl.as_ref()?).map(u64::from))
}

pub fn all() -> Vec<Column> {
    let mut columns = vec![
        text("trace", |source, _| Some(&source.name)),
        text("host", |source, _| Some(source.host.as_str()).filter(|host| !host.is_empty())),
        text("hop", |_, step| Some(&step.entry.hop)),
        // The report's `from` and `to` are reserved words in SQL.
        text("sender", |_, step| step.entry.from.as_deref()),
        text("receiver", |_, step| step.entry.to.as_deref()),
        text("basis", |_, step| Some(step.entry.basis.name())),
        number("start_ns", |_, step| step.entry.start_ns),
        number("start_unix_ns", |source, step| {
            source.origin_unix_ns?.checked_add(step.entry.start_ns?)
        }),
        number("bytes", |_, step| step.entry.bytes),
        flag("timed", |step| step.is_timed),
        number("alpha_ns", |_, step| step.entry.alpha_ns),
    ];
    columns.extend(Phase::ALL.map(|phase| {
        number(&format!("{}_ns", phase.name()), move |_, step| step.entry.phases.0[phase as usize])
    }));
    columns.extend(Cause::ALL.map(|cause| {
        number(&format!("{}_ns", cause.name()), move |_, step| {
            Some(step.entry.causes.as_ref()?.0[cause as usize])
        })
    }));
    columns.extend([
        text("culprit", |_, step| step.entry.culprit.as_deref()),
        number("size_ns", |_, step| step.entry.size_ns),
        number("queued_ns", |_, step| step.entry.queued_ns),
        flag("estimated", |step| step.entry.estimated),
        flag("perturbed", |step| step.entry.perturbed),
        number("poster_tid", |_, step| step.poster.map(|tid| tid.0.into())),
        number("poller_tid", |_, step| step.poller.map(|tid| tid.0.into())),
        number("consumer_tid", |_, step| step.consumer.map(|tid| tid.0.into())),
        text("nccl_communicator", |_, step| step.entry.nccl.as_ref()?.communicator.as_deref()),
        text("nccl_function", |_, step| step.entry.nccl.as_ref()?.function.as_deref()),
        nccl("nccl_sequence", |label| label.sequence),
        nccl("nccl_channel", |label| Some(label.channel.into())),
        nccl("nccl_rank", |label| Some(label.rank)),
        nccl("nccl_peer", |label| Some(label.peer)),
        nccl("nccl_step", |label| Some(label.step)),
    ]);
    columns
}
