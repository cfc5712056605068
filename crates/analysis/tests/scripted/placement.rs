//! Local and remote calls, memory, and CPU masks. CPUs 0 and 1 are node 0, and 2 and 3 node 1.

use commprobe_report::{Remoteness, Share};
use commprobe_topology::{BusId, Class, Gpu, Nic, PciDevice, Topology};
use commprobe_trace::{Pid, QueueNodes, Region, Summed, Timestamp, placement_source as source};

use super::*;

pub const SWITCH: &str = "0000:10:00.0";
pub const NIC: &str = "0000:12:00.0";
pub const GPU: &str = "0000:13:00.0";

/// A host whose NIC and GPU share a switch on this node.
pub fn host(numa_node: Option<u32>) -> Script {
    let function = |at, parent: &str| PciDevice {
        bus_id: BusId::parse(at).unwrap(),
        parent: BusId::parse(parent),
        numa_node,
        ..PciDevice::default()
    };
    let pci = vec![function(SWITCH, ""), function(NIC, SWITCH), function(GPU, SWITCH)];
    let mut topology = Topology { pci, ..Topology::default() };
    topology.nics =
        vec![Nic { device: topology.place("mlx5_0", BusId::parse(NIC)), ..Nic::default() }];
    topology.gpus = vec![Gpu::numbered(0, topology.place("", BusId::parse(GPU)))];
    let mut script = Script::new();
    script.notes.push(Note::Topology(topology.into()));
    script
}

/// A transfer whose post call takes 100 ns, and that is found `transit` later.
fn transfer(script: &mut Script, number: u64, [posts_on, polls_on]: [u16; 2], transit: u64) {
    let since = 1000 + number * 10_000;
    script.on(
        posts_on,
        since + 100,
        SENDER,
        EventKind::Post(Post { since: Timestamp(since), ..write(ConnectionId(0), number, 8) }),
    );
    let found = since + 100 + transit;
    let completion =
        Completion { drained: Timestamp(found - 20), ..receipt(ConnectionId(1), number, 8) };
    script.on(polls_on, found, RECEIVER, EventKind::Completion(completion));
}

fn share(remote: u64, of: u64) -> Option<Share> {
    Some(Share { remote, of })
}

fn region(pid: u32, bytes: u64, pages_on_node: &[(u32, u32)]) -> Note {
    let pages_on_node = pages_on_node.to_vec();
    Note::Region(Region {
        pid: Pid(pid),
        bytes,
        pages_asked: 4,
        pages_on_node,
        ..Region::default()
    })
}

#[test]
fn each_call_is_judged_by_the_cpu_that_made_it() {
    let mut script = host(Some(0));
    script.connection(|_| ());
    for (number, cpus) in (0..).zip([[0, 1], [1, 1], [0, 1], [2, 1], [3, 1], [0, 2]]) {
        transfer(&mut script, number, cpus, if number < 3 { 1000 } else { 3000 });
    }
    let (report, _) = script.run();
    assert_eq!([0, 1].map(|at| report.threads[at].remote_posts), [Some(2), None]);
    let all = report.placement.locality;
    assert_eq!([all.doorbells.nic, all.polls.nic], [share(2, 6), share(1, 6)]);
    let hop = &report.hops[0].placement;
    assert_eq!(hop.receiver.as_ref().unwrap().locality.polls.nic, share(1, 6));
    let sides = [&hop.local_alpha_ns, &hop.remote_alpha_ns].map(|side| side.as_ref().unwrap());
    assert_eq!(sides.map(|side| (side.steps, side.max)), [(3, 1100), (3, 3100)]);
}

#[test]
fn a_hop_that_kept_to_one_side_has_no_comparison() {
    let mut script = host(Some(1));
    script.connection(|_| ());
    (0..3).for_each(|number| transfer(&mut script, number, [0, 1], 1000));
    let (report, _) = script.run();
    assert_eq!(report.threads[0].remote_posts, Some(3));
    let hop = &report.hops[0].placement;
    assert!(hop.local_alpha_ns.is_none() && hop.remote_alpha_ns.is_none());
}

#[test]
fn an_unknown_node_or_cpu_is_neither_local_nor_remote() {
    for (mut script, cpu) in [(host(None), 0), (Script::new(), 0), (host(Some(0)), u16::MAX)] {
        script.connection(|_| ());
        transfer(&mut script, 0, [cpu, cpu], 1000);
        let (report, _) = script.run();
        assert_eq!((report.threads[0].posts, report.threads[0].remote_posts), (1, None));
        assert_eq!(report.placement.locality, Default::default());
    }
}

#[test]
fn a_chain_is_one_doorbell_and_a_batch_one_poll() {
    let mut script = host(Some(1));
    let (out, _) = script.connection(|_| ());
    for number in 0..3 {
        script.post(SENDER, 1000, Post { chained: number < 2, ..write(out, number, 8) });
        script.found(SENDER, 5000, ack(out, number));
    }
    let all = script.run().0.placement.locality;
    assert_eq!([all.posts.nic, all.doorbells.nic, all.polls.nic], [3, 1, 1].map(|n| share(n, n)));
}

#[test]
fn queues_and_buffers_are_judged_apart_from_the_nic() {
    let mut script = host(Some(0));
    script.connection(|_| ());
    script.notes.extend([
        Note::QueueNodes(QueueNodes {
            qp: ConnectionId(0),
            queue_pair: Some(0),
            ..QueueNodes::default()
        }),
        Note::QueueNodes(QueueNodes {
            qp: ConnectionId(1),
            recv_cq: Some(1),
            ..QueueNodes::default()
        }),
        region(SENDER, 4000, &[(0, 1), (1, 3)]),
        // On a GPU.
        region(SENDER, 1 << 30, &[]),
        region(RECEIVER, 4000, &[(0, 2), (1, 2)]),
    ]);
    transfer(&mut script, 0, [0, 1], 1000);
    let placement = script.run().0.placement;
    let (local, remote) = (share(0, 1), share(1, 1));
    assert_eq!(placement.locality.posts, Remoteness { nic: local, queue: local, buffers: remote });
    assert_eq!(placement.locality.polls, Remoteness { nic: local, queue: remote, buffers: None });
    let buffers = placement.processes[0].buffers.as_ref().unwrap();
    assert_eq!((buffers.bytes, buffers.remote_bytes), (4000 + (1 << 30), Some(3000)));
    assert_eq!(buffers.bytes_by_node, [(0, 1000), (1, 3000)].into());
}

#[test]
fn a_hop_has_a_class_of_path_only_where_its_gpu_was_seen() {
    let mut script = host(Some(0));
    script.notes.push(Note::Process(Process {
        pid: Pid(SENDER),
        gpu: BusId::parse(GPU),
        ..Process::default()
    }));
    script.connection(|_| ());
    transfer(&mut script, 0, [0, 1], 1000);
    let (report, _) = script.run();
    let hop = &report.hops[0].placement;
    let paths = [&hop.sender, &hop.receiver].map(|end| end.as_ref().unwrap().path);
    assert_eq!(paths, [Some(Class::Pix), None]);
    assert!(text_of(&report).contains("mlx5_0 PIX"));
}

#[test]
fn allowed_cpus_are_kept_with_the_time_of_each_change() {
    let mut script = Script::new();
    let sets = [(0, "0-3"), (1, "2")].map(|(id, cpus)| Note::CpuSet { id, cpus: cpus.into() });
    script.notes.extend(sets);
    for (time, cpu_set) in [(100, 0), (200, 0), (300, 1), (400, 9), (500, 0)] {
        script.at(time, SENDER, EventKind::Allowed { cpu_set, exact: time > 100 });
    }
    let (report, _) = script.run();
    let thread = &report.threads[0];
    let allowed: Vec<_> =
        thread.allowed_cpus.iter().map(|set| (set.from_ns, set.cpus.len(), set.exact)).collect();
    assert_eq!(allowed, [(100, 4, false), (300, 1, true), (500, 4, true)]);
    assert_eq!(thread.allowed_cpu_changes, Some(2));
}

#[test]
fn the_kernels_work_is_absent_unless_its_source_was_on() {
    let mut script = Script::new();
    let names = [source::NUMA_SCANS, source::NUMA_FAULTS];
    script.notes.extend(names.map(|name| Source::note(name, State::On, "")));
    for (tid, since, time) in [(SENDER, 100, 400), (SENDER, 500, 600), (RECEIVER, 100, 150)] {
        script.at(time, tid, EventKind::NumaScan { since: Timestamp(since) });
        script.at(
            time,
            tid,
            EventKind::Sum { kind: Summed::RemoteHintFaults, count: 5, amount: 9, ns: 0 },
        );
    }
    let (report, _) = script.run();
    let (own, all) = (report.threads[0].activity, report.placement.activity);
    let scans = [own, all].map(|it| it.numa_scans.map(|it| (it.count, it.total_ns, it.max_ns)));
    assert_eq!(scans, [Some((2, 400, 300)), Some((3, 450, 300))]);
    assert_eq!((all.local_hint_faults, all.remote_hint_faults), (Some(0), Some(15)));
    assert_eq!((all.numa_moves, all.registrations), (None, None));
}
