//! Finds NCCL's records in a line. Launchers put their own prefixes before them, and ranks that
//! share a pipe write into the middle of each other's lines.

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

/// Undoes what JSON, HTML and Markdown do to a line. JSON may hold several lines in one.
pub fn unwrapped(line: &str) -> Vec<String> {
    let mut line = text::clean_line(line);
    for (escaped, plain) in
        [("\\u003e", ">"), ("&gt;", ">"), ("\\/", "/"), ("\\r", ""), ("<br>", "\\n")]
    {
        if line.contains(escaped) {
            line = line.replace(escaped, plain);
        }
    }
    let tidy = |part: &str| {
        let part = part.trim_end_matches([' ', '|', '`', '"', ',']);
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
        let is_of_host = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.');
        let start = up_to_host.trim_end_matches(is_of_host).len();
        let host = up_to_host[start..].trim_start_matches(['-', '.']);
        let prefix = Prefix { host, pid, tid, device: device.try_into().ok() };
        (1..=MAX_HOST).contains(&host.len()).then_some((start, prefix))
    })
}
