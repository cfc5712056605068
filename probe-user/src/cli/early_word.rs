//! Names a hung rank while the recording goes on, since it may yet come back.

use std::fs::File;
use std::thread;

use commprobe_analysis::Analyser;
use commprobe_capture::{Options, Target, clock};
use commprobe_diagnosis::{Finding, diagnose};
use commprobe_host::untrusted;
use commprobe_trace::{Block, Note, Reader, Timestamp};

use super::say;

pub fn start(trace: &File, options: &Options) {
    // It has a position of its own.
    if let (Target::Running { .. }, Ok(trace)) =
        (&options.target, File::open(untrusted::path_of(trace)))
    {
        let _ = thread::Builder::new().spawn(move || {
            if let Some(hang) = hang_so_far(trace) {
                let first = hang.evidence.split_inclusive(". ").next().unwrap_or_default();
                say(&format!("so far, {} Ctrl-C gives the report now", first.trim_end()));
            }
        });
    }
}

fn hang_so_far(trace: File) -> Option<Finding> {
    let mut analyser = Analyser::default();
    Reader::open(trace).ok()?.each_block(|block| analyser.feed(block, &mut ())).ok()?;
    let mut notes = commprobe_capture::closing_notes(analyser.names().processes().map(|it| it.pid));
    notes.push(Note::End { time: Timestamp(clock::now()) });
    analyser.feed(&Block { notes, events: Vec::new() }, &mut ()).ok()?;
    analyser.close(&mut ());
    diagnose(analyser.report(None)).findings.into_iter().find(Finding::is_hang)
}
