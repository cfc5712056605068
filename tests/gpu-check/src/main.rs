//! Checks the `commprobe` beside it on a host with a real GPU, a real NIC, or both: the CUDA
//! collectives, a real NCCL job, and the tap and uprobes on the NIC's provider.

mod nccl;
mod verbs;

use std::env;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

const COLLECTIVES: [&str; 9] = [
    "all-reduce",
    "all-reduce --algo tree",
    "all-reduce --algo hierarchical",
    "all-reduce --algo direct",
    "reduce-scatter",
    "all-gather",
    "broadcast",
    "all-to-all",
    "ping-pong",
];
/// Zero, one element, and sizes that no rank count divides.
const SIZES: &str = "-b 0 -e 6M -f 7 -n 3 -w 1";

struct Bundle {
    folder: PathBuf,
}

impl Bundle {
    fn commprobe(&self, words: &str) -> Result<Command> {
        let given = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let libraries = env::split_paths(&given).filter(|path| !path.as_os_str().is_empty());
        let mut command = Command::new(self.folder.join("commprobe"));
        command
            .env("LD_LIBRARY_PATH", env::join_paths(libraries.chain([self.folder.join("lib")]))?);
        command.args(words.split(' '));
        Ok(command)
    }

    fn collective(&self, words: &str) -> Result<String> {
        let sweep =
            json(&mut self.commprobe(&format!("bench {words} --device cuda {SIZES} --json"))?)?;
        let rows = sweep["rows"].as_array().context("no rows")?;
        ensure!(rows.len() > 3 && rows.iter().all(|row| row["wrong"] == 0), "wrong results");
        let last = &rows[rows.len() - 1];
        let phases = &last["phases_ns"]["within_hosts"];
        ensure!(
            phases["pickup"].is_u64() && phases["handoff"].is_u64(),
            "the GPU's stamps are missing"
        );
        Ok(format!(
            "{}, {:.1} µs at 4 B, {:.2} GB/s, clock within {} ns",
            sweep["gpu_path"].as_str().unwrap_or("?"),
            rows[1]["time_us"].as_f64().unwrap_or(f64::NAN),
            last["busbw_gb_s"].as_f64().unwrap_or(f64::NAN),
            last["gpu"]["clock_error_ns"],
        ))
    }

    fn nccl_job(&self, over_verbs: bool) -> Result<String> {
        let mut tracer =
            self.commprobe("trace collective --probe tap --force -o nccl.trace --json --steps --")?;
        tracer.env("NCCL_IB_DISABLE", if over_verbs { "0" } else { "1" });
        let report = json(tracer.arg(env::current_exe()?).arg("nccl-job"))?;
        let steps = report["steps"].as_array().context("no steps")?;
        let named: Vec<_> =
            steps.iter().map(|step| &step["nccl"]).filter(|named| !named.is_null()).collect();
        let ranks = [0, 1].map(|rank| named.iter().filter(|step| step["rank"] == rank).count());
        ensure!(
            ranks.iter().all(|steps| *steps >= nccl::COLLECTIVES),
            "the ranks have {ranks:?} named steps"
        );
        ensure!(report["capture"]["lost_events"] == 0, "events were lost");
        Ok(format!("{} steps, in nccl.trace", named.len()))
    }
}

fn json(command: &mut Command) -> Result<Value> {
    let output = command.output().context("cannot run commprobe")?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(serde_json::from_slice(&output.stdout)?)
}

fn check_all() -> Result<bool> {
    let folder = env::current_exe()?.parent().map(Path::to_owned).context("no folder")?;
    let (bundle, mut is_well) = (Bundle { folder }, true);
    let mut tell = |name: &str, result: Result<String>| {
        is_well &= result.is_ok();
        match result {
            Ok(detail) => println!("ok      {name}: {detail}"),
            Err(error) => println!("FAILED  {name}: {error:#}"),
        }
    };
    let has_rdma =
        std::fs::read_dir("/sys/class/infiniband").is_ok_and(|mut nics| nics.next().is_some());
    if nccl::has_driver() {
        let verbs = if has_rdma { &["verbs", "verbs --no-gdr"][..] } else { &[] };
        for transport in ["p2p", "shm", "tcp"].iter().chain(verbs) {
            for (collective, ranks) in COLLECTIVES.iter().zip([2, 3, 4].iter().cycle()) {
                let words = format!("{collective} --ranks {ranks} --transport {transport}");
                tell(&words, bundle.collective(&words));
            }
        }
        tell("NCCL, two ranks over sockets", bundle.nccl_job(false));
        if has_rdma {
            tell("NCCL, two ranks over verbs", bundle.nccl_job(true));
        }
    } else {
        println!("skipped CUDA and NCCL: this host has no NVIDIA driver");
    }
    if !has_rdma {
        println!("skipped verbs and GPUDirect RDMA: this host has no RDMA device");
    } else if !verbs::is_installed() {
        println!("skipped the tap and uprobes on the NIC: install {}", verbs::PROGRAM);
    } else {
        let is_root = std::fs::metadata("/proc/self")?.uid() == 0;
        let nic = verbs::flags_for_a_nic(&bundle).context("the collective over verbs fails")?;
        for probe in ["tap", "uprobe"] {
            for flags in [nic.clone(), format!("{nic} -N")] {
                let name = format!("{} {flags} by {probe}", verbs::PROGRAM);
                match probe == "tap" || is_root {
                    true => tell(&name, verbs::counted(&bundle, probe, &flags)),
                    false => println!("skipped {name}: it needs root"),
                }
            }
        }
    }
    Ok(is_well)
}

fn main() -> Result<ExitCode> {
    let is_well = match env::args().skip(1).collect::<Vec<_>>().as_slice() {
        [job] if job == "nccl-job" => nccl::launch()?,
        [job, rank] if job == "nccl-rank" => nccl::take_part(rank.parse()?).map(|()| true)?,
        _ => check_all()?,
    };
    Ok(if is_well { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
