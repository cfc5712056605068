//! Takes the tap out of `LD_PRELOAD` for a program that could not open it, as after `chroot` or as
//! another user. glibc's loader would complain on that program's standard error, and its children's.
//!
//! These run between `vfork` and `exec`, so they neither allocate nor lock.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};
use std::mem::transmute;
use std::ptr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use commprobe_abi::{PLATFORM_TOKEN, TAP_PREFIX};

use crate::sys;

type Text = *const c_char;
type List = *const Text;
type Exec = unsafe extern "C" fn(Text, List, List) -> c_int;

const PRELOAD: &[u8] = b"LD_PRELOAD=";
const MAX_VARIABLES: usize = 2048;
const MAX_TEXT: usize = 4096;

unsafe extern "C" {
    static environ: List;
    fn access(path: *const u8, mode: c_int) -> c_int;
    fn execvpe(file: Text, arguments: List, environment: List) -> c_int;
}

/// Those of a later library or of glibc, or zero.
static NEXT_EXECVE: AtomicU64 = AtomicU64::new(0);
static NEXT_EXECV: AtomicU64 = AtomicU64::new(0);
static NEXT_EXECVP: AtomicU64 = AtomicU64::new(0);

#[used]
#[cfg_attr(preload, unsafe(link_section = ".init_array"))]
static AT_LOAD: extern "C" fn() = {
    extern "C" fn look_up() {
        let all = [(&NEXT_EXECVE, c"execve"), (&NEXT_EXECV, c"execv"), (&NEXT_EXECVP, c"execvp")];
        all.iter()
            .for_each(|(next, name)| next.store(sys::next_symbol(name).unwrap_or(0), Relaxed));
    }
    look_up
};

/// Writes the parts as a C string.
fn joined<'a>(
    buffer: &mut [u8],
    parts: impl Iterator<Item = &'a [u8]> + Clone,
) -> Option<*const u8> {
    let length = parts.clone().map(<[u8]>::len).sum::<usize>();
    let text = buffer.get_mut(..=length)?;
    text.iter_mut().zip(parts.flatten().chain(&[0])).for_each(|(to, from)| *to = *from);
    Some(text.as_ptr())
}

fn is_unreachable_tap(path: &[u8]) -> bool {
    const R_OK: c_int = 4;
    let parts = path.split_inclusive(|byte| *byte == b'/');
    let is_tap = parts.clone().next_back().is_some_and(|it| it.starts_with(TAP_PREFIX.as_bytes()));
    let parts = parts.filter(|part| !part.starts_with(PLATFORM_TOKEN.as_bytes()));
    // SAFETY: the path is a C string.
    let is_missing = |path| unsafe { access(path, R_OK) } != 0;
    is_tap && joined(&mut [0; 1024], parts).is_some_and(is_missing)
}

fn libraries(list: &[u8]) -> impl Iterator<Item = &[u8]> + Clone {
    list.split(|byte| matches!(byte, b':' | b' '))
}

unsafe fn entries(list: List) -> impl Iterator<Item = Text> {
    // SAFETY: the list is null, or ends with a null.
    let entry = move |at| (!list.is_null()).then(|| unsafe { *list.add(at) });
    (0..).map_while(move |at| entry(at).filter(|it| !it.is_null()))
}

/// The entry of `LD_PRELOAD` and its value, if it names a tap that cannot be opened.
unsafe fn offending<'a>(environment: List) -> Option<(Text, &'a [u8])> {
    // SAFETY: each entry is a C string.
    let all =
        unsafe { entries(environment).map(|entry| (entry, CStr::from_ptr(entry).to_bytes())) };
    let mut found = all.filter_map(|(entry, text)| Some((entry, text.strip_prefix(PRELOAD)?)));
    sys::keeping_errno(|| found.find(|(_, value)| libraries(value).any(is_unreachable_tap)))
}

/// Apart, so that the usual case needs little of the stack.
#[inline(never)]
unsafe fn without_tap(
    environment: List,
    (offender, value): (Text, &[u8]),
    run: &dyn Fn(List) -> c_int,
) -> c_int {
    let (mut list, mut buffer) = ([ptr::null(); MAX_VARIABLES + 1], [0; MAX_TEXT]);
    let kept = libraries(value).filter(|path| !path.is_empty() && !is_unreachable_tap(path));
    let separated = kept.clone().flat_map(|path| [b":", path]).skip(1);
    let shorter = joined(&mut buffer, [PRELOAD].into_iter().chain(separated));
    // SAFETY: the caller vouches for the list.
    let all = || unsafe { entries(environment) };
    let Some(shorter) = shorter.filter(|_| all().count() <= MAX_VARIABLES) else {
        return run(environment);
    };
    let replacement = (kept.count() > 0).then_some(shorter.cast());
    let new = all().filter_map(|entry| if entry == offender { replacement } else { Some(entry) });
    list.iter_mut().zip(new).for_each(|(to, from)| *to = from);
    run(list.as_ptr())
}

fn next(place: &AtomicU64) -> Option<Exec> {
    // SAFETY: it is one of these functions, of which two ignore the third argument.
    Some(place.load(Relaxed)).filter(|it| *it != 0).map(|it| unsafe { transmute::<u64, Exec>(it) })
}

/// # Safety
/// As for the function that it stands in for.
#[cfg_attr(preload, unsafe(no_mangle))]
pub unsafe extern "C" fn execve(path: Text, arguments: List, environment: List) -> c_int {
    // SAFETY: these are the caller's arguments, or a list like its own.
    unsafe {
        let run = |environment: List| match next(&NEXT_EXECVE) {
            Some(next) => next(path, arguments, environment),
            None => sys::execute(path as usize, arguments as usize, environment as usize),
        };
        offending(environment)
            .map_or_else(|| run(environment), |it| without_tap(environment, it, &run))
    }
}

/// # Safety
/// As for the function that it stands in for.
#[cfg_attr(preload, unsafe(no_mangle))]
pub unsafe extern "C" fn execv(path: Text, arguments: List) -> c_int {
    // SAFETY: these are the caller's arguments, and the environment that it means.
    unsafe {
        let next = next(&NEXT_EXECV).filter(|_| offending(environ).is_none());
        next.unwrap_or(execve)(path, arguments, environ)
    }
}

/// # Safety
/// As for the function that it stands in for.
#[cfg_attr(preload, unsafe(no_mangle))]
pub unsafe extern "C" fn execvp(file: Text, arguments: List) -> c_int {
    // SAFETY: these are the caller's arguments, and the environment that it means.
    unsafe {
        match offending(environ) {
            Some(it) => without_tap(environ, it, &|list| execvpe(file, arguments, list)),
            None => next(&NEXT_EXECVP).unwrap_or(execvpe)(file, arguments, environ),
        }
    }
}
