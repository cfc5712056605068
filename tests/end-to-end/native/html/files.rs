//! Where the page is written, and where it is not.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Stdio;

use super::super::command_line::outcome;
use super::{FAR_RANK, holding};
use crate::support::{NOBODY, Scratch, succeeded};

trials! {
    a_page_replaces_only_another_page,
    a_place_that_cannot_take_the_page_fails_before_the_recording,
    a_pipe_is_refused_and_leaves_no_file,
    a_recording_under_sudo_leaves_a_page_that_the_user_owns [root],
}

fn names_in(scratch: &Scratch) -> Vec<String> {
    let entries = fs::read_dir(scratch.path("")).unwrap();
    entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

fn a_page_replaces_only_another_page() {
    let scratch = holding(FAR_RANK);
    fs::hard_link(scratch.path(Scratch::TRACE), scratch.path("twin")).unwrap();
    for (words, said) in [
        ("report job.trace --html ./job.trace", "is the trace itself"),
        ("report job.trace --html twin", "is not a page of commprobe's"),
        ("diff job.trace job.trace --html job.trace", "is not a page of commprobe's"),
        ("report job.trace --html .", "is not a regular file"),
    ] {
        let (code, stdout, stderr) = outcome(&mut scratch.command(words));
        assert!(code == 1 && stdout.is_empty() && stderr.contains(said), "{words}: {stderr}");
    }
    assert!(fs::read(scratch.path(Scratch::TRACE)).unwrap() == FAR_RANK);
    succeeded(scratch.command("diff job.trace twin --html page").output().unwrap());
    let (code, stdout, _) =
        outcome(&mut scratch.command("report job.trace --html page --fail-on info"));
    assert_eq!((code, stdout), (3, scratch.brief()));
    assert!(fs::read_to_string(scratch.path("page")).unwrap().contains(r#""kind":"report""#));
    assert_eq!(names_in(&scratch).len(), 3);
}

fn a_place_that_cannot_take_the_page_fails_before_the_recording() {
    let scratch = Scratch::new();
    for (page, said) in
        [("missing/page.html", "cannot write missing/"), ("job.trace", "the trace itself")]
    {
        let (code, _, stderr) =
            outcome(&mut scratch.tracer(&format!("--html {page} -- touch ran")));
        assert!(code == 1 && stderr.contains(said), "{stderr}");
    }
    assert_eq!(names_in(&scratch), [""; 0]);
}

fn a_pipe_is_refused_and_leaves_no_file() {
    let scratch = Scratch::new();
    let (code, _, stderr) =
        outcome(scratch.command("report /dev/stdin --html page").stdin(Stdio::piped()));
    assert!(code == 1 && stderr.contains("a file and not a pipe"), "{stderr}");
    assert_eq!(names_in(&scratch), [""; 0]);
}

fn a_recording_under_sudo_leaves_a_page_that_the_user_owns() {
    let scratch = Scratch::new();
    let mut tracer = scratch.tracer("--html page.html -- true");
    tracer.env("SUDO_UID", NOBODY.to_string()).env("SUDO_GID", NOBODY.to_string());
    succeeded(tracer.output().unwrap());
    assert_eq!(fs::metadata(scratch.path("page.html")).unwrap().uid(), NOBODY);
}
