//! Streams a log's lines, in any encoding and with any line ends.

use std::io::{BufRead, BufReader, Read};

use anyhow::{Result, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;

const LIMIT_GIB: u64 = 16;
/// A longer line is read as several. NCCL's own stay below 2 KiB.
const MAX_LINE: usize = 1 << 16;

pub fn check_size(bytes: u64) -> Result<()> {
    ensure!(
        bytes <= LIMIT_GIB << 30,
        "it is larger than the limit of {LIMIT_GIB} GiB: keep only the lines that matter, with `grep -aE 'CCL|rank|rror'`"
    );
    Ok(())
}

pub struct Lines {
    input: Box<dyn BufRead>,
    line: Vec<u8>,
    last_end: Option<u8>,
    pub bytes: u64,
    number: u64,
}

impl Lines {
    pub fn new(input: impl Read + 'static) -> Self {
        let decoder = DecodeReaderBytesBuilder::new().utf8_passthru(true).build(input);
        let input = Box::new(BufReader::with_capacity(MAX_LINE, decoder));
        Self { input, line: Vec::new(), last_end: None, bytes: 0, number: 0 }
    }

    /// A line ends at a lone `\r` too, as a progress bar's does.
    pub fn next(&mut self) -> Result<Option<(u64, &[u8])>> {
        self.line.clear();
        self.number += u64::from(self.last_end.is_some() || self.number == 0);
        while self.line.len() < MAX_LINE {
            let buffer = self.input.fill_buf()?;
            if buffer.is_empty() {
                return Ok(Some((self.number, &self.line[..])).filter(|line| !line.1.is_empty()));
            }
            let end = memchr::memchr2(b'\n', b'\r', buffer);
            let length = end.unwrap_or(buffer.len());
            let (previous, used) = (self.last_end, length + usize::from(end.is_some()));
            self.last_end = end.map(|at| buffer[at]);
            self.line.extend(&buffer[..length]);
            self.input.consume(used);
            self.bytes += used as u64;
            check_size(self.bytes)?;
            if end.is_some() && (previous, self.last_end, length) != (Some(b'\r'), Some(b'\n'), 0) {
                break;
            }
        }
        Ok(Some((self.number, &self.line)))
    }
}
