//! The trace file: a signature and version, then blocks, whose checksums also vouch for their order.

use std::io::{self, Read, Write};

use zstd::bulk::{Compressor, Decompressor};

use super::codec::{self, Encoder};
use super::migration::Migration;
use super::{Block, Event, Note};

/// Like PNG's, it changes when a file is copied as text.
pub const SIGNATURE: &[u8; 12] = b"\x89commprobe\r\n";
const VERSION: u32 = 5;

const BLOCK_EVENTS: usize = 1 << 15;
const NOTES_PER_BLOCK_BYTES: usize = 1 << 20;
/// A note has more than 8 bytes, and the writer ends a block when it has enough.
const MAX_NOTES: usize = NOTES_PER_BLOCK_BYTES / 8;
/// No block or column that the writer makes comes near this.
const LIMIT_BYTES: usize = 8 << 20;
/// Past its first blocks, a recording unpacks to well under this many times its size.
const MAX_EXPANSION: u64 = 256;
const FIRST_BYTES: u64 = 4 * LIMIT_BYTES as u64;

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("it is empty: the recording never started")]
    Empty,
    #[error("it is {0}, not a commprobe trace")]
    OtherKind(&'static str),
    #[error(
        "it has format version {0}, and this commprobe reads up to {VERSION}: upgrade commprobe"
    )]
    Newer(u32),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// The CRC-32 of all bodies so far.
fn checksum(so_far: u32, body: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(so_far);
    hasher.update(body);
    hasher.finalize()
}

pub struct Writer<W> {
    output: W,
    notes: Vec<u8>,
    encoder: Encoder,
    events: usize,
    compressor: Compressor<'static>,
    last_checksum: u32,
}

impl<W: Write> Writer<W> {
    pub fn new(mut output: W) -> io::Result<Self> {
        output.write_all(&[SIGNATURE.as_slice(), &VERSION.to_le_bytes()].concat())?;
        let compressor = Compressor::new(1)?;
        let encoder = Encoder::default();
        Ok(Self { output, notes: Vec::new(), encoder, events: 0, compressor, last_checksum: 0 })
    }

    pub fn note(&mut self, note: &Note) -> io::Result<()> {
        serde_json::to_writer(&mut self.notes, note)?;
        self.notes.push(b'\n');
        if self.notes.len() >= NOTES_PER_BLOCK_BYTES { self.end_block() } else { Ok(()) }
    }

    #[inline]
    pub fn event(&mut self, event: &Event) -> io::Result<()> {
        self.encoder.push(event);
        self.events += 1;
        if self.events == BLOCK_EVENTS { self.end_block() } else { Ok(()) }
    }

    /// Writes what has been given so far, so that it survives a crash.
    pub fn end_block(&mut self) -> io::Result<()> {
        if self.notes.is_empty() && self.events == 0 {
            return Ok(());
        }
        let mut block = vec![0; 8];
        for column in [&self.notes, &self.encoder.shapes, &self.encoder.timings] {
            let packed = self.compressor.compress(column)?;
            block.extend((column.len() as u32).to_le_bytes());
            block.extend((packed.len() as u32).to_le_bytes());
            block.extend(packed);
        }
        let (head, body) = block.split_at_mut(8);
        head[..4].copy_from_slice(&(body.len() as u32).to_le_bytes());
        self.last_checksum = checksum(self.last_checksum, body);
        head[4..].copy_from_slice(&self.last_checksum.to_le_bytes());
        self.notes.clear();
        self.encoder.clear();
        self.events = 0;
        self.output.write_all(&block)
    }

    pub fn finish(mut self) -> io::Result<W> {
        self.end_block()?;
        self.output.flush()?;
        Ok(self.output)
    }
}

pub struct Reader<R> {
    input: R,
    offset: u64,
    unpacked: u64,
    body: Vec<u8>,
    columns: [Vec<u8>; 3],
    decompressor: Decompressor<'static>,
    /// Stays zero before version 3, where each checksum covers one block.
    last_checksum: u32,
    migration: Option<Migration>,
    damage: Option<String>,
}

fn kind_of(start: &[u8]) -> &'static str {
    const KINDS: [(&[u8], &str); 9] = [
        (b"\x1f\x8b", "a gzip archive (unpack it first)"),
        (b"\x28\xb5\x2f\xfd", "a zstd archive (unpack it first)"),
        (b"\xfd7zXZ", "an xz archive (unpack it first)"),
        (b"PK\x03\x04", "a zip archive (unpack it first)"),
        (b"PERFILE", "a perf recording"),
        (b"\x7fELF", "a program"),
        (b"{", "JSON"),
        (b"<", "XML or HTML"),
        (b"\xff\xfe", "a text file"),
    ];
    if start.windows(9).any(|window| window == b"commprobe") && !start.is_ascii() {
        return "a trace that was altered by copying it as text (copy it again in binary mode)";
    }
    let known = KINDS.iter().find(|(magic, _)| start.starts_with(magic)).map(|(_, kind)| *kind);
    let is_text = start.iter().all(|byte| *byte >= b' ' || b"\t\r\n\x1b".contains(byte));
    known.unwrap_or(if is_text { "a text file" } else { "another kind of file" })
}

fn split_word(bytes: &[u8]) -> Option<(usize, &[u8])> {
    let (word, rest) = bytes.split_first_chunk()?;
    Some((u32::from_le_bytes(*word) as usize, rest))
}

impl<R: Read> Reader<R> {
    pub fn open(mut input: R) -> Result<Self, OpenError> {
        let mut start = Vec::new();
        input.by_ref().take(SIGNATURE.len() as u64 + 4).read_to_end(&mut start)?;
        if start.is_empty() {
            return Err(OpenError::Empty);
        }
        let whole = start.strip_prefix(SIGNATURE).and_then(split_word);
        let is_cut = start.iter().zip(SIGNATURE).all(|(found, expected)| found == expected);
        match whole {
            Some((version, _)) if version > VERSION as usize => {
                return Err(OpenError::Newer(version as u32));
            }
            None if !is_cut => return Err(OpenError::OtherKind(kind_of(&start))),
            _ => {}
        }
        Ok(Self {
            input,
            offset: start.len() as u64,
            unpacked: 0,
            body: Vec::new(),
            columns: Default::default(),
            decompressor: Decompressor::new()?,
            last_checksum: 0,
            migration: whole.and_then(|(version, _)| Migration::from_version(version)),
            damage: None,
        })
    }

    /// Why reading stopped before the end of the file, if it did.
    pub fn damage(&self) -> Option<&str> {
        self.damage.as_deref()
    }

    /// Replaces `block` with the next one. Gives false at the end of the file, or at damage.
    pub fn next_block(&mut self, block: &mut Block) -> io::Result<bool> {
        block.notes.clear();
        block.events.clear();
        if self.damage.is_some() || self.read(8)? == 0 {
            return Ok(false);
        }
        let head = split_word(&self.body).and_then(|(len, rest)| Some((len, split_word(rest)?.0)));
        let problem = match head {
            None => "cut off",
            Some((length, _)) if length > LIMIT_BYTES => "damaged",
            Some((length, _)) if self.read(length)? < length => "cut off",
            Some((_, stated)) if checksum(self.last_checksum, &self.body) as usize != stated => {
                "damaged, or has a part missing or repeated,"
            }
            _ if self.unpacked > FIRST_BYTES + MAX_EXPANSION * self.offset => {
                "packed more tightly than any recording"
            }
            Some((length, stated)) if self.unpack(block).is_some() => {
                self.last_checksum = if self.migration.as_ref().is_some_and(Migration::is_before_3)
                {
                    0
                } else {
                    stated as u32
                };
                self.offset += 8 + length as u64;
                return Ok(true);
            }
            Some(_) => "damaged",
        };
        *block = Block::default();
        self.damage = Some(format!("the file is {problem} after byte {}", self.offset));
        Ok(false)
    }

    fn read(&mut self, bytes: usize) -> io::Result<usize> {
        self.body.clear();
        self.input.by_ref().take(bytes as u64).read_to_end(&mut self.body)
    }

    fn unpack(&mut self, block: &mut Block) -> Option<()> {
        let mut rest = self.body.as_slice();
        for column in &mut self.columns {
            let (length, after) = split_word(rest).filter(|(length, _)| *length <= LIMIT_BYTES)?;
            let (packed_length, after) = split_word(after)?;
            let (packed, after) = after.split_at_checked(packed_length)?;
            column.clear();
            column.reserve(length);
            self.decompressor.decompress_to_buffer(packed, column).ok().filter(|n| *n == length)?;
            (rest, self.unpacked) = (after, self.unpacked + length as u64);
        }
        let [notes, shapes, timings] = &self.columns;
        for note in serde_json::Deserializer::from_slice(notes).into_iter() {
            block.notes.push(note.ok().filter(|_| block.notes.len() < MAX_NOTES)?);
        }
        codec::decode(shapes, timings, BLOCK_EVENTS, &mut block.events)?;
        self.migration.iter_mut().for_each(|migration| migration.apply(block));
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use commprobe_testing::strategies::seeded;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(seeded(200))]

        #[test]
        fn any_columns_decode_or_are_refused(shapes: Vec<u8>, timings: Vec<u8>) {
            let mut events = Vec::new();
            codec::decode(&shapes, &timings, 10, &mut events);
            prop_assert!(events.len() <= 10);
            prop_assert!(events.iter().all(|event| event.time < codec::TIME_LIMIT));
        }
    }

    #[test]
    fn other_files_are_refused_by_name() {
        let newer = [SIGNATURE.as_slice(), &[99, 0, 0, 0]].concat();
        for (file, expected) in [
            (b"".as_slice(), "empty"),
            (&newer, "version 99"),
            (b"\x1f\x8b\x08\0", "gzip"),
            (b"PERFILE2h\0\0\0", "perf"),
            (b"node07:12:12 [0] NCCL INFO", "text file"),
            (b"\x89commprobe\n\x01\0\0\0\x20", "binary mode"),
        ] {
            let error = Reader::open(file).err().unwrap().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }

    #[test]
    fn a_decompression_bomb_is_read_only_in_part() {
        let mut writer = Writer::new(Vec::new()).unwrap();
        for _ in 0..10 {
            writer.notes = vec![b' '; LIMIT_BYTES];
            writer.end_block().unwrap();
        }
        let bomb = writer.finish().unwrap();
        let (mut reader, mut blocks) = (Reader::open(&bomb[..]).unwrap(), 0);
        while reader.next_block(&mut Block::default()).unwrap() {
            blocks += 1;
        }
        assert!(blocks == 5 && reader.damage().unwrap().contains("more tightly"), "{blocks}");
    }

    #[test]
    fn notes_of_later_releases_are_passed_over() {
        let note: Note = serde_json::from_str(r#"{"note":"weather","rain":true}"#).unwrap();
        assert_eq!(note, Note::Unknown);
    }
}
