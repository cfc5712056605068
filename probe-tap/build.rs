//! Builds the preloadable library, which stable cargo cannot make a dependency of the binary.
//!
//! A preloaded library that lacks a dependency, a symbol or a symbol's version stops every program.
//! So it is not linked against this host's libraries, and each symbol that it imports is weak.

use std::error::Error;
use std::mem::offset_of;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use object::elf::{STB_WEAK, Sym64};
use object::read::elf::{ElfFile64, Sym};
use object::{Endianness, Object, ObjectSection};

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

/// What `std` asks the linker for, besides libc.
const SYSTEM_LIBRARIES: [&str; 6] = ["gcc_s", "util", "rt", "pthread", "m", "dl"];
/// One symbol that the tap uses, so that the linker notes the dependency.
const STAND_IN_LIBC: &str = r#"#![no_std]
    #[unsafe(no_mangle)] extern "C" fn sched_getcpu() {}
    #[panic_handler] fn panic(_: &core::panic::PanicInfo) -> ! { loop {} }"#;

fn rustc(name: &str, source: &Path, out: &Path, flags: &[&str]) -> Outcome {
    let mut command = Command::new(env::var("RUSTC")?);
    command.arg(source).args(["--crate-name", name, "--edition=2024", "--cap-lints=allow"]);
    command.args(["--target", &env::var("TARGET")?, "--out-dir"]).arg(out).args(flags);
    // It runs on the job's hot path, so it is optimised whatever the profile.
    command.args(["-Copt-level=3", "-Ccodegen-units=1", "-Cpanic=abort"]);
    command.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    command.status()?.success().then_some(()).ok_or(format!("{command:?} failed").into())
}

/// Fills a folder with libraries that the linker finds first, and that have next to nothing.
fn write_stand_ins(folder: &Path) -> Outcome {
    let _ = fs::remove_dir_all(folder);
    fs::create_dir_all(folder)?;
    for name in SYSTEM_LIBRARIES {
        fs::write(folder.join(format!("lib{name}.a")), "!<arch>\n")?;
    }
    fs::write(folder.join("c.rs"), STAND_IN_LIBC)?;
    let flags = ["--crate-type=cdylib", "-Clink-arg=-Wl,-soname,libc.so.6"];
    rustc("c", &folder.join("c.rs"), folder, &flags)
}

fn weaken_imports(library: &Path) -> Outcome {
    let mut bytes = fs::read(library)?;
    let file = ElfFile64::<Endianness>::parse(&*bytes)?;
    let table = file.section_by_name(".dynsym").and_then(|section| section.file_range());
    let start = table.ok_or("the tap has no symbols")?.0 as usize;
    let symbols = file.elf_dynamic_symbol_table().iter().enumerate().skip(1);
    let imports = symbols.filter(|(_, symbol)| symbol.is_undefined(file.endian()));
    for index in Vec::from_iter(imports.map(|(index, _)| index)) {
        let at = index * size_of::<Sym64<Endianness>>() + offset_of!(Sym64<Endianness>, st_info);
        bytes[start + at] = bytes[start + at] & 0xf | STB_WEAK.0 << 4;
    }
    Ok(fs::write(library, bytes)?)
}

fn main() -> Outcome {
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rustc-check-cfg=cfg(preload)");
    let abi_sources = PathBuf::from(env::var("DEP_COMMPROBE_ABI_SOURCES")?);
    println!("cargo::rerun-if-changed={}", abi_sources.display());
    let out = PathBuf::from(env::var("OUT_DIR")?);

    write_stand_ins(&out.join("system"))?;
    rustc("commprobe_abi", &abi_sources.join("lib.rs"), &out, &["--crate-type=rlib"])?;
    let flags = [
        "--crate-type=cdylib",
        "--cfg=preload",
        "-Clto",
        "-Cstrip=symbols",
        &format!("--extern=commprobe_abi={}/libcommprobe_abi.rlib", out.display()),
        &format!("-Lnative={}/system", out.display()),
        // Providers keep pointers into the library, so closing it must not unload it.
        "-Clink-arg=-Wl,-z,nodelete",
        // Loaded late, it would otherwise take libibverbs' functions for its own of the same names.
        "-Clink-arg=-Wl,-Bsymbolic-functions",
        // By this name the recorder knows that it may put uprobes here.
        "-Clink-arg=-Wl,-soname,libcommprobe-tap.so",
    ];
    rustc("commprobe_tap", "src/lib.rs".as_ref(), &out, &flags)?;
    weaken_imports(&out.join("libcommprobe_tap.so"))
}
