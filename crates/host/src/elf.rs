//! What a job's own files say: where their functions are, what they import, and who links libibverbs.

use std::cell::Cell;
use std::ffi::CStr;
use std::ops::Range;

use commprobe_abi::{Plain, TAP_PREFIX};
use object::Endianness;
use object::elf::{
    DT_NEEDED, DT_SONAME, FileHeader64, PT_GNU_RELRO, PT_INTERP, PT_LOAD, SHT_DYNSYM, SHT_SYMTAB,
    SectionType,
};
use object::read::elf::{Dyn, FileHeader, ProgramHeader, Rela, SectionHeader, Sym};
use object::read::{ReadCache, ReadRef};

use crate::mapped_file::MappedFile;

/// A sparse file can claim tables of any size. Real ones need some kilobytes.
const MAX_BYTES_READ: u64 = 4 << 20;
/// PyTorch's take 5 MB.
const MAX_BYTES_OF_EXPORTS: u64 = 64 << 20;
const MAX_NAME: usize = 128;
const MAX_WANTED: usize = 64;

struct Elf {
    cache: ReadCache<MappedFile>,
    budget: Cell<u64>,
}

impl Elf {
    fn new(file: MappedFile) -> Self {
        Self { cache: ReadCache::new(file), budget: Cell::new(MAX_BYTES_READ) }
    }

    fn spend(&self, bytes: u64) -> Result<(), ()> {
        self.budget.get().checked_sub(bytes).map(|left| self.budget.set(left)).ok_or(())
    }

    fn header(&self) -> Option<(&FileHeader64<Endianness>, Endianness)> {
        let header = FileHeader64::<Endianness>::parse(self).ok()?;
        Some((header, header.endian().ok()?))
    }

    /// Whether its own name, or that of a library that it needs, starts so.
    fn names(&self, prefix: &str) -> Option<bool> {
        let (header, endian) = self.header()?;
        let sections = header.sections(endian, self).ok()?;
        let (entries, link) = sections.dynamic(endian, self).ok()??;
        let strings = sections.strings(endian, self, link).ok()?;
        let mut names =
            entries.iter().filter(|it| [DT_NEEDED, DT_SONAME].contains(&it.d_tag(endian)));
        Some(names.any(|entry| {
            entry.string(endian, strings).is_ok_and(|name| name.starts_with(prefix.as_bytes()))
        }))
    }

    fn is_program(&self) -> Option<bool> {
        let (header, endian) = self.header()?;
        let mut segments = header.program_headers(endian, self).ok()?.iter();
        Some(segments.any(|segment| segment.p_type(endian) == PT_INTERP))
    }

    /// Older functions also exist in a version 1.0 that nothing calls, so this finds the default one.
    fn offset_of(&self, name: &str) -> Option<u64> {
        let (header, endian) = self.header()?;
        let sections = header.sections(endian, self).ok()?;
        let symbols = sections.symbols(endian, self, SHT_DYNSYM).ok()?;
        let versions = sections.versions(endian, self).ok()?;
        let (_, symbol) = symbols.enumerate().find(|(index, symbol)| {
            symbols.symbol_name(endian, symbol) == Ok(name.as_bytes())
                && !versions
                    .as_ref()
                    .is_some_and(|all| all.version_index(endian, *index).is_hidden())
        })?;
        self.offset_at(symbol.st_value(endian))
    }

    fn offset_at(&self, address: u64) -> Option<u64> {
        let (header, endian) = self.header()?;
        let segments = header.program_headers(endian, self).ok()?.iter();
        segments.filter(|segment| segment.p_type(endian) == PT_LOAD).find_map(|segment| {
            let (start, length) = segment.file_range(endian);
            let inside = address.checked_sub(segment.p_vaddr(endian))?;
            start.checked_add(inside).filter(|_| inside < length)
        })
    }
}

impl<'a> ReadRef<'a> for &'a Elf {
    fn len(self) -> Result<u64, ()> {
        (&self.cache).len()
    }

    fn read_bytes_at(self, offset: u64, size: u64) -> Result<&'a [u8], ()> {
        self.spend(size).and_then(|()| (&self.cache).read_bytes_at(offset, size))
    }

    fn read_bytes_at_until(self, range: Range<u64>, delimiter: u8) -> Result<&'a [u8], ()> {
        // The cache reads a string in pieces of this size.
        self.spend(256)?;
        let string = (&self.cache).read_bytes_at_until(range, delimiter)?;
        self.spend(string.len() as u64).map(|()| string)
    }
}

/// The wanted symbols that a library exports, each with its offset unless it takes no room in the file.
pub fn exports(
    file: MappedFile,
    is_wanted: impl Fn(&str) -> bool,
) -> Option<Vec<(String, Option<u64>)>> {
    let elf = Elf { budget: Cell::new(MAX_BYTES_OF_EXPORTS), ..Elf::new(file) };
    symbols(&elf, SHT_DYNSYM, is_wanted).filter(|_| elf.is_program() == Some(false))
}

/// Likewise those that a file keeps to itself, unless it is stripped.
pub fn private_symbols(
    file: MappedFile,
    is_wanted: impl Fn(&str) -> bool,
) -> Option<Vec<(String, Option<u64>)>> {
    symbols(
        &Elf { budget: Cell::new(MAX_BYTES_OF_EXPORTS), ..Elf::new(file) },
        SHT_SYMTAB,
        is_wanted,
    )
}

/// The offsets of a static probe's one site and of its semaphore.
pub fn static_probe(file: MappedFile, provider_and_name: &[u8]) -> Option<[u64; 2]> {
    let elf = Elf::new(file);
    let (header, endian) = elf.header()?;
    let (_, section) =
        header.sections(endian, &elf).ok()?.section_by_name(endian, b".note.stapsdt")?;
    let notes = section.notes(endian, &elf).ok()??.map_while(Result::ok);
    let wanted = notes.filter_map(|note| {
        let (addresses, names) = note.desc().split_at_checked(24)?;
        names.starts_with(provider_and_name).then(|| <[u64; 3]>::from_bytes(addresses))?
    });
    let [[site, _, semaphore]] = Vec::from_iter(wanted)[..] else { return None };
    Some([elf.offset_at(site)?, elf.offset_at(semaphore)?])
}

fn symbols(
    elf: &Elf,
    table: SectionType,
    is_wanted: impl Fn(&str) -> bool,
) -> Option<Vec<(String, Option<u64>)>> {
    let (header, endian) = elf.header()?;
    let sections = header.sections(endian, elf).ok()?;
    let symbols = sections.symbols(endian, elf, table).ok()?;
    // One read takes far less time than one for each name.
    let names = sections.section(symbols.string_section()).ok()?.data(endian, elf).ok()?;
    let defined =
        symbols.iter().filter(|symbol| !symbol.is_undefined(endian)).filter_map(|symbol| {
            let name = names.get(symbol.st_name(endian) as usize..)?;
            let name = CStr::from_bytes_until_nul(&name[..name.len().min(MAX_NAME)])
                .ok()?
                .to_str()
                .ok()?;
            is_wanted(name).then(|| (name.to_owned(), elf.offset_at(symbol.st_value(endian))))
        });
    Some(defined.take(MAX_WANTED).collect())
}

/// The offset of a function that the file exports.
pub fn function(file: MappedFile, name: &str) -> Option<u64> {
    Elf::new(file).offset_of(name)
}

/// Which of these a library or a program defines for others.
pub fn definitions(file: MappedFile, names: &[&str]) -> Option<Vec<String>> {
    let elf = Elf { budget: Cell::new(MAX_BYTES_OF_EXPORTS), ..Elf::new(file) };
    let found = symbols(&elf, SHT_DYNSYM, |name| names.contains(&name))?;
    Some(found.into_iter().map(|(name, _)| name).collect())
}

/// A word through which a library calls a function of another.
pub struct Import {
    /// Its place among the names that were asked for.
    pub name: usize,
    pub address: u64,
    /// The loader has taken away the leave to write it.
    pub is_read_only: bool,
}

/// Those of a library that links libibverbs, and has its code from `offset` on at `address`.
pub fn verbs_imports(
    file: MappedFile,
    (offset, address): (u64, u64),
    names: &[&str],
) -> Option<Vec<Import>> {
    let elf = Elf { budget: Cell::new(MAX_BYTES_OF_EXPORTS), ..Elf::new(file) };
    let (header, endian) = elf.header().filter(|_| elf.names("libibverbs") == Some(true))?;
    let (page, segments) = (procfs::page_size(), header.program_headers(endian, &elf).ok()?);
    let of_kind = |kind| segments.iter().filter(move |it| it.p_type(endian) == kind);
    let code = of_kind(PT_LOAD).rfind(|it| it.p_offset(endian) / page * page == offset)?;
    let base = address.checked_sub(code.p_vaddr(endian) / page * page)?;
    let read_only = of_kind(PT_GNU_RELRO).next().map_or(0..0, |it| {
        let start = it.p_vaddr(endian);
        start / page * page..start.saturating_add(it.p_memsz(endian)) / page * page
    });
    let sections = header.sections(endian, &elf).ok()?;
    let symbols = sections.symbols(endian, &elf, SHT_DYNSYM).ok()?;
    let wanted = symbols.enumerate().filter(|(_, it)| it.is_undefined(endian));
    let wanted = Vec::from_iter(wanted.filter_map(|(index, symbol)| {
        let name = symbols.symbol_name(endian, symbol).ok()?;
        Some((index.0, names.iter().position(|it| it.as_bytes() == name)?))
    }));
    let tables = sections.iter().filter(|_| !wanted.is_empty());
    let relocations = tables.filter_map(|it| Some(it.rela(endian, &elf).ok()??.0)).flatten();
    let imports = relocations.filter_map(|it| {
        let (_, name) = wanted.iter().find(|one| one.0 == it.r_sym(endian, false) as usize)?;
        let at = it.r_offset(endian);
        let is_read_only = read_only.contains(&at);
        Some(Import { name: *name, address: base.checked_add(at)?, is_read_only })
    });
    Some(imports.take(MAX_WANTED).collect())
}

/// Whether the program that the process has just executed is going to load libibverbs.
pub fn links_libibverbs(pid: u32) -> Option<bool> {
    Elf::new(MappedFile::open(pid, format!("/proc/{pid}/exe").as_ref())?).names("libibverbs")
}

/// Whether it is libibverbs, a provider or the tap. A job chooses the addresses that are probed, and
/// a breakpoint inside an instruction of libc or of a setuid program could change what that does.
pub fn is_verbs_library(file: MappedFile) -> bool {
    let elf = Elf::new(file);
    elf.is_program() == Some(false)
        && ["libibverbs", TAP_PREFIX].iter().any(|name| elf.names(name) == Some(true))
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::io::Write;
    use std::os::unix::fs::FileExt;

    use super::*;

    fn tap() -> File {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(commprobe_tap::LIBRARY).unwrap();
        file
    }

    #[test]
    fn a_program_is_no_verbs_library_and_the_tap_is() {
        assert!(!is_verbs_library(MappedFile::Open(File::open("/proc/self/exe").unwrap())));
        assert!(is_verbs_library(MappedFile::Open(tap())));
    }

    #[test]
    fn a_sparse_file_cannot_claim_huge_tables() {
        let (file, bytes) = (tap(), commprobe_tap::LIBRARY);
        assert!(function(MappedFile::Open(tap()), "ibv_cmd_modify_qp").is_some());
        let header = FileHeader64::<Endianness>::parse(bytes).unwrap();
        let sections = header.e_shoff(Endianness::Little);
        file.set_len(1 << 41).unwrap();
        for index in 0..u64::from(header.e_shnum(Endianness::Little)) {
            file.write_all_at(&(24u64 << 35).to_le_bytes(), sections + 64 * index + 32).unwrap();
        }
        assert_eq!(function(MappedFile::Open(file), "ibv_cmd_modify_qp"), None);
    }
}
