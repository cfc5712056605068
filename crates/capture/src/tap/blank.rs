//! A library with nothing in it, which a 32-bit x86 program loads in the tap's place. Given a file
//! of another kind, or none, its loader would complain on the program's standard error.

use object::elf::{
    DT_HASH, DT_NULL, DT_STRSZ, DT_STRTAB, DT_SYMENT, DT_SYMTAB, EM_386, ET_DYN, PF_R, PF_W,
    PT_DYNAMIC, PT_GNU_STACK, PT_LOAD,
};

/// Where each part starts, and the file's length.
const SEGMENTS: u32 = 52;
const DYNAMIC: u32 = SEGMENTS + 3 * 32;
const HASH: u32 = DYNAMIC + 6 * 8;
const SYMBOLS: u32 = HASH + 16;
const NAMES: u32 = SYMBOLS + 16;
const END: u32 = NAMES + 4;

pub fn library() -> Vec<u8> {
    let pair = |low: u16, high: u16| u32::from(high) << 16 | u32::from(low);
    let identity = [u32::from_le_bytes(*b"\x7fELF"), 0x01_0101, 0, 0];
    let header = [pair(ET_DYN.0, EM_386.0), 1, 0, SEGMENTS, 0, 0, pair(52, 32), pair(3, 0), 0];
    let segment =
        |kind, at, bytes, alignment| [kind, at, at, at, bytes, bytes, PF_R.0 | PF_W.0, alignment];
    let segments = [
        segment(PT_LOAD.0, 0, END, 4096),
        segment(PT_DYNAMIC.0, DYNAMIC, HASH - DYNAMIC, 4),
        // Without it the program's stack would become executable.
        segment(PT_GNU_STACK.0, 0, 0, 16),
    ];
    let dynamic = [
        (DT_HASH, HASH),
        (DT_SYMTAB, SYMBOLS),
        (DT_SYMENT, 16),
        (DT_STRTAB, NAMES),
        (DT_STRSZ, 1),
        (DT_NULL, 0),
    ];
    let dynamic = dynamic.map(|(tag, value)| [tag.0 as u32, value]);
    // One empty bucket, the null symbol, and the empty name.
    let tables = [1, 1, 0, 0, 0, 0, 0, 0, 0];
    let words = [&identity[..], &header, segments.as_flattened(), dynamic.as_flattened(), &tables];
    words.concat().into_iter().flat_map(u32::to_le_bytes).collect()
}
