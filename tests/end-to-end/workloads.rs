//! Small jobs to trace. The test binary becomes one when `WORKLOAD` names it.

use std::ffi::CString;
use std::process::Command;

use crate::support::{Background, Scratch, pin};

const VARIABLE: &str = "WORKLOAD";

pub fn command(scratch: &Scratch, workload: &str) -> Command {
    let mut command = scratch.program(std::env::current_exe().unwrap(), "");
    command.env(VARIABLE, workload);
    command
}

/// A busy loop on one CPU, under this name.
pub fn spinner(scratch: &Scratch, name: &str, cpu: usize) -> Background {
    let spinner = Background::start(command(scratch, "spin").arg(name));
    pin(spinner.descendant(name), cpu);
    spinner
}

pub fn run_if_asked() {
    let Ok(workload) = std::env::var(VARIABLE) else { return };
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match workload.as_str() {
        "spin" | "yield" => {
            nix::sys::prctl::set_name(&CString::new(arguments[0].as_str()).unwrap()).unwrap();
            loop {
                if workload == "yield" { std::thread::yield_now() } else { std::hint::spin_loop() }
            }
        }
        other => panic!("no workload {other}"),
    }
}
