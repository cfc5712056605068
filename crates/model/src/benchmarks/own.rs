//! What `commprobe bench` prints, as text or as JSON.

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use commprobe_formats::json;
use serde::Deserialize;
use serde_json::Value;

use super::MAX_RUNS;
use super::words::{Draft, Line, Torn, amount, is_consistent};
use crate::healthy::Link;
use crate::run::{Kind, Row, Run, Subject};
use crate::{Algorithm, Operation};

pub fn read(text: &str) -> Vec<Run> {
    Table::read_all(text)
}

/// The JSON objects of commprobe's commands in the text.
pub fn objects(text: &str) -> Result<Vec<Value>> {
    let is_anothers = |it: &Result<Value>| it.as_ref().is_ok_and(|it| !it["schema"].is_u64());
    let all = json::objects(text, &["\"schema\""]).filter(|it| !is_anothers(it));
    let all = all.take(MAX_RUNS + 1).collect::<Result<Vec<_>>>()?;
    let is_known = all.iter().all(|object| object["schema"].as_u64() <= Some(1));
    ensure!(is_known, "it is from a newer commprobe. Upgrade this one");
    Ok(all)
}

pub fn from_json(json: Value) -> Result<Run> {
    #[derive(Deserialize)]
    struct Printed {
        operation: Operation,
        algorithm: Option<Algorithm>,
        transport: Option<String>,
        device: Option<String>,
        ranks: u32,
        hosts: Option<u32>,
        link_gb_s: Option<f64>,
        rows: Vec<PrintedRow>,
    }
    #[derive(Deserialize)]
    struct PrintedRow {
        size: u64,
        time_us: f64,
        busbw_gb_s: Option<f64>,
        wrong: Option<u64>,
    }
    let printed: Printed =
        serde_json::from_value(json).context("the benchmark's JSON is altered")?;
    let mut run = Run::of("commprobe", Kind::Collective);
    run.subject = Subject {
        test: printed.transport,
        device: printed.device,
        operation: Some(printed.operation),
        algorithm: printed.algorithm.or(Some(Algorithm::Ring)),
        ranks: Some(printed.ranks),
        hosts: printed.hosts,
        ..run.subject
    };
    run.link = printed.link_gb_s.filter(|rate| *rate > 0.0).map(Link::network);
    for PrintedRow { size, time_us, busbw_gb_s, wrong } in printed.rows {
        add(&mut run, Row { size, time_us, busbw_gb_s }, wrong.unwrap_or(0));
    }
    Ok(run)
}

fn add(run: &mut Run, row: Row, wrong: u64) {
    if wrong > 0 {
        run.fail(&format!("wrong results at {} B", row.size));
    }
    run.rows.push(row);
}

#[derive(Default)]
struct Table {
    run: Run,
    has_heading: bool,
    torn: Torn,
}

fn is_heading(line: &Line) -> bool {
    line.words.windows(4).any(|words| words == ["size", "(B)", "count", "time"])
}

/// From a line such as `all-reduce, ring · 4 ranks on 2 hosts · verbs · cpu`.
fn title(line: &Line) -> Option<Subject> {
    let count = |nouns: [&str; 2]| {
        let pair = line.words.windows(2).find(|pair| nouns.contains(&pair[1]))?;
        pair[0].replace(',', "").parse().ok()
    };
    let one_of = |names: &[&str]| {
        line.words.iter().find(|word| names.contains(word)).map(|word| (*word).to_owned())
    };
    let ranks = count(["rank", "ranks"])?;
    let algorithm = line.words.iter().find_map(|word| Algorithm::from_str(word, false).ok());
    Some(Subject {
        operation: Some(line.words.iter().find_map(|word| Operation::from_str(word, false).ok())?),
        test: Some(one_of(&["shm", "tcp", "verbs", "p2p"])?),
        device: one_of(&["cpu", "cuda"]),
        algorithm: algorithm.or(Some(Algorithm::Ring)),
        ranks: Some(ranks),
        hosts: count(["host", "hosts"]).or(Some(1)),
        ..Subject::default()
    })
}

fn row(words: &[&str]) -> Option<(Row, u64)> {
    let [size, count, time, algbw, busbw, wrong] = words else { return None };
    let (size, _count) = (size.parse().ok()?, count.parse::<u64>().ok()?);
    let row = Row { size, time_us: amount(time)?, busbw_gb_s: Some(amount(busbw)?) };
    is_consistent(size, row.time_us, amount(algbw)?).then_some((row, wrong.parse().ok()?))
}

impl Draft for Table {
    fn ends_before(&self, line: &Line) -> bool {
        self.has_heading && (is_heading(line) || title(line).is_some())
    }

    fn take(&mut self, line: &Line) {
        if !self.has_heading {
            self.has_heading = is_heading(line);
            if let Some(subject) = title(line) {
                self.run.subject = subject;
            }
        } else if let Some((row, wrong)) = line.words.windows(6).find_map(row) {
            add(&mut self.run, row, wrong);
        } else if line.words.len() > 2
            && line.words[..2].iter().all(|word| word.parse::<u64>().is_ok())
        {
            self.torn.add(line);
        }
    }

    fn finish(mut self) -> Run {
        self.run.subject.tool = "commprobe";
        self.run.notes.extend(self.torn.note());
        self.run
    }
}
