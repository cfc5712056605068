//! Programs in root file systems of other C libraries, and programs that cannot see the tap.

use std::os::unix::fs::PermissionsExt;

use crate::native::command_line::outcome;
use crate::support::driver::file;
use crate::support::{Scratch, commprobe};

trials! {
    the_tap_records_on_glibc_2_17 [root, old_glibc],
    a_musl_program_runs_as_before [root, musl],
    a_32_bit_program_runs_as_before [root, programs_of_32_bits],
    a_program_that_cannot_open_the_tap_runs_as_before [root, old_glibc],
}

/// Runs `words` as `inside` says, untraced, launched and after `env`, with the same outcome.
#[track_caller]
fn runs_as_before(scratch: &Scratch, inside: &str, words: &str) -> (i32, String, String) {
    let run = |before: &str, variables: &[(String, String)]| {
        let mut command = scratch.program("env", &format!("{before} unshare --mount sh -c"));
        command.arg(format!("exec 2>&1; {inside} {words}")).envs(variables.iter().cloned());
        outcome(&mut command)
    };
    let bare = run("", &[]);
    assert_eq!(run("", &scratch.tap_environment()), bare);
    let traced = run(&format!("{} trace collective -o job.trace --force --", commprobe()), &[]);
    assert_eq!((traced.0, &traced.1), (bare.0, &bare.1));
    bare
}

/// The root sees the scratch folder, and with it the tap, as a container sees a home folder.
fn in_root(scratch: &Scratch, name: &str) -> String {
    let (root, shared) =
        (file(name).display().to_string(), scratch.path("").join("..").canonicalize().unwrap());
    let shared = shared.display();
    format!(
        "mkdir -p {root}{shared} && mount --rbind {shared} {root}{shared} && exec chroot {root}"
    )
}

fn the_tap_records_on_glibc_2_17() {
    let scratch = Scratch::new();
    let inside = in_root(&scratch, "root-glibc-2.17");
    assert!(
        runs_as_before(&scratch, &inside, "/usr/bin/getconf GNU_LIBC_VERSION").1.contains("2.17")
    );
    // It has neither libdl nor libpthread.
    assert_eq!(
        runs_as_before(&scratch, &format!("export LD_BIND_NOW=1; {inside}"), "/observer").0,
        2
    );
    assert_eq!(runs_as_before(&scratch, &inside, "/job").1, "done\n");
    scratch.report().assert_whole();
    assert_eq!(scratch.report().counts(), [("sender-ack", 1000, 8000)]);
}

fn a_musl_program_runs_as_before() {
    let scratch = Scratch::new();
    assert_eq!(runs_as_before(&scratch, &in_root(&scratch, "root-musl"), "/job").1, "done\n");
}

fn a_32_bit_program_runs_as_before() {
    let scratch = Scratch::new();
    let printed = runs_as_before(&scratch, &in_root(&scratch, "root-32-bit"), "/lib32/libc.so.6").1;
    assert!(printed.starts_with("GNU C Library"), "{printed}");
}

fn a_program_that_cannot_open_the_tap_runs_as_before() {
    let scratch = Scratch::new();
    let elsewhere = format!("exec chroot {}", file("root-glibc-2.17").display());
    assert_eq!(runs_as_before(&scratch, &elsewhere, "/job").1, "done\n");
    std::fs::set_permissions(scratch.path(""), std::fs::Permissions::from_mode(0o700)).unwrap();
    let as_another = "LD_PRELOAD=libm.so.6:$LD_PRELOAD exec setpriv --reuid nobody";
    let printed = runs_as_before(&scratch, as_another, "printenv LD_PRELOAD | tr -d :").1;
    assert_eq!(printed, "libm.so.6\n");
}
