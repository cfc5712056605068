//! Where each proxy should run, and moving it there and back. `docs/reference/pin-and-diff.md` gives the rules.
//!
//! `survey` watches the job and the host, `plan` is pure, and only `change` alters a mask.

pub mod change;
mod load;
pub mod plan;
pub mod record;
pub mod store;
pub mod survey;
mod task;
pub mod view;
