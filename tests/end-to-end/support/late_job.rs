//! Running `tests/late-jobs` and the whole NCCL job: real jobs, whose fault changes while they run.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::process::Command;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use super::{Background, Scratch, driver, needs, wait_for};

const COUNT_AT: u64 = 32;
/// DDP's ranks note here how long each of their latest iterations' own work took.
const WORK_AT: u64 = 40;
const KEPT_ITERATIONS: u64 = 4096;
const MOST_RANKS: u64 = 4;
const IN_TURN: i64 = -1;
const ALL: i64 = -2;
const WARM_UP: i64 = 30;
pub const SECONDS: f64 = 1.5;
const SETTLING_S: f64 = 0.25;

#[derive(Clone, Copy, Debug)]
pub enum Program {
    /// With buckets of so many megabytes. Small ones are reduced while the backward pass goes on.
    Ddp(f64),
    DdpWithLoaderWorker,
    /// This Python calls Open MPI.
    Python(&'static str),
    /// With so many microseconds of work in each iteration.
    OpenMpi(u32),
    Mpich(u32),
    /// Each rank works on what the one before has sent, and then all reduce.
    Pipeline,
    /// It starts each all-reduce, works, and then waits for it.
    NonBlocking,
    OpenMpiOnTcp(u32),
    /// With these further words. Its GPUs compute between the collectives.
    Nccl(&'static str),
    NcclWithoutTap(&'static str),
}

/// A job that has no such part computes instead.
#[derive(Clone, Copy, Debug)]
pub enum How {
    Sleeps = 1,
    Computes,
    CollectsGarbage,
    LoadsSlowly,
    HasSlowGpu,
    /// Its sockets drop some of what comes in. Only MPI has this.
    DropsPackets,
    WaitsForIo,
    WaitsForLock,
    MakesOtherCall,
    /// Only NCCL has this.
    HasOtherSize,
    /// Its sockets drop all that comes in.
    IsCutOff,
    Ends,
}

impl How {
    /// The right reason, and the job's function in which it is.
    pub fn truth(self) -> (&'static str, &'static str) {
        match self {
            Self::Sleeps => ("sleep", "doze"),
            Self::CollectsGarbage => ("gc", "tidy"),
            Self::LoadsSlowly => ("data-loader", "fetch"),
            Self::HasSlowGpu => ("gpu", ""),
            Self::WaitsForIo => ("io", "listen"),
            Self::WaitsForLock => ("lock", "knock"),
            _ => ("compute", "dawdle"),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Fault {
    pub how: How,
    /// Without one, the ranks take turns.
    pub victim: Option<u32>,
    /// In one of so many iterations.
    pub every: u32,
    /// Of the slowed job's time.
    pub share: f64,
}

impl Fault {
    /// For how long to trace it. A rare fault that is long needs time to come up a few times.
    pub fn seconds(&self, healthy_s: f64, ranks: u32) -> f64 {
        let round_s = healthy_s * f64::from(self.every) / (1.0 - self.share);
        // A slight one needs time for its samples.
        SECONDS.max(0.4 / self.share).max(round_s * f64::from((3 * ranks).max(12 / self.every)))
    }
}

pub struct LateJob {
    pub group: Background,
    plan: File,
    pub scratch: Scratch,
}

impl Program {
    /// The ranks take the CPUs in turn.
    pub fn words(self, ranks: u32, all_cpus: &[usize]) -> Vec<String> {
        let cpus = Vec::from_iter(all_cpus.iter().map(usize::to_string)).join(",");
        let file = |name| driver::file(name).display().to_string();
        let open_mpi = format!(
            "mpirun --allow-run-as-root --oversubscribe --bind-to none -n {ranks} {}",
            file("open-mpi-job")
        );
        let line = match self {
            Self::Ddp(bucket) => format!(
                "{} --standalone --local-addr 127.0.0.1 --nproc-per-node {ranks} {} {cpus} {bucket} 256",
                file("torchrun"),
                file("ddp.py")
            ),
            Self::DdpWithLoaderWorker => {
                Self::Ddp(25.0).words(ranks, all_cpus).join(" ") + " worker"
            }
            Self::Python(python) => {
                let program = format!("{} {}", file(python), file("any_python.py"));
                format!("{} {cpus}", open_mpi.replace(&file("open-mpi-job"), &program))
            }
            Self::OpenMpi(work_us) => format!("{open_mpi} {cpus} {work_us} even"),
            Self::Pipeline => format!("{open_mpi} {cpus} 2000 pipeline"),
            Self::NonBlocking => format!("{open_mpi} {cpus} 3000 non-blocking"),
            Self::OpenMpiOnTcp(work_us) => {
                let tcp = "--mca pml ob1 --mca btl tcp,self --mca btl_tcp_if_include lo";
                format!("{} {cpus} {work_us} even", open_mpi.replace("-n ", &format!("{tcp} -n ")))
            }
            Self::Nccl(words) | Self::NcclWithoutTap(words) => {
                let job = file("nccl-job");
                format!(
                    "{job} {words} --ranks {ranks} --cpus {cpus} --rounds 0 --compute 3ms --plan plan"
                )
            }
            Self::Mpich(work_us) => {
                let launcher = fs::canonicalize(file("mpiexec.hydra")).unwrap();
                format!(
                    "{} -n {ranks} {} {cpus} {work_us} even",
                    launcher.display(),
                    file("mpich-job")
                )
            }
        };
        line.split(' ').map(String::from).collect()
    }
}

impl LateJob {
    pub fn start(program: Program, ranks: u32) -> Self {
        Self::start_on(program, ranks, &needs::allowed_cpus()[..2])
    }

    /// Only [`Program::Nccl`] gets the dormant tap.
    pub fn start_on(program: Program, ranks: u32, cpus: &[usize]) -> Self {
        let starter = |scratch: &Scratch| {
            let mut command = scratch.program("env", "");
            if let Program::Nccl(_) = program {
                command.envs(scratch.tap_environment());
            }
            command
        };
        Self::start_by(starter, &program.words(ranks, cpus))
    }

    /// Under a tracer, whose report [`Self::report_after`] gives.
    pub fn launch(program: Program, ranks: u32) -> Self {
        let words = program.words(ranks, &needs::allowed_cpus()[..2]);
        Self::start_by(|scratch| scratch.tracer("--"), &words)
    }

    /// Of the trace so far.
    pub fn report_after(&self, seconds: f64) -> Value {
        std::thread::sleep(Duration::from_secs_f64(seconds));
        self.scratch.json()
    }

    /// The words are added to a command that runs them. It returns once the job has warmed up.
    pub fn start_by(starter: impl FnOnce(&Scratch) -> Command, words: &[String]) -> Self {
        let scratch = Scratch::new();
        let size = WORK_AT + 8 * KEPT_ITERATIONS * MOST_RANKS;
        fs::write(scratch.path("plan"), vec![0; size as usize]).unwrap();
        let plan = File::options().read(true).write(true).open(scratch.path("plan")).unwrap();
        let mut command = starter(&scratch);
        command.args(words).envs([("GLOO_SOCKET_IFNAME", "lo"), ("OMP_NUM_THREADS", "1")]);
        command
            .env("PYTHONDONTWRITEBYTECODE", "1")
            .env("OMPI_MCA_orte_allowed_exit_without_sync", "1");
        let mut job = Self { group: Background::start(&mut command), plan, scratch };
        wait_for("the job's first iterations", || {
            assert_eq!(job.group.0.try_wait().unwrap(), None, "{words:?} has ended");
            (job.iterations() > WARM_UP).then_some(())
        });
        job
    }

    pub fn iterations(&self) -> i64 {
        let mut count = [0; 8];
        self.plan.read_exact_at(&mut count, COUNT_AT).unwrap();
        i64::from_ne_bytes(count)
    }

    /// Also gives the seconds that an iteration took meanwhile, by the job's own count.
    pub fn timed<T>(&self, work: impl FnOnce() -> T) -> (T, f64) {
        let (start, before, result) = (Instant::now(), self.iterations(), work());
        (result, start.elapsed().as_secs_f64() / (self.iterations() - before) as f64)
    }

    /// For how long the rank's work outlasted every other's in these iterations, by the job's own clock.
    pub fn slowest_for_s(&self, rank: u64, ranks: u64, iterations: Range<i64>) -> f64 {
        let work_s = |iteration: i64, rank| {
            let (mut bytes, place) = ([0; 8], iteration as u64 % KEPT_ITERATIONS * ranks + rank);
            self.plan.read_exact_at(&mut bytes, WORK_AT + 8 * place).unwrap();
            f64::from_ne_bytes(bytes)
        };
        let lead_s = |iteration| {
            let others = (0..ranks).filter(|it| *it != rank).map(|it| work_s(iteration, it));
            (work_s(iteration, rank) - others.fold(0.0, f64::max)).max(0.0)
        };
        iterations.map(lead_s).sum()
    }

    pub fn iteration_s(&self) -> f64 {
        self.timed(|| std::thread::sleep(Duration::from_millis(400))).1
    }

    /// `healthy_s` is an iteration's time without it.
    pub fn inflict(&self, fault: Fault, healthy_s: f64) {
        let delay_s = healthy_s * f64::from(fault.every) * fault.share / (1.0 - fault.share);
        let victim = fault.victim.map_or(IN_TURN, i64::from);
        self.write([fault.how as i64, victim, (delay_s * 1e6) as i64, fault.every.into()]);
    }

    /// In one iteration soon, for ten minutes, and without a victim in all ranks. It returns once that has begun.
    pub fn strike(&self, how: How, victim: Option<u32>) {
        let at = self.iterations() + 20;
        self.write([how as i64, victim.map_or(ALL, i64::from), 600_000_000, at]);
        wait_for("the fault", || (self.iterations() >= at - 1).then_some(()));
        std::thread::sleep(Duration::from_millis(200));
    }

    fn write(&self, plan: [i64; 4]) {
        let [how, rest @ ..] = plan.map(i64::to_ne_bytes);
        self.plan.write_all_at(rest.as_flattened(), 8).unwrap();
        self.plan.write_all_at(&how, 0).unwrap();
    }

    pub fn heal(&self) {
        self.plan.write_all_at(&[0; 8], 0).unwrap();
        let next = self.iterations() + 2;
        wait_for("the job to recover", || (self.iterations() >= next).then_some(()));
    }

    /// With an iteration's seconds. Those leave out the tracer's start and end, which take the job's CPUs.
    pub fn timed_sample(&self, seconds: f64) -> (Value, f64) {
        let mut tracer = self.scratch.attach(&format!("-p {} -d {seconds}", self.group.pid()));
        let sleep = |seconds| std::thread::sleep(Duration::from_secs_f64(seconds));
        sleep(SETTLING_S);
        let ((), iteration_s) = self.timed(|| sleep(seconds - SETTLING_S));
        assert!(tracer.0.wait().unwrap().success());
        (self.scratch.json(), iteration_s)
    }

    pub fn sample(&self, seconds: f64) -> Value {
        self.scratch
            .record(&mut self.scratch.tracer(&format!("-p {} -d {seconds}", self.group.pid())));
        self.scratch.json()
    }

    pub fn pid_of(&self, rank: u32) -> Pid {
        let is_it = |pid: &Pid| commprobe_host::process::rank(pid.as_raw() as u32) == Some(rank);
        self.pids().into_iter().find(is_it).unwrap()
    }

    /// Its processes, which are those that work in its folder.
    fn pids(&self) -> Vec<Pid> {
        let folder = fs::canonicalize(self.scratch.path(".")).unwrap();
        let all = procfs::process::all_processes().unwrap().flatten();
        all.filter(|it| it.cwd().is_ok_and(|own| own == folder))
            .map(|it| Pid::from_raw(it.pid))
            .collect()
    }
}

/// Launchers put their ranks in process groups of their own.
impl Drop for LateJob {
    fn drop(&mut self) {
        self.pids().into_iter().for_each(|pid| _ = kill(pid, Signal::SIGKILL));
    }
}

/// The innermost frame of the user's, in the first of a finding's stacks.
pub fn own_frame(finding: &Value) -> &Value {
    let mut frames = finding["stacks"][0]["frames"].as_array().into_iter().flatten();
    frames.find(|frame| frame["own"] == true).unwrap_or(&Value::Null)
}
