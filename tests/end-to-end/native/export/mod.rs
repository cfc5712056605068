//! `commprobe export`, read back by other people's readers and held against the report.

mod files;
mod histograms;
mod names;
mod ranks;
mod tables;
pub mod timeline;

use std::fs;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::support::needs::built;
use crate::support::{Scratch, succeeded};

/// The built-in ring, with all six phases.
const RING: &[u8] = include_bytes!("../../../fixtures/v1-ring.trace");
/// Pipelined steps with NCCL's labels.
const NCCL: &[u8] = include_bytes!("../../../fixtures/v1-nccl.trace");
/// Two ranks, with findings and culprits.
const FAR_RANK: &[u8] = include_bytes!("../../../fixtures/v2-far-rank.trace");

pub fn all() -> Vec<libtest_mimic::Trial> {
    let modules = [files::all, tables::all, histograms::all, timeline::all, ranks::all, names::all];
    modules.into_iter().flat_map(|all| all()).collect()
}

fn holding(trace: &[u8]) -> Scratch {
    let scratch = Scratch::new();
    fs::write(scratch.path(Scratch::TRACE), trace).unwrap();
    scratch
}

#[track_caller]
fn export(scratch: &Scratch, words: &str) -> String {
    succeeded(scratch.command(&format!("export {words}")).output().unwrap())
}

/// The JSON report with every step.
fn reported(scratch: &Scratch) -> Value {
    let output = scratch.command("report job.trace --json --steps").output().unwrap();
    serde_json::from_str(&succeeded(output)).unwrap()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

#[track_caller]
fn number(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

/// Runs a script of `tests/export-readers`, and gives what it printed.
#[track_caller]
fn read_with<T: DeserializeOwned>(scratch: &Scratch, script: &str, arguments: &[&str]) -> T {
    let scripts = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/export-readers");
    let mut python = scratch.program(built("export-readers/python"), "-B");
    python.env("PYTHONPATH", built("export-readers/packages"));
    let output = python.arg(scripts.join(script)).args(arguments).output().unwrap();
    serde_json::from_str(&succeeded(output)).unwrap()
}

/// The same trace with its notes edited, by the layout in `docs/reference/trace-format.md`.
fn with_notes(trace: &[u8], edit: impl Fn(&mut Value)) -> Vec<u8> {
    let word = |bytes: &[u8], at: usize| u32::from_le_bytes(bytes[at..at + 4].try_into().unwrap());
    let (mut edited, mut blocks) = (trace[..16].to_vec(), &trace[16..]);
    while !blocks.is_empty() {
        let (body, rest) = blocks[8..].split_at(word(blocks, 0) as usize);
        let (packed, events) = body[8..].split_at(word(body, 4) as usize);
        let mut notes = String::new();
        for line in String::from_utf8(zstd::decode_all(packed).unwrap()).unwrap().lines() {
            let mut note = serde_json::from_str(line).unwrap();
            edit(&mut note);
            notes += &format!("{note}\n");
        }
        let packed = zstd::bulk::compress(notes.as_bytes(), 1).unwrap();
        let lengths = [notes.len(), packed.len()].map(|length| (length as u32).to_le_bytes());
        let body = [lengths.as_flattened(), &packed, events].concat();
        edited.extend([body.len() as u32, crc32fast::hash(&body)].map(u32::to_le_bytes).concat());
        edited.extend(body);
        blocks = rest;
    }
    edited
}

/// The trace as if another host had recorded it, this much later.
fn on_host(trace: &[u8], host: &str, later_ns: u64) -> Vec<u8> {
    with_notes(trace, |note| match note["note"].as_str().unwrap() {
        "start" => note["host"] = host.into(),
        "clock" => note["unix_ns"] = (number(&note["unix_ns"]) + later_ns).into(),
        _ => {}
    })
}
