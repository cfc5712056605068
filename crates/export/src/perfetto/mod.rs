//! A timeline in Perfetto's protobuf format. Perfetto sorts events by time and keeps the file's
//! order among equal times, so a slice can be written whenever it has ended.

mod collectives;
mod findings;
mod lanes;
mod packets;
mod proto;
mod rows;
mod scheduler;
mod stacks;

use std::io::{self, Write};

use commprobe_analysis::replay::{Moment, TimedCall, TimedStep, Turn, TurnKind};
use commprobe_report::{Basis, CauseTimes, Phase, Report};

use self::collectives::{Collective, Collectives};
use self::findings::Findings;
use self::packets::Packets;
use self::proto::Event;
use self::rows::{Row, Rows};
use self::scheduler::Scheduler;
use super::{Exporter, Source};

pub struct Timeline<'a> {
    packets: Packets<'a>,
    steps: u64,
    traces: u32,
}

/// What is being drawn of one trace.
struct Host<'a> {
    rows: Rows<'a>,
    findings: Findings<'a>,
    collectives: Collectives,
}

impl<'a> Timeline<'a> {
    pub fn new(out: &'a mut dyn Write) -> Self {
        Self { packets: Packets::new(out), steps: 0, traces: 0 }
    }
}

impl Exporter for Timeline<'_> {
    fn add(&mut self, source: &Source) -> io::Result<Report> {
        // Roles, ranks and findings are known only at a trace's end, so it is read twice.
        let (diagnosed, packets) = (source.diagnose()?, &mut self.packets);
        let name = format!("{} ({})", source.host, source.name);
        let mut host = Host {
            findings: Findings::new(packets, source, &name, &diagnosed.findings)?,
            rows: Rows::new(packets, &diagnosed.report, &name)?,
            collectives: Collectives::default(),
        };
        let mut scheduler = Scheduler::new(packets, &diagnosed.report, self.traces)?;
        self.traces += 1;
        let report = source.each_moment(|moment| match moment {
            Moment::Turn(turn) => {
                host.draw_turn(packets, &turn).and_then(|()| scheduler.turn(packets, turn))
            }
            Moment::Spell(spell) => scheduler.spell(packets, &spell),
            Moment::Call(call) => host.draw_arrival(packets, &call),
            Moment::Step(step) => {
                let Some((first, last)) = step.stages.first().zip(step.stages.last()) else {
                    return Ok(());
                };
                self.steps += 1;
                host.draw_step(packets, step, [first.start_ns, last.end_ns])?;
                host.draw_calls(packets, step)
            }
        })?;
        scheduler.close(packets)?;
        host.collectives.write_all(packets, &mut host.rows)?;
        stacks::draw(packets, &mut host.rows, &report, source)?;
        host.rows.close(packets)?;
        Ok(report)
    }

    fn finish(self) -> io::Result<u64> {
        Ok(self.steps)
    }
}

impl Host<'_> {
    fn draw_step(
        &mut self,
        packets: &mut Packets,
        step: &TimedStep,
        span: [u64; 2],
    ) -> io::Result<()> {
        let label = step.entry.nccl.as_ref();
        let collective = label.and_then(|label| Collective::of(self.rows.owner(step), label));
        let lanes = self.rows.hop(packets, step)?;
        let track = match collective {
            Some(collective) => {
                let id = self.collectives.extend(packets, &collective, span);
                lanes.reserve(packets, span, Some((id, &|| collective.event("collective-part"))))?
            }
            None => lanes.reserve(packets, span, None)?,
        };
        let ends_flow = self.findings.mark(packets, &step.entry, span)?;
        packets.begin(track, span[0], Event { ends_flow, ..step_event(step) })?;
        for stage in &step.stages {
            let is_alpha = Phase::ALL.iter().any(|phase| phase.name() == stage.name);
            let event = Event::new(if is_alpha { "phase" } else { "transit" }, stage.name);
            packets.slice(track, [stage.start_ns, stage.end_ns], event)?;
        }
        packets.end(track, span[1])?;
        self.collectives.write_old(packets, &mut self.rows)
    }

    /// The post and the poll that found its completion, each on its thread, joined by an arrow.
    fn draw_calls(&mut self, packets: &mut Packets, step: &TimedStep) -> io::Result<()> {
        let after_poll = [Phase::Flush, Phase::Handoff].map(Phase::name);
        let doorbell = step.stages.iter().find(|stage| stage.name == Phase::Doorbell.name());
        let until_seen = step.stages.iter().rfind(|stage| !after_poll.contains(&stage.name));
        let (post, seen) = (step.poster.zip(doorbell), step.poller.zip(until_seen));
        let flow = post.and(seen).map(|_| packets.new_id());
        if let Some((tid, call)) = post {
            let event = Event { starts_flow: flow, ..Event::new("call", "post") };
            let lanes = self.rows.get(packets, Row::Calls(tid))?;
            lanes.slice(packets, [call.start_ns, call.end_ns], event)?;
        }
        if let Some((tid, stage)) = seen {
            let name = if step.entry.basis == Basis::SenderAck { "ack" } else { "receive" };
            let event = Event { ends_flow: flow, ..Event::new("call", name) };
            self.rows.get(packets, Row::Calls(tid))?.instant(packets, stage.end_ns, event)?;
        }
        Ok(())
    }

    fn draw_arrival(&mut self, packets: &mut Packets, call: &TimedCall) -> io::Result<()> {
        let event = Event::new(
            "collective-call",
            &format!("{} {}", call.kind.backend, call.kind.operation),
        )
        .with_number("rank", call.caller.rank)
        .with_number("bytes", call.kind.bytes)
        .with_number("sequence", call.sequence);
        self.rows.get(packets, Row::Arrivals(call.caller.pid))?.slice(
            packets,
            [call.start_ns, call.end_ns],
            event,
        )
    }

    fn draw_turn(&mut self, packets: &mut Packets, turn: &Turn) -> io::Result<()> {
        let (row, category) = match turn.kind {
            TurnKind::Traced => (Row::Cpu(turn.cpu), "job"),
            TurnKind::Other => (Row::Cpu(turn.cpu), "other-task"),
            TurnKind::Interrupt => (Row::Interrupts(turn.cpu), "interrupt"),
        };
        let span = [turn.start_ns, turn.end_ns];
        let event = Event::new(category, turn.name.as_deref().unwrap_or("?"));
        self.rows.get(packets, row)?.slice(
            packets,
            span,
            event.with_number("tid", Some(turn.tid.0)),
        )?;
        if turn.kind == TurnKind::Traced && self.rows.takes_part(turn.tid) {
            let event = Event::new("on-cpu", &format!("CPU {}", turn.cpu));
            self.rows.get(packets, Row::Turns(turn.tid))?.slice(packets, span, event)?;
        }
        Ok(())
    }
}

fn step_event(TimedStep { entry, is_timed, .. }: &TimedStep) -> Event {
    let event = Event::new("step", "step")
        .with_text("hop", Some(&entry.hop))
        .with_text("basis", Some(entry.basis.name()))
        .with_number("bytes", entry.bytes)
        .with_number("alpha_ns", entry.alpha_ns)
        .with_text("culprit", entry.culprit.as_deref())
        .with_number("nccl_step", entry.nccl.as_ref().map(|label| label.step))
        .with_flag("timed", *is_timed)
        .with_flag("estimated", entry.estimated)
        .with_flag("perturbed", entry.perturbed);
    let causes = entry.causes.into_iter().flat_map(CauseTimes::iter).filter(|(_, ns)| *ns > 0);
    causes.fold(event, |event, (cause, ns)| {
        event.with_number(&format!("{}_ns", cause.name()), Some(ns))
    })
}
