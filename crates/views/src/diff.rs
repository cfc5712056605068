//! A comparison of two traces, as text.

use std::io::{self, Write};

use commprobe_diagnosis::Diagnosed;
use commprobe_diagnosis::comparison::{
    self, Comparison, HopChange, Measure, Place, Progress, ThreadChange, Trace, Unit, Verdict,
};
use commprobe_text::escape::escape_control;
use commprobe_text::table::Table;
use commprobe_text::{terminal, units};

use crate::findings::hanging;

/// Those with a clear change come first. `--json` has all.
const HOPS_SHOWN: usize = 16;

fn words(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Better => "better",
        Verdict::Worse => "worse",
        Verdict::NoClearChange => "no clear change",
        Verdict::TooLittleData => "too little data",
    }
}

fn amount(value: f64, unit: Unit) -> String {
    match unit {
        Unit::Nanoseconds => units::time(value.round() as u64),
        Unit::PerSecond => units::count(value.round() as u64),
        Unit::Share => format!("{:.1} %", value.max(0.0) * 100.0),
    }
}

fn add_rows<'a>(
    table: &mut Table,
    mut name: &str,
    measures: impl IntoIterator<Item = (String, Option<&'a Measure>)>,
) {
    for (label, measure) in measures {
        let Some(measure) = measure else { continue };
        let signed = |change: f64| {
            format!(
                "{}{}",
                if change < 0.0 { '-' } else { '+' },
                amount(change.abs(), measure.unit)
            )
        };
        table.row([
            std::mem::take(&mut name).to_owned(),
            label,
            amount(measure.before, measure.unit),
            amount(measure.after, measure.unit),
            units::or_absent(ratio(measure), |ratio| format!("× {ratio:.2}")),
            units::or_absent(measure.interval, |ends| ends.map(signed).join(" to ")),
            if measure.is_small_change() { "small change" } else { words(measure.verdict) }
                .to_owned(),
        ]);
    }
}

/// Absent where the value before is shown as zero.
fn ratio(measure: &Measure) -> Option<f64> {
    let least = if measure.unit == Unit::Share { 0.0005 } else { 0.5 };
    (measure.before >= least).then(|| measure.after.max(0.0) / measure.before)
}

fn add_placement(table: &mut Table, mut name: &str, places: &[Place; 2]) {
    let cpus = places.each_ref().map(|place| place.cpus.clone());
    let remote =
        places.each_ref().map(|place| place.remote_share.map(|it| amount(it, Unit::Share)));
    let is_ever_remote = places.iter().any(|place| place.remote_share > Some(0.0));
    for (label, sides, is_shown) in
        [("on CPUs", cpus, true), ("far from NIC", remote, is_ever_remote)]
    {
        if let ([Some(before), Some(after)], true) = (sides, is_shown) {
            table.row([
                std::mem::take(&mut name).to_owned(),
                label.to_owned(),
                before,
                after,
                String::new(),
                String::new(),
                String::new(),
            ]);
        }
    }
}

fn has_changed(hop: &HopChange) -> bool {
    hop.mean_alpha_ns.iter().chain(&hop.steps_per_second).any(|it| it.verdict.is_clear())
}

fn add_hop(table: &mut Table, hop: &HopChange) {
    let phases = hop.phases.iter().map(|(phase, it)| (format!("  in {}", phase.name()), it));
    let causes = hop.causes.iter().map(|(cause, it)| (format!("  as {}", cause.name()), it));
    let parts = phases.chain(causes).filter(|(_, it)| has_changed(hop) || it.verdict.is_clear());
    let rows = [("mean α".to_owned(), hop.mean_alpha_ns.as_ref())]
        .into_iter()
        .chain(parts.map(|(label, it)| (label, Some(it))))
        .chain([("steps/s".to_owned(), hop.steps_per_second.as_ref())]);
    add_rows(table, &hop.name, rows);
}

pub fn traces(comparison: &Comparison) -> [(&'static str, &Trace); 2] {
    [("before", &comparison.before), ("after", &comparison.after)]
}

pub fn facts(trace: &Trace) -> String {
    let duration = units::time(trace.duration_ns);
    [&trace.subject, &trace.host, &duration, &trace.probes].map(|it| escape_control(it)).join(" · ")
}

pub fn shown_hops(comparison: &Comparison) -> Vec<&HopChange> {
    let mut hops: Vec<_> = comparison.hops.iter().collect();
    hops.sort_by_key(|hop| !has_changed(hop));
    hops.truncate(HOPS_SHOWN);
    hops
}

pub fn table(comparison: &Comparison, threads: &[&ThreadChange]) -> Option<Table> {
    let interval = format!("change, {:.0} % interval", comparison.confidence * 100.0);
    let mut table = Table::new(["<", "<", "before", "after", "ratio", &interval, "<"]);
    add_rows(
        &mut table,
        "each rank",
        [("collectives/s".to_owned(), comparison.collectives_per_second.as_ref())],
    );
    add_rows(
        &mut table,
        "all hops",
        [("steps/s".to_owned(), comparison.steps_per_second.as_ref())],
    );
    shown_hops(comparison).iter().for_each(|hop| add_hop(&mut table, hop));
    for thread in threads {
        let rows = [("stalled", &thread.stalled_share), ("calls/s", &thread.calls_per_second)];
        add_rows(&mut table, &thread.name, rows.map(|(label, it)| (label.to_owned(), it.as_ref())));
        let name = if rows.iter().any(|(_, it)| it.is_some()) { "" } else { &thread.name };
        thread.placement.iter().for_each(|places| add_placement(&mut table, name, places));
    }
    table.unless_empty()
}

/// What the table leaves out.
pub fn remarks(comparison: &Comparison) -> Vec<String> {
    let (mut remarks, hops) = (Vec::new(), comparison.hops.len());
    let in_percent = |share: f64| format!("{:.0} %", share * 100.0);
    remarks.push(format!(
        "Two runs of one job differ, so a change is clear only if its whole interval is beyond {} for the job's \
         speed, and for the rest beyond {}, {} and {:.0} points of stalled time. A small change is within that.",
        in_percent(comparison::LEAST_RATIO_OF_PROGRESS),
        in_percent(comparison::LEAST_RATIO),
        units::time(comparison::LEAST_NS as u64),
        comparison::LEAST_SHARE * 100.0,
    ));
    if hops > 0 {
        remarks.push("Mean α leaves out what commprobe itself took. Its phases do not.".to_owned());
    }
    if hops > HOPS_SHOWN {
        remarks.push(format!("--json has all {hops} hops."));
    }
    for (which, trace) in traces(comparison).into_iter().filter(|it| !it.1.unmatched.is_empty()) {
        let shown = &trace.unmatched[..trace.unmatched.len().min(HOPS_SHOWN)];
        let more = if shown.len() < trace.unmatched.len() { "; more in --json" } else { "" };
        remarks.push(format!("Only {which}: {}{more}", escape_control(&shown.join("; "))));
    }
    remarks
}

pub fn verdict(comparison: &Comparison) -> String {
    let advice = match comparison.verdict {
        Verdict::TooLittleData if comparison.hops.is_empty() && comparison.threads.is_empty() => {
            " The traces have no hop or busy thread in common."
        }
        Verdict::TooLittleData if comparison.progress.is_none() => {
            " The job's progress is unseen: record for longer, and with `--budget 100%` or the tap."
        }
        Verdict::TooLittleData => " Record for longer, or with a larger --budget.",
        _ => "",
    };
    let speed = comparison.progress.filter(|_| comparison.verdict != Verdict::TooLittleData).map(
        |Progress { by, ratio }| {
            let (factor, way) =
                if ratio >= 1.0 { (ratio, "faster") } else { (ratio.recip(), "slower") };
            match comparison.verdict.is_clear() {
                true => format!(" By its {by} a second, the job is {factor:.2} times {way}."),
                false => {
                    format!(" By its {by} a second, the job runs at {ratio:.2} times its speed.")
                }
            }
        },
    );
    format!("Verdict: {}.{}{advice}", words(comparison.verdict), speed.unwrap_or_default())
}

/// The causes that only one of the traces has, or both.
pub fn findings([before, after]: &[Diagnosed; 2]) -> Vec<String> {
    let causes = |diagnosed: &Diagnosed| {
        Vec::from_iter(diagnosed.problems().iter().map(|it| it.worst.cause))
    };
    let (old, new) = (causes(before), causes(after));
    let (earlier, later) = (before.problems(), after.problems());
    let gone = earlier.iter().filter(|it| !new.contains(&it.worst.cause)).map(|it| ("Gone", it));
    let left =
        later.iter().map(|it| (if old.contains(&it.worst.cause) { "Still" } else { "New" }, it));
    gone.chain(left)
        .map(|(state, problem)| format!("{state}: {}", crate::answer::title(problem)))
        .collect()
}

/// `findings` are lines to put below the verdict.
pub fn write(out: &mut dyn Write, comparison: &Comparison, findings: &[String]) -> io::Result<()> {
    writeln!(out, "{}", terminal::bold(&hanging("", &verdict(comparison))))?;
    for line in findings.iter().chain(&comparison.warnings) {
        writeln!(out, "{}", hanging("  ", line))?;
    }
    if let Some(table) = table(comparison, &Vec::from_iter(&comparison.threads)) {
        write!(out, "\n{table}")?;
    }
    writeln!(out)?;
    for line in remarks(comparison) {
        writeln!(out, "{}", hanging("", &line))?;
    }
    traces(comparison)
        .iter()
        .try_for_each(|(which, trace)| writeln!(out, "{which:6}  {}", facts(trace)))
}
