//! `bench`'s flags, and the plan that they make.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use commprobe_bench::{
    Delay, DeviceKind, ELEMENT_BYTES, Launch, Length, MAX_BYTES, MAX_CHANNELS, MAX_LOCAL_RANKS,
    Overrides, Plan, Proxy, Ranks, Transport,
};
use commprobe_model::{Algorithm, Operation};
use commprobe_topology::cpu_list;

use crate::cli::values;

const DEFAULT_SIZES: [u64; 2] = [8, 16 << 20];
const DEFAULT_DURATION: Duration = Duration::from_secs(2);
const PAIR_SIZE: u64 = 64 << 20;
const PAIR_DURATION: Duration = Duration::from_millis(200);
const MAX_SIZES: usize = 4096;
const SLOT_SIZES: std::ops::RangeInclusive<u64> = 64..=64 << 20;
const SHORTEST_TIMEOUT: Duration = Duration::from_millis(100);

/// Run an instrumented collective, check every result, and explain its time
#[derive(clap::Args)]
#[command(after_help = "Examples:
  commprobe bench all-reduce
  commprobe bench all-gather --ranks 8 --device cuda -b 8 -e 1G -f 2 -n 20
  srun -N 2 --ntasks-per-node 8 commprobe bench all-reduce --algo hierarchical
  srun -N 16 commprobe bench --pairs --min-bandwidth 45GB/s")]
pub struct Arguments {
    /// The collective
    #[arg(value_name = "OP", required_unless_present = "pairs")]
    operation: Option<Operation>,
    /// How many processes to start [default: the launcher's, or 2 to 4 to suit the machine]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(MAX_LOCAL_RANKS)))]
    ranks: Option<u32>,
    /// What carries the data [default: shm or p2p within hosts, and verbs or tcp between; on one host, verbs if a port is active]
    #[arg(long)]
    transport: Option<Transport>,
    /// Where the buffers are
    #[arg(long, default_value = "cpu")]
    device: DeviceKind,
    /// Only all-reduce has a choice
    #[arg(long, default_value = "ring", conflicts_with = "pairs")]
    algo: Algorithm,
    /// Ranks in each group of the hierarchical algorithm [default: those of a host]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    group: Option<u32>,
    /// Rings or trees that run side by side [default: 1, or 8 with CUDA]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(MAX_CHANNELS)))]
    channels: Option<u32>,
    /// The largest transfer [default: 32K for CPUs over shm, else 512K]
    #[arg(long, value_name = "SIZE", value_parser = values::bytes)]
    slot_size: Option<u64>,

    /// The first size. Without -e, the only one [default: 8, up to 16M]
    #[arg(short = 'b', long = "minbytes", alias = "bytes", value_name = "SIZE", value_parser = values::bytes, help_heading = "Sizes and length")]
    first: Option<u64>,
    /// The last size
    #[arg(short = 'e', long = "maxbytes", value_name = "SIZE", value_parser = values::bytes, help_heading = "Sizes and length")]
    last: Option<u64>,
    /// Multiply each size by this
    #[arg(short = 'f', long = "stepfactor", value_name = "N", default_value_t = 2, value_parser = value_parser!(u64).range(2..), help_heading = "Sizes and length")]
    factor: u64,
    /// Add this to each size instead
    #[arg(short = 'i', long = "stepbytes", value_name = "SIZE", value_parser = values::bytes, conflicts_with = "factor", help_heading = "Sizes and length")]
    increment: Option<u64>,
    /// Timed collectives of each size
    #[arg(short = 'n', long, value_name = "N", value_parser = value_parser!(u64).range(1..), help_heading = "Sizes and length")]
    iters: Option<u64>,
    /// Untimed collectives before them
    #[arg(
        short = 'w',
        long = "warmup-iters",
        alias = "warmup_iters",
        value_name = "N",
        default_value_t = 5,
        help_heading = "Sizes and length"
    )]
    warmup: u32,
    /// Share this time among the sizes [default: 2s without -n; 200ms for each test of --pairs]
    #[arg(short, long, value_name = "TIME", value_parser = values::duration, help_heading = "Sizes and length")]
    duration: Option<Duration>,
    /// Spin for this long before each collective, as a model would compute, such as 50us
    #[arg(long, value_name = "TIME", default_value = "0", value_parser = values::duration, help_heading = "Sizes and length")]
    compute: Duration,
    /// As in nccl-tests. Each rank has one GPU
    #[arg(short = 'g', long, hide = true)]
    ngpus: Option<u32>,
    /// As in nccl-tests. Every result is checked anyway
    #[arg(short = 'c', long, hide = true)]
    check: Option<u32>,

    /// The NICs of a host's ranks, in turn [default: NCCL's choice for a GPU, else the nearest]
    #[arg(long, value_name = "NAME", value_delimiter = ',', help_heading = "Placement")]
    nic: Vec<String>,
    /// The port's address to use [default: RoCE v2 over IPv4, where there is one]
    #[arg(long, value_name = "N", help_heading = "Placement")]
    gid_index: Option<u8>,
    /// The GPUs of a host's ranks, in turn. Ranks may share one [default: each the next]
    #[arg(long, value_name = "N", value_delimiter = ',', help_heading = "Placement")]
    gpu: Vec<u32>,
    /// Who moves a rank's data [default: thread where there are CPUs for it]
    #[arg(long, help_heading = "Placement")]
    proxy: Option<Proxy>,
    /// The CPUs of a host's proxies, in turn [default: a core each, near the NIC]
    #[arg(long, value_name = "LIST", help_heading = "Placement")]
    proxy_cpu: Option<String>,
    /// Stage a GPU's data in host memory, even where GPUDirect RDMA works
    #[arg(long, help_heading = "Placement")]
    no_gdr: bool,
    /// Follow each verbs receive with a flush read, as GPUDirect RDMA does
    #[arg(long, help_heading = "Placement")]
    flush: bool,

    /// Rank 0's host, at which launched ranks meet [default: from the launcher]
    #[arg(long, value_name = "HOST[:PORT]", help_heading = "Several hosts")]
    pub meet: Option<String>,
    /// Ignore a launcher's variables, such as those that every shell in a training pod has
    #[arg(long, conflicts_with_all = ["meet", "pairs"], help_heading = "Several hosts")]
    pub local: bool,
    /// Give up on a rank that is absent, silent or stuck for this long
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = values::duration, help_heading = "Several hosts")]
    timeout: Duration,
    /// Test every NIC between each pair of hosts, in both directions
    #[arg(long, help_heading = "Several hosts")]
    pub pairs: bool,
    /// With --pairs, exit with 3 if a test is slower than this, such as 45GB/s or 380Gb/s
    #[arg(long, value_name = "RATE", requires = "pairs", value_parser = crate::cli::model::values::gb_s, help_heading = "Several hosts")]
    pub min_bandwidth: Option<f64>,

    /// Print one JSON object
    #[arg(long, help_heading = "Output")]
    pub json: bool,
    /// Also record a trace. %h is the host, %p the pid and %r the rank, which is added where launched ranks would share a name
    #[arg(short, long, value_name = "FILE", help_heading = "Output")]
    pub output: Option<PathBuf>,
    /// Replace the trace if it exists
    #[arg(long, requires = "output", help_heading = "Output")]
    pub force: bool,
    #[arg(long = "recorded", hide = true)]
    pub is_recorded: bool,
    /// Leave out the marks, and with them α's phases
    #[arg(long, conflicts_with = "output", help_heading = "Output")]
    no_marks: bool,
    /// Delay one phase of every tenth step at one rank, to check the ledger. May be repeated
    #[arg(long, value_name = "PHASE=TIME@RANK", help_heading = "Output")]
    delay: Vec<Delay>,
}

impl Arguments {
    pub fn plan(&self, launch: Option<Launch>) -> Result<(Plan, Ranks)> {
        let count = launch.as_ref().map(|launch| launch.ranks);
        if let Some((given, launched)) = self.ranks.zip(count) {
            ensure!(
                given == launched,
                "the launcher started {launched} ranks: leave out --ranks, or add --local"
            );
        }
        let operation = self.operation.unwrap_or(Operation::PingPong);
        let suitable =
            || if operation == Operation::PingPong { 2 } else { commprobe_bench::suitable_ranks() };
        let count = count.or(self.ranks).unwrap_or_else(suitable);
        self.check_combination(operation, count)?;
        let sizes = self.sizes()?;
        let usual = if self.pairs { PAIR_DURATION } else { DEFAULT_DURATION };
        let duration = self.duration.or(self.iters.is_none().then_some(usual));
        let proxy_cpus = self.proxy_cpu.as_deref().map(|list| {
            let cpus = list.split(',').map(cpu_list::parse).collect::<Option<Vec<_>>>();
            cpus.map(|cpus| cpus.concat())
                .context("write --proxy-cpu as a list such as 4,5 or 8-15")
        });
        let plan = Plan {
            operation,
            algorithm: self.algo,
            group: self.group,
            channels: self.channels,
            slot_bytes: self.slot_size,
            transport: self.transport,
            device: self.device,
            overrides: Overrides {
                nics: self.nic.clone(),
                gpus: self.gpu.clone(),
                proxy_cpus: proxy_cpus.transpose()?.unwrap_or_default(),
                proxy: self.proxy,
                gid_index: self.gid_index,
            },
            wants_gdr: !self.no_gdr,
            always_flushes: self.flush,
            length: Length {
                warmup: self.warmup.into(),
                iterations: self.iters,
                duration: duration.map(|duration| duration / sizes.len() as u32),
            },
            sizes,
            compute: self.compute,
            delays: self.delay.clone(),
            is_marking: !self.no_marks && (!self.pairs || self.output.is_some()),
            timeout: self.timeout,
        };
        Ok((plan, launch.map_or(Ranks::Local(count), Ranks::Launched)))
    }

    fn check_combination(&self, operation: Operation, ranks: u32) -> Result<()> {
        let is_cuda = self.device == DeviceKind::Cuda;
        let is_in_memory = self.transport == Some(Transport::Shm);
        let refusals = [
            (
                self.algo != Algorithm::Ring && operation != Operation::AllReduce,
                "only all-reduce has a choice of algorithm: leave out --algo",
            ),
            (
                self.group.is_some() && self.algo != Algorithm::Hierarchical,
                "--group needs --algo hierarchical",
            ),
            (
                self.transport == Some(Transport::P2p) && !is_cuda,
                "--transport p2p needs --device cuda",
            ),
            (!self.gpu.is_empty() && !is_cuda, "--gpu needs --device cuda"),
            (
                self.proxy == Some(Proxy::Thread) && is_cuda,
                "with CUDA a rank's one thread is its proxy: leave out --proxy",
            ),
            (
                is_in_memory && !self.nic.is_empty(),
                "shared memory uses no NIC: leave out --nic or --transport",
            ),
            (
                self.ngpus.is_some_and(|count| count != 1),
                "each rank has one GPU: in place of -g N, give --device cuda --ranks N",
            ),
            (
                self.slot_size.is_some_and(|size| !SLOT_SIZES.contains(&size)),
                "give a --slot-size from 64 to 64M",
            ),
            (self.timeout < SHORTEST_TIMEOUT, "give a --timeout of 100ms or more"),
            (
                self.increment.is_some_and(|step| step < ELEMENT_BYTES as u64),
                "give -i a step of 4 bytes or more",
            ),
        ];
        refusals.into_iter().try_for_each(|(applies, why)| {
            if applies { Err(anyhow::anyhow!(why)) } else { Ok(()) }
        })?;
        ensure!(
            self.delay.iter().all(|delay| delay.rank < ranks),
            "--delay must name a rank from 0 to {}",
            ranks - 1
        );
        Ok(())
    }

    /// In whole elements, rising.
    fn sizes(&self) -> Result<Vec<u64>> {
        let (first, last) = match (self.first, self.last) {
            (first, last) if self.pairs => [last.or(first).unwrap_or(PAIR_SIZE); 2].into(),
            (None, None) => DEFAULT_SIZES.into(),
            (None, Some(last)) => (DEFAULT_SIZES[0].min(last), last),
            (Some(first), last) => (first, last.unwrap_or(first)),
        };
        ensure!(first <= last, "-b is larger than -e: swap them");
        ensure!(last <= MAX_BYTES, "the size is over the limit: give {}G or less", MAX_BYTES >> 30);
        let next = |size: &u64| match self.increment {
            Some(increment) => size.checked_add(increment),
            None => size.checked_mul(self.factor).map(|size| size.max(1)),
        };
        let sizes = std::iter::successors(Some(first), next).take_while(|size| *size <= last);
        let whole = sizes.map(|size| size - size % ELEMENT_BYTES as u64);
        let mut sizes: Vec<_> = whole.take(MAX_SIZES + 1).collect();
        ensure!(sizes.len() <= MAX_SIZES, "that makes over {MAX_SIZES} sizes: give a larger -i");
        sizes.dedup();
        Ok(sizes)
    }
}
