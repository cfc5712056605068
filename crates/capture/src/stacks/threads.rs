//! Runs the two programs that give a thread's registers.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::Result;
use aya::maps::{Array, Map, MapData};
use aya_obj::generated::{BPF_F_TEST_RUN_ON_CPU, bpf_attach_type, bpf_cmd};
use commprobe_abi::Plain;
use commprobe_abi::snapshot::{Interrupted, Snapshot};
use commprobe_stacks::Threads;
use rustc_hash::FxHashMap;

use crate::kernel::syscall::{bpf, call};

const MAX_LINKS: usize = 512;

pub struct KernelThreads {
    look: OwnedFd,
    interrupt: OwnedFd,
    interrupted: Array<MapData, [u8; size_of::<Interrupted>()]>,
    /// An iterator over each thread.
    links: FxHashMap<u32, OwnedFd>,
}

impl KernelThreads {
    pub fn new([look, interrupt, map]: [OwnedFd; 3]) -> Result<Self> {
        let interrupted = Map::Array(MapData::from_fd(map)?).try_into()?;
        Ok(Self { look, interrupt, interrupted, links: FxHashMap::default() })
    }

    /// Before Linux 6.1 it ignores the thread's id, and goes through all of them.
    fn link(&self, tid: u32) -> io::Result<OwnedFd> {
        let only = [tid, 0, 0, 0];
        bpf(bpf_cmd::BPF_LINK_CREATE, |attributes| {
            // SAFETY: every variant of both unions is integers.
            let link = unsafe { &mut attributes.link_create };
            link.__bindgen_anon_1.prog_fd = self.look.as_raw_fd() as u32;
            link.attach_type = bpf_attach_type::BPF_TRACE_ITER as u32;
            // SAFETY: as above.
            let filter = unsafe { &mut link.__bindgen_anon_3.__bindgen_anon_1 };
            (filter.iter_info, filter.iter_info_len) =
                (only.as_ptr() as u64, size_of_val(&only) as u32);
        })
    }
}

impl Threads for KernelThreads {
    fn look(&mut self, tid: u32) -> Option<Snapshot> {
        if !self.links.contains_key(&tid) {
            if self.links.len() == MAX_LINKS {
                self.links.clear();
            }
            self.links.insert(tid, self.link(tid).ok()?);
        }
        let link = self.links.get(&tid)?.as_raw_fd() as u32;
        let iterator = bpf(bpf_cmd::BPF_ITER_CREATE, |it| it.iter_create.link_fd = link).ok()?;
        let (mut all, mut bytes) =
            (BufReader::new(File::from(iterator)), [0; size_of::<Snapshot>()]);
        let next = || all.read_exact(&mut bytes).ok().and_then(|()| Snapshot::from_bytes(&bytes));
        std::iter::from_fn(next).find(|snapshot| snapshot.tid == tid)
    }

    fn interrupt(&mut self, cpu: u32) -> Option<Interrupted> {
        let result = call(bpf_cmd::BPF_PROG_TEST_RUN, |attributes| {
            // SAFETY: every variant of the union is integers.
            let run = unsafe { &mut attributes.test };
            (run.prog_fd, run.flags, run.cpu) =
                (self.interrupt.as_raw_fd() as u32, BPF_F_TEST_RUN_ON_CPU, cpu);
        });
        (result == 0).then(|| Interrupted::from_bytes(&self.interrupted.get(&0, 0).ok()?))?
    }
}
