//! The test programs that have workspaces of their own.

use std::process::Command;

use crate::shell::{cargo, root, target};

pub const WITNESS: &str = "tests/verbs-witness";
pub const RING_MODEL: &str = "tests/ring-model";

/// Cargo, in one of them.
pub fn apart(folder: &str, verb: &str) -> Command {
    let mut command = cargo();
    command.current_dir(root().join(folder)).args([verb, "--quiet"]);
    command.env("CARGO_TARGET_DIR", target().join("apart"));
    // The bindgen that rdma-sys uses panics with a newer libclang.
    command.env("LIBCLANG_PATH", "/usr/lib/llvm-14/lib");
    command
}
