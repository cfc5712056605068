//! Takes up the queue pairs that a scan or a probe has met, and has their functions probed.

use commprobe_abi::call::{Call, kind, queue_key};
use commprobe_abi::kernel::QueuePairEvent;
use commprobe_abi::queue_pair::{QueuePair, flag};
use commprobe_abi::segment::Declaration;
use commprobe_abi::verbs::{QPS_RTR, Qp};
use commprobe_abi::{Memory, Plain};
use commprobe_host::code::Code;
use commprobe_host::heap::ProcessMemory;
use commprobe_host::process;
use commprobe_trace::{Completion, Omission, Probe};

use super::protocol::Request;
use super::scan::Found;
use super::sites::{Function, Site};
use super::{Uprobes, peers, tables};
use crate::clock;
use crate::sink::{Caller, Sink};

/// A probe cannot read a page that would fault, and NUMA balancing or swap leaves the cold one with the name so.
fn fill_in_device(memory: &impl Memory, queue_pair: &mut QueuePair) {
    let mut present = QueuePair::zeroed();
    if queue_pair.device[0] == 0
        && present.read_local(memory, queue_pair.address).is_some()
        && present.context == queue_pair.context
    {
        queue_pair.device = present.device;
    }
}

impl Uprobes {
    /// Finds the functions and queue pairs of a process that has libibverbs, once.
    pub fn discover(&mut self, pid: u32, code: &Code) {
        let is_surveyed = |site: &Site| {
            site.function == Function::ModifyQp
                && code.address_of(site.inode, site.offset).is_some()
        };
        if !self.surveyed.iter().any(is_surveyed) && !self.scanned.contains_key(&pid) {
            self.scanned.insert(pid, false);
            self.scanner.scan(pid);
        }
    }

    /// With both sources, each of the process's steps would count twice.
    pub fn leave_to_tap(&mut self, pid: u32) {
        if self.scanned.contains_key(&pid) && self.tapped.insert(pid) {
            self.silence.forget(pid);
            self.send(&Request::DetachVerbs { pid });
        }
    }

    /// A process that has executed another program is scanned anew.
    pub(super) fn forget_verbs(&mut self, pid: u32) {
        self.leave_to_tap(pid);
        self.tapped.remove(&pid);
        self.connecting.remove(&pid);
        self.injector.iter_mut().for_each(|injector| injector.forget(pid));
        self.silence.forget(pid);
        if self.scanned.remove(&pid).is_some() {
            self.requested.entry(pid).and_modify(|all| all.retain(|it| it.0.group().is_some()));
        }
    }

    pub(super) fn take_found(&mut self, sink: &mut Sink, found: Found) {
        let Found { pid, sites, queue_pairs, is_last } = found;
        self.scanned.entry(pid).and_modify(|is_done| *is_done |= is_last);
        for queue_pair in &queue_pairs {
            if !sink.catalogue.knows_peer_of(pid, queue_pair) {
                self.declare(sink, pid, queue_pair, false);
            }
        }
        if self.request(sink, pid, sites.clone()) {
            self.share(sink, &sites);
        }
    }

    /// The other ranks have the same provider, and need not wait for their own scans. A probe
    /// declares the queue pairs that it meets. Forked children are mostly data loaders.
    fn share(&mut self, sink: &mut Sink, sites: &[Site]) {
        let waiting = self.scanned.iter().filter(|(_, is_done)| !**is_done).map(|(pid, _)| *pid);
        for code in
            Vec::from_iter(waiting.filter(|pid| !process::is_fork(*pid)).filter_map(Code::of))
        {
            let known = sites.iter().filter(|site| site.file.is_some());
            let own = known.filter_map(|site| Some(site.in_process(&code)?.1));
            self.request(sink, code.pid, own.collect());
        }
    }

    /// Declares a queue pair that a probe met, and probes those of its functions that are new.
    pub(super) fn connected(&mut self, sink: &mut Sink, event: &QueuePairEvent) {
        let QueuePairEvent { pid, mut queue_pair, .. } = *event;
        let was_connected = queue_pair.flags & flag::WAS_CONNECTED != 0;
        if was_connected && sink.catalogue.knows_peer_of(pid, &queue_pair)
            || self.tapped.contains(&pid)
        {
            return;
        }
        let mut was_covered = true;
        if let Some((memory, code)) = ProcessMemory::open(pid).zip(Code::of(pid)) {
            let sites =
                tables::queue_pair_sites(&memory, &code, queue_pair.address).unwrap_or_default();
            if sites.iter().any(|site| site.function == Function::WrComplete) {
                self.connecting.insert(pid, queue_pair.address);
            }
            was_covered = !self.request(sink, pid, sites);
            fill_in_device(&memory, &mut queue_pair);
            if was_connected {
                peers::fill_in_peer(pid, &memory, &mut queue_pair);
            }
        }
        let from_start = was_covered && !was_connected && self.windows.is_none();
        self.declare(sink, pid, &queue_pair, from_start);
    }

    /// mlx5 has a stub for `wr_complete` until the queue pair can send.
    pub(super) fn probe_late_entries(&mut self, sink: &mut Sink) {
        for (pid, address) in std::mem::take(&mut self.connecting) {
            let Some((memory, code)) = ProcessMemory::open(pid).zip(Code::of(pid)) else {
                continue;
            };
            if memory.read(address).is_some_and(|qp: Qp| qp.state == QPS_RTR) {
                self.connecting.insert(pid, address);
            } else if let Some(sites) = tables::queue_pair_sites(&memory, &code, address) {
                self.request(sink, pid, sites);
            }
        }
    }

    pub(super) fn declare(
        &mut self,
        sink: &mut Sink,
        pid: u32,
        queue_pair: &QueuePair,
        from_start: bool,
    ) {
        if self.tapped.contains(&pid) {
            return;
        }
        if let Some(injector) = self.injector.as_mut().filter(|it| it.awaits(pid)) {
            return injector.add(pid, queue_pair);
        }
        if !from_start && !self.surveyed.is_empty() && self.windows.is_none() {
            sink.recorder.omit(Omission::FirstSteps, "Some queue pairs were traced only after they had connected, so their first transfers may be missing.");
        }
        if sink.catalogue.is_traced(pid) {
            sink.catalogue.process(&mut sink.recorder, pid, None);
        }
        if self.windows.is_some() {
            self.silence.add(pid, queue_pair);
        }
        let declaration = Declaration { queue_pair: *queue_pair, ..Declaration::zeroed() };
        sink.catalogue.declare(&mut sink.recorder, (pid, Probe::Uprobe), &declaration, from_start);
    }

    /// Whether a probe's record belongs in the trace.
    pub(super) fn admit(&mut self, (pid, tid): (u32, u32), call: &Call) -> bool {
        if matches!(call.kind, kind::POST | kind::COMMIT) && self.silence.note_post(pid) {
            self.send(&Request::LookOut { pid, on: false });
        }
        if let (kind::STAGE | kind::STAGE_BYTES, Some(windows)) = (call.kind, &mut self.windows) {
            windows.staging_calls += 1;
        }
        let is_collective = matches!(call.kind, kind::CALL_BEGIN | kind::CALL_END);
        if let Some(injector) = self.injector.as_mut().filter(|_| call.kind != kind::EMPTY_POLLS) {
            injector.note_call(pid, Some(tid).filter(|_| !is_collective));
        }
        is_collective || !self.tapped.contains(&pid) && !self.awaits_tap(pid)
    }

    /// One post between windows shows that a job is not idle. The kernel knows of a failure there.
    pub(super) fn follow_up_on_silence(&mut self, sink: &mut Sink) {
        if std::mem::take(&mut self.has_window_closed) {
            if self.silence.is_any_slow() {
                self.send(&Request::Lengthen);
            }
            for pid in self.silence.end_window() {
                self.send(&Request::LookOut { pid, on: true });
            }
        }
        while let Some((pid, failed)) = self.silence.next_failure() {
            let key = queue_key(failed.context, failed.number);
            let call = Call::new(kind::COMPLETION, key, 0, clock::now());
            let caller = Caller { pid, tid: pid, probe: Probe::Uprobe, from_start: false };
            sink.call(caller, &Call { flags: Completion::UNSEEN_FAILURE, ..call });
        }
    }
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use commprobe_abi::verbs::{Context, Device};

    use super::*;

    struct Heap(Vec<u8>);

    impl Memory for Heap {
        fn read<T: Plain>(&self, address: u64) -> Option<T> {
            T::from_bytes(self.0.get(address as usize..)?)
        }
    }

    #[test]
    fn a_name_that_the_probe_could_not_read_is_filled_in() {
        let mut heap = Heap(vec![0; 4096]);
        let mut put = |at: usize, bytes: &[u8]| heap.0[at..][..bytes.len()].copy_from_slice(bytes);
        put(8 + offset_of!(Qp, context), &1024u64.to_ne_bytes());
        put(1024 + offset_of!(Context, device), &2048u64.to_ne_bytes());
        put(2048 + offset_of!(Device, name), b"rxe0");
        for (context, name) in [(1024, b"rxe0"), (512, &[0; 4])] {
            let mut queue_pair = QueuePair { address: 8, context, ..QueuePair::zeroed() };
            fill_in_device(&heap, &mut queue_pair);
            assert_eq!(&queue_pair.device[..4], name);
        }
    }
}
