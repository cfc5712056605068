//! Scripted and arbitrary event streams, checked against the ledger's rules.

#![allow(clippy::unwrap_used, reason = "a failure here is the test's failure")]

mod devices;
mod excerpts;
mod ledger;
mod messages;
mod pairing;
mod placement;
mod properties;
mod ranks;
mod recovery;
mod scheduling;
mod sizes;
mod tcp;

use commprobe_analysis::ledger::Step;
use commprobe_report::{NoticeKind, Report};
use commprobe_testing::script::*;
use commprobe_trace::{
    Completion, ConnectionId, Event, EventKind, Note, Post, Probe, Process, Source, Stage, State,
};

fn text_of(report: &Report) -> String {
    let mut text = Vec::new();
    commprobe_views::text::write(&mut text, report).unwrap();
    String::from_utf8(text).unwrap()
}
