//! The scheduler's events as the kernel would give them, from which Perfetto fills its `sched` and
//! `thread_state` tables.

use std::collections::BTreeMap;
use std::io;

use commprobe_analysis::replay::{Turn, TurnKind};
use commprobe_analysis::spells::{Spell, State};
use commprobe_report::Report;
use commprobe_text::escape::escape_control;
use commprobe_trace::{Leave, Tid, UNKNOWN_CPU};
use rustc_hash::FxHashMap;

use super::packets::Packets;
use super::proto::{KernelEvent, KernelEvents, Packet, Process, Switch, Tasks, Thread, Waking};

pub struct Scheduler {
    machine: u32,
    names: FxHashMap<Tid, String>,
    /// Each CPU's last turn, whose end waits for the next one's start.
    last: BTreeMap<u16, Turn>,
}

impl Scheduler {
    /// `machine` is the trace's place among those that are exported.
    pub fn new(packets: &mut Packets, report: &Report, machine: u32) -> io::Result<Self> {
        let name = |thread: &commprobe_report::Thread| {
            escape_control(thread.name.as_deref().unwrap_or("?"))
        };
        let known = || {
            report
                .threads
                .iter()
                .filter(|it| it.scheduling.is_some())
                .filter_map(|it| Some((it.pid?.0, it)))
        };
        let ranks =
            BTreeMap::from_iter(known().filter_map(|(pid, thread)| Some((pid, thread.rank?))));
        let processes = ranks
            .into_iter()
            .map(|(pid, rank)| Process { pid, command: vec![format!("rank-{rank}")] });
        let threads = known().map(|(pid, it)| Thread { tid: it.tid.0, name: name(it), pid });
        let tasks = Tasks { processes: processes.collect(), threads: threads.collect() };
        if !tasks.threads.is_empty() {
            packets.write(Packet {
                timestamp: Some(0),
                tasks: Some(tasks),
                machine,
                ..Packet::default()
            })?;
        }
        Ok(Self {
            machine,
            names: known().map(|(_, it)| (it.tid, name(it))).collect(),
            last: BTreeMap::new(),
        })
    }

    fn write(&self, packets: &mut Packets, cpu: u16, event: KernelEvent) -> io::Result<()> {
        let kernel_events = Some(KernelEvents { cpu: cpu.into(), events: vec![event] });
        packets.write(Packet { kernel_events, machine: self.machine, ..Packet::default() })
    }

    /// Where no task is known, Perfetto has only the idle one to stand for it.
    fn switch(
        &self,
        packets: &mut Packets,
        (cpu, timestamp): (u16, u64),
        [from, to]: [Option<&Turn>; 2],
    ) -> io::Result<()> {
        let task = |turn: Option<&Turn>| {
            turn.map_or((0, "swapper".to_owned()), |it| {
                (it.tid.0, escape_control(it.name.as_deref().unwrap_or("?")))
            })
        };
        let ((previous_tid, previous_name), (next_tid, next_name)) = (task(from), task(to));
        let has_slept =
            from.and_then(|turn| turn.ending).is_some_and(|ending| ending.leave == Leave::Slept);
        let switch = Switch {
            previous_name,
            previous_tid,
            previous_state: has_slept.into(),
            next_name,
            next_tid,
        };
        self.write(
            packets,
            cpu,
            KernelEvent { timestamp, tid: previous_tid, switch: Some(switch), waking: None },
        )
    }

    pub fn turn(&mut self, packets: &mut Packets, turn: Turn) -> io::Result<()> {
        if turn.kind == TurnKind::Interrupt
            || self.last.get(&turn.cpu).is_some_and(|last| last.end_ns > turn.start_ns)
        {
            return Ok(());
        }
        let mut last = self.last.remove(&turn.cpu);
        if let Some(ended) = last.take_if(|last| last.end_ns < turn.start_ns) {
            self.switch(packets, (ended.cpu, ended.end_ns), [Some(&ended), None])?;
        }
        self.switch(packets, (turn.cpu, turn.start_ns), [last.as_ref(), Some(&turn)])?;
        self.last.insert(turn.cpu, turn);
        Ok(())
    }

    pub fn spell(&self, packets: &mut Packets, spell: &Spell) -> io::Result<()> {
        let name = self
            .names
            .get(&spell.tid)
            .filter(|_| spell.state == State::Woken && spell.cpu != UNKNOWN_CPU);
        let Some(name) = name.cloned() else { return Ok(()) };
        let waking = Some(Waking { name, tid: spell.tid.0, cpu: spell.cpu.into() });
        self.write(
            packets,
            spell.cpu,
            KernelEvent { timestamp: spell.start_ns, tid: 0, switch: None, waking },
        )
    }

    pub fn close(self, packets: &mut Packets) -> io::Result<()> {
        self.last
            .values()
            .try_for_each(|last| self.switch(packets, (last.cpu, last.end_ns), [Some(last), None]))
    }
}
