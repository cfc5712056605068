//! A prediction as text.

use std::io::{self, Write};

use commprobe_model::Collective;
use commprobe_model::predict::{Faster, Prediction};
use commprobe_text::table::Table;
use commprobe_text::units;
use commprobe_text::units::{counted, or_absent};

use super::{gb_s, microseconds, ranks_on_hosts, size, write_notes};

pub fn write(out: &mut dyn Write, prediction: &Prediction) -> io::Result<()> {
    let Collective { operation, algorithm, ranks, hosts } = prediction.collective;
    let ranks = ranks_on_hosts(ranks, Some(hosts));
    let has_choice = operation == commprobe_model::Operation::AllReduce;
    let algorithm = if has_choice { format!(", {}", algorithm.name()) } else { String::new() };
    writeln!(out, "{}{algorithm} · {ranks} · {}", operation.name(), size(prediction.bytes))?;
    writeln!(
        out,
        "time {} = latency {} + bandwidth {} · algbw {} · busbw {}\n",
        microseconds(prediction.time_us),
        microseconds(prediction.latency_term_us),
        microseconds(prediction.bandwidth_term_us),
        or_absent(prediction.algbw_gb_s, gb_s),
        or_absent(prediction.busbw_gb_s, gb_s),
    )?;
    if let Some(table) = links(prediction).unless_empty() {
        writeln!(out, "{table}")?;
    }
    if let Some(bytes) = prediction.crossover_bytes {
        writeln!(
            out,
            "The two terms are equal at {}. Above that, bandwidth takes over.",
            units::bytes(bytes)
        )?;
    }
    for other in &prediction.alternatives {
        let size = or_absent(other.crossover_bytes, units::bytes);
        let when = match other.faster {
            Faster::Always => "is faster at every size".to_owned(),
            Faster::Never => "is faster at no size".to_owned(),
            Faster::Below => format!("is faster below {size}"),
            Faster::Above => format!("is faster above {size}"),
        };
        writeln!(
            out,
            "--algo {} takes {}, and {when}.",
            other.algorithm.name(),
            microseconds(other.time_us)
        )?;
    }
    write_notes(out, &prediction.notes)
}

fn links(prediction: &Prediction) -> Table {
    let (fabric, steps) = (prediction.fabric, prediction.steps);
    let mut network = Vec::from_iter(
        (fabric.rails > 1).then(|| format!("× {}", counted(fabric.rails.into(), "rail"))),
    );
    if fabric.flow_share < 1.0 {
        network.push(format!("× {:.0} % through the leaf", fabric.flow_share * 100.0));
    }
    let mut table = Table::new(["<", "steps", "α", "β", "<"]);
    let sides = [
        ("within a host", steps.intra, fabric.sides.intra, String::new()),
        ("between hosts", steps.inter, fabric.sides.inter, network.join(" ")),
    ];
    for (place, steps, side, factors) in sides.into_iter().filter(|side| side.1 > 0) {
        let (alpha, beta) =
            (or_absent(side.alpha_us, microseconds), or_absent(side.beta_gb_s, gb_s));
        table.row([place.to_owned(), units::count(steps.into()), alpha, beta, factors]);
    }
    table
}
