//! Gives numbers and notes to what the sources mention: tasks, processes and queue pairs.

use std::fs;

use commprobe_abi::call::queue_key;
use commprobe_abi::queue_pair::{self as wire, flag};
use commprobe_abi::segment::Declaration;
use commprobe_host::process;
use commprobe_host::reasons::OrLog;
use commprobe_topology::BusId;
use commprobe_trace::{Connection, ConnectionId, NetEnd, Note, Pid, Probe, Process, Released, Tid};
use rustc_hash::{FxHashMap, FxHashSet};

use super::port::{self, Port};
use super::recorder::Recorder;
use super::{Mode, target};

/// A job can invent threads and queue pairs without end. The report of this many fits in 512 MiB.
const MAX_TASKS: usize = 1 << 17;
const MAX_QUEUE_PAIRS: usize = 1 << 16;

#[derive(Default)]
pub struct Catalogue {
    /// Those that are running.
    processes: FxHashMap<u32, Process>,
    tasks: FxHashMap<u32, (u32, [u8; 16])>,
    irqs: FxHashMap<(u16, u32), u32>,
    /// By pid and queue key.
    queue_pairs: FxHashMap<(u32, u64), ConnectionId>,
    /// Those whose peer is not known. Receives are posted before a queue pair connects.
    peerless: FxHashSet<ConnectionId>,
    /// By pid and address.
    cqs: FxHashMap<(u32, u64), u32>,
    next_qp: ConnectionId,
    next_cq: u32,
    /// Each process's queue pairs, until it is released, and how many they are in all.
    owned: FxHashMap<u32, Vec<ConnectionId>>,
    owned_count: usize,
    /// What was found to have ended at the last release.
    ended_pids: FxHashSet<u32>,
    ended_tids: FxHashSet<u32>,
    /// Those whose memory has not been looked for yet.
    pub unlocated: Vec<Declared>,
}

pub struct Declared {
    pub id: ConnectionId,
    pub pid: u32,
    pub queue_pair: wire::QueuePair,
    pub from_start: bool,
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap_or_default()).into_owned()
}

fn thread_name(pid: u32, tid: u32) -> Option<[u8; 16]> {
    let line = fs::read(format!("/proc/{pid}/task/{tid}/comm")).ok()?;
    let mut name = [0; 16];
    let bytes = line.strip_suffix(b"\n").unwrap_or(&line);
    name.iter_mut().zip(bytes).take(15).for_each(|(slot, byte)| *slot = *byte);
    Some(name)
}

/// Of a job's environment, a trace keeps only this and, if it has no end, Slurm's number.
fn rank_of(pid: u32) -> Option<u32> {
    process::rank(pid)
}

impl Catalogue {
    pub fn is_traced(&self, pid: u32) -> bool {
        self.processes.contains_key(&pid)
    }

    pub fn has_rank(&self, pid: u32) -> bool {
        self.processes.get(&pid).is_some_and(|process| process.rank.is_some())
    }

    pub fn pids(&self) -> impl Iterator<Item = u32> {
        self.processes.keys().copied()
    }

    /// Adds a traced process, or brings its name and rank up to date.
    pub fn process(&mut self, recorder: &mut Recorder, pid: u32, rank: Option<u32>) {
        let known = self.processes.get(&pid);
        let name = thread_name(pid, pid).or(self.tasks.get(&pid).map(|task| task.1));
        let process = Process {
            pid: Pid(pid),
            name: name.map(|name| text(&name)).unwrap_or_default(),
            rank: rank.or_else(|| rank_of(pid)).or(known.and_then(|known| known.rank)),
            // An orphan's new parent is not what started it.
            parent: known
                .and_then(|known| known.parent)
                .or_else(|| process::parent_of(pid).map(Pid)),
            has_rdma_device_open: known.is_some_and(|known| known.has_rdma_device_open),
            gpu: known.and_then(|known| known.gpu),
            job: (recorder.mode == Mode::Continuous).then(|| {
                self.owned.entry(pid).or_default();
                target::job_of(pid).or_else(|| known?.job.clone()).unwrap_or_default()
            }),
        };
        if known != Some(&process) {
            recorder.note(&Note::Process(process.clone()));
            self.processes.insert(pid, process);
        }
    }

    pub fn note_open_device(&mut self, recorder: &mut Recorder, pid: u32) {
        if let Some(process) =
            self.processes.get_mut(&pid).filter(|known| !known.has_rdma_device_open)
        {
            process.has_rdma_device_open = true;
            recorder.note(&Note::Process(process.clone()));
        }
    }

    pub fn note_gpu(&mut self, recorder: &mut Recorder, pid: u32, gpu: Option<BusId>) {
        if let Some(process) = self.processes.get_mut(&pid).filter(|known| known.gpu != gpu) {
            process.gpu = gpu;
            recorder.note(&Note::Process(process.clone()));
        }
    }

    /// Its queue pairs stay, because its rings may still hold records.
    pub fn forget_process(&mut self, pid: u32) {
        self.processes.remove(&pid);
    }

    pub fn knows_task(&self, tid: u32) -> bool {
        self.tasks.contains_key(&tid)
    }

    /// Forgets what had already ended at the last call. Also gives the queue pairs among it.
    pub fn release(
        &mut self,
        has_rings: impl Fn(u32) -> bool,
        destroyed: Vec<(u32, ConnectionId)>,
    ) -> (Released, Vec<ConnectionId>) {
        let pids = self.owned.keys().filter(|pid| !self.is_traced(**pid) && !has_rings(**pid));
        let (pids, ended): (FxHashSet<_>, _) = pids.partition(|pid| self.ended_pids.contains(pid));
        self.ended_pids = ended;
        let tids = self.tasks.keys().filter(|tid| !process::exists(**tid));
        let (tids, ended): (FxHashSet<_>, _) = tids.partition(|tid| self.ended_tids.contains(tid));
        self.ended_tids = ended;

        self.tasks.retain(|tid, _| !tids.contains(tid));
        let mut queue_pairs: FxHashSet<_> = destroyed.iter().map(|pair| pair.1).collect();
        self.queue_pairs.retain(|key, id| !pids.contains(&key.0) && !queue_pairs.contains(id));
        self.cqs.retain(|key, _| !pids.contains(&key.0));
        self.owned.values_mut().for_each(|owned| owned.retain(|id| !queue_pairs.contains(id)));
        queue_pairs.extend(pids.iter().filter_map(|pid| self.owned.remove(pid)).flatten());
        queue_pairs.iter().for_each(|id| _ = self.peerless.remove(id));
        self.owned_count = self.owned.values().map(Vec::len).sum();
        let released = Released {
            pids: pids.into_iter().map(Pid).collect(),
            tids: tids.into_iter().map(Tid).collect(),
            queue_pairs: destroyed.into_iter().map(|(pid, id)| (Pid(pid), id)).collect(),
            ..Released::default()
        };
        (released, Vec::from_iter(queue_pairs))
    }

    #[inline]
    pub fn task(&mut self, recorder: &mut Recorder, pid: u32, tid: u32, name: [u8; 16]) {
        if tid == 0 || self.tasks.get(&tid) == Some(&(pid, name)) {
            return;
        }
        if self.tasks.len() == MAX_TASKS {
            self.tasks.clear();
        }
        self.tasks.insert(tid, (pid, name));
        recorder.note(&Note::Task { tid: Tid(tid), pid: Pid(pid), name: text(&name) });
    }

    /// Adds a thread that came without its name.
    #[inline]
    pub fn thread(&mut self, recorder: &mut Recorder, pid: u32, tid: u32) {
        if !self.tasks.contains_key(&tid) {
            self.task(
                recorder,
                pid,
                tid,
                thread_name(pid, tid).unwrap_or(*b"?\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0"),
            );
        }
    }

    pub fn irq(
        &mut self,
        recorder: &mut Recorder,
        key: (u16, u32),
        name: impl FnOnce() -> String,
    ) -> u32 {
        let next = self.irqs.len() as u32;
        *self.irqs.entry(key).or_insert_with(|| {
            recorder.note(&Note::Irq { irq: next, name: name() });
            next
        })
    }

    pub fn declare(
        &mut self,
        recorder: &mut Recorder,
        (pid, probe): (u32, Probe),
        declaration: &Declaration,
        from_start: bool,
    ) -> Option<ConnectionId> {
        let (Declaration { queue_pair: seen, gid, lid, stream, .. }, key) =
            (declaration, declaration.key());
        if stream.key != 0 {
            let transport = text(&stream.transport);
            let net =
                NetEnd { connection: format!("{transport}/{:x}", key >> 1), sends: key & 1 == 1 };
            let note = Connection {
                id: self.next_qp,
                pid: Pid(pid),
                probe,
                device: Some(transport),
                in_memory: stream.is_in_memory != 0,
                from_start,
                net: Some(net),
                ..Connection::default()
            };
            return self.add(recorder, key, note);
        }
        let (has_peer, is_global) =
            (seen.flags & flag::HAS_PEER != 0, seen.flags & flag::GLOBAL != 0);
        let device = text(&seen.device);
        let port = Port::find(pid, &device, seen.port)
            .or_log(pid, format_args!("{device:?} is not in sysfs, so its rate is unknown"));
        let known = self.queue_pairs.get(&(pid, key)).filter(|id| self.peerless.remove(id));
        let note = Connection {
            id: known.copied().unwrap_or(self.next_qp),
            pid: Pid(pid),
            probe,
            number: seen.number,
            port: Some(seen.port).filter(|port| *port != 0),
            bytes_per_second: port.as_ref().and_then(Port::bytes_per_second),
            send_cq: Some(self.cq(pid, seen.send_cq)),
            recv_cq: Some(self.cq(pid, seen.recv_cq)),
            address: match is_global {
                true => port::gid_address((*gid).into()).or_else(|| port?.gid(seen.gid_index)),
                false => port::lid_address(*lid).or_else(|| port?.lid()),
            },
            peer_address: match is_global {
                _ if !has_peer => None,
                true => port::gid_address(seen.peer_gid.into()),
                false => port::lid_address(seen.peer_lid),
            },
            peer_number: has_peer.then_some(seen.peer_number),
            device: Some(device).filter(|name| !name.is_empty()),
            from_start,
            ..Connection::default()
        };
        let id = self.add(recorder, key, note)?;
        self.unlocated.push(Declared { id, pid, queue_pair: *seen, from_start });
        Some(id)
    }

    fn cq(&mut self, pid: u32, address: u64) -> u32 {
        let next = self.next_cq;
        if self.owned_count >= MAX_QUEUE_PAIRS {
            return next;
        }
        *self.cqs.entry((pid, address)).or_insert_with(|| {
            self.next_cq = next.wrapping_add(1);
            next
        })
    }

    fn add(&mut self, recorder: &mut Recorder, key: u64, note: Connection) -> Option<ConnectionId> {
        let id = note.id;
        if id == self.next_qp {
            if self.owned_count >= MAX_QUEUE_PAIRS {
                return None;
            }
            self.owned.entry(note.pid.0).or_default().push(id);
            (self.next_qp, self.owned_count) =
                (ConnectionId(id.0.wrapping_add(1)), self.owned_count + 1);
        }
        self.queue_pairs.insert((note.pid.0, key), id);
        if !note.knows_peer() {
            self.peerless.insert(id);
        }
        recorder.note(&Note::Connection(note));
        Some(id)
    }

    /// A queue pair that has only completed so far is known by its number alone.
    #[inline]
    pub fn queue_pair(
        &mut self,
        recorder: &mut Recorder,
        (pid, probe): (u32, Probe),
        key: u64,
    ) -> Option<ConnectionId> {
        self.queue_pairs.get(&(pid, key)).copied().or_else(|| {
            let number = key as u32 & 0xff_ffff;
            self.add(
                recorder,
                key,
                Connection {
                    id: self.next_qp,
                    pid: Pid(pid),
                    probe,
                    number,
                    ..Connection::default()
                },
            )
        })
    }

    pub fn knows_peer_of(&self, pid: u32, queue_pair: &wire::QueuePair) -> bool {
        let id = self.queue_pairs.get(&(pid, queue_key(queue_pair.context, queue_pair.number)));
        id.is_some_and(|id| !self.peerless.contains(id))
    }

    pub fn net_end(&mut self, recorder: &mut Recorder, note: Connection) -> Option<ConnectionId> {
        self.add(recorder, u64::MAX, Connection { id: self.next_qp, ..note })
    }

    pub fn cq_number(&self, pid: u32, address: u64) -> Option<u32> {
        self.cqs.get(&(pid, address)).copied()
    }
}
