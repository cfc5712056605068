//! From an instruction to its line, by a code object's table. Its format changed in 3.10 and 3.11.

/// How many lines past the function's first the instruction with this index is.
pub fn past_first(minor: u8, table: &[u8], index: i64) -> Option<i64> {
    let pairs = table.chunks_exact(2).map(|pair| (i64::from(pair[0]), pair[1] as i8));
    match minor {
        // Its index counts bytes, and each pair says where the next line begins.
        ..=9 => {
            let starts = pairs.scan(0, |start, (bytes, step)| {
                *start += bytes;
                (*start <= index).then_some(i64::from(step))
            });
            Some(starts.sum())
        }
        10 => {
            let step = |step: i8| (step != i8::MIN).then_some(step.into());
            find(pairs.map(|(bytes, by)| (bytes / 2, step(by))), index)
        }
        _ => find(table.chunk_by(|_, next| next & 0x80 == 0).map(location), index),
    }
}

/// Each range has its number of instructions, and its step from the last line if it has a line.
fn find(ranges: impl Iterator<Item = (i64, Option<i64>)>, index: i64) -> Option<i64> {
    let (mut end, mut line) = (0, 0);
    for (count, step) in ranges {
        (end, line) = (end + count, line + step.unwrap_or(0));
        if index < end {
            return step.map(|_| line);
        }
    }
    None
}

fn location(entry: &[u8]) -> (i64, Option<i64>) {
    let step = match entry[0] >> 3 & 15 {
        15 => None,
        13 | 14 => Some(signed(&entry[1..])),
        form @ 10..=12 => Some(i64::from(form - 10)),
        _ => Some(0),
    };
    (i64::from(entry[0] & 7) + 1, step)
}

/// Six bits in each byte, the lowest first, of which the very lowest is the sign.
fn signed(bytes: &[u8]) -> i64 {
    let count = bytes.iter().take(5).take_while(|byte| **byte & 0x40 != 0).count() + 1;
    let value = bytes.iter().take(count).rev().fold(0, |sum, byte| sum << 6 | i64::from(byte & 63));
    if value & 1 == 1 { -(value >> 1) } else { value >> 1 }
}
