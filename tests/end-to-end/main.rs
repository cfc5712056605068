//! Runs the real binary as a user would. `native::` tests need this machine's speed, and `lab::`
//! tests the guest's devices. A test that cannot run is reported as ignored, with the reason.

#![allow(clippy::unwrap_used, reason = "a failure here is the test's failure")]

#[macro_use]
mod support;
mod lab;
mod native;
mod workloads;

use libtest_mimic::Arguments;

fn main() {
    workloads::run_if_asked();
    let mut arguments = Arguments::from_args();
    // The tests spin, and some of them time what they see.
    arguments.test_threads = Some(1);
    libtest_mimic::run(&arguments, native::all().into_iter().chain(lab::all()).collect()).exit();
}
