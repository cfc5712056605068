//! An in-memory libibverbs for tests. Both ends of a connection are in one process.
//!
//! It gives what Soft-RoCE cannot: a doorbell that is a store, sub-microsecond timing, and the true
//! arrival time of each completion. As with mlx5, its functions start with `endbr64`, are reached
//! only through the context's table, and leave a send completion's length stale.
//!
//! `mock_0` and `mock_1` each have a port of 100 Gb/s that sends in the order of the posts. That of
//! `fast_0` has 400 Gb/s, and takes turns among its queue pairs. `null_0` completes every post at once.
//!
//! | Variable | Effect |
//! |---|---|
//! | `MOCK_COPIED_BYTES` | Data up to this size is really copied. The default is 4096 |
//! | `MOCK_FLIGHT_DELAY_NS` | Lengthens the flight of every tenth transfer |
//! | `MOCK_HIDDEN` | This device never calls back into libibverbs, so the tap does not see it |
//! | `MOCK_PICOSECONDS_PER_BYTE` | Slows the ports down |
//! | `MOCK_TRUTH` | A file to write each transfer's true times to |

#![allow(clippy::missing_safety_doc, reason = "each function has the contract of libibverbs' own")]

mod control;
mod fabric;
mod null;
mod port;
mod truth;

/// Defines `$name` as `$body` behind the prologue that a CET build of a provider has.
macro_rules! provider_function {
    ($name:ident = $body:path) => {
        #[unsafe(naked)]
        pub unsafe extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            std::arch::naked_asm!("endbr64", "push rbp", "call {}", "pop rbp", "ret", sym $body);
            #[cfg(target_arch = "aarch64")]
            std::arch::naked_asm!("b {}", sym $body);
        }
    };
}

mod entries {
    provider_function!(post_send = crate::fabric::post_send);
    provider_function!(post_recv = crate::fabric::post_recv);
    provider_function!(poll_cq = crate::fabric::poll_cq);
    provider_function!(null_post_send = crate::null::post_send);
    provider_function!(null_post_recv = crate::null::post_recv);
    provider_function!(null_poll_cq = crate::null::poll_cq);
}
