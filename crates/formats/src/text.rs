//! Turns text as people save and paste it into plain lines.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Result, bail};
use encoding_rs::UTF_8;

/// Opens a file, or standard input for `-`.
pub fn open(path: &Path) -> Result<Box<dyn Read + Send>> {
    if path == Path::new("-") {
        return Ok(Box::new(io::stdin()));
    }
    if path.is_dir() {
        bail!("it is a folder, and a file is needed");
    }
    Ok(Box::new(File::open(path)?))
}

/// Reads all of it, unless it is longer than `limit_mib`.
pub fn read_limited(input: impl Read, limit_mib: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    input.take((limit_mib << 20) + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit_mib << 20 {
        bail!("it is larger than the limit of {limit_mib} MiB: give only the part that matters");
    }
    Ok(bytes)
}

/// UTF-8, or what its BOM says.
pub fn unicode(bytes: &[u8]) -> Cow<'_, str> {
    UTF_8.decode(bytes).0
}

/// The text with `\n` between its lines, each as [`clean_line`] leaves it.
pub fn decode(bytes: &[u8]) -> Result<String> {
    let text = unicode(bytes);
    if text.chars().take(4096).filter(|c| matches!(c, '\0'..='\u{6}')).count() > 32 {
        bail!("it is not text. If it is compressed or an archive, unpack it first");
    }
    let lines = text.lines().flat_map(|line| line.trim_end_matches('\r').split('\r'));
    Ok(lines.map(clean_line).collect::<Vec<_>>().join("\n"))
}

/// Drops colour codes and invisible characters, and undoes an editor's typography.
pub fn clean_line(line: &str) -> String {
    let mut clean = String::with_capacity(line.len());
    let mut rest = line;
    while let Some(c) = rest.chars().next() {
        if let Some(after) = after_colour_code(rest) {
            rest = after;
            continue;
        }
        rest = &rest[c.len_utf8()..];
        match c {
            '\u{feff}' | '\u{200b}'..='\u{200f}' | '\u{2060}' | '\0' | '\u{1a}' => {}
            '\u{2010}'..='\u{2014}' | '\u{2212}' => clean.push('-'),
            '\u{201c}'..='\u{201e}' => clean.push('"'),
            // These formats are ASCII, so what did not decode was a space of an 8-bit encoding.
            c if c.is_whitespace() || c == '\u{fffd}' => clean.push(' '),
            c => clean.push(c),
        }
    }
    clean
}

/// Loggers and browsers also spell the escape character out, or lose it.
fn after_colour_code(text: &str) -> Option<&str> {
    if !text.starts_with(['\u{1b}', '\u{241b}', '\u{fffd}', '^', '#', '\\', '[']) {
        return None;
    }
    let spellings =
        ["\u{1b}", "\u{241b}", "\u{fffd}", "^[", "#033", "\\033", "\\u001b", "\\x1b", "\\e"];
    let escaped = spellings.iter().find_map(|escape| text.strip_prefix(escape));
    let parameters = escaped.unwrap_or(text).strip_prefix('[')?;
    let end = parameters.trim_start_matches(|c: char| c.is_ascii_digit() || matches!(c, ';' | '?'));
    match escaped {
        Some(_) => end.strip_prefix(|c: char| c.is_ascii_alphabetic()),
        None => end.strip_prefix('m').filter(|_| end.len() < parameters.len()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_encoding_and_line_end_reads_alike() {
        let text = "GPU0 µ\r\nsecond\rthird\n";
        let little: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<_> = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
        let marked = |bom: &[u8], rest: &[u8]| [bom, rest].concat();
        let with_boms = [
            marked(b"\xef\xbb\xbf", text.as_bytes()),
            marked(b"\xff\xfe", &little),
            marked(b"\xfe\xff", &big),
        ];
        for bytes in [text.into()].iter().chain(&with_boms) {
            assert_eq!(decode(bytes).unwrap(), "GPU0 µ\nsecond\nthird");
        }
    }

    #[test]
    fn an_8_bit_files_no_break_spaces_are_spaces() {
        assert_eq!(decode(&b"X\xa0".repeat(99)).unwrap(), "X ".repeat(99));
    }

    #[test]
    fn colour_goes_in_any_spelling_and_brackets_stay() {
        for escape in ["\x1b", "^[", "#033", "\\u001b", "␛", ""] {
            assert_eq!(
                clean_line(&format!("{escape}[4mGPU0\t[0] [1,2]{escape}[0;1m")),
                "GPU0 [0] [1,2]"
            );
        }
        assert_eq!(clean_line("[mlx5_0]\u{a0}0\u{2013}3"), "[mlx5_0] 0-3");
    }

    #[test]
    fn binary_and_oversized_input_is_refused() {
        assert!(decode(&[0; 1000]).unwrap_err().to_string().contains("not text"));
        assert!(read_limited(io::repeat(b'x'), 1).unwrap_err().to_string().contains("1 MiB"));
    }
}
