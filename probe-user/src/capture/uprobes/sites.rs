//! Where a uprobe goes, and which programs run there.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use commprobe_abi::verbs::Address;
use procfs::process::{MMPermissions, MMapPath, MemoryMap, Process};
use serde::{Deserialize, Serialize};

const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];

/// In the order of attaching: a connection is seen only once all its calls will be.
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
}

impl Function {
    pub const PROGRAMS: [&str; 13] = [
        "call_entry",
        "get_device_list",
        "modify_qp",
        "poll_cq",
        "poll_extended",
        "post_recv",
        "post_send",
        "wr_abort",
        "wr_begin",
        "wr_complete",
        "wr_set_inline",
        "wr_set_list",
        "wr_set_sge",
    ];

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
        }
    }

    pub fn cookie(self) -> u64 {
        if let Self::WrBegin(opcode) = self { opcode.into() } else { 0 }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Site {
    pub function: Function,
    pub path: PathBuf,
    pub inode: u64,
    pub offset: u64,
    /// The kernel emulates the probed instruction, which is several times cheaper than stepping it.
    pub emulated: bool,
}

impl Site {
    /// The same for every path that leads to the file.
    pub fn identity(&self) -> (Function, u64, u64) {
        (self.function, self.inode, self.offset)
    }
}

/// A process's executable mappings of files.
pub struct Code {
    pid: u32,
    maps: Vec<MemoryMap>,
}

impl Code {
    pub fn of(pid: u32) -> Option<Self> {
        let mut maps = Process::new(pid as i32).ok()?.maps().ok()?.0;
        maps.retain(|map| map.perms.contains(MMPermissions::EXECUTE) && map.inode != 0);
        Some(Self { pid, maps })
    }

    pub fn has_libibverbs(&self) -> bool {
        self.maps.iter().any(|map| match &map.pathname {
            MMapPath::Path(path) => path
                .file_name()
                .is_some_and(|name| name.as_encoded_bytes().starts_with(b"libibverbs.so")),
            _ => false,
        })
    }

    pub fn mapping(&self, address: Address) -> Option<&MemoryMap> {
        self.maps.iter().find(|map| (map.address.0..map.address.1).contains(&address))
    }

    /// A path to the mapped file. Another process's may be deleted, or in another mount namespace.
    fn path(&self, map: &MemoryMap) -> PathBuf {
        match &map.pathname {
            MMapPath::Path(path) if self.pid == std::process::id() => path.clone(),
            _ => format!("/proc/{}/map_files/{:x}-{:x}", self.pid, map.address.0, map.address.1)
                .into(),
        }
    }

    /// The site for the function that starts at `address`.
    pub fn site(&self, function: Function, address: Address) -> Option<Site> {
        let map = self.mapping(address)?;
        let (path, start) = (self.path(map), address - map.address.0 + map.offset);
        let mut code = [0; 8];
        path.is_file().then(|| File::open(&path).ok())??.read_at(&mut code, start).ok()?;
        let (skipped, emulated) = cheapest_place(&code);
        Some(Site { function, path, inode: map.inode, offset: start + skipped, emulated })
    }
}

fn is_emulated(code: &[u8]) -> bool {
    // A push, a nop, a jump or a call.
    cfg!(target_arch = "x86_64")
        && matches!(code, [0x50..=0x57 | 0x90 | 0xe8 | 0xe9 | 0xeb, ..] | [0x41, 0x50..=0x57, ..])
}

/// How far into a function to put its probe, and whether the kernel emulates what is there.
/// `endbr64` changes no register, so after it the arguments and the stack are still as on entry.
fn cheapest_place(code: &[u8]) -> (u64, bool) {
    match code.strip_prefix(&ENDBR64) {
        Some(rest) if is_emulated(rest) => (ENDBR64.len() as u64, true),
        _ => (0, is_emulated(code)),
    }
}
