//! What the loading needs of a process's libraries, and whose code is safe to interrupt.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use commprobe_abi::injection::{HOOKS, Import};
use commprobe_abi::verbs::Address;
use commprobe_host::code::Code;
use commprobe_host::elf;
use commprobe_host::heap::ProcessMemory;
use procfs::process::MemoryMap;

use super::stub::FUNCTIONS;

const SYSCALL_AND_RETURN: &[u8] = b"\x0f\x05\xc3";
/// `rt_sigreturn`, as glibc has it for the end of a signal handler.
const RETURN_FROM_SIGNAL: &[u8] = b"\x48\xc7\xc0\x0f\x00\x00\x00\x0f\x05";
const MAX_LIBC_BYTES: u64 = 16 << 20;

pub struct Libraries {
    pub functions: [Address; FUNCTIONS.len()],
    pub syscall_and_return: Address,
    pub return_from_signal: Address,
    pub imports: Vec<Import>,
    /// Its `malloc` is not glibc's, and may wait while it holds a lock.
    pub has_other_allocator: bool,
    /// Code that holds no lock which starting a thread needs: all but glibc's and the allocator's.
    ordinary: Vec<Range<Address>>,
}

impl Libraries {
    pub fn of(pid: u32, memory: &ProcessMemory) -> Result<Self> {
        let code = Code::of(pid).context("its maps cannot be read")?;
        let old = "it needs glibc 2.34 or later";
        let libc = code.library("libc.so.6").context(old)?;
        let mut functions = [0; _];
        for (address, name) in functions.iter_mut().zip(FUNCTIONS) {
            let file = code.open(libc).context("its C library cannot be read")?;
            let offset = elf::function(file, name).context(old)?;
            *address = code.address_of(libc.inode, offset).context(old)?;
        }
        let mut text = vec![0; (libc.address.1 - libc.address.0).min(MAX_LIBC_BYTES) as usize];
        memory.read_into(libc.address.0, &mut text).context("its C library cannot be read")?;
        let find = |bytes| {
            let found = memchr::memmem::find(&text, bytes).map(|at| libc.address.0 + at as u64);
            found.context("its C library is of an unknown kind")
        };
        let mut libraries = Self {
            functions,
            syscall_and_return: find(SYSCALL_AND_RETURN)?,
            return_from_signal: find(RETURN_FROM_SIGNAL)?,
            imports: Vec::new(),
            has_other_allocator: false,
            ordinary: Vec::new(),
        };
        let mut by_file = BTreeMap::<_, Vec<_>>::new();
        for map in code.maps().iter().filter(|map| (map.dev, map.inode) != (libc.dev, libc.inode)) {
            by_file.entry((map.dev, map.inode)).or_default().push(map);
        }
        by_file.values().try_for_each(|maps| libraries.add(&code, maps))?;
        Ok(libraries)
    }

    /// Takes the code of one file.
    fn add(&mut self, code: &Code, maps: &[&MemoryMap]) -> Result<()> {
        const TELLING: [&str; 3] = ["malloc", "pthread_create", "__tls_get_addr"];
        let defined = code.open(maps[0]).and_then(|file| elf::definitions(file, &TELLING));
        let Some(defined) = defined else { return Ok(()) };
        let [allocates, starts_threads, is_loader] =
            TELLING.map(|name| defined.iter().any(|it| it == name));
        ensure!(!starts_threads, "a sanitizer or a profiler watches its threads");
        self.has_other_allocator |= allocates && !is_loader;
        if defined.is_empty() {
            self.ordinary.extend(maps.iter().map(|map| map.address.0..map.address.1));
        }
        let (names, place) =
            (HOOKS.map(|it| it.to_str().unwrap_or_default()), (maps[0].offset, maps[0].address.0));
        let imports = code.open(maps[0]).and_then(|file| elf::verbs_imports(file, place, &names));
        self.imports.extend(imports.into_iter().flatten().map(|it| Import {
            address: it.address,
            hook: it.name as u32,
            is_read_only: it.is_read_only.into(),
        }));
        Ok(())
    }

    pub fn is_ordinary(&self, address: Address) -> bool {
        self.ordinary.iter().any(|range| range.contains(&address))
    }
}
