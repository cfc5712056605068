//! A report as one JSON object.

use std::io::{self, Write};

use commprobe_analysis::report::StepEntry;
use commprobe_diagnosis::Diagnosed;

pub fn write(out: &mut dyn Write, report: &impl serde::Serialize) -> io::Result<()> {
    serde_json::to_writer_pretty(&mut *out, report)?;
    writeln!(out)
}

/// The report with a further key, `steps`, which is streamed because it has no bound.
pub fn write_with_steps(
    out: &mut dyn Write,
    report: &Diagnosed,
    each_step: impl FnOnce(&mut dyn FnMut(StepEntry) -> io::Result<()>) -> io::Result<()>,
) -> io::Result<()> {
    let object = serde_json::to_string_pretty(report)?;
    write!(out, "{},\n  \"steps\": [", object.strip_suffix("\n}").unwrap_or(&object))?;
    let mut separator = "";
    each_step(&mut |step| {
        write!(out, "{}\n    ", std::mem::replace(&mut separator, ","))?;
        Ok(serde_json::to_writer(&mut *out, &step)?)
    })?;
    writeln!(out, "\n  ]\n}}")
}
