//! Stands in for a provider's function, and knows the original without a look-up.
//!
//! A process may have several providers, or several variants of one function. Each original gets a
//! slot, and each slot has its own copy of the wrapper.

#![allow(unsafe_code)]

use std::mem::transmute;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use commprobe_abi::verbs::Address;

use crate::segment::{Segment, is_recording};
use crate::sys;

const SLOTS: usize = 8;

/// Every wrapped function takes up to five integers, and returns one or nothing.
pub type Function = unsafe extern "C" fn(u64, u64, u64, u64, u64) -> u64;

pub type Originals = [AtomicU64; SLOTS];

pub trait Wrapper {
    fn originals() -> &'static Originals;

    /// Calls `original` and records the call.
    ///
    /// # Safety
    /// The arguments must be valid for `original`.
    unsafe extern "C" fn recorded(
        a: u64,
        b: u64,
        c: u64,
        d: u64,
        e: u64,
        original: Function,
    ) -> u64;
}

/// Gives a [`Wrapper`] its own slots.
macro_rules! originals {
    () => {
        #[inline(always)]
        fn originals() -> &'static $crate::verbs::wrappers::Originals {
            static ORIGINALS: $crate::verbs::wrappers::Originals =
                [const { std::sync::atomic::AtomicU64::new(0) }; _];
            &ORIGINALS
        }
    };
}
pub(super) use originals;

unsafe extern "C" fn wrapper<W: Wrapper, const SLOT: usize>(
    a: u64,
    b: u64,
    c: u64,
    d: u64,
    e: u64,
) -> u64 {
    let original = W::originals().get(SLOT).map_or(0, |slot| slot.load(Relaxed));
    // SAFETY: `wrap` filled the slot before it installed this function in the original's place.
    unsafe {
        let original = transmute::<Address, Function>(original);
        if is_recording() { W::recorded(a, b, c, d, e, original) } else { original(a, b, c, d, e) }
    }
}

fn wrappers<W: Wrapper>() -> [Address; SLOTS] {
    let all: [Function; SLOTS] = [
        wrapper::<W, 0>,
        wrapper::<W, 1>,
        wrapper::<W, 2>,
        wrapper::<W, 3>,
        wrapper::<W, 4>,
        wrapper::<W, 5>,
        wrapper::<W, 6>,
        wrapper::<W, 7>,
    ];
    all.map(|function| function as usize as Address)
}

/// The provider's function that `entry` is, or stands in for.
pub fn original<W: Wrapper>(entry: Address) -> Address {
    let mut pairs = wrappers::<W>().into_iter().zip(W::originals());
    pairs.find(|(wrapper, _)| *wrapper == entry).map_or(entry, |(_, slot)| slot.load(Acquire))
}

/// Puts a wrapper in the table entry at `address`. With no slot left, the recorder is told.
///
/// # Safety
/// The entry must be null, or hold a function of the kind that `W` records.
pub unsafe fn wrap<W: Wrapper>(address: Address) {
    // SAFETY: the entry is a live, aligned pointer, which other threads may be calling through.
    let entry = unsafe { AtomicU64::from_ptr(address as *mut u64) };
    let original = entry.load(Acquire);
    if original == 0 || wrappers::<W>().contains(&original) {
        return;
    }
    let is_its_slot = |slot: &AtomicU64| {
        slot.compare_exchange(0, original, AcqRel, Acquire)
            .err()
            .is_none_or(|held| held == original)
    };
    // A provider that is unloaded and loaded again has its functions elsewhere.
    let takes_over = |slot: &AtomicU64| {
        let held = slot.load(Acquire);
        !sys::is_loaded(held) && slot.compare_exchange(held, original, AcqRel, Acquire).is_ok()
    };
    let find = |is_it: &dyn Fn(&AtomicU64) -> bool| {
        wrappers::<W>().into_iter().zip(W::originals()).find(|(_, slot)| is_it(slot))
    };
    match find(&is_its_slot).or_else(|| find(&takes_over)) {
        Some((wrapper, _)) => entry.store(wrapper, Release),
        None => Segment::get().iter().for_each(|it| it.header.has_unseen_calls.store(1, Relaxed)),
    }
}
