//! The code that the job runs, and the block through which it is told what to do and answers.
//!
//! Both stay in the job, since a fork handler cannot be taken back.

#![allow(unsafe_code)]

use std::arch::global_asm;
use std::ffi::CStr;
use std::mem::offset_of;
use std::time::{Duration, SystemTime};

use commprobe_abi::Plain;
use commprobe_abi::injection::{Handover, JOIN, outcome};
use commprobe_abi::queue_pair::QueuePair;
use commprobe_abi::verbs::Address;

use super::libraries::Libraries;
use crate::bytes_of;

pub const PAGE: u64 = 4096;
/// Those of the job's C library that the code calls, by their place here.
pub const FUNCTIONS: [&str; 7] = [
    "__errno_location",
    "pthread_create",
    "pthread_detach",
    "__register_atfork",
    "dlopen",
    "dlsym",
    "dlerror",
];
const NAP_NS: u64 = 200_000;
/// Forks wait for this many naps in all, in case the loader waits for the thread that forks.
const FORK_NAPS: u64 = 2500;
const TEXT_BYTES: usize = 64;
const ERROR_BYTES: usize = 256;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Block {
    functions: [Address; FUNCTIONS.len()],
    handover: Handover,
    fd: u64,
    thread: u64,
    nap: [u64; 2],
    naps_left: u64,
    /// On the wall clock.
    released: [u64; 2],
    pub outcome: u64,
    file_name: [u8; TEXT_BYTES],
    path: [u8; TEXT_BYTES],
    join: [u8; TEXT_BYTES],
    error: [u8; ERROR_BYTES],
}

// SAFETY: it is all integers.
unsafe impl Plain for Block {}

impl Block {
    pub fn released(&self) -> Option<SystemTime> {
        let [seconds, ns] = self.released;
        let since = Duration::from_secs(seconds).checked_add(Duration::from_nanos(ns))?;
        SystemTime::UNIX_EPOCH.checked_add(since).filter(|_| seconds > 0)
    }

    pub fn error(&self) -> String {
        CStr::from_bytes_until_nul(&self.error).unwrap_or_default().to_string_lossy().into_owned()
    }
}

// The block is a page after the code's start, and stays in rbx.
global_asm!(
    ".pushsection .rodata",
    ".globl commprobe_stub, commprobe_stub_end",
    ".hidden commprobe_stub, commprobe_stub_end",
    // The borrowed thread. Its frame restores every register, so it keeps only `errno`.
    "commprobe_stub:",
    "20: push rax",
    "lea rbx, [rip + 20b + {page}]",
    "call qword ptr [rbx + {functions} + 8 * 0]",
    "mov r12, rax",
    "mov r13d, [r12]",
    "lea rdi, [rbx + {thread}]",
    "xor esi, esi",
    "lea rdx, [rip + 30f]",
    "mov rcx, rbx",
    "call qword ptr [rbx + {functions} + 8 * 1]",
    "mov [r12], r13d",
    "test eax, eax",
    "jz 22f",
    "mov eax, {no_thread}",
    "call 50f",
    "22: mov eax, {clock_gettime}",
    "xor edi, edi",
    "lea rsi, [rbx + {released}]",
    "syscall",
    "pop rax",
    "ret",
    // The new thread. It first leaves the CPU to the borrowed one.
    "30: push rbx",
    "mov rbx, rdi",
    "call 60f",
    "mov rdi, [rbx + {thread}]",
    "call qword ptr [rbx + {functions} + 8 * 2]",
    "lea rdi, [rip + 40f]",
    "xor esi, esi",
    "xor edx, edx",
    "xor ecx, ecx",
    "call qword ptr [rbx + {functions} + 8 * 3]",
    "lea rdi, [rbx + {path}]",
    "mov esi, {now_and_global}",
    "call qword ptr [rbx + {functions} + 8 * 4]",
    "test rax, rax",
    "jz 32f",
    "mov rdi, rax",
    "lea rsi, [rbx + {join}]",
    "call qword ptr [rbx + {functions} + 8 * 5]",
    "test rax, rax",
    "jz 32f",
    "lea rdi, [rbx + {handover}]",
    "call rax",
    "jmp 35f",
    "32: call qword ptr [rbx + {functions} + 8 * 6]",
    "xor ecx, ecx",
    "test rax, rax",
    "jz 34f",
    "33: mov dl, [rax + rcx]",
    "mov [rbx + rcx + {error}], dl",
    "inc ecx",
    "cmp ecx, {error_bytes} - 1",
    "je 34f",
    "test dl, dl",
    "jnz 33b",
    "34: mov eax, {not_loaded}",
    "35: call 50f",
    "pop rbx",
    "xor eax, eax",
    "ret",
    // Before a fork: a child must not inherit a loader that is halfway through.
    "40: push rbx",
    "lea rbx, [rip + 20b + {page}]",
    "42: cmp qword ptr [rbx + {outcome}], {pending}",
    "jne 43f",
    "lock dec qword ptr [rbx + {naps_left}]",
    "js 43f",
    "call 60f",
    "jmp 42b",
    "43: pop rbx",
    "ret",
    // Closes the library's file, and answers with the outcome in rax.
    "50: mov rdx, rax",
    "mov eax, {close}",
    "mov edi, [rbx + {fd}]",
    "syscall",
    "mov [rbx + {outcome}], rdx",
    "ret",
    "60: mov eax, {nanosleep}",
    "lea rdi, [rbx + {nap}]",
    "xor esi, esi",
    "syscall",
    "ret",
    "commprobe_stub_end:",
    ".popsection",
    page = const PAGE,
    functions = const offset_of!(Block, functions),
    handover = const offset_of!(Block, handover),
    fd = const offset_of!(Block, fd),
    thread = const offset_of!(Block, thread),
    nap = const offset_of!(Block, nap),
    naps_left = const offset_of!(Block, naps_left),
    released = const offset_of!(Block, released),
    outcome = const offset_of!(Block, outcome),
    path = const offset_of!(Block, path),
    join = const offset_of!(Block, join),
    error = const offset_of!(Block, error),
    error_bytes = const ERROR_BYTES,
    pending = const outcome::PENDING,
    no_thread = const outcome::NO_THREAD,
    not_loaded = const outcome::NOT_LOADED,
    now_and_global = const libc::RTLD_NOW | libc::RTLD_GLOBAL,
    clock_gettime = const libc::SYS_clock_gettime,
    close = const libc::SYS_close,
    nanosleep = const libc::SYS_nanosleep,
);

fn code() -> &'static [u8] {
    unsafe extern "C" {
        static commprobe_stub: [u8; 0];
        static commprobe_stub_end: [u8; 0];
    }
    let (start, end) = (&raw const commprobe_stub, &raw const commprobe_stub_end);
    // SAFETY: the bytes between the two labels are this program's read-only data.
    unsafe { std::slice::from_raw_parts(start.cast(), end as usize - start as usize) }
}

fn text(bytes: &[u8]) -> [u8; TEXT_BYTES] {
    std::array::from_fn(|at| bytes.get(at).filter(|_| at < TEXT_BYTES - 1).map_or(0, |byte| *byte))
}

/// A page of code, and then the block with its two lists.
pub struct Image<'a> {
    queue_pairs: &'a [QueuePair],
    libraries: &'a Libraries,
    file_name: [u8; TEXT_BYTES],
}

impl<'a> Image<'a> {
    pub fn new(queue_pairs: &'a [QueuePair], libraries: &'a Libraries, file_name: &str) -> Self {
        Self { queue_pairs, libraries, file_name: text(file_name.as_bytes()) }
    }

    pub fn len(&self) -> u64 {
        let lists = size_of_val(self.queue_pairs) + size_of_val(&*self.libraries.imports);
        PAGE + (size_of::<Block>() + lists) as u64
    }

    pub fn file_name(base: Address) -> Address {
        base + PAGE + offset_of!(Block, file_name) as u64
    }

    /// Its bytes for this address, with the library's descriptor and its path.
    pub fn at(&self, base: Address, fd: u64, path: &str) -> Vec<u8> {
        let Self { queue_pairs, libraries: Libraries { functions, imports, .. }, file_name } =
            *self;
        let lists = base + PAGE + size_of::<Block>() as u64;
        let block = Block {
            functions: *functions,
            handover: Handover {
                queue_pairs: lists,
                queue_pair_count: queue_pairs.len() as u64,
                imports: lists + size_of_val(queue_pairs) as u64,
                import_count: imports.len() as u64,
            },
            fd,
            nap: [0, NAP_NS],
            naps_left: FORK_NAPS,
            file_name,
            path: text(path.as_bytes()),
            join: text(JOIN.to_bytes()),
            ..Plain::zeroed()
        };
        let mut page = code().to_vec();
        page.resize(PAGE as usize, 0);
        [&page, bytes_of(&[block]), bytes_of(queue_pairs), bytes_of(imports)].concat()
    }
}
