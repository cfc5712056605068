//! Where a uprobe goes, and which programs run there.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::PathBuf;

use commprobe_abi::verbs::Address;
use commprobe_host::code::Code;
use commprobe_host::mapped_file::{self, Identity, MappedFile};
use commprobe_host::reasons::OrLog;
use commprobe_host::{elf, untrusted};
use serde::{Deserialize, Serialize};

const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];

/// Those on the data path come first, and those of collective libraries last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Function {
    PollCq,
    PollExtended,
    PostSend,
    PostRecv,
    WrComplete,
    WrAbort,
    WrSetSge,
    WrSetInline,
    WrSetList,
    /// Begins a request with this opcode.
    WrBegin(u32),
    ModifyQp,
    GetDeviceList,
    /// Python's collector of garbage, or the two static probes inside it.
    Gc,
    GcBegin,
    GcEnd,
    /// Its entry ends the thread's call to a collective library.
    CallEnd,
    /// Its entry begins such a call. The number is a packed `Cookie`.
    CallBegin(u32),
    /// And its return ends it.
    Call(u32),
}

/// Probes that are on while a budget of their own lasts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Group {
    Calls,
    Garbage,
}

impl Function {
    /// Whether the job calls it for each transfer, and not only as it connects.
    pub fn is_on_data_path(self) -> bool {
        self < Self::ModifyQp
    }

    pub fn group(self) -> Option<Group> {
        match self {
            Self::Gc | Self::GcBegin | Self::GcEnd => Some(Group::Garbage),
            _ => (self >= Self::CallEnd).then_some(Group::Calls),
        }
    }

    pub fn is_call(self) -> bool {
        self.group() == Some(Group::Calls)
    }

    pub fn is_post(self) -> bool {
        matches!(self, Self::PostSend | Self::WrComplete)
    }

    pub fn is_extended(self) -> bool {
        self.is_on_data_path() && !matches!(self, Self::PollCq | Self::PostSend | Self::PostRecv)
    }

    /// The programs for its entry and for its return.
    pub fn programs(self) -> (&'static str, Option<&'static str>) {
        match self {
            Self::PollCq => ("call_entry", Some("poll_cq")),
            Self::PollExtended => ("call_entry", Some("poll_extended")),
            Self::PostSend => ("call_entry", Some("post_send")),
            Self::WrComplete => ("call_entry", Some("wr_complete")),
            Self::PostRecv => ("post_recv", None),
            Self::WrAbort => ("wr_abort", None),
            Self::WrSetSge => ("wr_set_sge", None),
            Self::WrSetInline => ("wr_set_inline", None),
            Self::WrSetList => ("wr_set_list", None),
            Self::WrBegin(_) => ("wr_begin", None),
            Self::ModifyQp => ("modify_qp", None),
            Self::GetDeviceList => ("get_device_list", None),
            Self::Gc => ("gc_begin", Some("gc_end")),
            Self::GcBegin => ("gc_begin", None),
            Self::GcEnd => ("gc_end", None),
            Self::CallEnd => ("call_end", None),
            Self::CallBegin(_) => ("call_begin", None),
            Self::Call(_) => ("call_begin", Some("call_end")),
        }
    }

    pub fn cookie(self) -> u64 {
        match self {
            Self::WrBegin(cookie) | Self::CallBegin(cookie) | Self::Call(cookie) => cookie.into(),
            // These share one program for their entry.
            Self::PollCq => 1,
            Self::PollExtended => 2,
            Self::PostSend => 3,
            Self::WrComplete => 4,
            _ => 0,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Site {
    pub function: Function,
    path: PathBuf,
    /// What the path led to.
    pub file: Identity,
    /// As the process's maps give it, which differs on an overlay.
    pub inode: u64,
    pub offset: u64,
    /// The offset of the counter that switches a static probe on, or 0.
    pub semaphore: u64,
    /// What the file has there. The probe replaces its start.
    pub code: [u8; 8],
    /// The kernel emulates the probed instruction, which is several times cheaper than stepping it.
    pub emulated: bool,
}

impl Site {
    /// The same for every path that leads to the file.
    pub fn identity(&self) -> (Function, u64, u64) {
        (self.function, self.inode, self.offset)
    }

    /// Its file, unless the job has since mapped another in its place.
    pub fn pin_file(&self) -> Option<File> {
        untrusted::pin(&self.path).filter(|file| mapped_file::identity(file) == self.file)
    }

    /// Its address in a process that has the same file, and the site by way of that mapping.
    pub fn in_process(&self, code: &Code) -> Option<(Address, Self)> {
        let address = code.address_of(self.inode, self.offset)?;
        let site = Self { path: code.path(code.mapping(address)?), ..self.clone() };
        site.pin_file().map(|_| (address, site))
    }

    /// For the verbs function that starts at `address`.
    pub fn of_verbs(code: &Code, function: Function, address: Address) -> Option<Self> {
        let (site, file) = Self::in_any_file(code, function, address)?;
        let site = elf::is_verbs_library(file).then_some(site);
        site.or_log(
            code.pid,
            format_args!("{function:?} gets no probe: it is not in a verbs library"),
        )
    }

    /// For a function of the process's own libibverbs.
    pub fn in_libibverbs(code: &Code, function: Function, name: &str) -> Option<Self> {
        let map = code.library("libibverbs")?;
        let offset = elf::function(code.open(map)?, name)?;
        Self::of_verbs(code, function, code.address_of(map.inode, offset)?)
    }

    pub fn in_any_file(
        code: &Code,
        function: Function,
        address: Address,
    ) -> Option<(Self, MappedFile)> {
        let map = code
            .mapping(address)
            .or_log(code.pid, format_args!("{function:?} is in no file's code"))?;
        let start = address - map.address.0 + map.offset;
        let (mut file, mut bytes) = (code.open(map)?, [0; 8 + ENDBR64.len()]);
        file.seek(SeekFrom::Start(start))
            .and_then(|_| file.read_exact(&mut bytes))
            .or_log(code.pid, format_args!("{function:?} cannot be read"))?;
        let (skipped, emulated) = cheapest_place(&bytes);
        let site = Self {
            function,
            path: code.path(map),
            file: file.identity(),
            inode: map.inode,
            offset: start + skipped as u64,
            semaphore: 0,
            code: *bytes[skipped..].first_chunk()?,
            emulated,
        };
        Some((site, file))
    }
}

fn is_emulated(code: &[u8]) -> bool {
    // A push, a nop, a jump or a call.
    cfg!(target_arch = "x86_64")
        && matches!(code, [0x50..=0x57 | 0x90 | 0xe8 | 0xe9 | 0xeb, ..] | [0x41, 0x50..=0x57, ..])
}

/// How far into a function to put its probe, and whether the kernel emulates what is there.
/// `endbr64` changes no register, so after it the arguments and the stack are still as on entry.
fn cheapest_place(code: &[u8]) -> (usize, bool) {
    match code.strip_prefix(&ENDBR64) {
        Some(rest) if is_emulated(rest) => (ENDBR64.len(), true),
        _ => (0, is_emulated(code)),
    }
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;

    #[test]
    fn a_job_gets_no_probe_in_libc() {
        let code = Code::of(std::process::id()).unwrap();
        let libc = code.library("libc.so").or(code.library("libc-")).unwrap();
        assert!(Site::of_verbs(&code, Function::PostSend, libc.address.0).is_none());
    }

    #[test]
    fn a_probe_moves_only_past_endbr64_and_only_to_something_emulated() {
        let after_endbr64 = |rest: &[u8]| cheapest_place(&[&ENDBR64, rest].concat());
        assert_eq!(after_endbr64(&[0x41, 0x57]), (4, true), "push r15");
        assert_eq!(after_endbr64(&[0x48, 0x83, 0xec, 0x08, 0x55]), (0, false), "sub rsp, 8");
        assert_eq!(cheapest_place(&[0x55, 0x55]), (0, true), "push rbp");
    }
}
