//! One rank's process. Its main thread carries out the coordinator's orders, and another stays on the
//! line, so that the rank answers and can be sent home whatever it is doing.

mod connections;
mod iterations;
mod proxy_thread;

use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;
use std::{env, io, thread};

use anyhow::{Context, Result, anyhow, bail};
use commprobe_host::affinity::THIS_THREAD;
use commprobe_host::helper::{itself, name_thread};
use commprobe_host::{affinity, preload};
use nix::sys::signal::Signal;

use self::connections::Opened;
use self::iterations::Runner;
use super::facts::Facts;
use super::gpu::Gpu;
use super::plan::Plan;
use super::proxy::Cancelled;
use super::rendezvous::Wire;
use super::rendezvous::protocol::{Failure, Order, Reply, Session};
use super::signals::{self, SIGNALS};
use super::timebase::Timebase;
use super::transport::{self, Adapter};

/// A rank that the coordinator started, with its line as standard input.
pub fn run_as_child() -> Result<()> {
    nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
    let wire = Wire::new(io::stdin().as_fd().try_clone_to_owned()?);
    serve(wire, env::var("RANK")?.parse()?, None)
}

/// Starts this command anew without the tap, which would record each marked transfer a second time.
pub fn shed_tap() -> Result<()> {
    if !preload::has_tap() {
        return Ok(());
    }
    let mut anew = itself();
    let error = anew.args(env::args_os().skip(1)).envs([preload::own_without_tap()]).exec();
    Err(error).context("cannot start the rank anew without the tap")
}

/// Never returns but with an error. The coordinator must speak within `silence_limit`.
pub fn serve(wire: Wire, rank: u32, silence_limit: Option<Duration>) -> Result<()> {
    name_thread(&format!("rank{rank}"));
    signals::note_interrupts()?;
    let mouth = Arc::new(Mutex::new(wire.duplicate()?));
    let say = move |reply: &Reply| mouth.lock().map(|mut wire| _ = wire.send(reply)).is_ok();
    let (pass_on, orders) = mpsc::channel();
    let answer = say.clone();
    thread::Builder::new().name(format!("rank{rank}-line")).spawn(move || {
        let error = listen(wire, silence_limit, &pass_on, answer).err();
        // The main thread may be anywhere, and the driver's exit handlers might wait for it.
        error.iter().for_each(|error| {
            commprobe_text::escape::say(&format!("rank {rank} gives up: {error:#}"))
        });
        leave(error.is_some().into())
    })?;
    let (timebase, adapters) = (Timebase::start(), Vec::new());
    let mut state = Rank { rank, timebase, plan: None, adapters, gpu: None, stage: Stage::Idle };
    for order in orders {
        say(&state.obey(order).unwrap_or_else(|error| {
            Reply::Failed(Failure { why: format!("{error:#}"), is_victim: error.is::<Cancelled>() })
        }));
    }
    bail!("rank {rank} lost its line")
}

#[allow(unsafe_code)]
fn leave(code: i32) -> ! {
    // SAFETY: it ends the process, and nothing is buffered.
    unsafe { libc::_exit(code) }
}

fn listen(
    mut wire: Wire,
    silence_limit: Option<Duration>,
    main_thread: &mpsc::Sender<Order>,
    answer: impl Fn(&Reply) -> bool,
) -> Result<()> {
    loop {
        let order = wire.receive(silence_limit).map_err(|_| anyhow!("rank 0 has died"))?;
        match order.context("rank 0 stopped answering: it is suspended, or its host is cut off")? {
            Order::Ping => _ = answer(&Reply::Pong { progress: SIGNALS.progress() }),
            Order::Cancel => SIGNALS.is_cancelled.store(true, Relaxed),
            Order::Interrupt => SIGNALS.is_interrupted.store(true, Relaxed),
            Order::Leave { error } => return error.map_or(Ok(()), |error| Err(anyhow!(error))),
            order => {
                SIGNALS.is_cancelled.store(false, Relaxed);
                main_thread.send(order).map_err(|_| anyhow!("its main thread has ended"))?;
            }
        }
    }
}

enum Stage {
    Idle,
    Opened(Opened),
    Connected(Box<Runner>),
}

struct Rank {
    rank: u32,
    timebase: Timebase,
    plan: Option<Plan>,
    adapters: Vec<Adapter>,
    gpu: Option<Gpu>,
    stage: Stage,
}

impl Rank {
    fn obey(&mut self, order: Order) -> Result<Reply> {
        match (order, std::mem::replace(&mut self.stage, Stage::Idle)) {
            (Order::Survey(plan), _) => {
                let facts;
                (facts, self.adapters) = Facts::gather(&plan)?;
                self.plan = Some(*plan);
                Ok(Reply::Facts(facts.into()))
            }
            (Order::Open(session), _) => self.open(*session),
            (Order::Connect(offers), Stage::Opened(opened)) => {
                let plan = self.plan.as_ref().context("it has no plan")?;
                let connections = opened.connect(offers)?;
                let gpu_path = self.gpu.as_ref().and(connections.gpu_path);
                let runner =
                    Runner::new(connections, plan, self.rank, self.gpu.as_ref(), self.timebase)?;
                self.stage = Stage::Connected(runner.into());
                Ok(Reply::Connected(gpu_path))
            }
            (Order::Run { elements, length, wants_marks }, Stage::Connected(mut runner)) => {
                let measured = runner.measure(elements, length, wants_marks);
                // Even after a failure, the peers keep their ends until all are told to close.
                self.stage = Stage::Connected(runner);
                Ok(Reply::Measured(measured?.into()))
            }
            (Order::Close, _) => Ok(Reply::Closed),
            _ => bail!("it got an order out of turn"),
        }
    }

    fn open(&mut self, session: Session) -> Result<Reply> {
        let (plan, seat) = (self.plan.as_ref().context("it has no plan")?, &session.seat);
        if self.gpu.is_none() {
            // Before this thread is pinned, so that the driver's own threads are not.
            self.gpu = seat.gpu.map(Gpu::open).transpose()?;
        }
        // The buffers go to the node of the CPU that first touches them.
        pin(seat.compute_cpu.or(seat.proxy_cpu.filter(|_| seat.proxy == super::Proxy::Inline)))?;
        let context = transport::Context {
            slot_elements: session.schedule.slot_elements,
            address: seat.address,
            adapter: self.adapters.iter().find(|own| Some(&own.nic.name) == seat.nic.as_ref()),
            gpu: self.gpu.as_ref(),
            wants_gdr: plan.wants_gdr,
            always_flushes: plan.always_flushes,
            timeout: plan.timeout,
        };
        let (opened, offers) = Opened::new(session, &context)?;
        self.stage = Stage::Opened(opened);
        Ok(Reply::Offers(offers))
    }
}

fn pin(cpu: Option<u16>) -> Result<()> {
    let Some(cpu) = cpu else { return Ok(()) };
    affinity::set_mask(THIS_THREAD, &[cpu].into_iter().collect())
        .with_context(|| format!("it may not run on CPU {cpu}: give --proxy-cpu another"))
}
