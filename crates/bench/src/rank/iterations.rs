//! Runs and times the collectives of one size.

use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::Duration;

use anyhow::{Context, Result};
use commprobe_abi::call::{Call, kind};
use commprobe_analysis::MAX_LATENCY_NS;
use commprobe_tap::clock::stamp;
use hdrhistogram::Histogram;

use super::connections::Connections;
use super::proxy_thread::ProxyThread;
use crate::delay::Delays;
use crate::device::cpu::Cpu;
use crate::device::cuda::Cuda;
use crate::device::{Device, Worker};
use crate::gpu::Gpu;
use crate::plan::{Length, Plan, Proxy};
use crate::proxy::Cancelled;
use crate::rendezvous::protocol::{Edge, End, Mark, Measured, Session};
use crate::schedule::Step;
use crate::signals;
use crate::signals::{SIGNALS, tag};
use crate::spinner::Spinner;
use crate::timebase::{Scale, Timebase};

pub struct Runner {
    device: Box<dyn Device>,
    worker: Worker,
    proxy_thread: Option<ProxyThread>,
    session: Session,
    /// Each end and its key, in the order of the ports.
    ends: Vec<(End, u64)>,
    timebase: Timebase,
    compute: Duration,
    /// Counts on through all sizes, so that no two collectives have the same data.
    serial: u64,
}

impl Runner {
    pub fn new(
        Connections { session, proxy, ports, ends, .. }: Connections,
        plan: &Plan,
        rank: u32,
        gpu: Option<&Gpu>,
        timebase: Timebase,
    ) -> Result<Self> {
        let ends = ends.into_iter().zip(ports.all.iter().map(|port| port.key)).collect();
        let device: Box<dyn Device> = match gpu {
            Some(gpu) => Box::new(Cuda::new(gpu, ports, timebase, plan.timeout + plan.compute)?),
            None => Box::new(Cpu::new(ports)),
        };
        let (seat, delays) = (&session.seat, Delays::of_rank(&plan.delays, rank));
        let spinner = Spinner::new(&timebase, seat.yields, plan.is_marking, delays);
        commprobe_tap::prepare_thread();
        let (proxy, proxy_thread) = match seat.proxy {
            Proxy::Inline => (Some(proxy), None),
            Proxy::Thread => {
                (None, Some(ProxyThread::new(proxy, spinner.clone(), rank, seat.proxy_cpu)?))
            }
        };
        let (worker, compute) = (Worker { spinner, proxy }, plan.compute);
        SIGNALS.last_iteration.store(0, Relaxed);
        Ok(Self { device, worker, proxy_thread, session, ends, timebase, compute, serial: 0 })
    }

    pub fn measure(
        &mut self,
        elements: usize,
        length: Length,
        wants_marks: bool,
    ) -> Result<Measured> {
        let Session { schedule, position, .. } = self.session;
        self.device.load(self.steps(elements)?, schedule.contents(position, elements))?;
        SIGNALS.is_done.store(false, Relaxed);
        self.proxy_thread.iter().for_each(ProxyThread::start);
        let measured =
            self.iterate(length).inspect_err(|_| SIGNALS.is_cancelled.store(true, Relaxed));
        SIGNALS.is_done.store(true, Release);
        let Worker { spinner, proxy } = &mut self.worker;
        let proxy_marks = match (&self.proxy_thread, proxy) {
            (Some(thread), _) => thread.finish(),
            (_, Some(proxy)) if measured.is_ok() => proxy.run(spinner).map(|()| Vec::new()),
            _ => Ok(Vec::new()),
        };
        let (mut measured, mut marks) = match (measured, proxy_marks) {
            (Ok(measured), Ok(marks)) => (measured, marks),
            (_, Err(cause)) if !cause.is::<Cancelled>() => return Err(cause),
            (Err(error), _) | (_, Err(error)) => return Err(error),
        };
        // All that was sent to this rank has arrived, so no old tag can follow.
        SIGNALS.last_iteration.store(0, Relaxed);
        marks.extend(spinner.take_marks());
        if wants_marks {
            let scale = self.timebase.scale();
            measured.marks =
                self.ends.iter().map(|(end, key)| (*end, of_end(&marks, *key, &scale))).collect();
        }
        Ok(measured)
    }

    /// The schedule's steps, with ports in place of positions.
    fn steps(&self, elements: usize) -> Result<Vec<Vec<Step>>> {
        let own = self.session.position;
        let ports: std::collections::BTreeMap<_, _> =
            self.ends.iter().enumerate().map(|(port, (end, _))| (*end, port)).collect();
        let port = |from, to, channel, sends| {
            let end = End { edge: Edge { from, to, channel }, sends };
            ports.get(&end).copied().context("its schedule needs a connection that it lacks")
        };
        let mut channels = self.session.schedule.steps(own, elements);
        for (channel, steps) in channels.iter_mut().enumerate() {
            for step in steps {
                step.from = step.from.map(|from| port(from, own, channel, false)).transpose()?;
                step.to = step.to.map(|to| port(own, to, channel, true)).transpose()?;
            }
        }
        Ok(channels)
    }

    fn iterate(&mut self, length: Length) -> Result<Measured> {
        let scale = self.timebase.scale();
        let (mut times, mut measured) =
            (Histogram::<u64>::new_with_max(MAX_LATENCY_NS, 3)?, Measured::default());
        let (mut start, limit) = (0, length.duration.map(|duration| scale.stamps(duration)));
        let mut ended = 0;
        for iteration in 0.. {
            let timed = (iteration + 1u64).saturating_sub(length.warmup);
            if timed == 1 {
                self.device.take_times();
                start = stamp();
                ended = start;
            }
            let is_enough = length.iterations == Some(timed)
                || limit.is_some_and(|limit| ended - start >= limit);
            if self.session.position == 0
                && (timed > 0 && is_enough || SIGNALS.is_interrupted.load(Relaxed))
            {
                SIGNALS.last_iteration.store(tag(iteration), Relaxed);
            }
            self.serial += 1;
            self.device.prepare(self.serial, &mut self.worker)?;
            self.worker.spin_for(self.compute)?;
            let began = stamp();
            self.device.run(&mut self.worker)?;
            ended = stamp();
            measured.wrong += self.device.count_wrong(self.serial)?;
            if timed > 0 {
                let ns = scale.length_ns(ended.saturating_sub(began));
                times.saturating_record(ns);
                (measured.iterations, measured.total_ns) = (timed, measured.total_ns + ns);
            }
            signals::count(&SIGNALS.iterations);
            if SIGNALS.last_iteration.load(Relaxed) == tag(iteration) {
                break;
            }
        }
        let buckets = times.iter_recorded();
        measured.times =
            buckets.map(|bucket| (bucket.value_iterated_to(), bucket.count_at_value())).collect();
        measured.gpu = self.device.take_times();
        Ok(measured)
    }
}

/// One end's marks, from the first transfer whose first mark was kept.
fn of_end(all: &[Call], key: u64, scale: &Scale) -> Vec<Mark> {
    let own = || all.iter().filter(|call| call.queue == key);
    let is_opening = |call: &&Call| matches!(call.kind, kind::READY | kind::RECEIVED);
    let first = own().find(is_opening).map_or(u64::MAX, |call| call.id);
    let time = |stamp| if stamp == 0 { 0 } else { scale.time_ns(stamp) };
    let mark = |call: &Call| {
        Mark(call.kind, call.id, time(call.since), time(call.time), call.bytes, call.flags)
    };
    own().filter(|call| call.id >= first).map(mark).collect()
}
