//! A process's mapped code: unwinding through it, and its names.

mod binary;
mod names;

use std::cell::OnceCell;
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::rc::{Rc, Weak};

use commprobe_abi::snapshot::Snapshot;
use commprobe_host::untrusted;
use commprobe_trace::{Frame, Origin};
use framehop::{
    CacheNative, FrameAddress, MayAllocateDuringUnwind, Module, UnwindRegsNative, Unwinder,
    UnwinderNative,
};
use procfs::process::{MMPermissions, MMapPath};
use rustc_hash::FxHashMap;

pub use self::binary::Binary;
use self::binary::Section;

const MAX_FRAMES: usize = 64;
const MAX_MAPPINGS: usize = 4096;
const MAX_NAMED: usize = 1 << 13;
/// The kernel's code for reading the clock, where polling threads spend much time. It has no file.
const VDSO: &str = "[vdso]";

/// The files that any process has in use, by device, inode and the time of their last change.
#[derive(Default)]
pub struct Binaries(FxHashMap<(u64, u64, i64), Weak<Binary>>);

pub struct Mapping {
    range: Range<u64>,
    offset: u64,
    inode: u64,
    path: Option<String>,
    pub is_program: bool,
    /// With its bias.
    binary: OnceCell<Option<(Rc<Binary>, u64)>>,
    can_be_unwound: bool,
}

pub struct Code {
    pid: u32,
    mappings: Vec<Mapping>,
    unwinder: UnwinderNative<Section, MayAllocateDuringUnwind>,
    rules: CacheNative<MayAllocateDuringUnwind>,
    /// The innermost first.
    named: FxHashMap<u64, Vec<Rc<Frame>>>,
    /// A thread was in code that has been mapped since.
    pub is_outdated: bool,
}

impl Mapping {
    pub fn file_name(&self) -> &str {
        self.path.as_deref().and_then(|path| path.rsplit('/').next()).unwrap_or_default()
    }

    pub fn contains(&self, address: u64) -> bool {
        self.range.contains(&address)
    }

    /// The very file that is mapped, even if it was deleted. Without `CAP_SYS_ADMIN`, only its path
    /// in the job's own mount namespace leads to it.
    fn pin(&self, pid: u32) -> Option<File> {
        let link = format!("/proc/{pid}/map_files/{:x}-{:x}", self.range.start, self.range.end);
        untrusted::pin(link.as_ref()).or_else(|| {
            let root = format!("/proc/{pid}/root");
            let file = untrusted::pin_inside(root.as_ref(), self.path.as_ref()?.as_ref())?;
            (file.metadata().ok()?.ino() == self.inode).then_some(file)
        })
    }

    fn open(&self, pid: u32, known: &mut Binaries) -> Option<Rc<Binary>> {
        if self.path.as_deref() == Some(VDSO) {
            let memory = File::open(format!("/proc/{pid}/mem")).ok()?;
            return Binary::copy(&memory, &self.range).map(Rc::new);
        }
        let file = untrusted::open(&self.pin(pid)?)?;
        let id = file.metadata().map(|it| (it.dev(), it.ino(), it.ctime())).ok()?;
        known.0.retain(|_, binary| binary.strong_count() > 0);
        let shared = known.0.get(&id).and_then(Weak::upgrade);
        let binary = shared.or_else(|| Binary::open(&file).map(Rc::new))?;
        known.0.insert(id, Rc::downgrade(&binary));
        Some(binary)
    }

    pub fn binary(&self, pid: u32, known: &mut Binaries) -> Option<&(Rc<Binary>, u64)> {
        let open = || {
            let binary = self.open(pid, known)?;
            binary.bias(self.range.start, self.offset).map(|bias| (binary, bias))
        };
        self.binary.get_or_init(open).as_ref()
    }

    /// All of a library's function has one name, and demangling it is slow.
    fn namesake(&self, address: u64) -> Option<u64> {
        let (binary, bias) = self.binary.get()?.as_ref().filter(|_| !self.is_program)?;
        Some(binary.function_at(address.wrapping_sub(*bias))?.0.wrapping_add(*bias))
    }

    /// Lines are looked up only in the program, since a library's debugging information is vast.
    fn frames_at(&self, address: u64) -> Vec<Rc<Frame>> {
        let origin = if self.is_program { Origin::Program } else { Origin::Library };
        let binary = self.binary.get().and_then(Option::as_ref);
        let inside = binary.map(|(binary, bias)| (binary, address.wrapping_sub(*bias)));
        let symbol = inside.and_then(|(binary, at)| Some(binary.function_at(at)?.1));
        let own = inside.filter(|_| self.is_program);
        let mut locations = own.map(|(binary, at)| binary.locations(at)).unwrap_or_default();
        locations.resize(locations.len().max(1), (None, None, None));
        let each = locations.iter().map(|(function, file, line)| Frame {
            function: function.as_ref().map(String::as_bytes).or(symbol).map(names::function),
            file: file.as_deref().or(self.path.as_deref()).map(names::file),
            line: *line,
            origin,
        });
        each.map(Rc::new).collect()
    }
}

#[cfg(target_arch = "x86_64")]
fn registers(thread: &Snapshot) -> UnwindRegsNative {
    UnwindRegsNative::new(thread.pc, thread.sp, thread.fp)
}

#[cfg(target_arch = "aarch64")]
fn registers(thread: &Snapshot) -> UnwindRegsNative {
    let mask = framehop::aarch64::PtrAuthMask(u64::MAX >> 16);
    UnwindRegsNative::new_with_ptr_auth_mask(mask, thread.lr, thread.sp, thread.fp)
}

impl Code {
    pub fn new(pid: u32) -> Self {
        let (mappings, unwinder, rules, named) = Default::default();
        Self { pid, mappings, unwinder, rules, named, is_outdated: true }
    }

    pub fn mappings(&self) -> &[Mapping] {
        &self.mappings
    }

    /// Reads the process's maps again, and keeps what is known of those that have not changed.
    pub fn update(&mut self) {
        let program = fs::read_link(format!("/proc/{}/exe", self.pid)).ok();
        let mut before = std::mem::take(&mut self.mappings);
        let maps = untrusted::maps(self.pid).unwrap_or_default().into_iter();
        for map in maps.filter(|map| map.perms.contains(MMPermissions::EXECUTE)).take(MAX_MAPPINGS)
        {
            let (range, offset, inode) = (map.address.0..map.address.1, map.offset, map.inode);
            let (path, is_program) = match &map.pathname {
                MMapPath::Path(path) => (path.to_str(), Some(path) == program.as_ref()),
                MMapPath::Vdso => (Some(VDSO), false),
                // A return probe leads here, and `unwind` knows where it leads on to.
                MMapPath::Other(name) if name == "uprobes" => continue,
                _ => (None, false),
            };
            let same = before
                .iter()
                .position(|it| (&it.range, it.offset, it.inode) == (&range, offset, inode));
            let (path, binary) = (path.map(str::to_owned), OnceCell::new());
            let new =
                Mapping { range, offset, inode, path, is_program, binary, can_be_unwound: false };
            self.mappings.push(same.map_or(new, |at| before.swap_remove(at)));
        }
        for gone in before {
            self.unwinder.remove_module(gone.range.start);
            self.named.retain(|address, _| !gone.contains(*address));
        }
        self.is_outdated = false;
    }

    fn place_of(&self, address: u64) -> Option<usize> {
        let place = self.mappings.partition_point(|it| it.range.end <= address);
        self.mappings.get(place).filter(|it| it.contains(address)).map(|_| place)
    }

    /// The innermost first, as far as the stack can be followed, or up to where `stops` says.
    pub fn unwind(
        &mut self,
        thread: &Snapshot,
        read: impl Fn(u64) -> Option<u64>,
        stops: impl Fn(&Mapping) -> bool,
        known: &mut Binaries,
    ) -> Vec<Rc<Frame>> {
        let (mut at, mut registers) =
            (FrameAddress::InstructionPointer(thread.pc), registers(thread));
        let (mut frames, mut probed_return) = (Vec::new(), Some(thread.probed_return));
        if self.named.len() > MAX_NAMED {
            self.named.clear();
        }
        while frames.len() < MAX_FRAMES {
            let address = at.address_for_lookup();
            let Some(place) = self.place_of(address) else {
                match probed_return.take().and_then(FrameAddress::from_return_address) {
                    Some(original) => at = original,
                    None => {
                        self.is_outdated = true;
                        break;
                    }
                }
                continue;
            };
            let mapping = &mut self.mappings[place];
            if stops(mapping) {
                break;
            }
            if !std::mem::replace(&mut mapping.can_be_unwound, true)
                && let Some((binary, bias)) = mapping.binary(self.pid, known)
            {
                let (name, range) = (String::new(), mapping.range.clone());
                self.unwinder.add_module(Module::new(name, range, *bias, binary.unwinding()));
            }
            if !self.named.contains_key(&address) {
                let namesake = mapping.namesake(address).filter(|it| mapping.contains(*it));
                let named = self.named.entry(namesake.unwrap_or(address));
                let named = named.or_insert_with(|| mapping.frames_at(address)).clone();
                self.named.insert(address, named);
            }
            frames.extend(self.named.get(&address).into_iter().flatten().cloned());
            let read = &mut |address| read(address).ok_or(());
            let next = self.unwinder.unwind_frame(at, &mut registers, &mut self.rules, read);
            let Some(next) = next.ok().flatten().and_then(FrameAddress::from_return_address) else {
                break;
            };
            at = next;
        }
        frames
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use commprobe_abi::Plain;
    use commprobe_testing::strategies::seeded;
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    const START: u64 = 1 << 30;

    fn own_library(name: &str) -> Vec<u8> {
        let mut code = Code::new(std::process::id());
        code.update();
        let mapping = code.mappings.iter().find(|it| it.file_name().starts_with(name)).unwrap();
        fs::read(mapping.path.as_ref().unwrap()).unwrap()
    }

    #[test]
    fn a_thread_that_reads_the_clock_has_its_caller_without_a_frame_pointer() {
        let (mut code, known) = (Code::new(std::process::id()), &mut Binaries::default());
        code.update();
        let mut start_of = |file: &str, names: &[&str]| {
            let mapping = code.mappings.iter().find(|it| it.file_name().starts_with(file)).unwrap();
            let (binary, bias) = mapping.binary(code.pid, known).unwrap();
            names.iter().find_map(|name| binary.symbol(name)).unwrap().0.wrapping_add(*bias)
        };
        let pc = start_of(VDSO, &["__vdso_clock_gettime", "__kernel_clock_gettime"]);
        let caller = start_of("libc.so", &["clock_gettime"]) + 4;
        let thread = Snapshot { pc, sp: 4096, lr: caller, ..Snapshot::zeroed() };
        let frames = code.unwind(&thread, |at| (at == 4096).then_some(caller), |_| false, known);
        assert!(frames[0].path() == VDSO && frames[1].path().contains("libc.so"), "{frames:?}");
        assert!(frames[..2].iter().all(|it| it.name().ends_with("clock_gettime")), "{frames:?}");
    }

    proptest! {
        #![proptest_config(seeded(300))]

        /// Its headers are at its two ends, and its tables for unwinding in between.
        #[test]
        fn a_corrupt_file_and_stack_give_bounded_frames(
            changes in vec((-2048..1024isize, any::<u8>()), 0..12),
            scattered in vec((any::<usize>(), any::<u8>()), 0..2000),
            words in vec(prop_oneof![START..START + (1 << 17), any::<u64>()], 64),
        ) {
            let (mut bytes, mut file) = (own_library("ld-linux"), tempfile::tempfile().unwrap());
            let length = bytes.len();
            let ends = changes.into_iter().map(|(at, byte)| (length.wrapping_add_signed(at), byte));
            ends.chain(scattered).for_each(|(at, byte)| bytes[at % length] = byte);
            file.write_all(&bytes).unwrap();
            let Some(binary) = Binary::open(&file) else { return Ok(()) };
            prop_assert!(binary.code_of("__tls_get_addr").is_none_or(|code| code.len() <= length));
            let bias = binary.bias(START, 0).unwrap_or(START);
            let mapping = Mapping {
                range: START..START + length as u64,
                offset: 0,
                inode: 1,
                path: None,
                is_program: true,
                binary: Some((binary.into(), bias)).into(),
                can_be_unwound: false,
            };
            let mut code = Code { mappings: vec![mapping], ..Code::new(0) };
            for pc in &words {
                let thread = Snapshot { pc: *pc, sp: 4096, fp: 8192, ..Snapshot::zeroed() };
                let read = |at: u64| Some(words[at as usize / 8 % words.len()]);
                let frames = code.unwind(&thread, read, |_| false, &mut Binaries::default());
                prop_assert!(frames.len() < 2 * MAX_FRAMES);
            }
        }
    }
}
