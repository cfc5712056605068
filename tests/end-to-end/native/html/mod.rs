//! `--html`: the pages of stored traces, in a real browser.

pub mod browser;
mod files;
mod pages;
mod reading;

use std::fs;

use crate::support::Scratch;

/// Two ranks on Soft-RoCE. Rank 1 is far from its NIC, and kernel workers take its CPU.
const FAR_RANK: &[u8] = include_bytes!("../../../fixtures/v2-far-rank.trace");

pub fn all() -> Vec<libtest_mimic::Trial> {
    files::all().into_iter().chain(pages::all()).chain(reading::all()).collect()
}

fn holding(trace: &[u8]) -> Scratch {
    let scratch = Scratch::new();
    fs::write(scratch.path(Scratch::TRACE), trace).unwrap();
    scratch
}

/// The trace with the text of its notes changed. `docs/reference/trace-format.md` gives the layout.
fn with_notes(trace: &[u8], change: impl Fn(&str) -> String) -> Vec<u8> {
    let word = |bytes: &[u8], at| u32::from_le_bytes(*bytes[at..].first_chunk().unwrap()) as usize;
    let pair = |words: [usize; 2]| words.map(|word| (word as u32).to_le_bytes()).concat();
    let (header, mut rest) = trace.split_at(16);
    let mut changed = header.to_vec();
    while !rest.is_empty() {
        let body;
        (body, rest) = rest[8..].split_at(word(rest, 0));
        let (notes, events) = body[8..].split_at(word(body, 4));
        let notes = change(str::from_utf8(&zstd::decode_all(notes).unwrap()).unwrap());
        let packed = zstd::bulk::compress(notes.as_bytes(), 1).unwrap();
        let body = [&pair([notes.len(), packed.len()]), &packed, events].concat();
        changed.extend(pair([body.len(), crc32fast::hash(&body) as usize]));
        changed.extend(body);
    }
    changed
}
