//! `commprobe model place`.

use anyhow::{Context, Result, ensure};
use commprobe_model::Operation;
use commprobe_model::place::Placement;
use commprobe_topology::Topology;
use commprobe_topology::cpu_list::CpuSet;

use super::{Host, values};

const MAX_GROUPS: usize = 256;
const MAX_BYTES: u64 = 1 << 44;

/// Route groups of ranks over a host's links, and propose a better grouping or ring order
#[derive(clap::Args)]
#[command(
    after_help = "With no group, all GPUs form one ring. With no topology, this host's is used.

Examples:
  commprobe model place --group 0,2 --group 1,3 --bytes 64M
  commprobe model place --group-size 4 --op all-to-all --from topo.xml
  nvidia-smi topo -m | commprobe model place --group 0,4,1,5,2,6,3,7 --from -"
)]
pub struct Arguments {
    /// The GPUs of one group, in the order of its ring, such as 0,2 or 4-7. Repeat it, or put ; between groups
    #[arg(long = "group", alias = "groups", value_name = "GPUS", value_delimiter = ';')]
    groups: Vec<String>,
    /// Make groups of this many GPUs that follow one another
    #[arg(long, value_name = "N", value_parser = values::count(), conflicts_with = "groups")]
    group_size: Option<u32>,
    /// What every group runs, all at once
    #[arg(long, default_value = "all-reduce")]
    op: Operation,
    /// Each group's buffer, as in nccl-tests
    #[arg(long, value_name = "SIZE", default_value = "64M", value_parser = crate::cli::values::bytes)]
    bytes: u64,
    #[command(flatten)]
    host: Host,
}

impl Arguments {
    pub fn place(&self) -> Result<Placement> {
        ensure!((1..=MAX_BYTES).contains(&self.bytes), "give --bytes from 1 B to 16 TiB");
        ensure!(self.groups.len() <= MAX_GROUPS, "give at most {MAX_GROUPS} groups");
        let topology = self.host.read()?.map_or_else(commprobe_host::topology, |host| host.0);
        let all: Vec<_> = (0..topology.gpus.len()).collect();
        ensure!(
            all.len() > 1,
            "the topology shows fewer than two GPUs. Give another host's with --from or --sysroot"
        );
        let size = self.group_size.map_or(all.len(), |size| size as usize);
        ensure!(
            all.len() % size == 0,
            "--group-size {size} does not divide the {} GPUs. Name each group with --group",
            all.len()
        );
        let groups: Vec<_> = match self.groups.is_empty() {
            true => all.chunks(size).map(<[usize]>::to_vec).collect(),
            false => {
                self.groups.iter().map(|text| group(&topology, text)).collect::<Result<_>>()?
            }
        };
        ensure!(
            groups.iter().all(|group| group.len() > 1),
            "a group needs two GPUs or more, such as --group 0,1"
        );
        Ok(Placement::new(&topology, &groups, self.op, self.bytes))
    }
}

/// The positions of its GPUs in the topology.
fn group(topology: &Topology, text: &str) -> Result<Vec<usize>> {
    let mut positions = Vec::new();
    for item in text.split([',', ' ']).filter(|item| !item.is_empty()) {
        let numbers = CpuSet::from_list(&item.to_ascii_lowercase().replace("gpu", ""));
        for number in numbers
            .with_context(|| format!("{item} is no GPU number or range, such as 2 or 4-7"))?
            .iter()
        {
            let position = topology.gpus.iter().position(|gpu| gpu.index == u32::from(number));
            let position = position.with_context(|| {
                let names: Vec<_> = topology.gpus.iter().map(|gpu| gpu.index.to_string()).collect();
                format!("there is no GPU {number}. This host has: {}", names.join(", "))
            })?;
            ensure!(!positions.contains(&position), "GPU {number} is twice in the group {text}");
            positions.push(position);
        }
    }
    Ok(positions)
}
