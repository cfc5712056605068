//! What a host knows of its ranks' peers: which of them are gone, and which connections are stuck.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::net::{IpAddr, SocketAddr};

use commprobe_abi::launcher::{self, Family};
use commprobe_host::code::Code;
use commprobe_host::process::{self, Environment};
use commprobe_trace::{Peers, Pid, Socket};
use procfs::process::{FDTarget, Process, StatFlags, all_processes};

const MAX_DESCRIPTORS: usize = 1 << 14;
const MAX_SOCKETS: usize = 2048;
const MAX_LOCAL_RANKS: u32 = 1024;
const ESTABLISHED: &str = "01";
const RETRANSMISSION_TIMER: &str = "01:";

/// What the ranks that one launcher has started on this host have in common.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Launch {
    ranks: u32,
    local_ranks: u32,
    job: Vec<Option<String>>,
    numbers_in_a_row: bool,
}

/// With the process's rank and its local rank.
fn launch_of(pid: u32) -> Option<(Launch, [u32; 2])> {
    let environment = Environment::of(pid).ok()?;
    let (variables, rank) = launcher::rank(|name| environment.number(name))?;
    let number = |name: Option<&str>| environment.number(name?);
    let (ranks, local_ranks) = (number(variables.ranks)?, number(variables.local_ranks)?);
    let launch = Launch {
        ranks,
        local_ranks: local_ranks.min(MAX_LOCAL_RANKS),
        job: variables.job.iter().map(|name| environment.get(name).map(str::to_owned)).collect(),
        numbers_in_a_row: variables.family == Family::Torchrun || ranks == local_ranks,
    };
    Some((launch, [rank, number(variables.local_rank)?]))
}

/// A rank's forked helpers may outlive it.
fn local_ranks() -> BTreeMap<Launch, BTreeSet<u32>> {
    let mut all = BTreeMap::<_, BTreeSet<_>>::new();
    let no_ranks = (StatFlags::PF_FORKNOEXEC | StatFlags::PF_KTHREAD).bits();
    let stats =
        all_processes().into_iter().flatten().filter_map(|process| process.ok()?.stat().ok());
    for stat in stats.filter(|stat| stat.flags & no_ranks == 0) {
        if let Some((launch, [_, local_rank])) = launch_of(stat.pid as u32) {
            all.entry(launch).or_default().insert(local_rank);
        }
    }
    all
}

fn address(text: &str) -> Option<SocketAddr> {
    let (host, port) = text.split_once(':')?;
    let word = |at| Some(u32::from_str_radix(host.get(at..at + 8)?, 16).ok()?.to_ne_bytes());
    let bytes = (0..host.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let v4 = <[u8; 4]>::try_from(&*bytes).map(IpAddr::from);
    let ip = v4.or_else(|_| <[u8; 16]>::try_from(&*bytes).map(IpAddr::from)).ok()?;
    Some((ip.to_canonical(), u16::from_str_radix(port, 16).ok()?).into())
}

/// With its inode. procfs leaves out the column of time-outs.
fn socket(line: &str) -> Option<(u64, Socket)> {
    let [_, local, peer, ESTABLISHED, queues, timer, timeouts, _, _, inode, ..] =
        Vec::from_iter(line.split_whitespace())[..]
    else {
        return None;
    };
    let hex = |text| u32::from_str_radix(text, 16).ok();
    let socket = Socket {
        local: address(local)?,
        peer: address(peer)?,
        unacknowledged_bytes: hex(queues.split_once(':')?.0)?,
        timeouts: if timer.starts_with(RETRANSMISSION_TIMER) { hex(timeouts)? } else { 0 },
    };
    Some((inode.parse().ok()?, socket))
}

fn sockets_of_namespace(pid: u32) -> BTreeMap<u64, Socket> {
    let tables = ["tcp", "tcp6"].map(|name| fs::read_to_string(format!("/proc/{pid}/net/{name}")));
    tables.iter().flatten().flat_map(|table| table.lines()).filter_map(socket).collect()
}

/// Of those processes that have a collective library.
pub fn of(pids: impl IntoIterator<Item = Pid>) -> Vec<Peers> {
    let (mut namespaces, mut present) = (BTreeMap::new(), None);
    let each = pids.into_iter().filter(|pid| Code::of(pid.0).is_some_and(|code| code.has_calls()));
    let each = each.filter_map(|Pid(pid)| {
        let namespace = fs::read_link(format!("/proc/{pid}/ns/net")).ok()?;
        let known = namespaces.entry(namespace).or_insert_with(|| sockets_of_namespace(pid));
        let descriptors = Process::new(pid as i32).ok()?.fd().ok()?.take(MAX_DESCRIPTORS).flatten();
        let sockets = descriptors.filter_map(|descriptor| match descriptor.target {
            FDTarget::Socket(inode) => known.get(&inode).copied(),
            _ => None,
        });
        let gone = launch_of(pid).and_then(|(launch, [rank, local_rank])| {
            let found = present.get_or_insert_with(local_ranks).get(&launch)?;
            // Then this is no launcher whose ranks can be told by their environment.
            found.contains(&local_rank).then_some(())?;
            let first = rank.checked_sub(local_rank).filter(|_| launch.numbers_in_a_row);
            let gone = (0..launch.local_ranks).filter(|local| !found.contains(local));
            Some(gone.map(|local| first?.checked_add(local)).collect())
        });
        let (ranks, sockets) = (process::job_size(pid), sockets.take(MAX_SOCKETS).collect());
        Some(Peers { pid: Pid(pid), ranks, gone: gone.unwrap_or_default(), sockets })
    });
    each.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_retransmission_timer_counts_time_outs() {
        let line = |timer| {
            format!(
                "3: 0100007F:A1B2 0000000000000000FFFF00000200000A:0050 01 00000400:00000000 {timer}:0000002A 00000003 0 0 77 2"
            )
        };
        let (inode, stuck) = socket(&line("01")).unwrap();
        assert_eq!((inode, stuck.unacknowledged_bytes, stuck.timeouts), (77, 1024, 3));
        assert_eq!(format!("{} {}", stuck.local, stuck.peer), "127.0.0.1:41394 10.0.0.2:80");
        assert_eq!(socket(&line("04")).unwrap().1.timeouts, 0);
    }
}
