//! Running `bench`, and what every run must show.

use std::process::{Child, Command, Stdio};

use serde_json::Value;

use super::{Scratch, driver, succeeded};

pub const COLLECTIVES: [&str; 9] = [
    "ping-pong",
    "all-to-all",
    "reduce-scatter",
    "all-gather",
    "broadcast",
    "all-reduce --algo hierarchical",
    "all-reduce --algo tree",
    "all-reduce",
    "all-reduce --algo direct",
];
/// Nothing, one element, fewer than some rank counts, and up to more than a FIFO holds.
pub const AWKWARD_SIZES: &str = "-b 0 -e 20K -f 7 -n 2 -w 0 --slot-size 256 --channels 2";
const SIZES: [u64; 6] = [0, 4, 48, 340, 2400, 16_804];

#[track_caller]
pub fn json(command: &mut Command) -> Value {
    serde_json::from_str(&succeeded(command.arg("--json").output().unwrap())).unwrap()
}

/// For a run of [`AWKWARD_SIZES`].
#[track_caller]
pub fn assert_exact(sweep: &Value, transport: &str, ranks: u32) {
    let ranks = if sweep["operation"] == "ping-pong" { ranks.min(2) } else { ranks };
    assert!(sweep["transport"] == transport && sweep["ranks"] == ranks, "{sweep}");
    let rows = sweep["rows"].as_array().unwrap();
    assert!(rows.iter().map(|row| &row["size"]).eq(&SIZES), "{sweep}");
    assert!(rows.iter().all(|row| row["wrong"] == 0 && row["iterations"] == 2), "{sweep}");
}

/// Runs the kernels on the CPU.
pub fn with_mock_cuda(scratch: &Scratch, words: &str) -> Command {
    let folders = std::env::join_paths(["cuda", "cuda/compiler"].map(driver::file)).unwrap();
    let mut command = scratch.command(&format!("bench {words} --device cuda"));
    command.env("LD_LIBRARY_PATH", folders);
    command
}

/// Starts one rank as torchrun would.
pub fn launch(command: &mut Command, rank: u32, ranks: u32) -> Child {
    command.env("RANK", rank.to_string()).env("WORLD_SIZE", ranks.to_string());
    command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}
