//! Asking the dynamic linker about libraries and symbols.

use std::ffi::{CStr, c_char, c_int};

unsafe extern "C" {
    fn dladdr(address: u64, found: &mut [usize; 4]) -> c_int;
    fn dlclose(library: usize) -> c_int;
    fn dlopen(name: *const c_char, flags: c_int) -> usize;
    fn dlsym(library: usize, name: *const c_char) -> u64;
}

const RTLD_NOW: c_int = 2;
const LAZY_AND_NOLOAD: c_int = 5;

/// The name and the base of the loaded file that holds `address`.
fn file_at(address: u64) -> Option<(*const c_char, usize)> {
    let mut found = [0; 4];
    // SAFETY: the array has the layout of a `Dl_info`, and the address is only compared.
    (unsafe { dladdr(address, &mut found) } != 0).then_some((found[0] as *const c_char, found[1]))
}

pub fn is_loaded(address: u64) -> bool {
    file_at(address).is_some()
}

pub fn in_same_file(one: u64, other: u64) -> bool {
    file_at(one).is_some_and(|file| Some(file) == file_at(other))
}

/// Looks a symbol up in the library that holds `address` and in those that it depends on. Unlike
/// `RTLD_NEXT`, this reaches a library that was opened with `RTLD_LOCAL`.
pub fn symbol_seen_from(address: u64, name: &CStr) -> Option<u64> {
    // SAFETY: the names are C strings, and the library stays loaded, since the job holds it too.
    unsafe {
        let library =
            Some(dlopen(file_at(address)?.0, LAZY_AND_NOLOAD)).filter(|found| *found != 0)?;
        let symbol = dlsym(library, name.as_ptr());
        dlclose(library);
        Some(symbol).filter(|symbol| *symbol != 0)
    }
}

/// Before glibc 2.34 a program may lack `dlsym`, though not one that loads libibverbs or NCCL.
pub fn next_symbol(name: &CStr) -> Option<u64> {
    const RTLD_NEXT: usize = usize::MAX;
    super::is_bound(dlsym as _).then_some(())?;
    Library(RTLD_NEXT).symbol(name)
}

/// A library that is never closed.
#[derive(PartialEq)]
pub struct Library(usize);

impl Library {
    /// All that the program has loaded globally.
    pub const PROGRAM: Self = Self(0);

    pub fn if_loaded(name: &CStr) -> Option<Self> {
        // SAFETY: the name is a C string, and nothing is loaded.
        Some(Self(unsafe { dlopen(name.as_ptr(), LAZY_AND_NOLOAD) })).filter(|it| it.0 != 0)
    }

    pub fn open(name: &CStr) -> Option<Self> {
        // SAFETY: the job would have loaded this library itself.
        Some(Self(unsafe { dlopen(name.as_ptr(), RTLD_NOW) })).filter(|library| library.0 != 0)
    }

    pub fn symbol(&self, name: &CStr) -> Option<u64> {
        // SAFETY: the handle is live, and the name is a C string.
        Some(unsafe { dlsym(self.0, name.as_ptr()) }).filter(|symbol| *symbol != 0)
    }
}
