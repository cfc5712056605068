//! Stands in for the entries of libfabric's tables. Each original gets a function of its own.

#![allow(unsafe_code)]

use std::mem::transmute;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use commprobe_abi::queue_pair::field;
use commprobe_abi::verbs::Address;

use super::Role;
use crate::segment::Segment;
use crate::sys::{Prober, read};

/// No entry takes more than these integers. Those that it lacks hold whatever the stack did.
pub type Arguments = [u64; 9];
type Function = unsafe extern "C" fn(u64, u64, u64, u64, u64, u64, u64, u64, u64) -> i64;

const ROW: usize = 16;
static ORIGINALS: [[OnceLock<(Address, Role)>; ROW]; 8] =
    [const { [const { OnceLock::new() }; _] }; _];

#[allow(clippy::too_many_arguments)]
unsafe extern "C" fn hook<const R: usize, const C: usize>(
    a: u64,
    b: u64,
    c: u64,
    d: u64,
    e: u64,
    f: u64,
    g: u64,
    h: u64,
    i: u64,
) -> i64 {
    match ORIGINALS.get(R).and_then(|row| row.get(C)?.get()) {
        // SAFETY: the job has called this in that function's place.
        Some((original, role)) => unsafe { role.stand_in(*original, &[a, b, c, d, e, f, g, h, i]) },
        None => super::NOT_IMPLEMENTED,
    }
}

fn all_hooks() -> impl Iterator<Item = Address> {
    fn row<const R: usize>() -> [Function; ROW] {
        macro_rules! each { ($($column:literal)*) => { [$(hook::<R, $column>),*] } }
        each!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
    }
    let rows = [row::<0>, row::<1>, row::<2>, row::<3>, row::<4>, row::<5>, row::<6>, row::<7>];
    rows.into_iter().flat_map(|row| row()).map(|function| function as usize as Address)
}

/// # Safety
/// The arguments must be valid for the function.
#[inline(always)]
pub unsafe fn call(original: Address, &[a, b, c, d, e, f, g, h, i]: &Arguments) -> i64 {
    // SAFETY: it ignores the arguments that it does not have.
    unsafe { transmute::<Address, Function>(original)(a, b, c, d, e, f, g, h, i) }
}

/// Hooks these entries of the table that `object` points to at `offset`.
/// The table is changed in place, since a provider may free it, or change it too.
///
/// # Safety
/// The object must be live, and have such a table there, or null.
pub unsafe fn install(object: Address, offset: usize, entries: &[(usize, Role)]) -> Option<()> {
    // SAFETY: the caller vouches for the object, and every table begins with its size.
    let (table, size) = unsafe {
        let table = Some(read::<Address>(field(object, offset))).filter(|table| *table != 0)?;
        (table, read::<u64>(table) as usize)
    };
    let mut is_writable = None;
    for &(index, role) in entries.iter().filter(|(index, _)| 8 * index < size) {
        // SAFETY: the entry is a live, aligned pointer, which other threads may be calling through.
        let entry = unsafe { AtomicU64::from_ptr(field(table, 8 * index) as *mut u64) };
        let original = entry.load(Acquire);
        if original == 0 || all_hooks().any(|hook| hook == original) {
            continue;
        }
        let is_writable =
            *is_writable.get_or_insert_with(|| Prober::new().is_some_and(|it| it.can_write(table)));
        let mut slots = ORIGINALS.iter().flatten().zip(all_hooks()).filter(|_| is_writable);
        match slots.find(|(slot, _)| *slot.get_or_init(|| (original, role)) == (original, role)) {
            Some((_, hook)) => entry.store(hook, Release),
            None => Segment::get()?.header.has_unseen_calls.store(1, Relaxed),
        }
    }
    Some(())
}
