//! Stacks of real Pythons and programs, and what sampling them must not do.

use std::fs;

use serde_json::Value;

use super::export::timeline::drawn;
use super::html::browser::Browser;
use crate::support::late_job::{Fault, How, LateJob, Program, own_frame};
use crate::support::needs::allowed_cpus;
use crate::support::whole_job::list;
use crate::support::{Background, Scratch, succeeded, wait_for};

trials! {
    each_python_gives_its_function_line_and_timed_garbage [ebpf, two_cpus, late_jobs, pythons],
    an_inlined_function_has_its_line_and_a_probed_call_its_caller [ebpf, two_cpus, late_jobs],
    a_loaders_workers_say_what_they_do [ebpf, two_cpus, torchrun, late_jobs],
    names_stay_text_in_every_view [ebpf, two_cpus, late_jobs, chromium, export_readers],
    no_thread_is_stopped_and_no_call_interrupted [ebpf, late_jobs],
    a_job_that_breaks_its_files_and_frames_loses_only_its_own_stacks [ebpf, late_jobs],
}

const DEBIANS_PYTHON: &str = "/usr/bin/python3";

/// Of rank 1, in a job whose iterations take 3 ms.
fn late_finding(job: &LateJob, how: How) -> Value {
    job.inflict(Fault { how, victim: Some(1), every: 4, share: 0.7 }, 0.003);
    let report = job.sample(1.5);
    let late = list(&report, "findings").iter().find(|finding| finding["cause"] == "late-rank");
    assert!(
        late.is_some_and(|it| it["rank"] == 1 && it["reason"] == how.truth().0),
        "{}",
        report["findings"]
    );
    late.unwrap().clone()
}

#[track_caller]
fn assert_source_has(frame: &Value, text: &str) {
    let source = fs::read_to_string(frame["file"].as_str().unwrap()).unwrap();
    let line = source.lines().nth(frame["line"].as_u64().unwrap() as usize - 1).unwrap();
    assert!(line.contains(text), "{frame} is {line}");
}

fn own_frames(stack: &Value) -> Vec<&Value> {
    list(stack, "frames").iter().filter(|frame| frame["own"] == true).collect()
}

fn each_python_gives_its_function_line_and_timed_garbage() {
    let of_conda =
        ["python3.9", "python3.10", "python3.11", "python3.12", "python3.13", "python3.14"];
    for python in of_conda.into_iter().chain([DEBIANS_PYTHON]) {
        let late = late_finding(&LateJob::start(Program::Python(python), 2), How::CollectsGarbage);
        let (own, waiting) = (own_frames(&late["stacks"][0]), own_frames(&late["stacks"][1]));
        let names = Vec::from_iter(own.iter().map(|frame| frame["function"].as_str().unwrap()));
        assert_eq!(names, ["tidy", "étape", "<module>"], "{python}");
        for (frame, text) in
            own.into_iter().zip(["gc.collect()", "act(seconds)", "    étape(iteration)"])
        {
            assert_source_has(frame, text);
        }
        assert_source_has(waiting[0], "MPI_Barrier");
        assert!(
            late["evidence"].as_str().unwrap().contains("timed collections took"),
            "{python}: {late}"
        );
    }
}

fn an_inlined_function_has_its_line_and_a_probed_call_its_caller() {
    let late = late_finding(&LateJob::start(Program::OpenMpi(3000), 2), How::Sleeps);
    assert_source_has(own_frame(&late), "usleep(us)");
    assert_source_has(own_frames(&late["stacks"][0])[1], "doze(now.delay_us)");
    assert_source_has(own_frames(&late["stacks"][1])[0], "else MPI_Allreduce(");
}

fn a_loaders_workers_say_what_they_do() {
    let job = LateJob::start(Program::DdpWithLoaderWorker, 2);
    job.inflict(
        Fault { how: How::LoadsSlowly, victim: Some(1), every: 1, share: 0.8 },
        job.iteration_s(),
    );
    let report = job.sample(2.0);
    let late =
        list(&report, "findings").iter().find(|finding| finding["cause"] == "late-rank").unwrap();
    assert!(late["rank"] == 1 && late["reason"] == "data-loader", "{late}");
    assert_source_has(own_frame(late), "enumerate(loader)");
    assert!(
        late["evidence"].as_str().unwrap().contains("workers are asleep in fetch (ddp.py:"),
        "{late}"
    );
}

fn names_stay_text_in_every_view() {
    const NAME: &str = "<img id=x src=y>`id`\x1b[2J";
    let words = Program::Python(DEBIANS_PYTHON).words(2, &allowed_cpus()[..2]);
    let starter = |scratch: &Scratch| {
        let mut command = scratch.program("env", "");
        command.env("ODD_NAME", NAME);
        command
    };
    let job = LateJob::start_by(starter, &words);
    assert_eq!(own_frame(&late_finding(&job, How::Sleeps))["function"], NAME);
    job.strike(How::Sleeps, None);
    let (scratch, trace) = (&job.scratch, Scratch::TRACE);
    let text =
        succeeded(scratch.command(&format!("report {trace} --html page.html")).output().unwrap());
    assert!(text.contains("<img") && !text.contains('\x1b') && !text.contains("`id`"), "{text}");
    let slices = drawn(scratch, trace);
    let odd = slices
        .iter()
        .find(|slice| slice.category == "stack" && slice.name.starts_with("<img"))
        .unwrap();
    assert!(!odd.name.contains('\x1b') && odd.row[1].starts_with("rank 1"), "{odd:?}");
    let mut browser = Browser::start();
    browser.open(&scratch.path("page.html"));
    assert_eq!(browser.value("document.querySelector('img')"), Value::Null);
    let marked = browser.texts(".blamed .own.marked");
    assert!(marked.iter().any(|bar| bar.starts_with("<img id=x")), "{marked:?}");
    assert!(
        browser.texts(".flame:not(.blamed) .marked").iter().any(|bar| bar.contains("MPI_Barrier"))
    );
}

/// A process that passes for a rank, and has begun this script.
fn rank_running(scratch: &Scratch, script: &str) -> Background {
    let prelude = "import ctypes, os, socket, struct, sys, threading, time\n\
                   libc, mpi = ctypes.CDLL(None), ctypes.CDLL('libmpi.so.40')\n\
                   def ready(): open(f'{os.getpid()}', 'w').close()\n";
    let job = Background::start(
        scratch.program(DEBIANS_PYTHON, "-c").arg(format!("{prelude}{script}")).env("RANK", "0"),
    );
    wait_for("the script", || scratch.path(&job.pid().to_string()).exists().then_some(()));
    job
}

/// A stop takes a running thread off its CPU, and ends these two calls with EINTR.
fn no_thread_is_stopped_and_no_call_interrupted() {
    let scratch = Scratch::new();
    let script = "one, other = socket.socketpair()
one.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack('2q', 600, 0))
room = ctypes.create_string_buffer(64)
def poll(): libc.epoll_wait(libc.epoll_create1(0), room, 1, 600000)
def receive(): libc.recv(one.fileno(), room, 1, 0)
def spin():
    while True: pass
for work in poll, receive: threading.Thread(target=work).start()
time.sleep(0.3); ready(); spin()";
    let job = rank_running(&scratch, script);
    // A thread also sleeps on a page that the kernel is compacting. That is a fault, and a stop is none.
    let sleeps_beyond_faults = || {
        let threads = procfs::process::Process::new(job.pid() as i32).unwrap().tasks().unwrap();
        Vec::from_iter(threads.map(Result::unwrap).map(|thread| {
            let sleeps = thread.status().unwrap().voluntary_ctxt_switches.unwrap();
            let stat = thread.stat().unwrap();
            sleeps as i64 - (stat.minflt + stat.majflt) as i64
        }))
    };
    std::thread::sleep(std::time::Duration::from_millis(100));
    let before = sleeps_beyond_faults();
    scratch.record(&mut scratch.tracer(&format!("-p {} -d 2", job.pid())));
    let after = sleeps_beyond_faults();
    assert!(
        before.len() == 3 && after.len() == 3 && (0..3).all(|at| after[at] <= before[at]),
        "{before:?} became {after:?}"
    );
    let dump =
        succeeded(scratch.command(&format!("internal dump {}", Scratch::TRACE)).output().unwrap());
    for function in ["spin", "poll", "epoll_wait", "receive"] {
        assert!(
            dump.contains(&format!("function: Some(\"{function}\")")),
            "{function} was not sampled"
        );
    }
    scratch.record(&mut scratch.tracer(&format!("-p {} -d 0.5 --no-stacks", job.pid())));
    assert!(scratch.json()["capture"]["stack_samples"].is_null());
}

fn a_job_that_breaks_its_files_and_frames_loses_only_its_own_stacks() {
    let scratch = Scratch::new();
    fs::write(
        scratch.path("nap.c"),
        "#include <unistd.h>\nvoid nap() { usleep(9999); }\nvoid rest() { sleep(600); }",
    )
    .unwrap();
    succeeded(scratch.program("cc", "-g3 -shared -fPIC nap.c -o nap.so").output().unwrap());
    // The loader needs only the file's first pages, and the symbols come later.
    let cutting = "nap = ctypes.CDLL('./nap.so'); ready()
while not os.path.exists('go'): nap.nap()
os.truncate('nap.so', 16384); nap.rest()";
    // In Python 3.11, a frame object points to its frame, and that to its caller's.
    let looping = "def loop():
    frame = ctypes.c_void_p.from_address(id(sys._getframe()) + 24).value
    ctypes.c_void_p.from_address(frame + (48 if sys.version_info < (3, 12) else 8)).value = frame
    libc.sleep(600)
ready(); loop()";
    let jobs =
        [cutting, looping, "ready(); time.sleep(600)"].map(|script| rank_running(&scratch, script));
    let mut tracer = scratch.attach(
        &(String::from_iter(jobs.iter().map(|job| format!("-p {} ", job.pid()))) + "-d 60"),
    );
    let taken = |report: &Value| report["capture"]["stack_samples"]["taken"].as_u64().unwrap_or(0);
    wait_for("samples", || (taken(&scratch.json()) > 20).then_some(()));
    fs::write(scratch.path("go"), "").unwrap();
    let given_up = format!("stacks of pid {} could not be read", jobs[0].pid());
    let report = wait_for("the notice", || {
        Some(scratch.json()).filter(|it| it["notices"].to_string().contains(&given_up))
    });
    wait_for("further samples", || (taken(&scratch.json()) > taken(&report) + 20).then_some(()));
    assert!(report["capture"]["stack_samples"]["torn"].as_u64() > Some(0), "{}", report["capture"]);
    assert!(tracer.0.try_wait().unwrap().is_none() && tracer.interrupt() == Some(0));
}
