//! What a job's own files say: where libibverbs' functions are, and whether a program links it.

use std::fs::File;

use object::elf::{DT_NEEDED, SHT_DYNSYM};
use object::read::ReadCache;
use object::read::elf::{Dyn, ElfFile64, Sym};
use object::{Endianness, Object, ObjectSegment};

use super::sites::{Function, Site};
use crate::capture::code::Code;

/// The site of a function of the process's own libibverbs.
///
/// Older functions also exist in a version 1.0 that nothing calls, so the default version is found.
pub fn libibverbs_site(code: &Code, function: Function, name: &str) -> Option<Site> {
    let map = code.library("libibverbs")?;
    let data = ReadCache::new(code.open(map)?);
    let elf = ElfFile64::<Endianness, _>::parse(&data).ok()?;
    let (endian, sections) = (elf.endian(), elf.elf_section_table());
    let (symbols, versions) =
        (sections.symbols(endian, &data, SHT_DYNSYM).ok()?, sections.versions(endian, &data).ok()?);
    let (_, symbol) = symbols.enumerate().find(|(index, symbol)| {
        symbols.symbol_name(endian, symbol) == Ok(name.as_bytes())
            && !versions
                .as_ref()
                .is_some_and(|versions| versions.version_index(endian, *index).is_hidden())
    })?;
    let offset = elf.segments().find_map(|segment| {
        let (start, length) = segment.file_range();
        start.checked_add(
            symbol
                .st_value(endian)
                .checked_sub(segment.address())
                .filter(|inside| *inside < length)?,
        )
    })?;
    code.site(function, code.address_of(map.inode, offset)?)
}

/// Whether the program that the process has just executed is going to load libibverbs.
pub fn links_libibverbs(pid: u32) -> Option<bool> {
    let data = ReadCache::new(File::open(format!("/proc/{pid}/exe")).ok()?);
    let elf = ElfFile64::<Endianness, _>::parse(&data).ok()?;
    let (endian, sections) = (elf.endian(), elf.elf_section_table());
    let (entries, link) = sections.dynamic(endian, &data).ok()??;
    let strings = sections.strings(endian, &data, link).ok()?;
    let mut needed = entries.iter().filter(|entry| entry.d_tag(endian) == DT_NEEDED);
    Some(needed.any(|entry| {
        entry.string(endian, strings).is_ok_and(|name| name.starts_with(b"libibverbs"))
    }))
}
