//! Builds the preloadable library, which stable cargo cannot make a dependency of the binary.

use std::env;
use std::error::Error;
use std::process::Command;

fn rustc(name: &str, source: &str) -> Result<Command, Box<dyn Error>> {
    let mut command = Command::new(env::var("RUSTC")?);
    command.args([source, "--crate-name", name, "--edition=2024", "--cap-lints=allow"]);
    command.args(["--target", &env::var("TARGET")?, "--out-dir", &env::var("OUT_DIR")?]);
    // It runs on the job's hot path, so it is optimised whatever the profile.
    command.args(["-Copt-level=3", "-Ccodegen-units=1", "-Cpanic=abort"]);
    command.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    Ok(command)
}

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rustc-check-cfg=cfg(preload)");
    let abi_sources = env::var("DEP_COMMPROBE_ABI_SOURCES")?;
    println!("cargo::rerun-if-changed={abi_sources}");

    let mut abi = rustc("commprobe_abi", &format!("{abi_sources}/lib.rs"))?;
    abi.arg("--crate-type=rlib");
    let mut tap = rustc("commprobe_tap", "src/lib.rs")?;
    tap.args(["--crate-type=cdylib", "--cfg=preload", "-Clto", "-Cstrip=symbols"]);
    tap.arg(format!("--extern=commprobe_abi={}/libcommprobe_abi.rlib", env::var("OUT_DIR")?));
    // Providers keep pointers into the library, so closing it must not unload it.
    tap.arg("-Clink-arg=-Wl,-z,nodelete");
    // By this name the recorder knows that it may put uprobes here.
    tap.arg("-Clink-arg=-Wl,-soname,libcommprobe-tap.so");
    // A preloaded library whose dependency is missing stops every program, so it needs only libc.
    tap.args(["-lstatic:-bundle,+whole-archive=gcc_eh", "-lstatic:-bundle=gcc"]);
    for mut command in [abi, tap] {
        if !command.status()?.success() {
            return Err(format!("{command:?} failed").into());
        }
    }
    Ok(())
}
