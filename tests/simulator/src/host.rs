//! One simulated host: its clock, its starved proxy if it has one, and its recording.

use std::io::{self, Write};

use commprobe_trace::{
    CollectiveKind, Connection, ConnectionId, Event, EventKind, Leave, Note, Pid, Probe, Process,
    Source, Start, State, Tid, Timestamp, Windows, Writer,
};

use super::{COMMUNICATOR, Clock, MILLISECOND, Plan, Random};

const HOG: u32 = 900;
/// Of the hog's turns, and of the windows.
const PERIOD: u64 = 20 * MILLISECOND;
const STALL: u64 = 3 * MILLISECOND;
const WINDOW: u64 = 5 * MILLISECOND;
const WINDOW_BEGINS: u64 = 15 * MILLISECOND;

/// Times are true ones, but for those inside `pending`'s events.
pub struct Host<W> {
    pub clock: Clock,
    /// When its ranks begin the present collective.
    pub begins: u64,
    pub busy_until: u64,
    pub written: u64,
    starved_rail: Option<u32>,
    has_windows: bool,
    recorded_from: u64,
    /// The events that come with each period are made up to this one.
    periods: u64,
    pending: Vec<(u64, Event)>,
    writer: Writer<W>,
}

fn pid(rail: u32) -> u32 {
    1000 + 10 * rail
}

fn stall_in(period: u64) -> (u64, u64) {
    ((period + 1) * PERIOD - STALL - MILLISECOND, (period + 1) * PERIOD - MILLISECOND)
}

impl<W: Write> Host<W> {
    pub fn new(
        number: u32,
        plan: &Plan,
        random: &mut Random,
        create: impl FnOnce(&str) -> io::Result<W>,
    ) -> io::Result<Self> {
        let ppm =
            |random: &mut Random, most: u64| random.below(2000 * most) as f64 / 1e3 - most as f64;
        let steady = ppm(random, 50);
        let changes = (0..if plan.slewed { 8 } else { 1 }).map(|_| steady + ppm(random, 10));
        let (drifts_ppm, at_zero_ns) = (changes.collect(), (1 << 30) + random.below(1 << 50));
        let wall_lead_ns = 1_790_000_000_000_000_000 - at_zero_ns + random.below(1 << 33);
        let name = format!("node{number:03}");
        let mut host = Self {
            clock: Clock { at_zero_ns, drifts_ppm, wall_lead_ns },
            begins: 0,
            busy_until: 0,
            written: 0,
            starved_rail: plan
                .starved
                .filter(|it| it / plan.rails == number)
                .map(|it| it % plan.rails),
            has_windows: plan.windows,
            recorded_from: if plan.attached {
                MILLISECOND + random.below(8 * MILLISECOND)
            } else {
                0
            },
            periods: 0,
            pending: Vec::new(),
            writer: Writer::new(create(&name)?)?,
        };
        host.notes(number, name, plan).iter().try_for_each(|note| host.writer.note(note))?;
        for rail in 0..plan.rails {
            host.add(host.recorded_from, rail, EventKind::Found { runnable: true });
        }
        Ok(host)
    }

    fn notes(&self, number: u32, host: String, plan: &Plan) -> Vec<Note> {
        let time = self.clock.at(self.recorded_from);
        let probe = if plan.windows { Probe::Uprobe } else { Probe::Tap };
        let (subject, nodes) = ("a simulated job".to_owned(), vec![(0, "0-63".to_owned())]);
        let mut notes = vec![
            Note::Start(Start { time: Timestamp(time), host, subject, nodes, ..Start::default() }),
            Note::Clock {
                time: Timestamp(time),
                unix_ns: time + self.clock.wall_lead_ns,
                cycles: 0,
            },
            Source::note(Source::SCHED, State::On, "simulated"),
            Source::note(probe.name(), State::On, "simulated"),
            Note::Task { tid: Tid(HOG), pid: Pid(HOG), name: "hog".to_owned() },
        ];
        notes.extend(plan.windows.then(|| self.windows()));
        notes.extend(plan.plugin.then(|| {
            let (communicator, function) =
                (format!("{COMMUNICATOR:#x}"), Some("AllReduce".to_owned()));
            Note::CollectiveKind(CollectiveKind { communicator, function, ..Default::default() })
        }));
        for rail in 0..plan.rails {
            let (pid, name, rank) =
                (pid(rail), "train".to_owned(), Some(number * plan.rails + rail));
            notes.push(Note::Process(Process { pid: Pid(pid), name, rank, ..Process::default() }));
            notes.push(Note::Task {
                tid: Tid(pid + 1),
                pid: Pid(pid),
                name: "NCCL Progress".to_owned(),
            });
            let address = |host: u32| Some(format!("10.{rail}.{}.{}", host / 256, host % 256));
            for (end, peer) in [(0, number + 1), (1, number + plan.hosts - 1)] {
                let id = 2 * rail + end;
                notes.push(Note::Connection(Connection {
                    id: ConnectionId(id),
                    pid: Pid(pid),
                    probe,
                    number: 100 + end,
                    peer_number: Some(101 - end),
                    device: Some(format!("mlx5_{rail}")),
                    bytes_per_second: Some(50_000_000_000),
                    send_cq: Some(id),
                    recv_cq: Some(id),
                    address: address(number),
                    peer_address: address(peer % plan.hosts),
                    from_start: !plan.attached,
                    ..Connection::default()
                }));
            }
        }
        notes
    }

    fn windows(&self) -> Note {
        let (count, open_ns) = (self.periods, self.periods * WINDOW);
        Note::Windows(Windows {
            budget_percent: 25.0,
            count,
            open_ns,
            charged_ns: open_ns,
            staging_calls: 0,
        })
    }

    /// The stall of this rail's proxy that `time` lies in, or next to.
    #[inline]
    pub fn stall_at(&self, rail: u32, time: u64) -> Option<(u64, u64)> {
        const MARGIN: u64 = 1000;
        self.starved_rail.filter(|starved| *starved == rail)?;
        let (start, end) = stall_in(time / PERIOD);
        (start - MARGIN..end + MARGIN).contains(&time).then_some((start - MARGIN, end + MARGIN))
    }

    /// The first moment from `time` on at which this rail's proxy can act.
    #[inline]
    pub fn able(&self, rail: u32, time: u64) -> u64 {
        self.stall_at(rail, time).map_or(time, |(_, end)| end)
    }

    #[inline]
    pub fn add(&mut self, time: u64, rail: u32, kind: EventKind) {
        self.busy_until = self.busy_until.max(time);
        self.add_of(time, pid(rail) + 1, rail, kind);
    }

    #[inline]
    fn add_of(&mut self, time: u64, tid: u32, rail: u32, kind: EventKind) {
        if time >= self.recorded_from {
            let event = Event {
                time: Timestamp(self.clock.at(time)),
                tid: Tid(tid),
                cpu: rail as u16,
                kind,
            };
            self.pending.push((time, event));
        }
    }

    /// Writes all that has happened so far.
    pub fn write(&mut self) -> io::Result<()> {
        while self.periods * PERIOD <= self.busy_until {
            if let Some(rail) = self.starved_rail {
                let ((start, end), proxy) = (stall_in(self.periods), pid(rail) + 1);
                self.add_of(
                    start,
                    proxy,
                    rail,
                    EventKind::Switch { next: Tid(HOG), leave: Leave::Preempted },
                );
                self.add_of(
                    end,
                    HOG,
                    rail,
                    EventKind::Switch { next: Tid(proxy), leave: Leave::Slept },
                );
            }
            if self.has_windows {
                // No two hosts' wall clocks agree exactly.
                let opens = self.periods * PERIOD + WINDOW_BEGINS + self.recorded_from / 16;
                self.add_of(opens, 0, 0, EventKind::Window { open: true });
                self.add_of(opens + WINDOW, 0, 0, EventKind::Window { open: false });
            }
            self.periods += 1;
        }
        self.pending.sort_by_key(|(time, _)| *time);
        let due = self.pending.partition_point(|(time, _)| *time <= self.busy_until);
        self.written += due as u64;
        self.pending.drain(..due).try_for_each(|(_, event)| self.writer.event(&event))
    }

    pub fn finish(mut self) -> io::Result<W> {
        if self.has_windows {
            self.writer.note(&self.windows())?;
        }
        self.writer.note(&Note::End { time: Timestamp(self.clock.at(self.busy_until)) })?;
        self.writer.finish()
    }
}
