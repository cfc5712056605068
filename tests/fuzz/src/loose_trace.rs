//! A loose form of traces, without checksums or compression, in which a changed byte spoils only
//! one note or event.

use std::io;

use commprobe_trace::codec::Encoder;
use commprobe_trace::{Block, Note, Reader, SIGNATURE, Writer, codec};

const BETWEEN_RECORDS: &[u8] = b"\xff\xfe";
const EVENTS_IN_A_SEED: usize = 600;

pub fn split<'a>(bytes: &'a [u8], separator: &[u8]) -> Vec<&'a [u8]> {
    let (mut parts, mut start) = (Vec::new(), 0);
    for at in memchr::memmem::find_iter(bytes, separator).chain([bytes.len()]) {
        parts.push(&bytes[start..at]);
        start = at + separator.len();
    }
    parts
}

/// A record is a note's JSON, or the length of an event's shapes and then its two columns. An
/// empty one ends a block. A real trace stays as it is.
pub fn to_trace(loose: &[u8]) -> io::Result<Vec<u8>> {
    if loose.starts_with(SIGNATURE) {
        return Ok(loose.to_vec());
    }
    let (mut writer, mut events) = (Writer::new(Vec::new())?, Vec::new());
    for record in split(loose, BETWEEN_RECORDS) {
        match record.split_first() {
            None => writer.end_block()?,
            Some((b'{', _)) => {
                serde_json::from_slice::<Note>(record).iter().try_for_each(|it| writer.note(it))?;
            }
            Some((length, columns)) => {
                let (shapes, timings) = columns.split_at(columns.len().min(*length as usize));
                codec::decode(shapes, timings, 1, &mut events);
                events.drain(..).try_for_each(|event| writer.event(&event))?;
            }
        }
    }
    writer.finish()
}

/// All of a trace's notes, and its first events.
pub fn to_loose(trace: &[u8]) -> anyhow::Result<Vec<u8>> {
    let (mut reader, mut block) = (Reader::open(trace)?, Block::default());
    let (mut records, mut left) = (Vec::new(), EVENTS_IN_A_SEED);
    while reader.next_block(&mut block)? {
        for note in &block.notes {
            records.push(serde_json::to_vec(note)?);
        }
        for event in block.events.iter().take(left) {
            let mut alone = Encoder::default();
            alone.push(event);
            records.push([&[alone.shapes.len() as u8], &alone.shapes[..], &alone.timings].concat());
        }
        left = left.saturating_sub(block.events.len());
        records.push(Vec::new());
    }
    Ok(records.join(BETWEEN_RECORDS))
}
