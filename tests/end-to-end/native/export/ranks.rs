//! Calls and threads' states, in the tables and in Perfetto's own trace processor.

use std::fs;

use serde_json::{Value, json};

use super::{FAR_RANK, export, holding, list, number, on_host, read_with, reported};
use crate::native::command_line::outcome;
use crate::support::Scratch;

trials! {
    a_job_without_steps_has_its_calls_as_rows,
    the_states_add_up_to_the_reports_figures,
    perfettos_trace_processor_has_the_ranks_their_calls_and_their_states [export_readers],
}

/// Two ranks of Python on Open MPI, and no step.
const GARBAGE: &[u8] = include_bytes!("../../../fixtures/v4-garbage.trace");
const BUSY_TASK: &[u8] = include_bytes!("../../../fixtures/v3-busy-task.trace");

/// The sum of `duration_ns` and the number of the rows that have these cells.
fn total(csv: &str, cells: &[(&str, &str)]) -> (u64, u64) {
    let mut rows = csv.lines().map(|line| Vec::from_iter(line.split(',')));
    let headings = rows.next().unwrap();
    let column = |name| headings.iter().position(|heading| *heading == name).unwrap();
    let wanted = rows.filter(|row| cells.iter().all(|(name, cell)| row[column(*name)] == *cell));
    wanted.fold((0, 0), |(ns, count), row| {
        (ns + row[column("duration_ns")].parse::<u64>().unwrap(), count + 1)
    })
}

fn a_job_without_steps_has_its_calls_as_rows() {
    let scratch = holding(GARBAGE);
    let (report, calls) =
        (reported(&scratch), export(&scratch, "job.trace --format csv --rows calls -o -"));
    let totals = &report["calls"][0];
    assert_eq!(
        total(&calls, &[("function", "Barrier")]),
        (number(&totals["total_ns"]), number(&totals["timed"]))
    );
    for rank in list(&report["ranks"]) {
        assert_eq!(total(&calls, &[("rank", &rank["rank"].to_string())]).1, rank["calls"]);
    }
    let (code, _, said) = outcome(&mut scratch.command("export job.trace -o steps.csv"));
    assert!(code == 0 && said.contains("--rows calls"), "{said}");
    let (code, _, said) =
        outcome(&mut scratch.command("export job.trace -o a.pftrace --rows calls"));
    assert!(code == 1 && said.contains("Parquet and CSV"), "{said}");
}

fn proxies(report: &Value) -> Vec<&Value> {
    let all = Vec::from_iter(list(&report["threads"]).iter().filter(|it| it["role"] == "proxy"));
    assert_eq!(all.len(), 2);
    all
}

#[track_caller]
fn assert_near(ns: u64, expected: &Value) {
    assert!(ns.abs_diff(number(expected)) <= number(expected) / 100, "{ns} is not {expected}");
}

fn the_states_add_up_to_the_reports_figures() {
    let scratch = holding(BUSY_TASK);
    let (report, states) =
        (reported(&scratch), export(&scratch, "job.trace --format csv --rows states -o -"));
    for proxy in proxies(&report) {
        let [tid, rank] = ["tid", "rank"].map(|key| proxy[key].to_string());
        let time = |state| total(&states, &[("tid", &tid), ("rank", &rank), ("state", state)]).0;
        assert_near(time("running"), &proxy["scheduling"]["on_cpu_ns"]);
        assert_near(time("asleep"), &proxy["scheduling"]["asleep_ns"]);
        assert_near(time("runnable") + time("woken"), &proxy["scheduling"]["stalled_ns"]);
    }
}

/// It fails if the processor counts any error.
fn asked(scratch: &Scratch, traces: &str, queries: &[&str]) -> Vec<Value> {
    export(scratch, &format!("{traces} -o out.pftrace --force"));
    let errors = "select name, value from stats where severity != 'info' and value > 0";
    let mut answers: Vec<Value> =
        read_with(scratch, "processor.py", &[&["out.pftrace", errors], queries].concat());
    assert_eq!(answers.remove(0), json!([]));
    answers
}

fn perfettos_trace_processor_has_the_ranks_their_calls_and_their_states() {
    let scratch = holding(BUSY_TASK);
    let report = reported(&scratch);
    let [first, second] = proxies(&report)[..] else { unreachable!() };
    let time = |thread: &Value, states| {
        format!(
            "select sum(dur) from thread_state join thread using (utid) where tid = {} and dur > 0 and state in ({states})",
            thread["tid"]
        )
    };
    let queries = [
        &*time(first, "'Running'"),
        &*time(second, "'R', 'R+'"),
        "select count(*) > 100 from sched join thread using (utid) where name = 'hog'",
        "select count(*) from slice where category = 'step'",
    ];
    let answers = asked(&scratch, "job.trace", &queries);
    assert_near(number(&answers[0][0][0]), &first["scheduling"]["on_cpu_ns"]);
    assert_near(number(&answers[1][0][0]), &second["scheduling"]["stalled_ns"]);
    let steps = list(&report["steps"]).iter().filter(|step| step["alpha_ns"].is_u64()).count();
    assert_eq!(answers[2..], [json!([[1]]), json!([[steps]])]);

    let scratch = holding(GARBAGE);
    let queries = [
        "select count(*) from slice where name = 'MPI Barrier'",
        "select name from process where name like 'rank-%' order by name",
    ];
    let timed = &reported(&scratch)["calls"][0]["timed"];
    assert_eq!(
        asked(&scratch, "job.trace", &queries),
        [json!([[timed]]), json!([["rank-0"], ["rank-1"]])]
    );

    // Two hosts have the same CPUs and thread ids.
    fs::write(scratch.path("a"), FAR_RANK).unwrap();
    fs::write(scratch.path("b"), on_host(FAR_RANK, "other", 1000)).unwrap();
    let turns = "select count(*) from sched join thread using (utid) where tid = 241 group by utid";
    let both = asked(&scratch, "a b", &[turns]).remove(0);
    assert!(list(&both).len() == 2 && both[0] == both[1], "{both}");
}
