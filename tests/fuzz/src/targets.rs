//! What is fuzzed. Most targets run whole commands, so that analysis and views get odd values too.

use std::fs;
use std::path::Path;

use anyhow::Result;
use commprobe::pin::record::Record;
use commprobe_host::launcher::Task;
use commprobe_testing::sysroot::Sysroot;
use commprobe_topology::BusId;
use commprobe_topology::cpu_list::CpuSet;

use crate::capture;
use crate::command_line::{parse_as_every_value, run};
use crate::loose_trace::{split, to_loose, to_trace};

pub struct Target {
    pub name: &'static str,
    pub seeds: fn() -> Result<Vec<Vec<u8>>>,
    /// The input is also in the file `input`.
    pub run: fn(&[u8]) -> Result<()>,
}

pub static ALL: [Target; 8] = [
    Target { name: "trace", seeds: trace_seeds, run: trace },
    Target { name: "cluster", seeds: cluster_seeds, run: cluster },
    Target { name: "rings", seeds: || Ok(vec![capture::rings_seed()]), run: rings },
    Target { name: "nccl-log", seeds: log_seeds, run: nccl_log },
    Target { name: "dumps", seeds: dump_seeds, run: dumps },
    Target { name: "topology", seeds: topology_seeds, run: topology },
    Target { name: "benchmarks", seeds: benchmark_seeds, run: benchmarks },
    Target { name: "values", seeds: value_seeds, run: values },
];

const BETWEEN_HOSTS: &[u8] = b"\xff\xfd\xff\xfd";
const PICKLE: &[u8] = b"\x80\x02}(\x8c\x09pg_config}\x8c\x010}\x8c\x05ranks\x8c\x06[0, 1]ss\x8c\x07entries]}q\0(\x8c\x0dprocess_group\x8c\x010\x85\x8c\x11collective_seq_idK\x05uah\0au.";

fn run_one_of(commands: &[&str], input: &[u8]) -> Result<()> {
    run(commands[input.len() % commands.len()])
}

fn fixtures(part_of_path: &str) -> Result<Vec<Vec<u8>>> {
    let (folder, part) = part_of_path.rsplit_once('/').unwrap_or(("", part_of_path));
    let entries =
        fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures").join(folder))?;
    let chosen = entries.flatten().filter(|it| it.file_name().to_string_lossy().contains(part));
    chosen.map(|entry| Ok(fs::read(entry.path())?)).collect()
}

fn all_of(parts: &[&str]) -> Result<Vec<Vec<u8>>> {
    Ok(parts.iter().map(|part| fixtures(part)).collect::<Result<Vec<_>>>()?.concat())
}

fn log_seeds() -> Result<Vec<Vec<u8>>> {
    all_of(&["cases/.log", "cases/.jsonl", "cases/ras-", "cases/graph-dump"])
}

fn dump_seeds() -> Result<Vec<Vec<u8>>> {
    Ok(vec![
        fixtures("cases/dumps/trace_")?[..2].join(BETWEEN_HOSTS),
        [PICKLE; 2].join(BETWEEN_HOSTS),
    ])
}

fn topology_seeds() -> Result<Vec<Vec<u8>>> {
    all_of(&["topo", "cases/fused", "cases/grace", "cases/matrix", "cases/.xml"])
}

fn benchmark_seeds() -> Result<Vec<Vec<u8>>> {
    all_of(&[
        "measurements",
        "cases/osu",
        "cases/test-json",
        "cases/tests-json",
        "cases/column",
        "cases/rank-tag",
    ])
}

fn simulated(flags: &str) -> Result<Vec<Vec<u8>>> {
    let plan = commprobe_simulator::Plan::of(&format!(
        "--hosts 2 --rails 1 --collectives 8 --steps 3 {flags}"
    ));
    commprobe_simulator::run(&plan, |_| Ok(Vec::new()))?
        .1
        .iter()
        .map(|trace| to_loose(trace))
        .collect()
}

fn trace_seeds() -> Result<Vec<Vec<u8>>> {
    let mut seeds = simulated("--plugin --starved 1")?;
    for mut trace in fixtures(".trace")? {
        seeds.push(to_loose(&trace)?);
        trace.truncate(4096);
        seeds.push(trace);
    }
    Ok(seeds)
}

fn trace(input: &[u8]) -> Result<()> {
    fs::write("job.trace", to_trace(input)?)?;
    let commands = [
        "report job.trace",
        "report job.trace --json --steps",
        "report job.trace --steps --html page.html",
        "export job.trace --format perfetto -o -",
        "export job.trace --format csv -o -",
        "export job.trace --format hdr -o -",
        "diff job.trace job.trace",
        "model fit job.trace",
        "topo --from job.trace",
    ];
    run_one_of(&commands, input)
}

fn cluster_seeds() -> Result<Vec<Vec<u8>>> {
    let plans = ["--plugin --starved 1", "--late 0", "--attached --windows", "--slow-nic 1"];
    plans.iter().map(|flags| Ok(simulated(flags)?.join(BETWEEN_HOSTS))).collect()
}

fn cluster(input: &[u8]) -> Result<()> {
    let _ = fs::remove_dir_all("run");
    fs::create_dir("run")?;
    for (number, host) in split(input, BETWEEN_HOSTS).iter().take(4).enumerate() {
        fs::write(format!("run/{number}.trace"), to_trace(host)?)?;
    }
    run_one_of(&["report run", "report run --json --steps", "report run --html page.html"], input)
}

fn rings(input: &[u8]) -> Result<()> {
    capture::rings(input, Path::new("job.trace"))?;
    run("report job.trace")
}

fn nccl_log(input: &[u8]) -> Result<()> {
    run_one_of(
        &["doctor --log input", "doctor --log input --json", "topo channels --log input"],
        input,
    )
}

fn dumps(input: &[u8]) -> Result<()> {
    let mut command = "doctor --log".to_owned();
    for (rank, dump) in split(input, BETWEEN_HOSTS).into_iter().take(4).enumerate() {
        fs::write(format!("trace_{rank}"), dump)?;
        command += &format!(" trace_{rank}");
    }
    run(&command)
}

fn topology(input: &[u8]) -> Result<()> {
    let commands = [
        "topo tree --from input",
        "topo matrix --from input",
        "topo dot --from input",
        "topo --json --from input",
        "topo diff input input",
        "topo channels --from input",
        "topo channels --from input --hosts 1 --without GPU0",
        "topo dot --channels --from input",
        "doctor --from input",
        "model predict all-reduce --ranks 4 --bytes 1M --from input",
    ];
    run_one_of(&commands, input)
}

fn benchmarks(input: &[u8]) -> Result<()> {
    let commands = [
        "model fit input",
        "model fit input --json",
        "model predict all-reduce --ranks 8 --bytes 1M --fit input",
    ];
    run_one_of(&commands, input)
}

fn value_seeds() -> Result<Vec<Vec<u8>>> {
    let texts = [
        "0-3,8",
        "ffffffff,00000001",
        "0000:17:00.0",
        "8(x2)",
        "25GB/s",
        "16.0 GT/s PCIe",
        "run/%h-%r.trace",
        "bench\nall-reduce\n--delay\npoll=200us@1",
        "doctor\n--ignore\nfar-nic",
    ];
    // A struct with one member, and an empty table of strings.
    let btf = [0x1_eb9f_u32, 24, 0, 24, 24, 1, 0, 4 << 24 | 1, 8, 0, 1, 0, 0];
    let btf = btf.into_iter().flat_map(u32::to_ne_bytes).collect();
    Ok(texts.map(Vec::from).into_iter().chain(fixtures("pin")?).chain([btf]).collect())
}

/// The small parsers: of arguments, variables, sysfs, BTF and `pin`'s record.
fn values(input: &[u8]) -> Result<()> {
    thread_local!(static HOST: Sysroot = small_host());
    let text = String::from_utf8_lossy(input);
    capture::btf(input);
    parse_as_every_value(&text);
    let _ = (CpuSet::from_list(&text), CpuSet::from_mask(&text), BusId::parse(&text));
    let _ = Record::parse(input);
    Task::find(|name| Some(if name.contains("LOCAL") { text.to_string() } else { "1".into() }));
    HOST.with(|host| {
        let files = files_in(host.path());
        let file = &files[input.len() % files.len()];
        let original = fs::read(file)?;
        fs::write(file, input)?;
        let ran = run(&format!("doctor --sysroot {}", host.path().display()));
        fs::write(file, original).map_err(Into::into).and(ran)
    })
}

fn small_host() -> Sysroot {
    let host = Sysroot::new(&["0-3"]);
    host.gpu("0000:10:01.0/0000:11:00.0", 0);
    host.nic("mlx5_0", "0000:10:02.0/0000:12:00.0", 0);
    host
}

fn files_in(folder: &Path) -> Vec<std::path::PathBuf> {
    let mut paths =
        Vec::from_iter(fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.path()));
    paths.retain(|path| !path.is_symlink());
    paths.sort();
    paths
        .into_iter()
        .flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] })
        .collect()
}
