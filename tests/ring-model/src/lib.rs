//! Runs the real handover code under loom, which tries each order that C11's memory model allows.
//! That model is weaker than aarch64's and x86_64's.

#![cfg(test)]

/// Makes a module of the models, in which the handover code gets these two orderings.
macro_rules! models {
    ($name:ident, $acquire:ident, $release:ident $(, $expectation:meta)?) => {
        #[path = "."]
        mod $name {
            mod atomic {
                pub use loom::sync::atomic::{AtomicU32, AtomicU64};

                #[allow(non_snake_case)]
                pub mod Ordering {
                    pub use std::sync::atomic::Ordering::{
                        $acquire as Acquire, $release as Release, Relaxed,
                    };
                }

                pub fn fence(order: std::sync::atomic::Ordering) {
                    if order != Ordering::Relaxed {
                        loom::sync::atomic::fence(order);
                    }
                }
            }

            #[allow(dead_code, clippy::duplicate_mod)]
            #[path = "../../../probe-abi/src/segment/handover.rs"]
            mod handover;

            #[allow(clippy::duplicate_mod)]
            #[path = "models.rs"]
            mod models;

            #[test]
            $(#[$expectation])?
            fn a_ring_hands_over_each_record_once_and_whole() {
                loom::model(models::a_ring_that_wraps);
            }

            #[test]
            $(#[$expectation])?
            fn a_reused_ring_keeps_its_owners_apart() {
                loom::model(models::a_ring_with_two_owners);
            }

            #[test]
            $(#[$expectation])?
            fn a_replaced_entry_is_never_read_torn() {
                loom::model(models::a_slot_that_is_replaced);
            }
        }
    };
}

models!(as_written, Acquire, Release);
// These show that the models can fail.
models!(without_acquire, Relaxed, Release, should_panic);
models!(without_release, Acquire, Relaxed, should_panic);
