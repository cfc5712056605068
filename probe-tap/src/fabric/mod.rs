//! Gets between a job and libfabric.
//!
//! Its data calls are inline, and go through tables in its objects. So the tap stands in for
//! `fi_fabric`, and from there for each call that makes or changes an object.

#![allow(unsafe_code)]

mod hooks;
mod transfers;

use std::arch::naked_asm;
use std::cell::Cell;
use std::ffi::{CStr, c_char};

use commprobe_abi::queue_pair::field;
use commprobe_abi::verbs::Address;

use self::hooks::{Arguments, call, install};
use self::transfers::{POSTS, Post};
use crate::segment::{Segment, is_recording};
use crate::sys::{self, Library, read};
use crate::writer::setting_up;

const NOT_IMPLEMENTED: i64 = -38;
/// In every object: the table that all classes have, and its own class's.
const COMMON_TABLE: usize = 16;
const OWN_TABLE: usize = 24;
const PROVIDER_NAME_AT: usize = 16;

mod class {
    pub const FABRIC: u64 = 1;
    pub const DOMAIN: u64 = 2;
    pub const ENDPOINT: u64 = 3;
    pub const SCALABLE_ENDPOINT: u64 = 4;
    pub const TRANSMIT_CONTEXT: u64 = 7;
    pub const COMPLETION_QUEUE: u64 = 14;
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// It makes an object, and puts its address where this argument points.
    Opens(usize),
    /// A provider may set the tables of the objects among so many first arguments anew.
    Changes(usize),
    Posts(Post),
    Reads,
}

thread_local! {
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// One provider may be layered on another, or on verbs. Only the outermost call counts.
pub fn is_inside() -> bool {
    IS_INSIDE.get()
}

#[inline(always)]
fn inside<T>(work: impl FnOnce() -> T) -> T {
    IS_INSIDE.set(true);
    let result = work();
    IS_INSIDE.set(false);
    result
}

/// # Safety
/// As for libfabric's own.
#[cfg_attr(preload, unsafe(no_mangle))]
#[unsafe(naked)]
pub unsafe extern "C" fn fi_fabric(attributes: Address, fabric: Address, context: u64) -> i32 {
    // The caller's address becomes a fourth argument.
    #[cfg(target_arch = "x86_64")]
    naked_asm!("mov rcx, [rsp]", "jmp {}", sym open_fabric);
    #[cfg(target_arch = "aarch64")]
    naked_asm!("mov x3, x30", "b {}", sym open_fabric);
}

unsafe extern "C" fn open_fabric(
    attributes: Address,
    fabric: Address,
    context: u64,
    caller: Address,
) -> i32 {
    let name = c"fi_fabric";
    let is_other =
        |found: &Address| !sys::in_same_file(*found, open_fabric as *const () as Address);
    // A plugin or a Python module may have a libfabric that only it can see.
    let real = sys::keeping_errno(|| {
        sys::next_symbol(name)
            .or_else(|| sys::symbol_seen_from(caller, name).filter(is_other))
            .or_else(|| Library::if_loaded(c"libfabric.so.1")?.symbol(name))
    });
    let Some(real) = real else { return NOT_IMPLEMENTED as i32 };
    let arguments = [attributes, fabric, context, 0, 0, 0, 0, 0, 0];
    // SAFETY: the attributes are null or whole, and the provider's name is null or a C string.
    unsafe {
        let provider =
            (attributes != 0).then(|| read::<Address>(field(attributes, PROVIDER_NAME_AT)));
        let provider =
            provider.filter(|name| *name != 0).map(|name| CStr::from_ptr(name as *const c_char));
        // The verbs calls show both ends of that one's steps.
        match provider.is_some_and(|name| name.to_bytes().starts_with(b"verbs")) && !is_inside() {
            true => inside(|| call(real, &arguments)) as i32,
            false => Role::Opens(1).stand_in(real, &arguments) as i32,
        }
    }
}

impl Role {
    /// # Safety
    /// The arguments must be valid for `original`, which has this role.
    #[inline(never)]
    unsafe fn stand_in(self, original: Address, arguments: &Arguments) -> i64 {
        // SAFETY: the caller vouches for the arguments, and a call that succeeds leaves its objects whole.
        unsafe {
            match self {
                Self::Posts(_) | Self::Reads if !is_wanted() => call(original, arguments),
                _ if is_inside() => call(original, arguments),
                Self::Posts(post) => transfers::post(post, original, arguments),
                Self::Reads => transfers::read_completions(original, arguments),
                Self::Opens(_) | Self::Changes(_) => {
                    let result = inside(|| call(original, arguments));
                    if result as i32 == 0 {
                        setting_up(|| self.follow(arguments));
                    }
                    result
                }
            }
        }
    }

    unsafe fn follow(self, arguments: &Arguments) -> Option<()> {
        Segment::get_or_create()?;
        // SAFETY: the role says which arguments are objects.
        unsafe {
            match self {
                Self::Opens(index) => {
                    let object: Address = read(*arguments.get(index)?);
                    if read::<u64>(object) == class::COMPLETION_QUEUE {
                        transfers::add_queue(object, arguments[1]);
                    }
                    hook_tables(object)
                }
                Self::Changes(count) => {
                    arguments.iter().take(count).try_for_each(|it| hook_tables(*it))
                }
                _ => None,
            }
        }
    }
}

/// Under NCCL the plugin has the same steps, with both their ends.
#[inline(always)]
fn is_wanted() -> bool {
    is_recording() && Segment::get().is_none_or(|segment| !segment.has_plugin())
}

/// The numbers are places in the tables, which `rdma/fabric.h` and its kin declare.
unsafe fn hook_tables(object: Address) -> Option<()> {
    use Role::*;
    // SAFETY: a live object begins with its class, which says what tables it has.
    let hook = |offset, entries: &[_]| _ = unsafe { install(object, offset, entries) };
    // SAFETY: as above.
    match (object != 0).then(|| unsafe { read(object) })? {
        class::FABRIC => hook(OWN_TABLE, &[(1, Opens(2)), (6, Opens(2))]),
        class::DOMAIN => hook(OWN_TABLE, &[2, 3, 4, 11].map(|entry| (entry, Opens(2)))),
        class::SCALABLE_ENDPOINT => hook(OWN_TABLE, &[(4, Opens(3))]),
        class::COMPLETION_QUEUE => hook(OWN_TABLE, &[1, 2, 4, 5].map(|entry| (entry, Reads))),
        class::ENDPOINT | class::TRANSMIT_CONTEXT => {
            hook(COMMON_TABLE, &[(2, Changes(2)), (3, Changes(1))]);
            for (offset, posts) in POSTS {
                hook(
                    offset,
                    &Vec::from_iter(posts.iter().map(|(entry, post)| (*entry, Posts(*post)))),
                );
            }
        }
        _ => {}
    }
    Some(())
}
