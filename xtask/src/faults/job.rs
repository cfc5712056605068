//! Starts a workload with two ranks, and with the faults that are set at launch.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;

use super::plan::{Fault, Plan, Probe, Site, Workload, pick};
use super::process::{Group, pin, threads, wait_for};
use super::trial::Rig;
use crate::workloads;

/// In the lab, a CPU on the node that has no RDMA device.
pub const FAR_CPU: usize = 2;

pub struct Rank {
    pub number: usize,
    pub pid: u32,
    pub proxy: u32,
    pub cpu: usize,
}

pub struct Job {
    pub ranks: Vec<Rank>,
    _groups: Vec<Group>,
}

impl Job {
    pub fn start(rig: &Rig, plan: &Plan) -> Result<Self> {
        let random = &mut Rng::with_seed(!plan.seed);
        let (mut ranks, mut groups) = (Vec::new(), Vec::new());
        if plan.workload == Workload::Ring {
            groups.push(ring(rig, plan, random)?);
        }
        let shape = nccl_shape(rig.site, plan, random);
        let alone = plan.injected.iter().find(|injected| injected.fault.needs_spare_cpu());
        for number in
            (0..2).filter(|number| alone.is_none_or(|injected| injected.victim == *number))
        {
            let cpu =
                if plan.on(number, Fault::FarCpu).is_some() { FAR_CPU } else { rig.cpus[number] };
            let pid = match plan.workload {
                Workload::Ring => groups[0].member(&format!("rank{number}"))?,
                Workload::Nccl => groups.push_mut(nccl(rig, plan, number, cpu, &shape)?).pid(),
                Workload::Perftest => groups.push_mut(perftest(rig, plan, number, cpu)?).pid(),
            };
            let proxy = threads(pid)
                .into_iter()
                .find(|thread| thread.1 == "proxy")
                .map_or(pid, |thread| thread.0);
            ranks.push(Rank { number, pid, proxy, cpu });
        }
        // The ring pins its own ranks as it starts, and perftest has yet to connect.
        std::thread::sleep(Duration::from_millis(if rig.site == Site::Lab { 1000 } else { 100 }));
        for rank in &ranks {
            pin(rank.proxy, rank.cpu)?;
            if plan.has(Fault::SleepingProxy) {
                pin(rank.pid, rig.cpus[1 - rank.number])?;
            }
        }
        Ok(Self { ranks, _groups: groups })
    }

    pub fn rank(&self, number: usize) -> Result<&Rank> {
        self.ranks.iter().find(|rank| rank.number == number).context("no such rank")
    }
}

/// Natively the ring runs on both CPUs. In the lab its memory must be near the NIC.
fn ring(rig: &Rig, plan: &Plan, random: &mut Rng) -> Result<Group> {
    let (mut command, transport) = match rig.site {
        Site::Native => (Command::new("env"), "shm"),
        Site::Lab => (Command::new("taskset"), "verbs"),
    };
    command.args((rig.site == Site::Lab).then_some("3")).arg(&rig.commprobe);
    let (compute_us, bytes) = (random.u32(50..400), pick(random, &["1K", "16K", "64K"]));
    command.args(format!("bench all-reduce --ranks 2 --proxy inline -d 120 --transport {transport} --compute {compute_us}us -b {bytes}").split(' '));
    for late in plan.injected.iter().filter(|injected| injected.fault == Fault::LateCompute) {
        command.arg(format!(
            "--delay=handoff={:.0}us@{}",
            late.scaled(300.0, 20_000.0),
            late.victim
        ));
    }
    Group::start(command.stdout(Stdio::null()).stderr(Stdio::null()))
}

fn nccl_shape(site: Site, plan: &Plan, random: &mut Rng) -> String {
    let shapes = [
        "--sizes 4096",
        "--sizes 65536 --channels 2 --depth 2",
        "--sizes 262144 --channels 4 --depth 4",
    ];
    // A full pipeline hides stalls of a few microseconds, so there they would be no fault.
    let is_brief = plan.has(Fault::Migrations) || plan.has(Fault::SleepingProxy);
    pick(random, if site == Site::Lab || is_brief { &shapes[..1] } else { &shapes }).to_owned()
}

/// A command for one rank, on its CPU.
fn placed(rig: &Rig, plan: &Plan, number: usize, cpu: usize) -> Command {
    let mut command = Command::new("taskset");
    command.args(["-c", &cpu.to_string()]).env("RANK", number.to_string());
    if plan.on(number, Fault::FarMemory).is_some() {
        command.args(["numactl", "--membind=1"]);
    }
    if plan.probe == Probe::Tap {
        command.envs(rig.tap_environment.iter().cloned());
    }
    command.stdout(Stdio::null()).stderr(Stdio::null());
    command
}

/// NCCL's own transport. Each rank has both ends of its connections, so the ranks do not wait for
/// one another.
fn nccl(rig: &Rig, plan: &Plan, number: usize, cpu: usize, shape: &str) -> Result<Group> {
    let (mut command, folder) = (placed(rig, plan, number, cpu), workloads::folder());
    command.arg(folder.join("nccl-driver")).arg("transport").arg(folder.join("libnccl-2.27.5.so"));
    command.args(["--collectives", "0"]).args(shape.split(' ')).env("NCCL_SOCKET_IFNAME", "lo");
    match rig.site {
        Site::Native => {
            command.env("NCCL_IB_HCA", format!("mock_{number}")).envs(workloads::mock_environment())
        }
        Site::Lab => command.env("NCCL_IB_HCA", "rxe0").env("NCCL_IB_GID_INDEX", "1"),
    };
    command.args(plan.on(number, Fault::OneCpu).map(|_| "--main=spins"));
    command.args(plan.on(number, Fault::SleepingProxy).map(|_| "--main=submits"));
    if let Some(slow) = plan.on(number, Fault::SlowLink) {
        // Only large transfers feel a lower rate.
        let (name, value) = match shape.contains("--depth") && slow.seed.is_multiple_of(2) {
            true => ("MOCK_PICOSECONDS_PER_BYTE", slow.scaled(160.0, 800.0)),
            false => ("MOCK_FLIGHT_DELAY_NS", slow.scaled(400e3, 2e6)),
        };
        command.env(name, format!("{value:.0}"));
    }
    let mut group = Group::start(command.stdin(Stdio::piped()).stdout(Stdio::piped()))?;
    let mut line = String::new();
    BufReader::new(group.0.stdout.as_mut().context("no output")?).read_line(&mut line)?;
    ensure!(line == "ready\n", "NCCL's transport did not start");
    Ok(group)
}

/// Rank 0 is the server.
fn perftest(rig: &Rig, plan: &Plan, number: usize, cpu: usize) -> Result<Group> {
    let program = pick(&mut Rng::with_seed(plan.seed), &["ib_send_lat", "ib_write_lat"]);
    let port = 18_000 + plan.seed % 1000 + 1000 * plan.probe as u64;
    let mut command = placed(rig, plan, number, cpu);
    command
        .args(format!("{program} -F -x 1 -s 512 -n 2000000 -p {port}").split(' '))
        .args((number == 1).then_some("127.0.0.1"));
    let group = Group::start(&mut command)?;
    let state = if number == 0 {
        procfs::net::TcpState::Listen
    } else {
        procfs::net::TcpState::Established
    };
    let sockets = || [procfs::net::tcp(), procfs::net::tcp6()].into_iter().flatten().flatten();
    wait_for(program, || {
        sockets()
            .find(|socket| u64::from(socket.local_address.port()) == port && socket.state == state)
    })?;
    Ok(group)
}
