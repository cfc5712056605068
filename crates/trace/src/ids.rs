//! The numbers by which a trace names things, as types, so that one cannot pass for another.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident),*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub u32);

        impl fmt::Display for $name {
            fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
                self.0.fmt(out)
            }
        }
    )*};
}

ids! {
    /// A process, as the recorder's pid namespace numbers it.
    Pid,
    /// A thread, likewise.
    Tid,
    /// Indexes the trace's [`Connection`](super::Connection) notes.
    ConnectionId
}

impl Pid {
    /// In a gap, it stands for every process.
    pub const ANY: Self = Self(0);

    pub fn main_thread(self) -> Tid {
        Tid(self.0)
    }
}

impl Tid {
    /// The idle task. An event of no thread has it too.
    pub const IDLE: Self = Self(0);

    /// The process that has this for its main thread, if any does.
    pub fn as_process(self) -> Pid {
        Pid(self.0)
    }
}

impl ConnectionId {
    #[inline(always)]
    pub fn index(self) -> usize {
        self.0 as usize
    }

    /// Those of a trace that has declared this many.
    pub fn first(count: usize) -> impl Iterator<Item = Self> + Clone {
        (0..count as u32).map(Self)
    }
}
