//! What every report opens with: who, how much slower, why, and the fix.

use commprobe_diagnosis::{Diagnosed, Problem, Severity, When};
use commprobe_text::terminal;
use commprobe_text::units::listed;

use crate::findings::{hanging, step_lines};

const INDENT: &str = "  ";
/// Only absurd names make an explanation longer.
const MAX_EXPLANATION_LINES: usize = 6;

fn lines_of(text: &str) -> Vec<String> {
    text.lines().map(String::from).collect()
}

/// With the cause's name, by which the manual and the JSON know it.
pub fn title(problem: &Problem) -> String {
    format!("{} [{}, {}]", problem.headline(), problem.worst.cause, problem.worst.severity)
}

fn heading(lead: &str, problem: &Problem) -> Vec<String> {
    let text = hanging("", &format!("{lead}{}", title(problem)));
    text.lines().map(terminal::bold).collect()
}

fn in_full(lead: &str, problem: &Problem) -> Vec<String> {
    let mut explanation = lines_of(&hanging(INDENT, &problem.explanation()));
    explanation.truncate(MAX_EXPLANATION_LINES);
    let (finding, columns) = (problem.worst, terminal::prose_columns());
    let steps = finding.fix.0.iter().flat_map(|step| step_lines(columns, INDENT, step));
    let risk =
        finding.risk.iter().filter(|_| finding.fix.0.iter().any(|step| step.when == When::Now));
    let risk = risk.flat_map(|risk| lines_of(&hanging("  Risk:       ", risk)));
    heading(lead, problem).into_iter().chain(explanation).chain(steps).chain(risk).collect()
}

/// The first problem is always whole. Of the others, slight ones and those that do not fit in `room` lines are only named.
pub fn lines(diagnosed: &Diagnosed, room: usize) -> Vec<String> {
    let problems = diagnosed.problems();
    let Some((first, others)) = problems.split_first() else {
        return hanging("", &diagnosed.verdict.outcome.to_string())
            .lines()
            .map(terminal::bold)
            .collect();
    };
    let mut lines = in_full("", first);
    for (at, problem) in others.iter().enumerate() {
        let for_the_rest = if at + 1 < others.len() { 3 } else { 0 };
        let fits = |more: &Vec<String>| lines.len() + 1 + more.len() + for_the_rest <= room;
        let whole = (problem.worst.severity > Severity::Info).then(|| in_full("Also: ", problem));
        let shown = whole.into_iter().chain([heading("Also: ", problem)]).find(fits);
        lines.push(String::new());
        let Some(shown) = shown else {
            let causes = Vec::from_iter(others[at..].iter().map(|it| it.worst.cause.to_string()));
            lines.extend(lines_of(&hanging("", &format!("Also: {}.", listed(&causes)))));
            break;
        };
        lines.extend(shown);
    }
    lines
}
