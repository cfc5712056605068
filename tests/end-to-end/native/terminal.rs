//! The text as a terminal gets it, and the shell's completions and manual.

use std::fs::File;
use std::io::Read;
use std::process::Command;

use nix::pty::{Winsize, openpty};

use crate::support::{Scratch, succeeded};

trials! {
    a_narrow_window_loses_no_figure,
    styles_need_a_terminal_and_obey_no_color,
    a_thousand_hops_stay_short,
    completions_and_pages_cover_the_public_commands,
}

const FAR_RANK: &str =
    concat!("report ", env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/v2-far-rank.trace");

fn on_terminal(mut command: Command, columns: u16) -> String {
    let pty = openpty(&Winsize { ws_row: 24, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 }, None)
        .unwrap();
    let mut child = command.env("TERM", "xterm").stdout(pty.slave).spawn().unwrap();
    drop(command);
    let mut shown = Vec::new();
    // A terminal's end of file is an error.
    let _ = File::from(pty.master).read_to_end(&mut shown);
    assert!(child.wait().unwrap().success());
    String::from_utf8(shown).unwrap()
}

fn without_styles(scratch: &Scratch) -> Command {
    let mut command = scratch.command(FAR_RANK);
    command.env("NO_COLOR", "1");
    command
}

fn a_narrow_window_loses_no_figure() {
    let scratch = Scratch::new();
    let (piped, narrow) = (
        succeeded(scratch.command(FAR_RANK).output().unwrap()),
        on_terminal(without_styles(&scratch), 80),
    );
    assert!(piped.lines().any(|line| line.chars().count() > 80));
    // A command stays whole, so that it can be copied.
    let too_long: Vec<_> =
        narrow.lines().filter(|line| line.chars().count() > 80 && !line.contains('`')).collect();
    assert!(too_long.is_empty(), "{too_long:#?}");
    let words: Vec<_> = narrow.split_whitespace().collect();
    assert!(piped.split_whitespace().all(|word| words.contains(&word)), "{narrow}");
}

fn styles_need_a_terminal_and_obey_no_color() {
    let scratch = Scratch::new();
    let mut styled = scratch.command(FAR_RANK);
    assert!(!succeeded(styled.env_remove("NO_COLOR").output().unwrap()).contains('\x1b'));
    assert!(on_terminal(styled, 120).contains("\x1b[1m"));
    assert!(!on_terminal(without_styles(&scratch), 120).contains('\x1b'));
}

fn a_thousand_hops_stay_short() {
    let scratch = Scratch::new();
    let words =
        "bench all-to-all --ranks 7 --channels 24 --transport shm -b 168K -n 3 -o job.trace";
    let (report, _) = scratch.record(&mut scratch.command(words));
    let text = scratch.text();
    assert!(
        report.hops.len() == 1008
            && text.contains("16 of 1,008 hops")
            && text.contains("The others' is"),
        "{text}"
    );
    assert!(text.lines().count() < 220, "{text}");
}

fn completions_and_pages_cover_the_public_commands() {
    let scratch = Scratch::new();
    let script = succeeded(scratch.command("completions bash").output().unwrap());
    let offer = |words: &str| {
        let ask = format!(
            "COMP_WORDS=({words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); _commprobe commprobe \"${{COMP_WORDS[-1]}}\" \"${{COMP_WORDS[-2]}}\"; echo \"${{COMPREPLY[*]}}\""
        );
        std::fs::write(scratch.path("ask"), format!("{script}\n{ask}")).unwrap();
        succeeded(scratch.program("bash", "ask").output().unwrap())
    };
    assert_eq!(offer("commprobe doc"), "doctor\n");
    assert_eq!(offer("commprobe trace collective --bud"), "--budget\n");
    assert_eq!(offer("commprobe int"), "\n");
    assert!(
        succeeded(scratch.command("completions zsh").output().unwrap())
            .starts_with("#compdef commprobe")
    );

    let page = succeeded(scratch.command("man trace collective").output().unwrap());
    assert!(
        page.contains(".TH commprobe-trace-collective 1") && page.contains(r"\-\-budget"),
        "{page}"
    );
    succeeded(scratch.command("man --dir pages").output().unwrap());
    let exists = |name| scratch.path(&format!("pages/commprobe{name}.1")).exists();
    assert_eq!(["", "-bench", "-model-fit", "-internal"].map(exists), [true, true, true, false]);
}
