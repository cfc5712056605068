//! Takes a rank's number, and the place to meet the others, from srun, mpirun or torchrun.

use anyhow::{Context, Result, bail, ensure};
use commprobe_abi::launcher::OPEN_MPI;
use commprobe_host::launcher::Task;

use crate::plan::MAX_RANKS;

/// Below the ports that Linux hands out by itself.
const PORTS: std::ops::Range<u32> = 20_000..29_000;

#[derive(Debug, PartialEq)]
pub struct Launch {
    pub rank: u32,
    pub ranks: u32,
    /// Rank 0's.
    pub host: String,
    pub port: u16,
    pub job: String,
}

impl Launch {
    /// Nothing if no launcher started several ranks. `meet` is the user's `HOST[:PORT]`.
    pub fn find(
        variable: impl Fn(&str) -> Option<String>,
        meet: Option<&str>,
    ) -> Result<Option<Self>> {
        let Some(Task { rank, ranks: ranks @ 2.., local_ranks, job }) = Task::find(&variable)
        else {
            ensure!(
                meet.is_none(),
                "--meet is for several ranks that a launcher starts: use srun, mpirun or torchrun, or set RANK and WORLD_SIZE"
            );
            return Ok(None);
        };
        ensure!(ranks <= MAX_RANKS, "the launcher started {ranks} ranks: the limit is {MAX_RANKS}");
        ensure!(rank < ranks, "the launcher calls this rank {rank} of {ranks}, which cannot be");
        let (host, port) = match meet.map(split_address).transpose()? {
            Some(given) => given,
            None if local_ranks == Some(ranks) => ("127.0.0.1".to_owned(), None),
            None => (first_host(&variable)?, None),
        };
        let own_port = PORTS.start + crc32fast::hash(job.as_bytes()) % PORTS.len() as u32;
        Ok(Some(Self { rank, ranks, host, port: port.unwrap_or(own_port as u16), job }))
    }
}

fn split_address(text: &str) -> Result<(String, Option<u16>)> {
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if !host.contains(':') || host.ends_with(']') => (host, Some(port)),
        _ => (text, None),
    };
    let port = port.map(|port| port.parse().ok().filter(|port| *port != 0));
    if host.is_empty() || port == Some(None) {
        bail!("--meet {text} is no address: write it as node01 or node01:29400");
    }
    Ok((host.trim_matches(['[', ']']).to_owned(), port.flatten()))
}

fn first_host(variable: &impl Fn(&str) -> Option<String>) -> Result<String> {
    // Under mpirun, a step's list names only the hosts of its daemons.
    let is_mpirun = variable(OPEN_MPI.rank).is_some();
    let list = if is_mpirun { "SLURM_JOB_NODELIST" } else { "SLURM_STEP_NODELIST" };
    (variable("MASTER_ADDR").or_else(|| variable(list).map(|list| first_of_hostlist(&list))))
        .context("the launcher does not say where rank 0 is: add --meet with its host's name, or --local")
}

/// Reads Slurm's `rack[1-2]-node[01-04,07],login`.
fn first_of_hostlist(list: &str) -> String {
    let (mut name, mut is_in_brackets, mut is_skipping) = (String::new(), false, false);
    for character in list.trim().chars() {
        match character {
            '[' | ']' => (is_in_brackets, is_skipping) = (character == '[', false),
            ',' | '-' if is_in_brackets => is_skipping = true,
            ',' => break,
            _ if is_skipping => {}
            _ => name.push(character),
        }
    }
    name
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(variables: &str, meet: Option<&str>) -> Result<Option<Launch>> {
        let all: Vec<_> = variables.split(' ').filter_map(|pair| pair.split_once('=')).collect();
        Launch::find(|name| all.iter().find(|pair| pair.0 == name).map(|pair| pair.1.into()), meet)
    }

    #[test]
    fn each_launcher_gives_the_rank_and_the_place() {
        let srun = "SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=16 SLURM_STEP_TASKS_PER_NODE=8(x2) \
                    SLURM_STEP_NODELIST=r[2-3]-gpu[07-09,12],x SLURM_JOB_NODELIST=gpu01,gpu02";
        let torchrun = format!("RANK=9 WORLD_SIZE=32 LOCAL_WORLD_SIZE=8 MASTER_ADDR=head {srun}");
        let mpirun = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=";
        for (variables, expected) in [
            (srun, (3, 16, "r2-gpu07")),
            (&torchrun, (9, 32, "head")),
            (&format!("{mpirun}2"), (1, 2, "127.0.0.1")),
            (&format!("{mpirun}1 {srun}"), (1, 2, "gpu01")),
        ] {
            let launch = find(variables, None).unwrap().unwrap();
            assert_eq!((launch.rank, launch.ranks, launch.host.as_str()), expected);
        }
        assert!(find(&format!("{mpirun}1"), None).unwrap_err().to_string().contains("--meet"));
    }

    #[test]
    fn a_batch_script_or_a_lone_task_is_no_launch() {
        for variables in ["", "RANK=0", "SLURM_PROCID=0 SLURM_NTASKS=8", "RANK=0 WORLD_SIZE=1"] {
            assert_eq!(find(variables, None).unwrap(), None);
        }
    }

    #[test]
    fn jobs_meet_at_different_ports_unless_one_is_given() {
        let place = |port: u16, meet| {
            let variables = format!("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT={port}");
            find(&variables, meet).map(|launch| launch.map(|at| (at.host, at.port)).unwrap())
        };
        assert_ne!(place(29_500, None).unwrap(), place(29_501, None).unwrap());
        assert_eq!(place(1, Some("[fd00::1]:77")).unwrap(), ("fd00::1".to_owned(), 77));
        assert_eq!(place(1, Some("fd00::1")).unwrap().0, "fd00::1");
        assert!(["b:", ":5", "b:0", "b:http"].iter().all(|meet| place(1, Some(meet)).is_err()));
    }
}
