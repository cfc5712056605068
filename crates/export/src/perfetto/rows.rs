//! Which rows one trace has, with their names and their order.

use std::io;

use commprobe_analysis::replay::TimedStep;
use commprobe_report::{Report, Role, Thread};
use commprobe_text::names::hop_name;
use commprobe_trace::{Pid, Tid};
use rustc_hash::FxHashMap;

use super::lanes::Lanes;
use super::packets::Packets;

/// The order among a host's groups, of which the ranks come first.
const CPUS_ORDER: u32 = u32::MAX;
const UNRANKED_ORDER: u32 = i32::MAX as u32 - 1;
/// The order within a rank, after its collectives.
const HOPS_ORDER: u32 = 1;
const THREADS_ORDER: u32 = 1 << 24;

/// A process, where the trace tells which.
pub type Owner = Option<Pid>;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Row {
    Collectives(Owner),
    /// A process's calls to its collective library.
    Arrivals(Pid),
    /// A thread's posts and completions.
    Calls(Tid),
    /// Where a thread ran.
    Turns(Tid),
    Stacks(Pid, Tid),
    Garbage(Pid),
    Cpu(u16),
    Interrupts(u16),
}

pub struct Rows<'a> {
    report: &'a Report,
    /// With each one's place in the report.
    threads: FxHashMap<Tid, (u32, &'a Thread)>,
    host: u64,
    cpus: Option<u64>,
    ranks: FxHashMap<Owner, u64>,
    hops: FxHashMap<usize, Lanes>,
    others: FxHashMap<Row, Lanes>,
}

impl<'a> Rows<'a> {
    pub fn new(packets: &mut Packets, report: &'a Report, name: &str) -> io::Result<Self> {
        let threads = (0..).zip(&report.threads).map(|entry| (entry.1.tid, entry)).collect();
        let (host, (ranks, hops, others)) = (packets.group(None, 0, name)?, Default::default());
        Ok(Self { report, threads, host, cpus: None, ranks, hops, others })
    }

    /// Whether the thread is a proxy, or computes.
    pub fn takes_part(&self, tid: Tid) -> bool {
        self.thread(tid).is_some_and(|thread| thread.role != Role::Other)
    }

    /// A step belongs to its sender, or to its receiver if that alone was traced.
    pub fn owner(&self, step: &TimedStep) -> Owner {
        self.thread(step.poster.or(step.poller)?)?.pid
    }

    pub fn hop(&mut self, packets: &mut Packets, step: &TimedStep) -> io::Result<&mut Lanes> {
        let (rank, entry) = (self.rank(packets, self.owner(step))?, &step.entry);
        Ok(self.hops.entry(step.hop_number).or_insert_with(|| {
            let ends = hop_name(entry.from.as_deref(), entry.to.as_deref());
            let channel = entry.nccl.as_ref().map(|label| format!(", channel {}", label.channel));
            let name = format!("{ends}{} ({})", channel.unwrap_or_default(), entry.basis.name());
            Lanes::new(packets, Some(rank), HOPS_ORDER + step.hop_number as u32, &name)
        }))
    }

    pub fn get(&mut self, packets: &mut Packets, row: Row) -> io::Result<&mut Lanes> {
        let parent = match row {
            Row::Collectives(pid) => self.rank(packets, pid)?,
            Row::Stacks(pid, _) | Row::Garbage(pid) | Row::Arrivals(pid) => {
                self.rank(packets, Some(pid))?
            }
            Row::Calls(tid) | Row::Turns(tid) => {
                self.rank(packets, self.thread(tid).and_then(|thread| thread.pid))?
            }
            Row::Cpu(_) | Row::Interrupts(_) => match self.cpus {
                Some(group) => group,
                None => *self.cpus.insert(packets.group(Some(self.host), CPUS_ORDER, "CPUs")?),
            },
        };
        let title = |tid: Tid| match self.threads.get(&tid) {
            Some((place, Thread { role, name, .. })) => {
                let name = name.as_deref().unwrap_or("?");
                (THREADS_ORDER + 2 * place, format!("{role} {name} (tid {tid})"))
            }
            None => (THREADS_ORDER, format!("tid {tid}")),
        };
        Ok(self.others.entry(row).or_insert_with(|| {
            let (order, name) = match row {
                Row::Collectives(_) => (0, "collectives".to_owned()),
                Row::Calls(tid) => title(tid),
                Row::Turns(tid) => (title(tid).0 + 1, format!("{} on a CPU", title(tid).1)),
                Row::Stacks(_, tid) => {
                    (title(tid).0 + 1, format!("{}: sampled stack", title(tid).1))
                }
                Row::Arrivals(_) => (0, "calls".to_owned()),
                Row::Garbage(_) => (0, "garbage collection".to_owned()),
                Row::Cpu(cpu) => (2 * u32::from(cpu), format!("CPU {cpu}")),
                Row::Interrupts(cpu) => (2 * u32::from(cpu) + 1, format!("CPU {cpu} interrupts")),
            };
            Lanes::new(packets, Some(parent), order, &name)
        }))
    }

    pub fn close(&mut self, packets: &mut Packets) -> io::Result<()> {
        self.hops.values_mut().try_for_each(|lanes| lanes.close(packets))
    }

    fn thread(&self, tid: Tid) -> Option<&'a Thread> {
        self.threads.get(&tid).map(|(_, thread)| *thread)
    }

    fn rank(&mut self, packets: &mut Packets, pid: Owner) -> io::Result<u64> {
        if let Some(group) = self.ranks.get(&pid) {
            return Ok(*group);
        }
        let Report { threads, hops, .. } = self.report;
        let rank = threads.iter().find(|thread| thread.pid == pid).and_then(|thread| thread.rank);
        let rank = rank.or_else(|| self.report.evidence.sampled.get(&pid?)?.rank);
        let mut ends = hops.iter().flat_map(|hop| [&hop.sender, &hop.receiver]);
        let process = ends.find(|end| end.pid == pid).and_then(|end| end.process.as_deref());
        let name = match (rank, pid) {
            (Some(rank), Some(pid)) => format!("rank {rank} (pid {pid})"),
            (None, Some(pid)) => format!("{}[{pid}]", process.unwrap_or("pid")),
            (_, None) => "unknown process".to_owned(),
        };
        let group = packets.group(Some(self.host), rank.unwrap_or(UNRANKED_ORDER), &name)?;
        self.ranks.insert(pid, group);
        Ok(group)
    }
}
