//! Takes one sample of one thread, and tells whether it held together.

use std::fs::File;
use std::rc::Rc;
use std::time::{Duration, Instant};

use commprobe_abi::snapshot::{Interrupted, Snapshot};
use commprobe_abi::{Memory, Plain};
use commprobe_trace::{Activity, Communicator, Frame};

use crate::memory::Pages;
use crate::native::{Binaries, Code, Mapping};
use crate::python::{self, Interpreter};
use crate::{activity, nccl};

/// Reading a process's maps locks them for a moment, so that is done ever more seldom.
const FIRST_UPDATE_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_UPDATE_PAUSE: Duration = Duration::from_secs(30);
const KEEP_NAMES: Duration = Duration::from_secs(10);

/// The kernel's view of threads.
pub trait Threads {
    fn look(&mut self, tid: u32) -> Option<Snapshot>;

    /// Whichever traced thread has this CPU.
    fn interrupt(&mut self, cpu: u32) -> Option<Interrupted>;
}

pub struct Process {
    pid: u32,
    memory: File,
    code: Code,
    /// With the name of its file.
    python: Option<(Interpreter, String)>,
    /// The inner one is absent if this NCCL's is not known for sure.
    nccl: Option<Option<nccl::Layout>>,
    updated: Instant,
    update_pause: Duration,
    named_since: Instant,
}

impl Process {
    pub fn open(pid: u32, known: &mut Binaries) -> Option<Self> {
        let mut process = Self {
            pid,
            memory: File::open(format!("/proc/{pid}/mem")).ok()?,
            code: Code::new(pid),
            python: None,
            nccl: None,
            updated: Instant::now(),
            update_pause: FIRST_UPDATE_PAUSE,
            named_since: Instant::now(),
        };
        process.update(known);
        process.python = process.find_python(known);
        Some(process)
    }

    fn find_python(&self, known: &mut Binaries) -> Option<(Interpreter, String)> {
        let may_be = |it: &&Mapping| it.is_program || it.file_name().starts_with("libpython3");
        self.code.mappings().iter().filter(may_be).find_map(|mapping| {
            let (binary, bias) = mapping.binary(self.pid, known)?;
            let address = |name: &str| Some(binary.symbol(name)?.0.wrapping_add(*bias));
            Some((
                Interpreter::find(&Pages::of(&self.memory), address)?,
                mapping.file_name().to_owned(),
            ))
        })
    }

    fn update(&mut self, known: &mut Binaries) {
        self.code.update();
        self.updated = Instant::now();
        self.update_pause = LONGEST_UPDATE_PAUSE.min(2 * self.update_pause);
        let mut mappings = self.code.mappings().iter();
        if self.nccl.is_none()
            && let Some(library) = mappings.find(|it| it.file_name().starts_with("libnccl.so"))
        {
            let binary = library.binary(self.pid, known);
            self.nccl = Some(binary.and_then(|(binary, bias)| nccl::Layout::of(binary, *bias)));
        }
    }

    pub fn upkeep(&mut self, known: &mut Binaries) {
        let pause = if self.code.is_outdated { self.update_pause } else { LONGEST_UPDATE_PAUSE };
        if self.updated.elapsed() >= pause {
            self.update(known);
        }
        if self.named_since.elapsed() >= KEEP_NAMES {
            self.named_since = Instant::now();
            self.python.iter_mut().for_each(|(python, _)| python.forget_names());
        }
    }

    pub fn communicators(&self) -> Vec<Communicator> {
        let layout = self.nccl.as_ref().and_then(Option::as_ref);
        layout.and_then(|layout| layout.communicators(&self.memory)).unwrap_or_default()
    }

    pub fn activity(&self, thread: &Snapshot) -> Activity {
        let is_collecting =
            || self.python.as_ref().is_some_and(|it| it.0.is_collecting(&Pages::of(&self.memory)));
        match activity::of(thread) {
            Activity::Running | Activity::Locked if is_collecting() => Activity::Collecting,
            activity => activity,
        }
    }

    /// The thread as it was sampled, and its frames, the outermost first. Absent if they were torn.
    pub fn stack(
        &mut self,
        seen: &Snapshot,
        threads: &mut impl Threads,
        known: &mut Binaries,
    ) -> Option<(Snapshot, Vec<Rc<Frame>>)> {
        let (before, after) = (Pages::of(&self.memory), Pages::of(&self.memory));
        let is_main = seen.tid == self.pid;
        let mut python = self.python.as_mut().and_then(|(python, file)| {
            Some((python.state_of(&before, seen, is_main)?, python, &*file))
        });
        let walk = |memory| match &python {
            Some((state, python, _)) => python.walk(memory, *state),
            None => Some(Vec::new()),
        };
        let first = walk(&before)?;
        let interrupted = match seen.on_cpu {
            0 => None,
            _ => Some(threads.interrupt(seen.cpu).filter(|it| it.thread.tid == seen.tid)?),
        };
        let second = if interrupted.is_some() { &walk(&after)? } else { &first };
        let thread = interrupted.as_ref().map_or(seen, |it| &it.thread);
        let copied =
            interrupted.as_ref().and_then(|it| it.stack.get(..thread.copied_bytes as usize));
        let read = |address: u64| {
            let inside =
                address.checked_sub(thread.copied_from()).and_then(|at| copied?.get(at as usize..));
            inside.and_then(u64::from_bytes).or_else(|| after.read(address))
        };
        // Python's own frames say more than those of its interpreter.
        let interpreter = python.as_ref().map(|it| it.2).filter(|_| !first.is_empty());
        let stops = |mapping: &Mapping| interpreter.is_some_and(|it| it == mapping.file_name());
        let native = match first == *second {
            true => self.code.unwind(thread, read, stops, known),
            false => Vec::new(),
        };
        if interrupted.is_none() {
            threads
                .look(seen.tid)
                .filter(|now| now.on_cpu == 0 && now.switches == seen.switches)?;
        }
        let mut frames = match &mut python {
            Some((_, python, _)) => python.frames(&before, python::lasting(&first, second))?,
            None => Vec::new(),
        };
        frames.extend(native.into_iter().rev());
        (!frames.is_empty()).then_some((*thread, frames))
    }
}
