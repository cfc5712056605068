//! Streams a log's lines, in any encoding and with any line ends.

use std::io::{BufRead, BufReader, Cursor, Read};

use anyhow::{Result, ensure};
use encoding_rs::UTF_8;
use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::text;

pub const LIMIT_GIB: u64 = 16;
/// A longer line is read as several. NCCL's own stay below 2 KiB.
const MAX_LINE: usize = 1 << 16;
const START_BYTES: u64 = 4096;

pub struct Lines {
    input: Box<dyn BufRead>,
    line: Vec<u8>,
    last_end: Option<u8>,
    /// How the text begins.
    pub start: String,
    pub bytes: u64,
    /// That of the line last given.
    pub number: u64,
}

impl Lines {
    pub fn new(mut input: impl Read + 'static) -> Result<Self> {
        let mut first = Vec::new();
        input.by_ref().take(START_BYTES).read_to_end(&mut first)?;
        let (start, encoding) = (text::decode(&first)?, text::encoding(&first));
        let decoder = DecodeReaderBytesBuilder::new()
            .encoding(Some(encoding).filter(|encoding| *encoding != UTF_8))
            .utf8_passthru(true)
            .build(Cursor::new(first).chain(input));
        let input = Box::new(BufReader::with_capacity(MAX_LINE, decoder));
        Ok(Self { input, line: Vec::new(), last_end: None, start, bytes: 0, number: 0 })
    }

    /// A line ends at a lone `\r` too, as a progress bar's does.
    pub fn next(&mut self) -> Result<Option<&[u8]>> {
        self.line.clear();
        self.number += u64::from(self.last_end.is_some() || self.number == 0);
        while self.line.len() < MAX_LINE {
            let buffer = self.input.fill_buf()?;
            if buffer.is_empty() {
                return Ok(Some(&self.line[..]).filter(|line| !line.is_empty()));
            }
            let end = memchr::memchr2(b'\n', b'\r', buffer);
            let length = end.unwrap_or(buffer.len());
            let (previous, used) = (self.last_end, length + usize::from(end.is_some()));
            self.last_end = end.map(|at| buffer[at]);
            self.line.extend(&buffer[..length]);
            self.input.consume(used);
            self.bytes += used as u64;
            ensure!(
                self.bytes <= LIMIT_GIB << 30,
                "it is larger than the limit of {LIMIT_GIB} GiB: keep only NCCL's lines, with `grep -a NCCL`"
            );
            if end.is_some() && (previous, self.last_end, length) != (Some(b'\r'), Some(b'\n'), 0) {
                break;
            }
        }
        Ok(Some(&self.line))
    }
}
