//! Parquet and CSV, in DuckDB.

use std::fs;

use serde_json::Value;

use super::{FAR_RANK, NCCL, RING, export, holding, list, number, on_host, read_with, reported};

trials! {
    duckdb_gives_the_reports_steps_and_percentiles [export_readers],
    many_hosts_share_one_timeline_across_row_groups [export_readers],
    a_range_keeps_the_steps_that_start_in_it [export_readers],
}

const BY_HOP: &str = "
    select hop, count(*) as steps, sum(bytes) as bytes, sum(alpha_ns) as total,
           count(*) filter (timed) as timed_steps, max(alpha_ns) filter (timed) as max,
           quantile_disc(alpha_ns, 0.5) filter (timed) as p50,
           quantile_disc(alpha_ns, 0.99) filter (timed) as p99
    from steps group by hop";

/// Where `report --json --steps` has a column's value.
fn key_of(column: &str) -> Option<String> {
    Some(match column {
        "trace" | "host" | "timed" | "start_unix_ns" => return None,
        _ if column.ends_with("_tid") => return None,
        "sender" => "/from".to_owned(),
        "receiver" => "/to".to_owned(),
        "start_ns" | "alpha_ns" | "size_ns" | "queued_ns" => format!("/{column}"),
        "pickup_ns" | "doorbell_ns" | "flight_ns" | "poll_ns" | "flush_ns" | "handoff_ns" => {
            format!("/phases/{}", column.trim_end_matches("_ns"))
        }
        _ if column.ends_with("_ns") => format!("/causes/{}", column.trim_end_matches("_ns")),
        _ => format!("/{}", column.replace("nccl_", "nccl/")),
    })
}

fn assert_same_steps(rows: &[Value], steps: &[Value]) {
    // In a CSV, a rank's name reads as a number.
    let shown = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    assert_eq!(rows.len(), steps.len());
    for (row, step) in rows.iter().zip(steps) {
        for (column, value) in row.as_object().unwrap() {
            let Some(key) = key_of(column) else { continue };
            let expected = step.pointer(&key).unwrap_or(&Value::Null);
            assert_eq!(shown(value), shown(expected), "{column} of {step}");
        }
    }
}

fn duckdb_gives_the_reports_steps_and_percentiles() {
    for (trace, name) in
        [(RING, "out.parquet"), (NCCL, "out.parquet"), (NCCL, "out.csv"), (FAR_RANK, "out.csv")]
    {
        let scratch = holding(trace);
        export(&scratch, &format!("job.trace -o {name}"));
        let [rows, hops]: [Vec<Value>; 2] =
            read_with(&scratch, "table.py", &[name, "from steps", BY_HOP]);
        let report = reported(&scratch);
        assert_same_steps(&rows, list(&report["steps"]));
        assert_eq!(hops.len(), list(&report["hops"]).len());
        for hop in list(&report["hops"]) {
            let found = hops.iter().find(|found| found["hop"] == hop["id"]).unwrap();
            for key in ["steps", "bytes", "timed_steps"] {
                assert_eq!(number(&found[key]), number(&hop[key]), "{key}");
            }
            for (key, percent_above) in [("total", 0), ("max", 0), ("p50", 1), ("p99", 1)] {
                let (exact, shown) = (number(&found[key]), number(&hop["alpha_ns"][key]));
                let most = exact + exact * percent_above / 100;
                assert!((exact..=most).contains(&shown), "{key}: {exact} and {shown}");
            }
        }
    }
}

fn many_hosts_share_one_timeline_across_row_groups() {
    let (scratch, mut names) = (holding(RING), String::new());
    // 28 times 2,400 steps fill one row group, and begin another. The earliest comes last.
    for index in (0..28).rev() {
        let trace = on_host(RING, &format!("node{index:02}"), index * 1000);
        fs::write(scratch.path(&format!("{index}.trace")), trace).unwrap();
        names += &format!("{index}.trace ");
    }
    export(&scratch, &format!("{names} -o out.parquet"));
    let by_host = "select trace, count(*) as steps, sum(alpha_ns) as total, min(start_ns) as first,
                   min(start_unix_ns) as first_unix from steps group by host, trace order by host";
    let groups = "select distinct row_group_id from parquet_metadata('out.parquet')";
    let [hosts, groups]: [Vec<Value>; 2] =
        read_with(&scratch, "table.py", &["out.parquet", by_host, groups]);
    assert_eq!((hosts.len(), groups.len()), (28, 2));
    let report = reported(&scratch);
    let each =
        |key: &'static str| list(&report["steps"]).iter().map(move |step| number(&step[key]));
    let (first, total) = (each("start_ns").min().unwrap(), each("alpha_ns").sum());
    let started = number(&report["capture"]["started_unix_ns"]);
    for (index, host) in (0..).zip(&hosts) {
        assert_eq!(host["trace"], format!("{index}.trace"));
        assert_eq!(
            ["steps", "total", "first", "first_unix"].map(|key| number(&host[key])),
            [2400, total, first + index * 1000, started + first + index * 1000]
        );
    }
}

fn a_range_keeps_the_steps_that_start_in_it() {
    let scratch = holding(FAR_RANK);
    let report = reported(&scratch);
    let steps = list(&report["steps"]);
    let range = number(&steps[50]["start_ns"])..number(&steps[150]["start_ns"]);
    export(
        &scratch,
        &format!("job.trace -o out.parquet --from {}ns --to {}ns", range.start, range.end),
    );
    let [rows]: [Vec<Value>; 1] = read_with(&scratch, "table.py", &["out.parquet", "from steps"]);
    let wanted = steps.iter().filter(|step| range.contains(&number(&step["start_ns"])));
    assert_same_steps(&rows, &wanted.cloned().collect::<Vec<_>>());
    assert!((90..110).contains(&rows.len()));

    export(&scratch, "job.trace -o none.parquet --to 1ns");
    let query = "select count(alpha_ns) as steps from steps";
    let [rows]: [Vec<Value>; 1] = read_with(&scratch, "table.py", &["none.parquet", query]);
    assert_eq!(rows[0]["steps"], 0);
}
