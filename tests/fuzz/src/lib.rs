//! libFuzzer's entry points. `cargo xtask fuzz` builds them, and runs each target in its own folder.

#![allow(unsafe_code)]

mod capture;
mod command_line;
mod loose_trace;
mod targets;

use std::path::Path;
use std::sync::OnceLock;
use std::{env, fs, panic};

use anyhow::{Context, Result};

use self::targets::Target;

const INPUT: &str = "input";
static TARGET: OnceLock<&Target> = OnceLock::new();

fn start() -> Result<()> {
    let name = env::var("COMMPROBE_FUZZ_TARGET")?;
    let target = targets::ALL.iter().find(|it| it.name == name).context("no such target")?;
    for (number, seed) in (TARGET.get_or_init(|| target).seeds)()?.iter().enumerate() {
        (target.run)(seed).context("the target refuses its own seed")?;
        fs::write(format!("corpus/seed-{number}"), seed)?;
    }
    // One run finds many faults, since it keeps the first input of each and goes on.
    panic::set_hook(Box::new(|panic| {
        let place = panic.location().map(|at| format!("{}-{}", at.file(), at.line()));
        let kept = format!("findings/{}", place.unwrap_or_default().replace('/', "-"));
        if !Path::new(&kept).exists() {
            let _ = (fs::copy(INPUT, &kept), fs::write(kept + ".txt", panic.to_string()));
        }
    }));
    Ok(())
}

// SAFETY: only libFuzzer uses this name.
#[unsafe(no_mangle)]
extern "C" fn LLVMFuzzerInitialize() -> i32 {
    if let Err(error) = start() {
        eprintln!("{error:#}");
        std::process::exit(2);
    }
    0
}

// SAFETY: only libFuzzer uses this name.
#[unsafe(no_mangle)]
unsafe extern "C" fn LLVMFuzzerTestOneInput(data: *const u8, length: usize) -> i32 {
    // SAFETY: libFuzzer lends this many bytes for the call, and never passes null.
    let input = unsafe { std::slice::from_raw_parts(data, length) };
    if let (Some(target), Ok(())) = (TARGET.get(), fs::write(INPUT, input)) {
        let _ = panic::catch_unwind(|| (target.run)(input));
    }
    0
}
