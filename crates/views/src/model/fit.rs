//! A fit as text.

use std::io::{self, Write};

use commprobe_model::Fit;
use commprobe_model::assessment::{Assessment, Assessments};
use commprobe_model::healthy::{ThreadState, UsualAlpha, Verdict};
use commprobe_model::run::{Kind, Run};
use commprobe_text::escape::escape_control;
use commprobe_text::table::Table;
use commprobe_text::units::{counted, or_absent};

use super::{figure, gb_s, microseconds, ranks_on_hosts, size, write_notes};

fn with_interval(value: Option<f64>, interval: Option<[f64; 2]>, unit: &str) -> String {
    let interval = interval.map(|[low, high]| format!(" ({} to {})", figure(low), figure(high)));
    value.map_or("unknown".to_owned(), |value| {
        format!("{} {unit}{}", figure(value), interval.unwrap_or_default())
    })
}

/// One line of α and β, and one of how the fit went if there is something to say. No final newline.
pub fn summary(fit: &Fit) -> String {
    let mut terms = vec![
        format!("α {}", with_interval(fit.alpha_us, fit.alpha_interval_us, "µs")),
        format!("β {}", with_interval(fit.beta_gb_s, fit.beta_interval_gb_s, "GB/s")),
    ];
    terms.extend(fit.latency_us.and_then(|latency| match fit.scale.steps {
        Some(1) => None,
        Some(steps @ 2..) => Some(format!("latency {} in {steps} steps", microseconds(latency))),
        _ => Some(format!("latency {}", microseconds(latency))),
    }));
    if fit.beta_gb_s.is_none() {
        terms.extend(fit.algbw_gb_s.map(|rate| format!("algbw {}", gb_s(rate))));
    }
    let sizes = |sizes: &[u64]| {
        let shown: Vec<_> = sizes.iter().map(|bytes| size(*bytes)).collect();
        Some(shown.join(", ")).filter(|shown| !shown.is_empty())
    };
    let quality = [
        sizes(&fit.switch_bytes).map(|sizes| format!("the line changes at {sizes}")),
        sizes(&fit.outlier_bytes).map(|sizes| format!("outliers at {sizes}")),
        fit.holdout_median_error_percent
            .map(|error| format!("median error on held-out sizes {error:.1} %")),
    ];
    let quality: Vec<_> = quality.into_iter().flatten().collect();
    [terms.join(" · "), quality.join(" · ")].join("\n").trim_end().to_owned()
}

/// The files, and what was measured. It is not yet inert.
pub fn title(run: &Run) -> String {
    let subject = &run.subject;
    let collective = subject.operation.map(|operation| match subject.algorithm {
        Some(algorithm) => format!("{}, {}", operation.name(), algorithm.name()),
        None => operation.name().to_owned(),
    });
    let parts = [
        Some(run.files.join(", ")),
        Some(subject.tool.to_owned()),
        subject.test.clone(),
        collective,
        subject.ranks.map(|ranks| ranks_on_hosts(ranks, subject.hosts)),
        subject.device.clone(),
    ];
    parts.into_iter().flatten().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(" · ")
}

pub fn write(out: &mut dyn Write, all: &Assessments) -> io::Result<()> {
    // A file of matrices has a dozen tests, and each gives one figure.
    let is_matrix = |it: &Assessment| !it.run.cells.is_empty();
    let groups =
        all.fits.chunk_by(|a, b| is_matrix(a) && is_matrix(b) && a.run.files == b.run.files);
    for (position, group) in groups.enumerate() {
        write!(out, "{}", if position > 0 { "\n" } else { "" })?;
        match group {
            [sweep] if !is_matrix(sweep) => write_sweep(out, sweep)?,
            matrices => write_matrices(out, matrices)?,
        }
    }
    if all.fits.iter().any(|it| it.fit.beta_gb_s.is_some())
        && all.fits.iter().all(|it| it.link.is_none())
    {
        writeln!(
            out,
            "Note: --link holds β against what that link should give, such as --link ndr."
        )?;
    }
    Ok(())
}

fn write_sweep(out: &mut dyn Write, assessment: &Assessment) -> io::Result<()> {
    let Assessment { fit, run, link, usual_alpha, .. } = assessment;
    writeln!(out, "{} · {}", escape_control(&title(run)), counted(fit.points as u64, "point"))?;
    if let Some(cause) = &run.failure {
        writeln!(
            out,
            "The run FAILED, so its figures are of partial data: {}",
            escape_control(cause)
        )?;
    }
    writeln!(out, "{}", summary(fit))?;
    if fit.segments.segments.len() > 1 {
        let mut table =
            Table::new(["from", "to", "time at first", "time at last", "marginal algbw"]);
        for segment in &fit.segments.segments {
            let ends = [segment.from_bytes, segment.to_bytes];
            let times = ends.map(|bytes| segment.time_us(bytes as f64));
            let rate = (times[1] > times[0] * 1.25).then(|| 1e-3 / segment.us_per_byte);
            table.row(
                ends.map(size)
                    .into_iter()
                    .chain(times.map(microseconds))
                    .chain([or_absent(rate, gb_s)]),
            );
        }
        writeln!(out, "\n{table}")?;
    }
    if let Some(thread_state) = link {
        writeln!(out, "β {}", against_link(thread_state))?;
    }
    if let Some((alpha, usual)) = fit.alpha_us.zip(*usual_alpha) {
        writeln!(out, "α {}", against_usual(alpha, usual))?;
    }
    write_notes(out, &fit.notes)
}

fn write_matrices(out: &mut dyn Write, matrices: &[Assessment]) -> io::Result<()> {
    let mut table = Table::new(["<test", "cells", "median", "worst", "<at row, column"]);
    let (mut verdicts, mut notes) = (Vec::new(), Vec::new());
    for Assessment { fit, run, link, .. } in matrices {
        let is_latency = run.subject.kind == Kind::LoadLatencies;
        let show = if is_latency { microseconds } else { gb_s };
        let cells = run.cells.iter();
        let worst = match is_latency {
            true => cells.max_by(|a, b| a.value.total_cmp(&b.value)),
            false => cells.min_by(|a, b| a.value.total_cmp(&b.value)),
        };
        let test = or_absent(run.subject.test.clone(), |test| test);
        verdicts.extend(link.map(|thread_state| format!("{test} {}", against_link(&thread_state))));
        table.row([
            test,
            fit.points.to_string(),
            or_absent(fit.beta_gb_s.or(fit.latency_us), show),
            or_absent(worst, |cell| show(cell.value)),
            or_absent(worst, |cell| format!("{}, {}", cell.row, cell.column)),
        ]);
        let new: Vec<_> = fit.notes.iter().filter(|note| !notes.contains(note)).collect();
        notes.extend(new);
    }
    if let Some(first) = matrices.first() {
        let mut run = first.run.clone();
        run.subject.test = None;
        writeln!(out, "{}", escape_control(&title(&run)))?;
    }
    writeln!(out, "\n{table}")?;
    verdicts.iter().try_for_each(|verdict| writeln!(out, "{}", escape_control(verdict)))?;
    write_notes(out, &notes)
}

fn against_link(thread_state: &ThreadState) -> String {
    let ThreadState { link, rails, percent_of_nominal, verdict } = *thread_state;
    let [low, high] = link.usual_gb_s.map(|rate| figure(rate * f64::from(rails)));
    let (place, advice) = match verdict {
        Verdict::Below => ("below", format!(" Look at {}.", link.look_at)),
        Verdict::Near => ("just below", String::new()),
        Verdict::Healthy => ("healthy against", String::new()),
        Verdict::AboveNominal => (
            "above",
            " Several rails (--rails), reduction in a switch or another kind of link would explain it.".to_owned(),
        ),
    };
    let rails = if rails > 1 { format!("{rails} × ") } else { String::new() };
    format!(
        "is {percent_of_nominal:.0} % of the nominal {rails}{} ({}), {place} the usual {low} to {high}.{advice}",
        gb_s(link.nominal_gb_s),
        link.name
    )
}

fn against_usual(alpha_us: f64, usual: UsualAlpha) -> String {
    let [low, high] = usual.usual_us;
    let place = if alpha_us > high {
        "above"
    } else if alpha_us < low {
        "under"
    } else {
        "within"
    };
    format!("is {place} the usual {low} to {high} µs of {}.", usual.of)
}
