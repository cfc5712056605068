//! The tables and the JSON of nccl-tests and rccl-tests, of any version. The out-of-place times are read.

use std::collections::BTreeMap;

use anyhow::Result;
use clap::ValueEnum;
use commprobe_formats::json;
use serde_json::Value;

use super::words::{Draft, Line, Torn, amount, is_consistent};
use crate::Operation;
use crate::healthy::Link;
use crate::run::{Kind, Row, Run};

const TYPES: [&str; 9] = ["float", "half", "double", "bfloat", "int", "uint", "char", "f8e", "fp8"];
const REDUCTIONS: [&str; 6] = ["sum", "prod", "min", "max", "avg", "mulsum"];
const FAILURES: [&str; 5] =
    ["Test NCCL failure", "Test CUDA failure", "Test HIP failure", "Test failure", "Test timeout"];
/// Two decimals of a lower rate give no time.
const LEAST_RATE: f64 = 0.5;
/// With `-I 1`, these follow each side's four columns.
const ITERATION_COLUMNS: usize = 4;
/// Beyond this, two decimals cannot tell one number of ranks from the next.
const MAX_INFERRED_RANKS: u32 = 1024;

pub fn read(text: &str) -> Vec<Run> {
    Table::read_all(text)
}

/// What `-J` writes.
pub fn read_json(text: &str) -> Result<Option<Run>> {
    let json = json::objects(text, &["\"out_of_place\""]).next().transpose()?;
    Ok(json.map(|json| Table::from_json(&json).finish()))
}

#[derive(Default)]
struct Table {
    name: Option<String>,
    host_of_rank: BTreeMap<u32, String>,
    gpu: Option<String>,
    entries: Vec<Entry>,
    failure: Option<String>,
    has_summary: bool,
    /// With `-C 1` the time is the CPU's, and only the rates are the collective's.
    has_cpu_times: bool,
    torn: Torn,
}

#[derive(Clone, Copy)]
struct Entry {
    row: Row,
    algbw: f64,
    busbw: f64,
    reduces: bool,
    has_root: bool,
    /// All-to-all and send-receive check only their out-of-place results.
    skips_in_place: bool,
    is_wrong: bool,
}

/// The size, and the words after the type, of a line that starts as a row does.
fn row_start<'a>(words: &'a [&'a str]) -> Option<(u64, &'a [&'a str])> {
    words.windows(3).enumerate().find_map(|(at, start)| {
        let (size, _count) = (start[0].parse().ok()?, start[1].parse::<u64>().ok()?);
        TYPES.iter().any(|name| start[2].starts_with(name)).then(|| (size, &words[at + 3..]))
    })
}

/// The reduction and the root are columns in some versions and collectives only.
fn entry(size: u64, words: &[&str], has_cpu_times: bool) -> Option<Entry> {
    let reduction = words.first().filter(|word| word.starts_with(char::is_alphabetic));
    let words = &words[usize::from(reduction.is_some())..];
    let root = words.first()?.parse::<i32>().ok();
    let from_time = |words: &[&str], has_root| {
        let [time, algbw, busbw, wrong, in_place @ ..] = words else { return None };
        let (time_us, algbw, busbw) = (amount(time)?, amount(algbw)?, amount(busbw)?);
        let time_us = if has_cpu_times { size as f64 / algbw.max(0.01) / 1e3 } else { time_us };
        let in_place = if in_place.len() >= 3 * ITERATION_COLUMNS {
            &in_place[ITERATION_COLUMNS..]
        } else {
            in_place
        };
        let checks = [Some(wrong), in_place.get(3)];
        is_consistent(size, time_us, algbw).then(|| Entry {
            row: Row { size, time_us, busbw_gb_s: Some(busbw) },
            algbw,
            busbw,
            reduces: reduction.is_some_and(|word| REDUCTIONS.contains(word)),
            has_root,
            skips_in_place: *wrong != "N/A" && in_place.get(3) == Some(&"N/A"),
            // Old versions print a rounding error here, and later ones a count.
            is_wrong: checks.into_iter().flatten().any(|word| amount(word) >= Some(1.0)),
        })
    };
    root.and_then(|root| from_time(&words[1..], root >= 0)).or_else(|| from_time(words, false))
}

fn program<'a>(line: &Line<'a>) -> Option<&'a str> {
    let path =
        line.words.iter().find(|word| word.ends_with("_perf") || word.ends_with("_perf_mpi"))?;
    Some(path.rsplit('/').next()?.trim_end_matches("_mpi"))
}

impl Draft for Table {
    fn ends_before(&self, line: &Line) -> bool {
        let is_preamble = || {
            line.has_any(&["nThread ", "Using devices"])
                || program(line).is_some() && line.has_any(&["starting", " -"])
        };
        let is_start = || is_preamble() || line.has_any(&["out-of-place", "(elements)"]);
        let has_begun = !self.entries.is_empty() || self.failure.is_some();
        // A run that hung has listed its ranks, and no more.
        has_begun && (is_start() || self.has_summary && row_start(&line.words).is_some())
            || !self.host_of_rank.is_empty() && is_preamble()
    }

    fn take(&mut self, line: &Line) {
        if let Some((size, rest)) = row_start(&line.words) {
            match entry(size, rest, self.has_cpu_times) {
                Some(entry) => self.entries.push(entry),
                None => self.torn.add(line),
            }
        } else if line.after("Pid").is_some() {
            self.take_rank(line);
        } else if let Some(name) = program(line) {
            self.name = Some(name.to_owned());
        }
        self.has_cpu_times |= line.words.contains(&"cputime");
        self.has_summary |= line.has_any(&["Avg bus bandwidth", "Out of bounds values"]);
        if line.has_any(&FAILURES) || line.has_any(&["Out of bounds"]) && line.has_any(&["FAILED"])
        {
            self.failure.get_or_insert_with(|| line.text.trim_start_matches([' ', '#']).to_owned());
        }
    }

    fn finish(self) -> Run {
        let mut run = Run::of("nccl-tests", Kind::Collective);
        let timed =
            self.entries.iter().filter(|entry| !self.has_cpu_times || entry.algbw >= LEAST_RATE);
        run.rows = timed.map(|entry| entry.row).collect();
        if self.has_cpu_times && !self.entries.is_empty() {
            run.notes.push("`-C 1` prints the CPU's times, so the times here follow from the rates, and the smallest sizes have none.".into());
        }
        self.failure.iter().for_each(|cause| run.fail(cause));
        if let Some(wrong) = self.entries.iter().find(|entry| entry.is_wrong) {
            run.fail(&format!("wrong results at {} B", wrong.row.size));
        }
        if let Some(fastest) = self.entries.iter().max_by(|a, b| a.algbw.total_cmp(&b.algbw)) {
            self.identify(fastest, &mut run);
            if !self.has_summary && run.failure.is_none() {
                run.notes
                    .push("The table has no summary, so the run or the file is cut short.".into());
            }
        }
        run.notes.extend(self.torn.note());
        if run.subject.hosts == Some(1) {
            run.link = self.gpu.as_deref().and_then(Link::between_gpus);
        }
        (run.subject.test, run.subject.device) = (self.name, self.gpu);
        run
    }
}

impl Table {
    fn from_json(json: &Value) -> Self {
        let each = |list: &Value| list.as_array().cloned().unwrap_or_default();
        let entry = |result: &Value| {
            let sides = [&result["out_of_place"], &result["in_place"]];
            let side = sides.into_iter().find(|side| side.is_object())?;
            let (size, algbw, busbw) = (
                result["size"].as_f64()? as u64,
                side["alg_bw"].as_f64()?,
                side["bus_bw"].as_f64()?,
            );
            let time_us = side["time"].as_f64().unwrap_or(size as f64 / algbw / 1e3);
            is_consistent(size, time_us, algbw).then(|| Entry {
                row: Row { size, time_us, busbw_gb_s: Some(busbw) },
                algbw,
                busbw,
                reduces: result["redop"].as_str().is_some_and(|name| REDUCTIONS.contains(&name)),
                has_root: result["root"]
                    .as_str()
                    .is_some_and(|root| root.trim().parse::<u32>().is_ok()),
                skips_in_place: false,
                is_wrong: sides.iter().any(|side| side["nwrong"].as_f64() >= Some(1.0)),
            })
        };
        let devices = each(&json["config"]["devices"]);
        let first_group =
            devices.iter().filter(|device| device["group"].as_u64().unwrap_or(0) == 0);
        let host = |device: &Value| {
            Some((device["rank"].as_u64()? as u32, device["hostname"].as_str()?.to_owned()))
        };
        let name = json["args"][0].as_str().and_then(|path| path.rsplit('/').next());
        Self {
            name: name
                .map(|name| name.trim_end_matches("_mpi").to_owned())
                .filter(|name| name.ends_with("_perf")),
            host_of_rank: first_group.filter_map(host).collect(),
            gpu: devices
                .first()
                .and_then(|device| device["device_info"].as_str())
                .map(str::to_owned),
            entries: each(&json["results"]).iter().filter_map(entry).collect(),
            failure: each(&json["errors"])
                .iter()
                .filter_map(Value::as_str)
                .find(|it| !it.is_empty())
                .map(str::to_owned),
            has_summary: true,
            ..Self::default()
        }
    }

    /// Where the ranks are split into groups, each runs a collective of its own.
    fn take_rank(&mut self, line: &Line) {
        let rank = line.after("Rank").and_then(|rank| rank.parse().ok());
        if let Some((rank, host)) = rank.zip(line.after("on"))
            && line.after("Group").is_none_or(|group| group == "0")
        {
            self.host_of_rank.insert(rank, host.to_owned());
            let model = line.words.iter().skip_while(|word| **word != "device").skip(3);
            let model = model.take(6).copied().collect::<Vec<_>>().join(" ");
            self.gpu.get_or_insert(model);
        }
    }

    /// busbw over algbw depends on the collective and its ranks, so it tells what the text does not.
    fn identify(&self, fastest: &Entry, run: &mut Run) {
        let Entry { algbw, busbw, .. } = *fastest;
        let rounding = if algbw.max(busbw) < 1000.0 { 0.0051 } else { 0.051 };
        let matches = |(operation, ranks): &(Operation, u32)| {
            let factor = operation.bus_factor(*ranks);
            (busbw - algbw * factor).abs() <= rounding * (1.0 + factor)
        };
        let stem = self.name.as_deref().map(|name| name.trim_end_matches("_perf"));
        let named = stem.and_then(|stem| Operation::from_str(stem, true).ok());
        let operations = match *fastest {
            _ if self.name.is_some() => Vec::from_iter(named),
            Entry { has_root: true, reduces: true, .. } => vec![],
            Entry { has_root: true, .. } => vec![Operation::Broadcast],
            Entry { skips_in_place: true, .. } => vec![Operation::AllToAll],
            Entry { reduces: true, .. } => vec![Operation::AllReduce, Operation::ReduceScatter],
            _ => vec![Operation::AllGather],
        };
        let only_match = |ranks: std::ops::RangeInclusive<u32>| {
            let pairs =
                operations.iter().flat_map(|it| ranks.clone().map(move |ranks| (*it, ranks)));
            let mut found = pairs.filter(matches);
            found.next().filter(|_| found.next().is_none())
        };
        let listed = self.host_of_rank.keys().count() as u32;
        let as_listed = only_match(listed.max(1)..=listed);
        let found = as_listed.or_else(|| only_match(listed + 1..=MAX_INFERRED_RANKS));
        let is_alone = busbw == 0.0 && algbw >= 0.1;
        // A list that was shortened for a report contradicts the table.
        let is_whole_list = listed > 0
            && found.is_none_or(|found| found.1 == listed)
            && named.is_none_or(|named| matches(&(named, listed)));

        let subject = &mut run.subject;
        subject.operation = named.or(found.map(|found| found.0));
        subject.ranks = is_whole_list
            .then_some(listed)
            .or(found.map(|found| found.1))
            .or(is_alone.then_some(1));
        let hosts = std::collections::BTreeSet::from_iter(self.host_of_rank.values()).len() as u32;
        subject.hosts = is_whole_list.then_some(hosts).or(is_alone.then_some(1));
        run.bus_factor = (algbw >= 0.5).then_some(busbw / algbw);
        let inferred =
            match (named.is_none() && found.is_some(), !is_whole_list && subject.ranks.is_some()) {
                (true, true) => "The collective and its ranks are",
                (true, false) => "The collective is",
                (false, true) => "The number of ranks is",
                (false, false) => return,
            };
        run.notes.push(format!("{inferred} inferred from the table's busbw and algbw."));
    }
}
