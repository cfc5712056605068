//! The tables and the JSON of perftest's `ib_*_bw` and `ib_*_lat`.

use std::collections::{BTreeSet, HashMap};

use commprobe_formats::pattern;

use super::words::{Draft, Line, Torn, amount};
use crate::run::{Kind, Row, Run};

const FAILURES: [&str; 6] = [
    "Completion with error",
    "Failed status",
    "Failed to complete",
    "Couldn't connect to",
    "Unable to init the socket",
    "Failed to exchange data",
];
/// perftest's MB is 2^20 bytes, and its Gb is 10^9 bits.
const GB_S_OF_UNIT: [(&str, f64); 3] =
    [("[Gb/sec]", 0.125), ("[MB/sec]", 1.048_576e-3), ("[MiB/sec]", 1.048_576e-3)];

pub fn read(text: &str) -> Vec<Run> {
    Table::read_all(text)
}

/// What `--out_json` writes, which in many versions is no valid JSON. It names no unit, so the message rate counts.
pub fn read_json(text: &str) -> Option<Run> {
    text.contains("MsgSize").then_some(())?;
    let (mut table, field) = (Table::default(), pattern(r#"(\w+)"? *: *"?([\w.-]+)"#));
    for object in text.split('}') {
        let fields = field
            .captures_iter(object)
            .map(|it| it.extract().1)
            .map(|[key, value]| (key, value))
            .collect::<HashMap<_, _>>();
        if let Some(title) = fields.get("test").map(|it| it.replace('_', " ")) {
            table.verb = super::words::lines(&title).find_map(|line| verb(&line));
            table.is_bidirectional = title.contains("Bidirectional");
        }
        table.device = fields.get("Device").map(|name| (*name).to_owned()).or(table.device);
        let number = |key| amount(fields.get(key)?);
        let rate = number("MsgRate");
        let time_us = rate.map(f64::recip).or(number("t_typical")).or(number("t_avg"));
        if let Some((size, time_us)) = number("MsgSize").zip(time_us.filter(|it| it.is_normal())) {
            let busbw_gb_s = rate.map(|per_us| size * per_us / 1e3);
            table.rows.push(Row { size: size as u64, time_us, busbw_gb_s });
            table.columns =
                Some(rate.map_or(Columns::Latency, |_| Columns::Bandwidth { unit_gb_s: 1.0 }));
        }
    }
    Some(table.finish()).filter(|run| !run.rows.is_empty())
}

#[derive(Clone, Copy)]
enum Columns {
    Bandwidth {
        unit_gb_s: f64,
    },
    Latency,
    /// A latency test that ran for a set time has only a mean.
    MeanLatency,
}

#[derive(Default)]
struct Table {
    verb: Option<&'static str>,
    device: Option<String>,
    is_bidirectional: bool,
    /// Those of both ends.
    lids: BTreeSet<String>,
    knows_remote: bool,
    columns: Option<Columns>,
    rows: Vec<Row>,
    /// The server repeats the client's rows.
    seen: BTreeSet<(u64, u64)>,
    failure: Vec<String>,
    torn: Torn,
}

fn heading(line: &Line) -> Option<Columns> {
    if !line.text.contains("#iterations") {
        return None;
    }
    let unit = GB_S_OF_UNIT.iter().find(|unit| line.text.contains(unit.0));
    let bandwidth = unit.map(|unit| Columns::Bandwidth { unit_gb_s: unit.1 });
    bandwidth
        .or(line.text.contains("t_typical[usec]").then_some(Columns::Latency))
        .or(line.text.contains("t_avg[usec]").then_some(Columns::MeanLatency))
}

/// From a title, or from the command that a prompt or a script shows.
fn verb(line: &Line) -> Option<&'static str> {
    let is_title = line.words.last() == Some(&"Test") && line.has_any(&["BW", "Latency"]);
    let verbs = [
        ("write", "Write", "ib_write_"),
        ("read", "Read", "ib_read_"),
        ("send", "Send", "ib_send_"),
        ("atomic", "Atomic", "ib_atomic_"),
    ];
    let found = verbs.iter().find(|it| line.text.contains(if is_title { it.1 } else { it.2 }));
    found.map(|it| it.0)
}

impl Columns {
    /// `words` follow the size and the iterations.
    fn row(self, size: u64, words: &[&str]) -> Option<Row> {
        let at = |column: usize| amount(words.get(column)?);
        let (time_us, busbw_gb_s) = match self {
            Self::Bandwidth { unit_gb_s } => {
                let (average, per_us, kb) = (at(1)?, at(2)?, size as f64 / 1e3);
                let gb_s = average * unit_gb_s;
                let slack = 0.02 * gb_s + 0.006 * unit_gb_s + 1e-6 * kb;
                // A low rate is printed with too few digits, and the message rate then has more.
                let time_us = if average < 10.0 { per_us.recip() } else { kb / gb_s };
                ((gb_s - kb * per_us).abs() <= slack).then_some((time_us, Some(gb_s)))?
            }
            Self::Latency => (
                at(2).filter(|typical| {
                    at(0).zip(at(1)).is_some_and(|(min, max)| (min..=max).contains(typical))
                })?,
                None,
            ),
            Self::MeanLatency => (at(1).and(at(0))?, None),
        };
        time_us.is_normal().then_some(Row { size, time_us, busbw_gb_s })
    }
}

impl Draft for Table {
    fn ends_before(&self, line: &Line) -> bool {
        !self.rows.is_empty() && (heading(line).is_some() || verb(line).is_some())
    }

    fn take(&mut self, line: &Line) {
        self.verb = verb(line).or(self.verb);
        self.columns = heading(line).or(self.columns);
        self.is_bidirectional |= line.has_any(&["Bidirectional BW"]);
        if line.has_any(&["Dual-port"]) {
            self.device = line.after("Device").map(str::to_owned);
        }
        // RoCE has no LIDs, and prints zero.
        let lid = line.after("LID").filter(|lid| !lid.trim_start_matches(['0', 'x']).is_empty());
        self.lids.extend(lid.map(str::to_owned));
        self.knows_remote |= line.has_any(&["remote address"]);
        if line.has_any(&FAILURES) && self.failure.len() < 2 {
            self.failure.push(line.text.trim().to_owned());
        }
        if let Some(columns) = self.columns {
            self.take_row(columns, line);
        }
    }

    fn finish(self) -> Run {
        let (kind, suffix) = match self.columns {
            Some(Columns::Bandwidth { .. }) => (Kind::Stream, "bw"),
            _ => (Kind::Transfer, "lat"),
        };
        let is_loopback = self.knows_remote && self.lids.len() == 1;
        let mut run = Run { rows: self.rows, ..Run::of("perftest", kind) };
        run.subject.test = self.verb.map(|verb| format!("ib_{verb}_{suffix}"));
        run.subject.device = self.device;
        // A loop through the NIC is no link within a host, and not quite one between hosts.
        run.subject.hosts = (!is_loopback).then_some(2);
        if !self.failure.is_empty() {
            run.fail(&self.failure.join("; "));
        }
        if self.is_bidirectional {
            for row in &mut run.rows {
                (row.time_us, row.busbw_gb_s) =
                    (row.time_us * 2.0, row.busbw_gb_s.map(|both| both / 2.0));
            }
        }
        let is_round_trip = kind == Kind::Transfer && matches!(self.verb, Some("read" | "atomic"));
        let notes = [
            (self.is_bidirectional, "The test sums both directions, so its rates are halved here."),
            (is_loopback, "Both ends are one port, so no cable or switch was crossed."),
            (is_round_trip, "This time is a round trip, where ib_write_lat's is one way."),
        ];
        let notes = notes.iter().filter(|note| note.0 && !run.rows.is_empty());
        run.notes = notes.map(|note| note.1.to_owned()).chain(self.torn.note()).collect();
        run
    }
}

impl Table {
    fn take_row(&mut self, columns: Columns, line: &Line) {
        let mut starts = line
            .words
            .windows(3)
            .enumerate()
            .filter_map(|(at, start)| {
                let (size, _iterations) = (start[0].parse().ok()?, start[1].parse::<u64>().ok()?);
                start[2]
                    .starts_with(|c: char| c.is_ascii_digit())
                    .then(|| (size, &line.words[at + 2..]))
            })
            .peekable();
        if starts.peek().is_none() {
            return;
        }
        match starts.find_map(|(size, rest)| columns.row(size, rest)) {
            Some(row) if self.seen.insert((row.size, row.time_us.to_bits())) => self.rows.push(row),
            Some(_) => {}
            None => self.torn.add(line),
        }
    }
}
