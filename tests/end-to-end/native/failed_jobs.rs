//! `doctor --log` on what real jobs leave behind, when their rank 1 is made to fail.

use std::fs;
use std::io::{self, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::doctor::Examination;
use crate::support::late_job::How;
use crate::support::slurm::Slurm;
use crate::support::{Background, Scratch, commprobe, driver, succeeded, wait_for, whole_job};

trials! {
    a_healthy_nccl_job_gets_no_warning [workloads],
    nccl_without_its_interface_is_named [workloads],
    nccl_with_a_full_shm_is_named [workloads, root],
    nccl_with_a_duplicate_gpu_is_named [workloads],
    nccl_with_another_size_is_named [workloads],
    nccl_with_another_buffer_size_gives_its_warning [workloads],
    nccls_killed_rank_is_named [workloads],
    a_launcher_tells_of_nccls_killed_rank [workloads, mpirun, slurm],
    nccls_ras_names_a_rank_that_skips [workloads],
    a_healthy_ddp_job_gets_no_warning [late_jobs, torchrun],
    ddps_first_failure_is_named [late_jobs, torchrun, root],
    ddps_dumps_agree_with_pytorchs_analyser [late_jobs, torchrun],
    a_gigabyte_of_errors_is_read_in_flat_memory,
}

const SMALL_SHM: &str =
    "unshare --mount sh -c 'mount -t tmpfs -o size=256k none /dev/shm; \"$@\"' sh";

fn examined(scratch: &Scratch, files: &str) -> Examination {
    Examination::of(&mut scratch.command(&format!("doctor --log {files}")))
}

/// Gives the finding.
#[track_caller]
fn assert_first(scratch: &Scratch, files: &str, cause: &str, rank: Option<u32>) -> Value {
    let Examination { code, mut json } = examined(scratch, files);
    let first = &json["findings"][0];
    assert_eq!(
        json!([code, first["cause"], first["rank"]]),
        json!([3, cause, rank]),
        "{files}: {:#}",
        json["findings"]
    );
    json["findings"][0].take()
}

#[track_caller]
fn assert_healthy(scratch: &Scratch, files: &str) {
    let examination = examined(scratch, files);
    assert!(
        examination.findings().iter().all(|it| it["severity"] == "info"),
        "{:#}",
        examination.json["findings"]
    );
}

/// NCCL buffers its standard output, which a rank that is killed then loses.
fn logging<'a>(scratch: &Scratch, command: &'a mut Command) -> &'a mut Command {
    fs::create_dir_all(scratch.path("logs")).unwrap();
    command
        .envs([("NCCL_DEBUG", "INFO"), ("NCCL_DEBUG_FILE", "logs/%h.%p")])
        .env("NCCL_DEBUG_SUBSYS", "INIT,ENV,BOOTSTRAP,COLL")
}

fn run_nccl(scratch: &Scratch, line: &str) {
    logging(scratch, &mut scratch.shell(line)).output().unwrap();
}

/// Three ranks, with no launcher to end the rest when one fails. `settings` are rank 1's.
fn start_nccl(scratch: &Scratch, common: &str, settings: &str, words: &str) -> [Background; 3] {
    [0, 1, 2].map(|rank| {
        let mut command =
            scratch.program("env", &format!("{common} {}", if rank == 1 { settings } else { "" }));
        let words = format!("{words} --ranks 3 --only {rank} --meet-in meeting");
        Background::start(whole_job::add_to(logging(scratch, &mut command), &words))
    })
}

fn wait_until_logged(scratch: &Scratch, text: &str, by: usize) {
    let has_it = |entry: &fs::DirEntry| fs::read_to_string(entry.path()).unwrap().contains(text);
    let count = || fs::read_dir(scratch.path("logs")).unwrap().flatten().filter(has_it).count();
    wait_for(text, || (count() >= by).then_some(()));
}

fn a_healthy_nccl_job_gets_no_warning() {
    for words in ["--ranks 3", "--ranks 4 --split --net local", "--stable"] {
        let scratch = Scratch::new();
        run_nccl(&scratch, &format!("nccl-job --rounds 4 {words}"));
        assert_healthy(&scratch, "logs");
    }
}

fn nccl_without_its_interface_is_named() {
    let scratch = Scratch::new();
    let _ranks = start_nccl(&scratch, "", "NCCL_SOCKET_IFNAME=absent0", "");
    wait_until_logged(&scratch, "NCCL WARN", 1);
    wait_until_logged(&scratch, "Init START", 2);
    assert_first(&scratch, "logs", "network-setup", Some(1));
}

fn nccl_with_a_full_shm_is_named() {
    let scratch = Scratch::new();
    run_nccl(&scratch, &format!("{SMALL_SHM} nccl-job"));
    assert_eq!(examined(&scratch, "logs").findings()[0]["cause"], "shm-full");
}

fn nccl_with_a_duplicate_gpu_is_named() {
    let scratch = Scratch::new();
    let gpus = "STAND_IN_GPUS=0000:f0:00.0,0000:f1:00.0,0000:f1:00.0";
    let _ranks = start_nccl(&scratch, gpus, "", "--net local");
    wait_until_logged(&scratch, "Duplicate GPU", 2);
    let finding = assert_first(&scratch, "logs", "duplicate-gpu", None);
    assert!(finding["evidence"].as_str().unwrap().starts_with("rank 1, rank 2 on "), "{finding}");
}

/// NCCL itself does not notice.
fn nccl_with_another_size_is_named() {
    let scratch = Scratch::new();
    let plan = [How::HasOtherSize as i64, 1, 0, 1, 0];
    fs::write(scratch.path("plan"), plan.map(i64::to_ne_bytes).as_flattened()).unwrap();
    let _ranks = start_nccl(&scratch, "", "", "--bytes 80000 --plan plan");
    wait_until_logged(&scratch, "count 20000 ", 2);
    wait_until_logged(&scratch, "count 10000 ", 1);
    assert_first(&scratch, "logs", "call-mismatch", Some(1));
}

fn nccl_with_another_buffer_size_gives_its_warning() {
    let scratch = Scratch::new();
    let _ranks = start_nccl(&scratch, "", "NCCL_BUFFSIZE=65536", "--bytes 4000000");
    wait_until_logged(&scratch, "truncated", 1);
    let finding = assert_first(&scratch, "logs", "call-mismatch", None);
    assert!(finding["evidence"].as_str().unwrap().starts_with("Rank 1 on "), "{finding}");
}

/// Returns once ranks 0 and 2 wait for rank 1.
fn start_hung_nccl(scratch: &Scratch, settings: &str) -> [Background; 3] {
    let ranks =
        start_nccl(scratch, settings, "", "--bytes 80000 --late 1 --late-by 600s --late-in 1");
    let calls = |entry: fs::DirEntry| {
        fs::read_to_string(entry.path()).unwrap().matches("count 20000 ").count()
    };
    let all = || fs::read_dir(scratch.path("logs")).unwrap().flatten().map(calls).sum::<usize>();
    wait_for("the second round", || (all() == 5).then_some(()));
    std::thread::sleep(std::time::Duration::from_millis(300));
    ranks
}

fn nccls_killed_rank_is_named() {
    let scratch = Scratch::new();
    let ranks = start_hung_nccl(&scratch, "");
    ranks[1].signal(Signal::SIGKILL);
    wait_until_logged(&scratch, "remote peer", 1);
    // Rank 0 is as silent as rank 1, until rank 2 has given up too.
    assert_first(&scratch, "logs", "stalled-rank", None);
    ranks[2].signal(Signal::SIGTERM);
    wait_until_logged(&scratch, "remote peer", 2);
    assert_first(&scratch, "logs", "stalled-rank", Some(1));
}

fn a_launcher_tells_of_nccls_killed_rank() {
    let slurm = Slurm::start();
    for (launcher, rank) in [
        ("mpirun --allow-run-as-root --oversubscribe", "$OMPI_COMM_WORLD_RANK"),
        ("srun --overcommit --kill-on-bad-exit", "$SLURM_PROCID"),
    ] {
        let scratch = Scratch::new();
        let killer = format!(
            "[ {rank} = 1 ] && (until grep -qs opCount logs/*.$$; do sleep 0.1; done; kill -9 $$) &"
        );
        let job = format!(
            "{killer} exec nccl-job --ranks 3 --only {rank} --meet-in meeting --rounds 0 --compute 50ms"
        );
        run_nccl(
            &scratch,
            &format!("{}\n{launcher} -n 3 sh -c '{job}' >logs/launcher 2>&1", slurm.setting),
        );
        let finding = assert_first(&scratch, "logs", "stalled-rank", Some(1));
        assert!(finding["evidence"].as_str().unwrap().contains("it died"), "{finding}");
    }
}

/// Such a job logs nothing, and hangs.
fn nccls_ras_names_a_rank_that_skips() {
    let (scratch, address) =
        (Scratch::new(), TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap());
    let ras = format!("NCCL_RAS_ENABLE=1 NCCL_RAS_ADDR={address}");
    let _ranks = start_hung_nccl(&scratch, &ras);
    for (name, request) in [("text", "VERBOSE STATUS\n"), ("json", "SET FORMAT json\nSTATUS\n")] {
        let mut socket = TcpStream::connect(address).unwrap();
        for line in request.split_inclusive('\n') {
            socket.write_all(line.as_bytes()).unwrap();
            socket.peek(&mut [0]).unwrap();
        }
        fs::write(scratch.path(name), io::read_to_string(socket).unwrap()).unwrap();
    }
    assert_first(&scratch, "text json", "stalled-rank", Some(1));
    assert_first(&scratch, "json text", "stalled-rank", Some(1));
}

fn run_ddp(fault: &str) -> Scratch {
    let (scratch, script) = (Scratch::new(), driver::file("failing.py"));
    let line = format!(
        "{} torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 3 {} {fault} >log 2>&1",
        if fault == "shm" { SMALL_SHM } else { "" },
        script.display()
    );
    let settings = [
        ("GLOO_SOCKET_IFNAME", "lo"),
        ("TORCH_FR_BUFFER_SIZE", "2000"),
        ("PYTHONDONTWRITEBYTECODE", "1"),
    ];
    assert_eq!(scratch.shell(&line).envs(settings).status().unwrap().success(), fault == "none");
    scratch
}

fn a_healthy_ddp_job_gets_no_warning() {
    let scratch = run_ddp("none");
    ["log pickled", "log json"].into_iter().for_each(|files| assert_healthy(&scratch, files));
}

fn ddps_first_failure_is_named() {
    for (fault, cause, rank) in [
        ("interface", "network-setup", Some(1)),
        ("shm", "shm-full", Some(1)),
        ("killed", "stalled-rank", Some(1)),
        ("raises", "rank-error", Some(1)),
        ("size", "call-mismatch", None),
    ] {
        assert_first(&run_ddp(fault), "log", cause, rank);
    }
}

fn ddps_dumps_agree_with_pytorchs_analyser() {
    let python = fs::canonicalize(driver::file("torchrun")).unwrap().with_file_name("python");
    for (fault, cause, blame) in [
        ("skips", "stalled-rank", "missing ranks: {1}"),
        ("other-call", "call-mismatch", "Culprit rank 1;"),
    ] {
        let scratch = run_ddp(fault);
        let analysed = scratch
            .program(&python, "")
            .arg(driver::file("analyse_dumps.py"))
            .arg("pickled")
            .output();
        let analysed = String::from_utf8(analysed.unwrap().stderr).unwrap();
        assert!(analysed.contains(blame) && analysed.contains("sequence number: 12"), "{analysed}");
        for files in ["json", "pickled", "log pickled"] {
            let evidence = assert_first(&scratch, files, cause, Some(1))["evidence"].to_string();
            assert!(
                evidence.contains("collective 12")
                    && (files == "json" || evidence.contains("sum_losses (failing.py:")),
                "{evidence}"
            );
        }
    }
}

/// One line in a hundred is a warning, and no two are alike.
fn a_gigabyte_of_errors_is_read_in_flat_memory() {
    let scratch = Scratch::new();
    let mut doctor =
        scratch.program("prlimit", &format!("--data=100000000 {} doctor --log -", commprobe()));
    let mut doctor = doctor
        .arg("--ignore=duplicate-gpu")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let (mut input, chatter) = (
        io::BufWriter::new(doctor.stdin.take().unwrap()),
        format!("step 1, loss {:95}\n", 0.5).repeat(99),
    );
    for at in 0..100_000 {
        writeln!(
            input,
            "{chatter}n{}:7:8 [0] a.cc:1 NCCL WARN Connection closed by remote peer n1<{at}>",
            at % 4096
        )
        .unwrap();
    }
    writeln!(input, "n9:7:8 [0] a.cc:1 NCCL WARN Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 1").unwrap();
    drop(input);
    assert!(succeeded(doctor.wait_with_output().unwrap()).contains("No findings · 1 ignored"));
}
