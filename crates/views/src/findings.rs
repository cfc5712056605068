//! Findings as a numbered list.

use std::io::{self, Write};

use commprobe_diagnosis::{Finding, FixStep};
use commprobe_text::escape::escape_control;
use commprobe_text::terminal;
use unicode_width::UnicodeWidthStr;

/// Room for "At launch:" and two spaces.
const LABEL_COLUMNS: usize = 12;
const GROUPS_SHOWN: usize = 4;

pub fn write(out: &mut dyn Write, findings: &[Finding]) -> io::Result<()> {
    for (head, rest) in each_within(terminal::prose_columns(), findings) {
        writeln!(out, "\n{}", terminal::bold(&head))?;
        rest.iter().try_for_each(|lines| writeln!(out, "{lines}"))?;
    }
    Ok(())
}

/// Each finding's numbered evidence, and what stands below that.
pub fn each_within(
    columns: usize,
    findings: &[Finding],
) -> impl Iterator<Item = (String, Vec<String>)> {
    let indent = " ".repeat(findings.len().to_string().len() + ". ".len());
    findings.iter().zip(1..).map(move |(finding, number)| {
        let head = format!("{} ({}): {}", finding.cause, finding.severity, finding.evidence);
        let margin = format!("{:1$}", format!("{number}."), indent.len());
        let labelled = |(label, text): (String, String)| {
            hanging_within(columns, &labelled(&indent, &label), &text)
        };
        let steps = finding.fix.0.iter().flat_map(|step| step_lines(columns, &indent, step));
        let rest = seen(finding).map(labelled).chain(steps).chain(risk(finding).map(labelled));
        (hanging_within(columns, &margin, &head), rest.collect())
    })
}

fn labelled(indent: &str, label: &str) -> String {
    format!("{indent}{:LABEL_COLUMNS$}", format!("{label}:"))
}

/// A command that begins a step has a line of its own, without backticks, so that it can be pasted whole.
pub fn step_lines(columns: usize, indent: &str, step: &FixStep) -> Vec<String> {
    let margin = labelled(indent, &step.when.to_string());
    let text = match step.action.as_command() {
        Some((command, words)) if words.is_empty() => margin + &escape_control(command),
        Some((command, words)) => {
            let below = hanging_within(columns, &" ".repeat(margin.width()), &format!("({words})"));
            format!("{margin}{}\n{below}", escape_control(command))
        }
        None => hanging_within(columns, &margin, &step.action.to_string()),
    };
    text.lines().map(String::from).collect()
}

fn risk(finding: &Finding) -> Option<(String, String)> {
    finding.risk.clone().map(|risk| ("Risk".to_owned(), risk))
}

/// Its stacks and counts.
fn seen(finding: &Finding) -> impl Iterator<Item = (String, String)> {
    fn first(label: &str, all: &[impl ToString]) -> Vec<(String, String)> {
        let rest = all
            .len()
            .checked_sub(GROUPS_SHOWN + 1)
            .map(|more| format!("{} more, which --json has", more + 1));
        let shown = all.iter().take(GROUPS_SHOWN).map(ToString::to_string);
        shown.chain(rest).map(|text| (label.to_owned(), text)).collect()
    }
    [first("Stack", &finding.stacks), first("Enqueued", &finding.counts)].concat().into_iter()
}

/// Its stacks and counts, each step of its fix, and its risk, with a label.
pub fn details(finding: &Finding) -> impl Iterator<Item = (String, String)> {
    let steps = finding.fix.0.iter().map(|step| (step.when.to_string(), step.action.to_string()));
    seen(finding).chain(steps).chain(risk(finding))
}

/// The text, made inert and wrapped to the right of `margin`. What stands in backticks is meant
/// to be copied, so it stays on one line.
pub fn hanging(margin: &str, text: &str) -> String {
    hanging_within(terminal::prose_columns(), margin, text)
}

pub fn hanging_within(columns: usize, margin: &str, text: &str) -> String {
    let (text, mut is_quoted) = (escape_control(text), false);
    let words = text.split(|c| {
        is_quoted ^= c == '`';
        c == ' ' && !is_quoted
    });
    let mut lines: Vec<String> = Vec::new();
    for word in words {
        match lines.last_mut() {
            Some(line) if margin.width() + line.width() + word.width() < columns => {
                line.extend([" ", word])
            }
            _ => lines.push(word.to_owned()),
        }
    }
    margin.to_owned() + &lines.join(&format!("\n{}", " ".repeat(margin.width())))
}

#[cfg(test)]
mod tests {
    use commprobe_diagnosis::{Action, FindingKind, FixStep, Severity, When};

    use super::*;

    #[test]
    fn prose_wraps_and_commands_do_not() {
        let command = format!("echo{}", " word".repeat(30));
        let mut finding =
            Finding::new(FindingKind::FarNic, Severity::Info, "far \x1b[2J ".repeat(12));
        for (when, action) in [(When::Now, Action::run(&command)), (When::Repair, "reboot".into())]
        {
            finding.fix.0.push(FixStep { when, action });
        }
        let mut text = Vec::new();
        write(&mut text, &[Finding { risk: Some("None.".to_owned()), ..finding }]).unwrap();
        let text = String::from_utf8(text).unwrap();
        let lines: Vec<_> = text.lines().skip(1).collect();
        assert!(lines[0].starts_with("1. far-nic (info): far \\u{1b}[2J") && lines[0].len() <= 100);
        assert!(lines[1].starts_with("   ") && !text.contains('\x1b'));
        let steps =
            [&format!("   Fix now:    {command}"), "   Fix:        reboot", "   Risk:       None."];
        assert_eq!(lines[lines.len() - 3..], steps);
    }
}
