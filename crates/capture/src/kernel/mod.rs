//! The eBPF object: loading it, its tracepoints, and its ring buffer.

pub mod btf;
mod events;
mod families;
pub mod requirements;
pub mod syscall;
mod tallies;

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU8, Ordering};

use anyhow::{Context, Result, bail};
use aya::maps::{Array, Map, MapData, PerCpuArray, RingBuf};
use aya::programs::{BtfTracePoint, Iter, RawTracePoint};
use aya::{Btf, Ebpf, EbpfLoader, Endianness};
use aya_log::EbpfLogger;
use commprobe_abi::kernel::{Offsets, PID_LIMIT, VECTORS, lost};
use commprobe_trace::{Note, Probe, Source, State};
use memmap2::{MmapOptions, MmapRaw};
use nix::sys::resource::{RLIM_INFINITY, Resource, setrlimit};

pub use self::events::KernelEvent;
use self::tallies::Tallies;
use super::headroom::MemoryLimits;
use super::recorder::Stream;
use super::sink::Sink;
use super::{Mode, clock, host};

#[cfg(target_arch = "x86_64")]
pub static OBJECT: &[u8] = aya::include_bytes_aligned!("../../ebpf/x86_64.o");
#[cfg(target_arch = "aarch64")]
pub static OBJECT: &[u8] = aya::include_bytes_aligned!("../../ebpf/aarch64.o");

const SCHEDULER_TRACEPOINTS: [&str; 6] = [
    "task_newtask",
    "sched_process_exec",
    "sched_process_exit",
    "sched_waking",
    "sched_migrate_task",
    "sched_switch",
];
/// More than the ring holds, so that one drain ends even while the kernel keeps writing.
const MAX_DRAIN: usize = 1 << 19;
/// The ring is mapped twice over, and all of that is resident.
const SMALL_RING_BYTES: u32 = 4 << 20;
/// A launched job shares its memory limit with this process.
const TIGHT_BYTES: u64 = 1 << 30;

#[derive(Clone, Copy)]
#[repr(transparent)]
struct OffsetsGlobal(Offsets);

#[allow(unsafe_code)]
// SAFETY: it is a struct of `u32`s.
unsafe impl aya::Pod for OffsetsGlobal {}

/// The kernel's ids of the loaded object's maps and types.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct Shared {
    pub maps: Vec<(String, u32)>,
    pub btf: u32,
}

pub struct Kernel {
    shared: Shared,
    ebpf: Ebpf,
    ring: RingBuf<MapData>,
    traced: MmapRaw,
    tallies: Tallies,
    lost: PerCpuArray<MapData, u64>,
    lost_so_far: [u64; lost::COUNT as usize],
    last_drained: u64,
    /// How many records the last drain found.
    pub last_records: usize,
    /// The two programs of `probe-ebpf/src/snapshots.rs`, and the second one's map.
    pub snapshots: Option<Result<[OwnedFd; 3]>>,
    logger: Option<EbpfLogger<&'static dyn log::Log>>,
}

impl Kernel {
    /// Attaches the tracepoints where that is possible, and gives a note on each family's state.
    pub fn start(mode: Mode, with_snapshots: bool) -> (Option<Self>, Vec<Note>) {
        let unavailable = |state, why: &str| {
            let irq = Source::note(Source::IRQ, State::Off, "needs sched");
            let states = [Source::note(Source::SCHED, state, why), irq].into_iter();
            (None, states.chain(families::all_off("needs sched")).collect())
        };
        if let Some(obstacle) = requirements::tracepoint_obstacle() {
            return unavailable(State::Off, obstacle);
        }
        let (mut kernel, btf) = match Self::load(mode) {
            Ok(loaded) => loaded,
            Err(error) => return unavailable(State::Failed, &explain(&error)),
        };
        let irq = match kernel.attach_interrupts() {
            Ok(()) => Source::note(Source::IRQ, State::On, "hard and soft interrupts"),
            Err(error) => Source::note(Source::IRQ, State::Failed, explain(&error)),
        };
        let sched = Source::note(Source::SCHED, State::On, "switches, wake-ups and migrations");
        let others = families::attach_all(&mut kernel.ebpf, &btf);
        // Later, it could hold the recorder up until a new process's first lease had run out.
        kernel.snapshots = with_snapshots.then(|| kernel.load_snapshots(&btf));
        (Some(kernel), [sched, irq].into_iter().chain(others).collect())
    }

    fn load(mode: Mode) -> Result<(Self, Btf)> {
        if host::kernel_version(&host::kernel_release()) < [5, 11, 0] {
            // Maps and programs count as locked memory there.
            let _ = setrlimit(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY, RLIM_INFINITY);
        }
        let types = std::fs::read(requirements::BTF_PATH)?;
        let offsets = btf::Types::parse(&types).and_then(|types| types.offsets());
        let offsets = OffsetsGlobal(offsets.context("this kernel's tasks have an unknown layout")?);
        let btf = Btf::parse(&types, Endianness::default())?;
        let log_level = log::max_level() as u8;
        let mut loader = EbpfLoader::new();
        if mode == Mode::Continuous
            || MemoryLimits::of(std::process::id()).bytes_left() < TIGHT_BYTES
        {
            loader.map_max_entries("EVENTS", SMALL_RING_BYTES);
        }
        let mut ebpf = loader
            .override_global("OFFSETS", &offsets, true)
            .override_global(aya_log::LEVEL, &log_level, true)
            .load(OBJECT)?;
        for name in SCHEDULER_TRACEPOINTS {
            let program: &mut BtfTracePoint = program(&mut ebpf, name)?;
            program.load(name, &btf).and_then(|()| program.attach()).context(name)?;
        }
        let Some(Map::Array(traced)) = ebpf.map("TRACED") else { bail!("no array TRACED") };
        let traced = MmapOptions::new().len(PID_LIMIT).map_raw(&traced.fd().as_fd())?;
        let shared = shared_ids(&ebpf)?;
        let mut map = |name| ebpf.take_map(name).with_context(|| format!("no map {name}"));
        let kernel = Self {
            shared,
            traced,
            tallies: Tallies::new(map("TALLIES")?.try_into()?),
            ring: map("EVENTS")?.try_into()?,
            lost: map("LOST")?.try_into()?,
            lost_so_far: Default::default(),
            last_drained: clock::now(),
            last_records: 0,
            snapshots: None,
            logger: log::log_enabled!(log::Level::Debug)
                .then(|| EbpfLogger::init(&mut ebpf))
                .transpose()?,
            ebpf,
        };
        Ok((kernel, btf))
    }

    fn attach_interrupts(&mut self) -> Result<()> {
        let mut attach = |name: &str, tracepoint: &str| -> Result<()> {
            let program: &mut RawTracePoint = program(&mut self.ebpf, name)?;
            if program.fd().is_err() {
                program.load()?;
            }
            Ok(program.attach(tracepoint).map(drop)?)
        };
        attach("softirq_exit", "softirq_exit")?;
        attach("softirq_entry", "softirq_entry")?;
        for family in ["irq_handler"].into_iter().chain(VECTORS) {
            let exit = format!("{family}_exit");
            let attached = attach(&exit, &exit)
                .and_then(|()| attach("hard_irq_entry", &format!("{family}_entry")));
            // Only x86 has the vectors. Elsewhere the timer is an ordinary interrupt.
            if !VECTORS.contains(&family) {
                attached?;
            }
        }
        Ok(())
    }

    pub fn attach_tcp(&mut self) -> Result<()> {
        families::attach_tcp(&mut self.ebpf, &Btf::from_sys_fs()?)
    }

    fn load_snapshots(&mut self, btf: &Btf) -> Result<[OwnedFd; 3]> {
        let look: &mut Iter = program(&mut self.ebpf, "look_at_thread")?;
        look.load("task", btf)?;
        let look = look.fd()?.as_fd().try_clone_to_owned()?;
        let interrupt: &mut RawTracePoint = program(&mut self.ebpf, "interrupt_thread")?;
        interrupt.load()?;
        let interrupt = interrupt.fd()?.as_fd().try_clone_to_owned()?;
        let Some(Map::Array(map)) = self.ebpf.map("INTERRUPTED") else {
            bail!("no array INTERRUPTED")
        };
        Ok([look, interrupt, map.fd().as_fd().try_clone_to_owned()?])
    }

    pub fn pause_tcp(&mut self, is_paused: bool) -> Result<()> {
        let map = self.ebpf.map_mut("TCP_PAUSED").context("no map TCP_PAUSED")?;
        Ok(Array::try_from(map)?.set(0, u32::from(is_paused), 0)?)
    }

    /// What another process needs in order to load further programs of the same object.
    pub fn shared(&self) -> Shared {
        self.shared.clone()
    }

    /// Traces a process, and from now on its children.
    #[allow(unsafe_code)]
    pub fn follow(&self, pid: u32) {
        // SAFETY: the index lies inside the mapping, which only byte stores change.
        let byte =
            unsafe { AtomicU8::from_ptr(self.traced.as_mut_ptr().add(pid as usize % PID_LIMIT)) };
        byte.store(1, Ordering::SeqCst);
    }

    /// Becomes readable when there is an event that must not wait for the next drain.
    pub fn wakeup(&self) -> std::io::Result<OwnedFd> {
        self.ring.as_fd().try_clone_to_owned()
    }

    pub fn read_tallies(&mut self, sink: &mut Sink) {
        self.tallies.read(sink);
    }

    pub fn drain(&mut self, sink: &mut Sink, mut react: impl FnMut(&mut Sink, KernelEvent)) {
        let began = clock::now();
        self.last_records = 0;
        while self.last_records < MAX_DRAIN
            && let Some(record) = self.ring.next()
        {
            self.last_records += 1;
            if let Some(kernel_event) = events::decode(&record, sink) {
                react(sink, kernel_event);
            }
        }
        for (index, stream) in [
            (lost::SCHED, Stream::Sched),
            (lost::VERBS, Stream::Calls(Probe::Uprobe)),
            (lost::PLACEMENT, Stream::Placement),
            (lost::TCP, Stream::Calls(Probe::Tcp)),
        ] {
            let total: u64 = self.lost.get(&index, 0).map_or(0, |counts| counts.iter().sum());
            let new = total.saturating_sub(self.lost_so_far[index as usize]);
            if new > 0 {
                self.lost_so_far[index as usize] = total;
                sink.recorder.count_lost(stream, new);
                sink.recorder.gap(stream, 0, self.last_drained, clock::now());
            }
        }
        self.last_drained = began;
        self.logger.iter_mut().for_each(EbpfLogger::flush);
    }
}

fn shared_ids(ebpf: &Ebpf) -> Result<Shared> {
    let maps = ebpf.maps().map(|(name, map)| match map {
        Map::Array(data)
        | Map::PerCpuArray(data)
        | Map::RingBuf(data)
        | Map::HashMap(data)
        | Map::LruHashMap(data) => Ok((name.to_owned(), data.info()?.id())),
        _ => bail!("the map {name} is of an unexpected type"),
    });
    let btf = ebpf.programs().find_map(|(_, program)| program.info().ok()?.btf_id());
    Ok(Shared { maps: maps.collect::<Result<_>>()?, btf: btf.context("the programs have no BTF")? })
}

fn program<'a, T>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut T>
where
    &'a mut T: TryFrom<&'a mut aya::programs::Program, Error = aya::programs::ProgramError>,
{
    Ok(ebpf.program_mut(name).with_context(|| format!("no program {name}"))?.try_into()?)
}

/// One line for the report. The verifier's log goes to `-v`.
pub fn explain(error: &anyhow::Error) -> String {
    log::debug!("{error:#}");
    let first_line =
        |text: String| text.lines().next().unwrap_or_default().chars().take(80).collect::<String>();
    let (what, why) = (first_line(error.to_string()), first_line(error.root_cause().to_string()));
    let both = if what == why { what } else { format!("{what}: {why}") };
    both + requirements::version_hint()
}

#[cfg(test)]
#[path = "../../ebpf/fingerprint.rs"]
mod fingerprint;

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::fingerprint;

    #[test]
    fn the_committed_objects_match_their_sources() {
        let package = Path::new(env!("CARGO_MANIFEST_DIR"));
        let recorded =
            std::fs::read_to_string(package.join("ebpf").join(fingerprint::FILE)).unwrap();
        let present = fingerprint::of_checkout(&package.join("../..")).unwrap();
        assert_eq!(recorded, present, "the eBPF objects are stale: run `cargo xtask ebpf`");
    }
}
