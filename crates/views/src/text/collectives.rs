//! The report's table of NCCL's collectives.

use std::io::{self, Write};

use commprobe_report::Report;
use commprobe_text::table::Table;
use commprobe_text::units::{bytes, count, or_absent, time};

const SHOWN: usize = 8;

pub fn write(out: &mut dyn Write, report: &Report) -> io::Result<()> {
    if report.collectives.is_empty() {
        return Ok(());
    }
    let mut table = Table::new([
        "<collective",
        "<communicator",
        "calls",
        "steps",
        "bytes",
        "mean α",
        "GPU wait",
        "peer wait",
    ]);
    for collective in report.collectives.iter().take(SHOWN) {
        let function = Some(collective.function.as_deref().unwrap_or("other"));
        let words = [function, collective.algorithm.as_deref(), collective.protocol.as_deref()];
        let mean = |state| {
            or_absent(collective.states.get(state), |spent| time(spent.total_ns / spent.steps))
        };
        table.row([
            words.into_iter().flatten().collect::<Vec<_>>().join(" "),
            collective.communicator.clone(),
            count(collective.calls),
            count(collective.totals.steps),
            bytes(collective.totals.bytes),
            or_absent(collective.totals.alpha_ns.checked_div(collective.totals.steps), time),
            mean("send_gpu_wait"),
            mean("send_peer_wait"),
        ]);
    }
    write!(out, "\n{table}")
}
