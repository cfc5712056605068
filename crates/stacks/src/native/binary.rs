//! One ELF file: its tables for unwinding, its symbols and its lines.

use std::cell::OnceCell;
use std::fs::File;
use std::ops::{Deref, Range};
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use addr2line::Context;
use framehop::ExplicitModuleSectionInfo;
use gimli::{EndianRcSlice, LittleEndian};
use memmap2::{Mmap, MmapMut};
use object::elf::{FileHeader64, PF_X, PT_LOAD, SHT_DYNSYM, SHT_SYMTAB, STT_FUNC};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader, SectionTable, Sym, SymbolTable};
use object::{LittleEndian as Little, SymbolIndex};

type Header = FileHeader64<Little>;

/// PyTorch has a tenth as many. A sparse file can claim any number.
const MAX_SYMBOLS: usize = 1 << 22;
const MAX_DWARF_BYTES: usize = 128 << 20;
const MAX_INLINED: usize = 16;

pub struct Binary {
    bytes: Rc<Mmap>,
    /// Each one's address, size and index, by address.
    functions: OnceCell<Vec<(u64, u32, u32)>>,
    lines: OnceCell<Option<Context<EndianRcSlice<LittleEndian>>>>,
}

/// A section, which keeps its file mapped.
pub struct Section(Rc<Mmap>, Range<usize>);

impl Deref for Section {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.0.get(self.1.clone()).unwrap_or_default()
    }
}

/// A function's mangled name, its source and the line.
pub type Location = (Option<String>, Option<String>, Option<u32>);

impl Binary {
    #[allow(unsafe_code)]
    pub fn open(file: &File) -> Option<Self> {
        // SAFETY: every read checks its bounds, and takes any bytes. A job that cuts the file short
        // ends this process with SIGBUS, which the recorder expects.
        Self::of(unsafe { Mmap::map(file) }.ok()?)
    }

    /// One that lies whole in a process's memory.
    pub fn copy(memory: &File, range: &Range<u64>) -> Option<Self> {
        let mut bytes = MmapMut::map_anon(range.end.checked_sub(range.start)? as usize).ok()?;
        memory.read_exact_at(&mut bytes, range.start).ok()?;
        Self::of(bytes.make_read_only().ok()?)
    }

    fn of(bytes: Mmap) -> Option<Self> {
        Header::parse(&*bytes).ok()?;
        Some(Self { bytes: bytes.into(), functions: OnceCell::new(), lines: OnceCell::new() })
    }

    fn data(&self) -> &[u8] {
        &self.bytes
    }

    fn sections(&self) -> Option<SectionTable<'_, Header>> {
        let sections = Header::parse(self.data()).ok()?.sections(Little, self.data()).ok()?;
        (sections.len() <= usize::from(u16::MAX)).then_some(sections)
    }

    fn section(&self, name: &str) -> Option<(Range<u64>, Section)> {
        let (_, header) = self.sections()?.section_by_name(Little, name.as_bytes())?;
        let ((start, length), address) = (header.file_range(Little)?, header.sh_addr(Little));
        header.compression(Little, self.data()).ok()?.is_none().then_some(())?;
        let bytes = start as usize..start.checked_add(length)? as usize;
        Some((address..address.checked_add(length)?, Section(self.bytes.clone(), bytes)))
    }

    /// Each segment of code: its place in the file, and its address.
    fn code(&self) -> impl Iterator<Item = (Range<u64>, u64)> {
        let header = Header::parse(self.data()).ok();
        let segments = header.and_then(|it| it.program_headers(Little, self.data()).ok());
        let segments = segments.unwrap_or_default().iter().take(usize::from(u16::MAX));
        let code =
            segments.filter(|it| it.p_type(Little) == PT_LOAD && it.p_flags(Little).contains(PF_X));
        code.map(|segment| {
            let (start, length) = segment.file_range(Little);
            (start..start.saturating_add(length), segment.p_vaddr(Little))
        })
    }

    /// What is added to its addresses, where its code from this offset on is mapped at `start`.
    pub fn bias(&self, start: u64, offset: u64) -> Option<u64> {
        let (bytes, address) = self.code().find(|(bytes, _)| offset < bytes.end)?;
        Some(start.wrapping_sub(offset).wrapping_add(bytes.start).wrapping_sub(address))
    }

    pub fn unwinding(&self) -> ExplicitModuleSectionInfo<Section> {
        // Without the index, the unwinder would make its own, of any size.
        let both = self.section(".eh_frame").zip(self.section(".eh_frame_hdr"));
        let (frames, index) = both.unzip();
        let ((eh_frame_svma, eh_frame), (eh_frame_hdr_svma, eh_frame_hdr)) =
            (frames.unzip(), index.unzip());
        ExplicitModuleSectionInfo {
            base_svma: 0,
            text_svma: self.section(".text").map(|it| it.0),
            text: None,
            stubs_svma: None,
            stub_helper_svma: None,
            got_svma: None,
            unwind_info: None,
            eh_frame_svma,
            eh_frame,
            eh_frame_hdr_svma,
            eh_frame_hdr,
            debug_frame: None,
            text_segment_svma: None,
            text_segment: None,
        }
    }

    /// A stripped file has only those that it exports.
    fn symbols(&self) -> Option<SymbolTable<'_, Header>> {
        let sections = self.sections()?;
        let tables = [SHT_SYMTAB, SHT_DYNSYM].map(|it| sections.symbols(Little, self.data(), it));
        tables.into_iter().flatten().find(|table| (1..MAX_SYMBOLS).contains(&table.len()))
    }

    /// Its address and size.
    pub fn symbol(&self, name: &str) -> Option<(u64, u64)> {
        let symbols = self.symbols()?;
        let mut defined = symbols.iter().filter(|symbol| !symbol.is_undefined(Little));
        let symbol = defined.find(|it| symbols.symbol_name(Little, it) == Ok(name.as_bytes()))?;
        Some((symbol.st_value(Little), symbol.st_size(Little)))
    }

    pub fn code_of(&self, function: &str) -> Option<&[u8]> {
        let (address, size) = self.symbol(function)?;
        self.code().find_map(|(bytes, start)| {
            let offset = bytes.start.checked_add(address.checked_sub(start)?)?;
            bytes
                .contains(&offset)
                .then(|| self.data().get(offset as usize..)?.get(..size as usize))?
        })
    }

    /// Its start and its mangled name.
    pub fn function_at(&self, address: u64) -> Option<(u64, &[u8])> {
        let symbols = self.symbols()?;
        let functions = self.functions.get_or_init(|| {
            let each = symbols.iter().zip(0..).filter(|(symbol, _)| symbol.st_type() == STT_FUNC);
            let mut all = Vec::from_iter(
                each.map(|(it, index)| (it.st_value(Little), it.st_size(Little) as u32, index)),
            );
            all.sort_unstable();
            all
        });
        let before = functions.partition_point(|function| function.0 <= address).checked_sub(1)?;
        let (start, size, index) = functions[before];
        let symbol = symbols.symbol(SymbolIndex(index as usize)).ok()?;
        let name = symbols.symbol_name(Little, symbol).ok()?;
        (address - start < size.into()).then_some((start, name))
    }

    /// The innermost first, of which all but the last were inlined. Empty without DWARF.
    pub fn locations(&self, address: u64) -> Vec<Location> {
        let lines = self.lines.get_or_init(|| self.read_lines()).as_ref();
        let frames = lines.and_then(|lines| lines.find_frames(address).skip_all_loads().ok());
        let Some(mut frames) = frames else { return Vec::new() };
        let each = std::iter::from_fn(|| frames.next().ok()?).take(MAX_INLINED).map(|frame| {
            let function = frame.function.and_then(|it| Some(it.raw_name().ok()?.into_owned()));
            let (file, line) = frame.location.map_or((None, None), |it| (it.file, it.line));
            (function, file.map(str::to_owned), line)
        });
        each.collect()
    }

    fn read_lines(&self) -> Option<Context<EndianRcSlice<LittleEndian>>> {
        let mut left = MAX_DWARF_BYTES;
        let dwarf = gimli::Dwarf::load(|id| {
            let section = self.section(id.name());
            let bytes = section.as_ref().map_or(&[][..], |(_, section)| section);
            left = left.checked_sub(bytes.len()).ok_or(())?;
            Ok::<_, ()>(EndianRcSlice::new(bytes.into(), LittleEndian))
        });
        Context::from_dwarf(dwarf.ok()?).ok()
    }
}
