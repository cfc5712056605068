//! `cargo xtask fuzz`: builds the fuzz targets with coverage counters, and runs them under libFuzzer.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::setup;
use crate::shell::{Run, cargo, root, target};

/// Each target of `tests/fuzz`, its longest input, and its folders of public samples.
const TARGETS: [(&str, u32, &str); 8] = [
    ("trace", 32_768, ""),
    ("cluster", 32_768, ""),
    ("rings", 8192, ""),
    ("nccl-log", 8192, "nccl-log"),
    ("dumps", 16_384, ""),
    ("topology", 16_384, "topo-xml smi-topo"),
    ("benchmarks", 8192, "nccl-tests nvbandwidth perftest"),
    ("values", 512, ""),
];

const COVERAGE: [&str; 5] = [
    "-Cpasses=sancov-module",
    "-Cllvm-args=-sanitizer-coverage-level=3",
    "-Cllvm-args=-sanitizer-coverage-inline-8bit-counters",
    "-Cllvm-args=-sanitizer-coverage-pc-table",
    "-Cllvm-args=-sanitizer-coverage-trace-compares",
];

#[derive(clap::Args)]
pub struct Options {
    /// Run only these targets
    #[arg(long, value_delimiter = ',', value_parser = TARGETS.map(|target| target.0))]
    only: Vec<String>,
    /// How long each runs
    #[arg(long, default_value = "10m", value_parser = humantime::parse_duration)]
    time: Duration,
}

fn build() -> Result<PathBuf> {
    setup::packages(&["clang-14", "libclang-rt-14-dev"])?;
    // With a target named, cargo leaves the counters out of build scripts and macros.
    let host = Command::new("rustc").args(["--print", "host-tuple"]).text()?;
    let folder = target().join("fuzz/build");
    cargo()
        .args(["build", "--package=commprobe-fuzz", "--config=profile.dev.opt-level=1"])
        .args(["--target", host.trim()])
        .env("CARGO_TARGET_DIR", &folder)
        .env("CARGO_ENCODED_RUSTFLAGS", COVERAGE.join("\x1f"))
        .run()?;
    let built = folder.join(host.trim()).join("debug/libcommprobe_fuzz.a");
    let fuzzer = target().join("fuzz/fuzzer");
    fs::create_dir_all(target().join("fuzz"))?;
    // One that is running cannot be overwritten.
    let _ = fs::remove_file(&fuzzer);
    let mut link = Command::new("clang-14");
    link.args(["-fsanitize=fuzzer", "-Wl,-u,LLVMFuzzerInitialize,--gc-sections", "-o"]);
    link.args([&fuzzer, &built]).run()?;
    Ok(fuzzer)
}

/// A hang or a lack of memory ends libFuzzer, so it is started until the time is up.
fn fuzz(
    fuzzer: &Path,
    (name, longest, samples): (&str, u32, &str),
    time: Duration,
) -> Result<bool> {
    let (folder, end) = (target().join("fuzz").join(name), Instant::now() + time);
    let _ = fs::remove_dir_all(folder.join("findings"));
    ["corpus", "findings"].iter().try_for_each(|inner| fs::create_dir_all(folder.join(inner)))?;
    let samples = samples.split_whitespace().map(|it| root().join("../shared/samples").join(it));
    let samples = Vec::from_iter(samples.filter(|folder| folder.exists()));
    let log = File::create(folder.join("log"))?;
    let findings = || fs::read_dir(folder.join("findings")).map(Iterator::count);
    while let left @ 1.. = end.saturating_duration_since(Instant::now()).as_secs() {
        let mut command = Command::new(fuzzer);
        command.current_dir(&folder).env("COMMPROBE_FUZZ_TARGET", name);
        command.stdout(Stdio::null()).stderr(log.try_clone()?);
        command.args([
            "-close_fd_mask=3",
            "-timeout=20",
            "-rss_limit_mb=1024",
            "-print_final_stats=1",
            // With this many edges, its bookkeeping would take most of the time.
            "-entropic=0",
        ]);
        command.args([format!("-max_total_time={left}"), format!("-max_len={longest}")]);
        let status =
            command.args(["-artifact_prefix=findings/", "corpus"]).args(&samples).status()?;
        ensure!(status.success() || findings()? > 0, "see {}/log", folder.display());
    }
    let log = String::from_utf8_lossy(&fs::read(folder.join("log"))?).into_owned();
    let runs = log.lines().filter_map(|line| line.strip_prefix("stat::number_of_executed_units:"));
    let runs: u64 = runs.filter_map(|count| count.trim().parse::<u64>().ok()).sum();
    let edges =
        log.rsplit(" cov: ").next().and_then(|rest| rest.split(' ').next()).context("no log")?;
    println!("{name:<12} {runs:>9} inputs {edges:>7} edges {:>4} files of findings", findings()?);
    Ok(findings()? == 0)
}

pub fn run(options: &Options) -> Result<()> {
    let (fuzzer, mut is_clean) = (build()?, true);
    for chosen in TARGETS {
        if options.only.is_empty() || options.only.iter().any(|name| name == chosen.0) {
            is_clean &= fuzz(&fuzzer, chosen, options.time)?;
        }
    }
    ensure!(is_clean, "the inputs are in {}/fuzz/*/findings", target().display());
    Ok(())
}
