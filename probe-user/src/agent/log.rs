//! JSON lines on standard output. Those that a slow reader has no room for are dropped.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::SystemTime;

use anyhow::Result;
use commprobe_diagnosis::Finding;
use commprobe_text::escape::escape_control;
use commprobe_trace::{JobId, Source};
use serde::Serialize;
use tokio::sync::oneshot;

const LINES_WAITING: usize = 1024;

#[derive(Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Entry<'a> {
    Listening {
        address: SocketAddr,
        pid: u32,
        version: &'a str,
    },
    Finding {
        #[serde(flatten)]
        job: &'a JobId,
        #[serde(flatten)]
        finding: &'a Finding,
        /// Only in a reminder.
        lasted_ns: Option<u64>,
    },
    Source(&'a Source),
    Dump {
        trigger: &'a str,
        path: &'a str,
        bytes: u64,
    },
    DumpSkipped {
        trigger: &'a str,
        reason: &'a str,
        detail: &'a str,
    },
}

#[derive(Serialize)]
struct Line<'a> {
    #[serde(flatten)]
    entry: &'a Entry<'a>,
    time: String,
}

#[derive(Clone)]
pub struct Log(SyncSender<String>);

/// JSON lets some characters through that a terminal acts on.
fn escaped(json: &str) -> String {
    json.chars().fold(String::new(), |mut line, c| {
        match c.is_ascii_graphic() || escape_control(c.encode_utf8(&mut [0; 4])).starts_with(c) {
            true => line.push(c),
            false => line += &format!("\\u{:04x}", u32::from(c)),
        }
        line
    })
}

impl Log {
    /// The receiver wakes once every clone has gone and every line is written.
    pub fn start() -> Result<(Self, oneshot::Receiver<()>)> {
        let ((sender, lines), (done, written)) =
            (sync_channel::<String>(LINES_WAITING), oneshot::channel());
        super::spawn(move || {
            lines.iter().for_each(|line| _ = io::stdout().write_all(line.as_bytes()));
            let _ = done.send(());
        })?;
        Ok((Self(sender), written))
    }

    pub fn write(&self, entry: &Entry) {
        let time = humantime::format_rfc3339_millis(SystemTime::now().max(SystemTime::UNIX_EPOCH));
        if let Ok(json) = serde_json::to_string(&Line { entry, time: time.to_string() }) {
            let _ = self.0.try_send(escaped(&json) + "\n");
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_name_stays_text_and_reads_back() {
        let name = "a b\x1b[2J\n\u{9b}\u{202e}\\µ";
        let line = super::escaped(&serde_json::to_string(name).unwrap());
        assert_eq!(line, r#""a b\u001b[2J\n\u009b\u202e\\µ""#);
        assert_eq!(serde_json::from_str::<String>(&line).unwrap(), name);
    }
}
