//! Names come from the job, and must stay text.

use std::fs;

use serde_json::Value;

use super::timeline::drawn;
use super::{FAR_RANK, export, holding, read_with, with_notes};

trials! {
    hostile_names_stay_text_in_every_format [export_readers],
}

const NAME: &str = "=cmd|'x' \"<b>\",\x1b[2J\r\nTag=a\u{202e}";
const SHOWN: &str = "=cmd|'x' \"<b>\",\\u{1b}[2J\\r\\nTag=a\\u{202e}";

fn is_inert(text: &str) -> bool {
    !text.contains(['\x1b', '\r', '\u{202e}'])
}

fn hostile_names_stay_text_in_every_format() {
    let scratch = holding(&with_notes(FAR_RANK, |note| match note["note"].as_str().unwrap() {
        "start" => note["host"] = NAME.into(),
        "task" | "irq" => note["name"] = NAME.into(),
        // Without ranks, hops are named after their processes.
        "process" => (note["name"], note["rank"]) = (NAME.into(), Value::Null),
        _ => {}
    }));
    let query = "select host, culprit, sender from steps where culprit is not null";
    for (name, guard) in [("out.parquet", ""), ("out.csv", "'")] {
        export(&scratch, &format!("job.trace -o {name}"));
        let [rows]: [Vec<Value>; 1] = read_with(&scratch, "table.py", &[name, query]);
        let shown = format!("{guard}{SHOWN}");
        assert!(!rows.is_empty());
        for row in rows {
            assert!(row["host"] == shown && row["culprit"] == shown, "{row}");
            assert!(row["sender"].as_str().unwrap().starts_with(&shown), "{row}");
        }
    }
    let csv = fs::read_to_string(scratch.path("out.csv")).unwrap();
    assert!(is_inert(&csv) && csv.lines().count() == 201);

    export(&scratch, "job.trace -o out.hlog");
    assert!(is_inert(&fs::read_to_string(scratch.path("out.hlog")).unwrap()));
    let log: Value = read_with(&scratch, "intervals.py", &["out.hlog"]);
    let tags = log["tags"].as_object().unwrap();
    assert_eq!(tags.len(), 2);
    assert!(tags.iter().all(|(tag, sum)| tag.starts_with("_cmd__x_") && sum["timed"] == 100));

    let slices = drawn(&scratch, "job.trace");
    assert!(slices.iter().any(|slice| slice.name == SHOWN && slice.row[0].starts_with(SHOWN)));
    for slice in &slices {
        let arguments = slice.arguments.as_object().unwrap().values().filter_map(Value::as_str);
        let names = slice.row.iter().chain([&slice.name]).map(String::as_str);
        assert!(names.chain(arguments).all(is_inert), "{slice:?}");
    }
}
