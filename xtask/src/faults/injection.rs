//! The faults that are brought about while a job runs. Those that change the system run only in the lab.

use std::fs;
use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result};
use fastrand::Rng;
use nix::sys::signal::Signal;

use super::disturbers::Disturber;
use super::job::{FAR_CPU, Job};
use super::plan::{Fault, Injected, pick};
use super::process::{pin, signal, wait_for};
use super::trial::Rig;
use crate::shell::Run;

const TASK_NAMES: [&str; 4] = ["updatedb", "log_shipper", "python3", "node_exporter"];
const USUAL_SCANNING_MS: [f64; 3] = [1000.0, 1000.0, 60_000.0];
const STEERING: &str = "/sys/class/net/lo/queues/rx-0/rps_cpus";

impl Injected {
    /// The name that a finding must give, where there is one.
    pub fn culprit(&self) -> Option<&'static str> {
        match self.fault {
            Fault::BusyTask => Some(pick(&mut Rng::with_seed(self.seed), &TASK_NAMES)),
            Fault::DataLoaders => Some("pt_data_worker"),
            Fault::OneCpu => Some("nccl-driver"),
            Fault::Interrupts => Some("soft NET_RX"),
            _ => None,
        }
    }

    /// Keeps the fault up until `is_over`, and then undoes it.
    pub fn inflict(&self, rig: &Rig, job: &Job, is_over: &AtomicBool) -> Result<()> {
        let (victim, random) = (job.rank(self.victim)?, &mut Rng::with_seed(self.seed));
        let pause = |us: f64| -> Result<()> {
            sleep(Duration::from_secs_f64(us / 1e6));
            Ok(())
        };
        let repeat = |step: &mut dyn FnMut() -> Result<()>| {
            while !is_over.load(Relaxed) {
                step()?;
            }
            Ok(())
        };
        let wait = || repeat(&mut || pause(50_000.0));
        match self.fault {
            Fault::BusyTask | Fault::DataLoaders => {
                let count = if self.fault == Fault::BusyTask { 1 } else { random.u32(2..5) };
                let (work_us, share) =
                    (random.u64(300..5000), self.scaled(0.2, 1.0) / f64::from(count));
                let (name, rest_us) = (
                    self.culprit().unwrap_or_default(),
                    (work_us as f64 * (1.0 / share - 1.0)) as u64,
                );
                let start = |_| {
                    Disturber::Busy { name: name.to_owned(), cpu: victim.cpu, work_us, rest_us }
                        .start()
                };
                let _tasks = (0..count).map(start).collect::<Result<Vec<_>>>()?;
                wait()
            }
            Fault::Migrations => {
                let mut cpus = rig.cpus.iter().cycle();
                repeat(&mut || {
                    pin(victim.proxy, *cpus.next().context("no CPU")?)?;
                    pause(self.scaled(300.0, 50.0))
                })
            }
            Fault::Pauses | Fault::PausesInTurn => repeat(&mut || {
                let rank = if self.fault == Fault::Pauses {
                    victim
                } else {
                    &job.ranks[random.usize(..job.ranks.len())]
                };
                let length_us = random.f64() * 28_000.0 + 2000.0;
                signal(rank.pid, Signal::SIGSTOP)?;
                pause(length_us)?;
                signal(rank.pid, Signal::SIGCONT)?;
                pause(length_us * (1.0 / self.scaled(0.15, 0.5) - 1.0))
            }),
            Fault::Stop | Fault::StopPeer => signal(victim.pid, Signal::SIGSTOP),
            Fault::Kill => signal(victim.pid, Signal::SIGKILL),
            Fault::WrongKey => signal(victim.pid, Signal::SIGUSR1),
            Fault::QuotaV1 | Fault::QuotaV2 => self.impose_quota(victim.pid),
            Fault::Interrupts => {
                fs::write(STEERING, format!("{:x}", 1 << victim.cpu))?;
                let _flood = Disturber::Flood { cpu: FAR_CPU }.start()?;
                wait().and_then(|()| Ok(fs::write(STEERING, "0")?))
            }
            Fault::PcieError => (0..random.u32(1..5)).try_for_each(|_| {
                // The port takes one at a time.
                pause(200_000.0)?;
                inject_pcie_error()
            }),
            Fault::OneCpu
            | Fault::SleepingProxy
            | Fault::LateCompute
            | Fault::SlowLink
            | Fault::FarCpu
            | Fault::Balancing
            | Fault::FarMemory => Ok(()),
        }
    }

    fn impose_quota(&self, pid: u32) -> Result<()> {
        let quota_us = self.scaled(50_000.0, 15_000.0) as u32;
        let (root, file, value) = match self.fault {
            Fault::QuotaV1 => (CGROUP_V1, "cpu.cfs_quota_us", quota_us.to_string()),
            _ => (CGROUP_V2, "cpu.max", format!("{quota_us} 100000")),
        };
        let folder = format!("{root}/job");
        fs::create_dir(&folder)?;
        fs::write(format!("{folder}/{file}"), value)?;
        Ok(fs::write(format!("{folder}/cgroup.procs"), pid.to_string())?)
    }

    /// Before the job starts. The CPU controller serves one version of cgroups at a time.
    pub fn prepare(&self) -> Result<()> {
        let succeeds =
            |outcome: std::io::Result<bool>| outcome.ok().filter(|is_done| *is_done).map(drop);
        match self.fault {
            Fault::Balancing => set_scanning([100.0, 10.0, self.scaled(200.0, 20.0)]),
            Fault::QuotaV2 => wait_for("cgroups v2", || {
                succeeds(
                    fs::write(format!("{CGROUP_V2}/cgroup.subtree_control"), "+cpu").map(|()| true),
                )
            }),
            Fault::QuotaV1 => wait_for("cgroups v1", || {
                fs::create_dir_all(CGROUP_V1).ok()?;
                succeeds(
                    Command::new("mount")
                        .args(["-t", "cgroup", "-o", "cpu", "cpu", CGROUP_V1])
                        .output()
                        .map(|output| output.status.success()),
                )
            }),
            _ => Ok(()),
        }
    }

    /// Once the job is gone.
    pub fn tidy(&self) -> Result<()> {
        let remove =
            |root| wait_for("an empty cgroup", || fs::remove_dir(format!("{root}/job")).ok());
        match self.fault {
            Fault::Balancing => set_scanning(USUAL_SCANNING_MS),
            Fault::QuotaV2 => remove(CGROUP_V2).and_then(|()| {
                Ok(fs::write(format!("{CGROUP_V2}/cgroup.subtree_control"), "-cpu")?)
            }),
            Fault::QuotaV1 => {
                remove(CGROUP_V1)?;
                // A hierarchy whose last group is still being freed outlives its mount.
                let is_bare =
                    |line: &str| line.starts_with("cpu\t") && line.split('\t').nth(2) == Some("1");
                wait_for("a bare hierarchy", || {
                    fs::read_to_string("/proc/cgroups").ok().filter(|all| all.lines().any(is_bare))
                })?;
                Command::new("umount").arg(CGROUP_V1).run()
            }
            _ => Ok(()),
        }
    }
}

const CGROUP_V1: &str = "/run/cgroup-v1";
const CGROUP_V2: &str = "/sys/fs/cgroup";

const DEBUGFS: &str = "/sys/kernel/debug";

pub fn prepare_lab() -> Result<()> {
    Command::new("mount").args(["-t", "debugfs", "debugfs", DEBUGFS]).run()
}

/// A process takes NUMA balancing's delay and periods as it starts.
fn set_scanning(times_ms: [f64; 3]) -> Result<()> {
    let settings = ["scan_delay_ms", "scan_period_min_ms", "scan_period_max_ms"];
    for (setting, ms) in settings.into_iter().zip(times_ms) {
        fs::write(format!("{DEBUGFS}/sched/numa_balancing/{setting}"), format!("{ms:.0}"))?;
    }
    Ok(())
}

/// A corrected error, a bad TLP, on the function below the RDMA device.
fn inject_pcie_error() -> Result<()> {
    const BAD_TLP: u32 = 1 << 6;
    let interface = fs::read_to_string("/sys/class/infiniband/rxe0/parent")?;
    let function = fs::canonicalize(format!("/sys/class/net/{}/device/..", interface.trim()))?;
    let bus = function
        .file_name()
        .and_then(|name| u32::from_str_radix(name.to_str()?.split(':').nth(1)?, 16).ok());
    let record = [bus.context("the NIC has no bus")?, 0, BAD_TLP, 0, 0, 0, 0, 0];
    Ok(fs::write("/dev/aer_inject", record.map(u32::to_ne_bytes).as_flattened())?)
}
