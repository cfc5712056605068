//! Finds NCCL's records in a line. Launchers put their own prefixes before them, and ranks that
//! share a pipe write into the middle of each other's lines.

use serde_json::Value;

use super::UNNAMED;
use crate::text;

const MAX_HOST: usize = 255;
/// Between the prefix and its level, a warning has its file, line and function.
const MAX_PREFIX: usize = 512;

/// `host:pid:tid [device]`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Prefix<'a> {
    pub host: &'a str,
    pub pid: u32,
    pub tid: u32,
    /// CUDA's number for the thread's GPU.
    pub device: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Level {
    Info,
    Warn,
}

#[derive(Debug, PartialEq)]
pub struct Record<'a> {
    /// Absent for the text before a line's first record.
    pub level: Option<Level>,
    pub prefix: Option<Prefix<'a>>,
    pub message: &'a str,
}

/// What Ray adds to a line of which it leaves the repeats out.
pub const REPEATED: &str = "x across cluster]";

fn texts_in(value: Value, all: &mut Vec<String>) {
    match value {
        Value::String(text) => all.extend(text.split(['\n', '\r']).map(str::to_owned)),
        Value::Array(items) => items.into_iter().for_each(|item| texts_in(item, all)),
        Value::Object(fields) => fields.into_iter().for_each(|field| texts_in(field.1, all)),
        _ => {}
    }
}

/// Undoes what JSON, HTML, Markdown and Ray do to a line. JSON may hold several lines in one.
pub fn unwrapped(line: &str) -> Vec<String> {
    let json = line.find("{\"").filter(|at| !line[..*at].contains("NCCL "));
    let record = json
        .and_then(|at| serde_json::Deserializer::from_str(&line[at..]).into_iter().next()?.ok());
    let mut texts = Vec::new();
    match record {
        Some(record) => texts_in(record, &mut texts),
        None => texts.push(line.to_owned()),
    }
    texts.iter().filter(|text| !text.is_empty()).flat_map(|text| plain_parts(text)).collect()
}

fn plain_parts(line: &str) -> Vec<String> {
    let mut line = text::clean_line(line);
    for (escaped, plain) in [
        ("\\u003e", ">"),
        ("\\u003c", "<"),
        ("&gt;", ">"),
        ("&lt;", "<"),
        ("\\/", "/"),
        ("\\r", ""),
        ("<br>", "\\n"),
    ] {
        if line.contains(escaped) {
            line = line.replace(escaped, plain);
        }
    }
    let tidy = |part: &str| {
        let kept = part.rsplit_once(" [repeated ").filter(|parts| parts.1.contains(REPEATED));
        let part = kept.map_or(part, |parts| parts.0).trim_end_matches([' ', '|', '`', '"', ',']);
        part.split(' ').filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ")
    };
    line.split("\\n").map(tidy).collect()
}

pub fn records(line: &str) -> Vec<Record<'_>> {
    let mut records = Vec::new();
    let (mut level, mut prefix, mut start) = (None, None, 0);
    for (at, mark) in line.match_indices("NCCL ") {
        let next_level = match line[at + mark.len()..].get(..4) {
            Some("INFO") => Level::Info,
            Some("WARN") => Level::Warn,
            _ => continue,
        };
        // The last letter of a torn WARN may be the first of this mark.
        let before = &line[start.min(at)..at];
        let found = last_prefix(before);
        let message = found.map_or(before, |(length, _)| &before[..length]).trim();
        records.push(Record { level, prefix, message });
        (level, prefix) = (Some(next_level), found.map(|found| found.1));
        start = at + "NCCL INFO".len();
    }
    records.push(Record { level, prefix, message: line[start..].trim() });
    records
}

/// The prefix that ends the text, and where it begins.
fn last_prefix(text: &str) -> Option<(usize, Prefix<'_>)> {
    let mut brackets =
        text.rmatch_indices(" [").take_while(|found| text.len() - found.0 < MAX_PREFIX);
    brackets.find_map(|(at, _)| {
        let device: i32 = text[at + 2..].split_once(']')?.0.parse().ok()?;
        let mut fields = text[..at].rsplitn(3, ':');
        let (tid, pid) = (fields.next()?.parse().ok()?, fields.next()?.parse().ok()?);
        let up_to_host = fields.next()?;
        let (start, host) = host_ending(up_to_host);
        let prefix = Prefix { host, pid, tid, device: device.try_into().ok() };
        (host.len() <= MAX_HOST).then_some((start, prefix))
    })
}

/// People blank a name out, as `<node1>`, `[redacted]`, `gpu***` or nothing.
fn host_ending(text: &str) -> (usize, &str) {
    let blanked = [('<', '>'), ('[', ']'), ('{', '}')]
        .iter()
        .find_map(|(open, close)| text.strip_suffix(*close)?.rfind(*open));
    let is_of_host = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.' | '*');
    let start = blanked.unwrap_or_else(|| text.trim_end_matches(is_of_host).len());
    let name = text[start..].trim_start_matches(['-', '.']);
    (start, if name.is_empty() { UNNAMED } else { name })
}
