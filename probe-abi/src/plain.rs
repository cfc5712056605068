//! Structs that can be copied out of raw bytes.
//!
//! The tap is compiled without cargo, so this crate cannot depend on `bytemuck`.

#![allow(unsafe_code)]

/// A C struct of integers.
///
/// # Safety
/// Every bit pattern must be a valid value.
pub unsafe trait Plain: Copy + 'static {
    #[inline(always)]
    fn zeroed() -> Self {
        // SAFETY: any bit pattern is valid.
        unsafe { core::mem::zeroed() }
    }

    /// Copies a value from the start of `bytes`, if there are enough.
    #[inline]
    fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let bytes = bytes.get(..size_of::<Self>())?;
        // SAFETY: the slice is long enough, and any bit pattern is valid.
        Some(unsafe { bytes.as_ptr().cast::<Self>().read_unaligned() })
    }
}

// SAFETY: integers have no invalid values.
unsafe impl Plain for u8 {}
// SAFETY: as above.
unsafe impl Plain for u16 {}
// SAFETY: as above.
unsafe impl Plain for u32 {}
// SAFETY: as above.
unsafe impl Plain for i32 {}
// SAFETY: as above.
unsafe impl Plain for u64 {}
// SAFETY: an array adds no invalid values to its elements'.
unsafe impl<T: Plain, const N: usize> Plain for [T; N] {}

/// A job's address space, seen from eBPF, from inside the job or through `/proc`.
pub trait Memory {
    fn read<T: Plain>(&self, address: u64) -> Option<T>;
}

/// Declares C structs, and checks that their fields are `Plain` and their sizes as stated.
macro_rules! plain {
    ($(
        $(#[$meta:meta])*
        struct $name:ident $([$size:expr])? { $($(#[$doc:meta])* $field:ident: $type:ty),* $(,)? }
    )*) => {$(
        $(#[$meta])*
        #[repr(C)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct $name { $($(#[$doc])* pub $field: $type),* }

        #[allow(unsafe_code)]
        // SAFETY: the bounds make every field `Plain`.
        unsafe impl $crate::Plain for $name where $($type: $crate::Plain),* {}

        $(const _: () = assert!(size_of::<$name>() == $size);)?
    )*};
}
