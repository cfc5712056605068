//! Arguments, pipes, and files that are damaged or in the way.

use std::fs;
use std::io::Write;
use std::process::Stdio;

use super::super::command_line::outcome;
use super::{NCCL, RING, export, holding};
use crate::support::succeeded;

trials! {
    the_format_follows_from_the_name_or_the_option,
    bad_arguments_name_their_fix_and_leave_no_file,
    a_file_is_replaced_only_by_force_and_a_trace_never,
    a_cut_trace_exports_up_to_there_and_says_so,
    a_trace_can_come_from_a_pipe,
    a_closed_pipe_is_no_error_and_a_full_disk_is_one,
}

const FORMATS: [(&str, &str); 4] =
    [("perfetto", "pftrace"), ("parquet", "parquet"), ("csv", "csv"), ("hdr", "hlog")];

fn the_format_follows_from_the_name_or_the_option() {
    let scratch = holding(NCCL);
    for (format, extension) in FORMATS {
        let mut to_file = scratch.command(&format!("export job.trace -o out.{extension}"));
        let (code, _, stderr) = outcome(&mut to_file);
        assert!(code == 0 && stderr.contains("wrote 80 steps"), "{stderr}");
        let piped = scratch.command(&format!("export job.trace --format {format} -o -")).output();
        let file = fs::read(scratch.path(&format!("out.{extension}"))).unwrap();
        assert!(piped.unwrap().stdout == file, "{format}");
    }
}

fn bad_arguments_name_their_fix_and_leave_no_file() {
    let scratch = holding(NCCL);
    fs::write(scratch.path("nccl.log"), "NCCL INFO").unwrap();
    for (words, expected) in [
        ("job.trace -o out", "--format"),
        ("job.trace -o -", "--format"),
        ("job.trace missing.trace -o out.csv", "missing.trace"),
        ("job.trace nccl.log -o out.csv", "a text file"),
        ("job.trace ./job.trace -o out.csv", "twice"),
        ("job.trace -o out.csv --from 2s --to 1s", "--to must be later"),
        ("job.trace -o out.csv --from 500", "ends after 1.13 s"),
        ("job.trace -o out.csv --from soon", "500ms"),
        ("job.trace -o job.trace/out.csv", "cannot create"),
    ] {
        let (code, _, stderr) = outcome(&mut scratch.command(&format!("export {words}")));
        assert!(code != 0 && stderr.contains(expected), "{words}: {stderr}");
    }
    assert_eq!(fs::read_dir(scratch.path("")).unwrap().count(), 2);
}

fn a_file_is_replaced_only_by_force_and_a_trace_never() {
    let scratch = holding(NCCL);
    fs::write(scratch.path("out.csv"), "precious").unwrap();
    for (words, expected) in [
        ("-o out.csv", "--force"),
        ("-o out.csv --force --from 1m", "was not written"),
        ("-o ./job.trace --format csv --force", "is a trace"),
    ] {
        let (code, _, stderr) = outcome(&mut scratch.command(&format!("export job.trace {words}")));
        assert!(code == 1 && stderr.contains(expected), "{stderr}");
    }
    assert_eq!(fs::read(scratch.path("job.trace")).unwrap(), NCCL);
    assert_eq!(fs::read(scratch.path("out.csv")).unwrap(), b"precious");
    export(&scratch, "job.trace -o out.csv --force");
    assert_eq!(fs::read_to_string(scratch.path("out.csv")).unwrap().lines().count(), 81);
}

fn a_cut_trace_exports_up_to_there_and_says_so() {
    let scratch = holding(&RING[..RING.len() * 3 / 4]);
    let steps: u64 = scratch.report().hops.iter().map(|hop| hop.steps).sum();
    let (code, rows, stderr) = outcome(&mut scratch.command("export job.trace --format csv -o -"));
    assert!(code == 0 && stderr.contains("cut off"), "{stderr}");
    assert!(steps > 0 && rows.lines().count() as u64 == steps + 1);
}

fn a_trace_can_come_from_a_pipe() {
    let scratch = holding(NCCL);
    let mut command = scratch.command("export /dev/stdin --format csv -o -");
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(NCCL).unwrap();
    let rows = succeeded(child.wait_with_output().unwrap()).replace("/dev/stdin", "job.trace");
    assert_eq!(rows, export(&scratch, "job.trace --format csv -o -"));
}

fn a_closed_pipe_is_no_error_and_a_full_disk_is_one() {
    let scratch = holding(RING);
    for (format, _) in FORMATS {
        let mut command = scratch.command(&format!("export job.trace --format {format} -o -"));
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        assert_eq!(outcome(command.stdout(writer)), (0, String::new(), String::new()), "{format}");
        let full = fs::File::options().write(true).open("/dev/full").unwrap();
        let (code, _, stderr) = outcome(command.stdout(full));
        assert!(code == 1 && stderr.contains("No space left"), "{format}: {stderr}");
    }
}
