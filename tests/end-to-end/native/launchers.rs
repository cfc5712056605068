//! `trace collective` and `bench -o` as the ranks of mpirun, and with srun's variables.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::{Command, Stdio};

use nix::sys::signal::Signal;

use super::command_line::outcome;
use crate::support::driver::{self, Endless};
use crate::support::{Background, Report, Scratch, commprobe, succeeded, wait_for};

trials! {
    each_of_mpiruns_ranks_gets_its_own_file_and_tap_without_root [mpirun, workloads],
    mpiruns_input_and_signals_reach_the_command [mpirun],
    bench_expands_the_same_names [mpirun],
    sruns_descriptor_and_signals_reach_the_command,
    one_instance_on_each_host_keeps_the_name_and_a_second_run_keeps_the_first,
    a_rank_runs_whatever_becomes_of_its_trace,
    an_attach_expands_the_name_and_the_invoker_owns_the_folders [workloads, root],
}

const MPIRUN: &str = "--allow-run-as-root --oversubscribe";

fn host() -> String {
    nix::unistd::gethostname().unwrap().into_string().unwrap()
}

fn files(scratch: &Scratch, folder: &str) -> Vec<String> {
    let entries = fs::read_dir(scratch.path(folder)).unwrap().flatten();
    let mut names: Vec<_> = entries.map(|entry| entry.file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[track_caller]
fn report(scratch: &Scratch, trace: &str) -> Report {
    let output = scratch.command(&format!("report {trace} --json")).output().unwrap();
    serde_json::from_str(&succeeded(output)).unwrap()
}

/// Makes the command task 3 of 16, as srun would.
fn as_task<'a>(command: &'a mut Command, per_host: &str) -> &'a mut Command {
    command.envs([
        ("SLURM_JOB_ID", "812"),
        ("SLURM_STEP_ID", "0"),
        ("SLURM_PROCID", "3"),
        ("SLURM_STEP_NUM_TASKS", "16"),
        ("SLURM_STEP_TASKS_PER_NODE", per_host),
    ])
}

fn each_of_mpiruns_ranks_gets_its_own_file_and_tap_without_root() {
    let scratch = Scratch::new();
    for name in ["nccl-driver", "mock/libibverbs.so.1"] {
        fs::copy(driver::file(name), scratch.path(name.trim_start_matches("mock/"))).unwrap();
    }
    let tracer = scratch.unprivileged("trace collective -o run/%h.trace -- sh -c");
    let mut mpirun = scratch.program("mpirun", &format!("{MPIRUN} -n 8"));
    if nix::unistd::geteuid().is_root() {
        mpirun.args("setpriv --reuid 65534 --regid 65534 --clear-groups".split(' '));
    }
    mpirun.arg(tracer.get_program()).args(tracer.get_args());
    mpirun.arg("LD_LIBRARY_PATH=. exec ./nccl-driver calls count $((100 + OMPI_COMM_WORLD_RANK))");
    let (code, _, said) = outcome(&mut mpirun);
    assert_eq!((code, files(&scratch, "run").len()), (0, 8), "{said}");
    let own_lines = said.lines().filter(|line| line.ends_with("run `commprobe report run/`"));
    assert!(own_lines.count() == 8 && !said.contains("events lost"), "{said}");
    for rank in 0..8 {
        let report = report(&scratch, &format!("run/{}.rank{rank}.trace", host()));
        assert_eq!(report.counts(), [("sender-ack", 100 + rank, 8 * (100 + rank))]);
        assert_eq!(report.source("sched").state, "off");
    }
}

fn await_file(scratch: &Scratch, name: &str) {
    wait_for(name, || scratch.path(name).exists().then_some(()));
}

fn mpiruns_input_and_signals_reach_the_command() {
    let scratch = Scratch::new();
    fs::write(scratch.path("input"), "hello\n").unwrap();
    let mut mpirun = scratch.program("mpirun", &format!("{MPIRUN} -n 2"));
    mpirun.arg(commprobe()).args("trace collective -o run/%r.trace -- sh -c".split(' '));
    mpirun.arg(
        "rank=$OMPI_COMM_WORLD_RANK; cat >$rank.input; trap 'exit 0' USR1; echo >$rank.ready; \
         while test -e $rank.ready; do sleep 0.02; done; exit 1",
    );
    let mut mpirun =
        Background::start(mpirun.stdin(fs::File::open(scratch.path("input")).unwrap()));
    ["0.ready", "1.ready"].iter().for_each(|name| await_file(&scratch, name));
    mpirun.signal(Signal::SIGUSR1);
    assert!(wait_for("mpirun's end", || mpirun.0.try_wait().unwrap()).success());
    assert_eq!(fs::read_to_string(scratch.path("0.input")).unwrap(), "hello\n");
    assert_eq!(files(&scratch, "run"), ["0.trace", "1.trace"]);
    assert!(!report(&scratch, "run/1.trace").capture.truncated);
}

fn bench_expands_the_same_names() {
    let scratch = Scratch::new();
    let rank = |name| format!("-n 1 {} bench all-reduce -b 8 -n 5 -w 0 -o {name}", commprobe());
    let words = format!("{MPIRUN} {} : {}", rank("run/ring.trace"), rank("run/%%%r.trace"));
    succeeded(scratch.program("mpirun", &words).output().unwrap());
    assert_eq!(files(&scratch, "run"), ["%1.trace", "ring.rank0.trace"]);
    assert!(report(&scratch, "run/%1.trace").hops.iter().any(|hop| hop.steps > 0));
}

/// srun signals only the process that it started, and gives it PMI's socket by number.
fn sruns_descriptor_and_signals_reach_the_command() {
    let scratch = Scratch::new();
    let mut task = scratch.program("sh", "-c");
    task.arg("exec \"$0\" trace collective -- sh -c \"$1\" 7>pmi").arg(commprobe());
    task.arg(
        "echo cmd=init >&7; trap 'echo >usr1' USR1; trap 'echo >usr2' USR2; trap 'exit 5' TERM; \
         echo >ready; while :; do sleep 0.02; done",
    );
    let mut task = Background::start(as_task(&mut task, "8(x2)"));
    await_file(&scratch, "ready");
    for (signal, name) in [(Signal::SIGUSR1, "usr1"), (Signal::SIGUSR2, "usr2")] {
        task.signal(signal);
        await_file(&scratch, name);
    }
    task.signal(Signal::SIGTERM);
    assert_eq!(task.0.wait().unwrap().code(), Some(5));
    assert_eq!(fs::read_to_string(scratch.path("pmi")).unwrap(), "cmd=init\n");
    let trace = format!("commprobe-812.0/{}.rank3.trace", host());
    assert!(!report(&scratch, &trace).capture.truncated);
}

fn one_instance_on_each_host_keeps_the_name_and_a_second_run_keeps_the_first() {
    let (scratch, host) = (Scratch::new(), host());
    let run = |words: &str| {
        let mut task = scratch.unprivileged(&format!("trace collective -o run/%h.trace {words}"));
        outcome(as_task(&mut task, "1(x16)"))
    };
    let line = |name: &str| {
        format!(
            "commprobe: the trace is in run/{name}.trace. For the whole job, run `commprobe report run/`\n"
        )
    };
    assert_eq!(run("-- echo first"), (0, "first\n".to_owned(), line(&host)));
    let read = || fs::read(scratch.path(&format!("run/{host}.trace"))).unwrap();
    let first = read();
    assert_eq!(run("-- false"), (1, String::new(), line(&format!("{host}-2"))));
    assert!(read() == first);
    let (code, json, _) = run("--force --json -- true");
    assert!(code == 0 && json.contains("\"schema\"") && read() != first, "{json}");
    assert_eq!(files(&scratch, "run").len(), 2);
}

fn a_rank_runs_whatever_becomes_of_its_trace() {
    let scratch = Scratch::new();
    fs::write(scratch.path("file"), "").unwrap();
    let run = |flags: &str, variables: &[(&str, &str)]| {
        let mut task = scratch.unprivileged(&format!("trace collective {flags} -- echo ran"));
        let (code, printed, said) = outcome(as_task(&mut task, "8(x2)").envs(variables.to_vec()));
        assert_eq!((code, printed.as_str()), (0, "ran\n"), "{said}");
        said
    };
    let said = run("-o file/%r.trace", &[]);
    let spare = scratch.path("3.trace").display().to_string();
    assert!(said.contains("cannot create file/3.trace") && said.contains(&spare), "{said}");
    assert!(!report(&scratch, "3.trace").capture.truncated);

    let nowhere = [("TMPDIR", "file"), ("XDG_CACHE_HOME", "file")];
    for (flags, cause) in [("-o file/%r", "cannot create"), ("--probe tap", "cannot put the tap")] {
        let said = run(flags, &nowhere);
        assert!(said.contains(cause) && said.contains("runs untraced"), "{said}");
    }
}

fn an_attach_expands_the_name_and_the_invoker_owns_the_folders() {
    let scratch = Scratch::new();
    let job = Endless::with_dormant_tap(&scratch, "calls flood --rate 10000");
    let words = format!("trace collective -p {} -d 0.1 -o run/new/%h-%p.trace", job.pid());
    let mut tracer = scratch.command(&words);
    tracer.env("SUDO_UID", "4242").env("SUDO_GID", "4343");
    let tracer = tracer.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let trace = format!("run/new/{}-{}.trace", host(), tracer.id());
    assert!(succeeded(tracer.wait_with_output().unwrap()).contains("events lost"));
    for name in ["run", "run/new", &trace] {
        assert_eq!(fs::metadata(scratch.path(name)).unwrap().uid(), 4242, "{name}");
    }
    job.finish();
}
