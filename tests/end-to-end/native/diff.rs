//! Comparing the traces of separate runs.

use std::fs;

use super::command_line::outcome;
use super::pin::json;
use crate::support::{Scratch, commprobe, succeeded};

trials! {
    a_delay_is_found_in_its_hop_and_phase_across_runs [two_cpus],
    a_trace_has_no_clear_change_from_itself,
    unlike_traces_have_nothing_in_common_and_say_so,
    wrong_files_are_named,
}

fn record_ring(scratch: &Scratch, name: &str, flags: &str) {
    let ring =
        "bench all-reduce --transport shm --ranks 2 --proxy inline -b 1K -w 0 --compute 50us -d 1";
    let words = format!("trace collective -o {name} -- {} {ring} {flags}", commprobe());
    succeeded(scratch.command(&words).output().unwrap());
}

fn a_delay_is_found_in_its_hop_and_phase_across_runs() {
    let scratch = Scratch::new();
    record_ring(&scratch, "slow", "--delay poll=2ms@1");
    record_ring(&scratch, "clean", "");
    let diff = json(&mut scratch.command("diff slow clean"));
    let hops = diff["hops"].as_array().unwrap();
    let hop = hops.iter().find(|hop| hop["name"] == "0 → 1, one-way").unwrap();
    assert!(diff["verdict"] == "better" && hop["phases"]["poll"]["verdict"] == "better", "{diff}");
    assert_eq!(hop["phases"]["doorbell"]["verdict"], "no-clear-change", "{hop}");
}

fn a_trace_has_no_clear_change_from_itself() {
    let scratch = Scratch::new();
    record_ring(&scratch, "one", "");
    let (code, text, _) = outcome(&mut scratch.command("diff one one"));
    assert!(code == 0 && text.starts_with("Verdict: no clear change."), "{text}");
}

fn unlike_traces_have_nothing_in_common_and_say_so() {
    let scratch = Scratch::new();
    record_ring(&scratch, "ring", "");
    succeeded(scratch.command("trace collective -o idle --probe sched -- true").output().unwrap());
    let (code, text, _) = outcome(&mut scratch.command("diff ring idle"));
    let says = ["Only before: ", "0 → 1, one-way", "different probes", "too little data"];
    assert!(code == 0 && says.iter().all(|words| text.contains(words)), "{text}");
}

fn wrong_files_are_named() {
    let scratch = Scratch::new();
    fs::write(scratch.path("report.json"), "{\"schema\": 1, \"hops\": []}").unwrap();
    for (file, cause) in [("report.json", "not a commprobe trace"), ("gone", "No such file")] {
        let (code, _, stderr) = outcome(&mut scratch.command(&format!("diff {file} {file}")));
        assert!(code == 1 && stderr.contains(file) && stderr.contains(cause), "{stderr}");
    }
}
