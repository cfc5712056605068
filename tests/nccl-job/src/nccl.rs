//! The library that has both NCCL and the stand-in runtime.

use std::path::Path;

use libloading::Library;

pub const FLOAT: i32 = 7;
pub const SUM: i32 = 0;

/// A communicator, a stream or a graph.
pub type Handle = usize;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct UniqueId(pub [u8; 128]);

pub struct Nccl(pub &'static Library);

impl Nccl {
    pub fn load(path: &Path) -> Self {
        // Its threads outlive the ranks, so it is never closed.
        Self(Box::leak(Box::new(unsafe { Library::new(path) }.unwrap())))
    }
}

/// Calls a function that returns 0 for success. Its type follows from the arguments.
macro_rules! call {
    (@any $argument:expr) => { _ };
    ($nccl:ident.$name:ident($($argument:expr),*)) => {{
        let name = concat!(stringify!($name), "\0");
        let function = unsafe { $nccl.0.get::<extern "C" fn($(call!(@any $argument)),*) -> i32>(name) };
        assert_eq!(function.unwrap()($($argument),*), 0, "{} failed", stringify!($name));
    }};
}
pub(crate) use call;
