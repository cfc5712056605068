//! Every step, a line each, in whole nanoseconds.

use std::io::{self, Write};

use commprobe_report::{Cause, CauseTimes, Phase, StepEntry};
use commprobe_text::escape::escape_control;
use commprobe_text::names::hop_name;
use commprobe_text::units::or_absent;

pub fn write_heading(out: &mut dyn Write) -> io::Result<()> {
    write!(out, "\nsteps, in ns\n{:>13} {:>10} {:>9}", "start", "bytes", "α")?;
    for title in Phase::ALL.map(Phase::name).into_iter().chain(["size", "queued"]) {
        write!(out, " {title:>9}")?;
    }
    writeln!(out, "  hop")
}

pub fn write(out: &mut dyn Write, step: &StepEntry) -> io::Result<()> {
    let number = |value: Option<u64>| or_absent(value, |value| value.to_string());
    write!(
        out,
        "{:>13} {:>10} {:>9}",
        number(step.start_ns),
        number(step.bytes),
        number(step.alpha_ns)
    )?;
    for ns in step.phases.0.into_iter().chain([step.size_ns, step.queued_ns]) {
        write!(out, " {:>9}", number(ns))?;
    }
    write!(
        out,
        "  {} {}",
        escape_control(&hop_name(step.from.as_deref(), step.to.as_deref())),
        step.basis.name()
    )?;
    if let Some(host) = &step.host {
        write!(out, " on {}", escape_control(host))?;
    }
    if let Some(nccl) = &step.nccl {
        let sequence = nccl.sequence.map(|sequence| format!(" #{sequence}")).unwrap_or_default();
        let function = escape_control(nccl.function.as_deref().unwrap_or("NCCL"));
        write!(out, ", {function}{sequence} ch {} step {}", nccl.channel, nccl.step)?;
    }
    for (cause, ns) in step.causes.into_iter().flat_map(CauseTimes::iter) {
        if cause != Cause::Running && ns > 0 {
            write!(out, ", {} {ns}", cause.name())?;
        }
    }
    if let Some(culprit) = &step.culprit {
        write!(out, " ({})", escape_control(culprit))?;
    }
    writeln!(out, "{}", if step.estimated { ", estimated" } else { "" })
}
