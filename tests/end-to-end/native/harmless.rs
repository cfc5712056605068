//! Whatever happens to commprobe, the job goes on with the same results.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::process::Stdio;
use std::thread::sleep;
use std::time::Duration;

use nix::sys::signal::Signal;
use procfs::process::{MMPermissions, MMapPath, Process};

use super::command_line::outcome;
use crate::support::driver::{self, Endless, transport};
use crate::support::{Background, Scratch, commprobe, wait_for};

trials! {
    sigkill_at_a_hundred_moments_changes_no_result_and_leaves_nothing [workloads, ebpf],
    a_stopped_recorder_soon_costs_the_job_nothing [workloads, ebpf],
    a_full_disk_ends_the_recording_and_not_the_job [workloads, ebpf],
}

/// Whether the mock's code in the job differs from its file.
fn has_breakpoints(pid: u32) -> bool {
    let file = fs::read(driver::file("mock/libibverbs.so.1")).unwrap();
    let maps = Process::new(pid as i32).unwrap().maps().unwrap();
    let is_mock =
        |path: &MMapPath| matches!(path, MMapPath::Path(path) if path.ends_with("libibverbs.so.1"));
    let code = maps
        .iter()
        .find(|map| is_mock(&map.pathname) && map.perms.contains(MMPermissions::EXECUTE))
        .unwrap();
    let mut mapped = vec![0; (code.address.1 - code.address.0) as usize];
    File::open(format!("/proc/{pid}/mem"))
        .unwrap()
        .read_exact_at(&mut mapped, code.address.0)
        .unwrap();
    mapped.iter().zip(&file[code.offset as usize..]).any(|(one, other)| one != other)
}

/// The lease is the second word of the job's rings.
pub fn is_recording(pid: u32) -> bool {
    let mut lease = [0; 8];
    driver::rings_of(pid).read_exact_at(&mut lease, 8).unwrap();
    lease != [0; 8]
}

/// commprobe's eBPF programs and helper processes, and all named shared memory.
fn leftovers() -> BTreeSet<String> {
    let is_ours =
        |name: &str| ["sched_switch", "call_entry", "poll_cq", "modify_qp"].contains(&name);
    let programs = aya::programs::loaded_programs()
        .flatten()
        .filter(|program| program.name_as_str().is_some_and(is_ours));
    let processes = procfs::process::all_processes().unwrap().flatten();
    let holders = processes.filter(|process| {
        process.cmdline().is_ok_and(|words| words.ends_with(&["hold-probes".to_owned()]))
    });
    let memory =
        fs::read_dir("/dev/shm").unwrap().map(|entry| entry.unwrap().path().display().to_string());
    programs
        .map(|program| format!("program {}", program.id()))
        .chain(holders.map(|holder| format!("pid {}", holder.pid)))
        .chain(memory)
        .collect()
}

fn sigkill_at_a_hundred_moments_changes_no_result_and_leaves_nothing() {
    let (scratch, before) = (Scratch::new(), leftovers());
    // The driver checks every byte that it receives, and fails on the first wrong one.
    let words = |collectives| {
        transport(
            "2.27.5",
            &format!("--collectives {collectives} --channels 2 --depth 2 --sizes 64,4096"),
        )
    };
    let kill = |tracer: &mut std::process::Child, moment: u64, within_ms: u64| {
        let random = BuildHasherDefault::<DefaultHasher>::default().hash_one(moment);
        sleep(Duration::from_micros(random % (within_ms * 1000)));
        tracer.kill().unwrap();
        tracer.wait().unwrap();
    };
    for moment in 0..40 {
        let mut command =
            scratch.tracer(if moment % 2 == 0 { "-- sh -c" } else { "--probe uprobe -- sh -c" });
        command
            .arg("echo started; exec \"$0\" \"$@\"")
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        let mut tracer = driver::add_to(&mut command, "", &words(600)).spawn().unwrap();
        let (mut output, mut printed) = (tracer.stdout.take().unwrap(), String::new());
        output.read_exact(&mut [0; b"started\n".len()]).unwrap();
        kill(&mut tracer, moment, 60);
        output.read_to_string(&mut printed).unwrap();
        assert_eq!(printed, "12000 24960000\n");
    }
    for (moments, has_tap, flags, within_ms) in [
        (40..65, true, "", 200),
        (65..90, false, "--budget 100%", 300),
        (90..100, false, "--budget 50%", 900),
    ] {
        let job = if has_tap {
            Endless::with_dormant_tap(&scratch, &words(0))
        } else {
            Endless::plain(&scratch, &words(0))
        };
        for moment in moments {
            kill(
                &mut Background::start(&mut scratch.tracer(&format!("-p {} {flags}", job.pid()))).0,
                moment,
                within_ms,
            );
        }
        wait_for("the job to be left alone", || {
            (!(has_breakpoints(job.pid()) || has_tap && is_recording(job.pid()))).then_some(())
        });
        job.finish();
    }
    wait_for("every probe and helper to go", || leftovers().is_subset(&before).then_some(()));
}

fn a_stopped_recorder_soon_costs_the_job_nothing() {
    let scratch = Scratch::new();
    let [probed, tapped] = [Endless::plain, Endless::with_dormant_tap]
        .map(|start| start(&scratch, "calls flood --rate 1000"));
    let tracer =
        scratch.attach(&format!("-p {},{} -d 600 --budget 100%", probed.pid(), tapped.pid()));
    let wait_until_paying = |expected: bool| {
        wait_for("the probes", || {
            ([has_breakpoints(probed.pid()), is_recording(tapped.pid())] == [expected; 2])
                .then_some(())
        });
    };
    wait_until_paying(true);
    tracer.signal(Signal::SIGSTOP);
    wait_until_paying(false);
    tracer.signal(Signal::SIGCONT);
    wait_until_paying(true);
    assert_eq!(tracer.interrupt(), Some(0));
    let notices = scratch.report().notices;
    assert_eq!(
        notices.iter().filter(|notice| notice.text.contains("held up")).count(),
        2,
        "{notices:?}"
    );
    [probed, tapped].into_iter().for_each(|job| drop(job.finish()));
}

fn a_full_disk_ends_the_recording_and_not_the_job() {
    let scratch = Scratch::new();
    let mut command = scratch.program("unshare", "--mount sh -c");
    command.arg("mkdir small; mount -t tmpfs -o size=16k none small; exec \"$0\" trace collective -o small/job.trace -- \"$@\"");
    let words = transport("2.27.5", "--collectives 20000");
    let (code, stdout, stderr) = outcome(driver::add_to(command.arg(commprobe()), "", &words));
    assert_eq!((code, stdout.as_str()), (1, "200000 102400000\n"));
    assert!(
        stderr.contains("The trace is incomplete") && stderr.contains("No space left"),
        "{stderr}"
    );
}
