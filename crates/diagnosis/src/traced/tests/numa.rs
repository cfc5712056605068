//! Proxies that run far from their NICs. Ranks 0 and 1 are on node 0, and rank 2 on node 1.

use commprobe_topology::{Device, Nic};
use commprobe_trace::{Pid, Region, Tid};

use super::*;

/// A ring whose NICs are all on this node, and whose threads have these masks.
fn ring_with_nics_on(node: u32, masks: &[(u32, &str)]) -> Ring {
    let mut ring = Ring::warm_up(|_| ());
    let nic = |number| Nic {
        device: Device {
            name: format!("mlx5_{number}"),
            numa_node: Some(node),
            ..Device::default()
        },
        ..Nic::default()
    };
    let topology = Topology { nics: (1..=3).map(nic).collect(), ..Topology::default() };
    ring.script.notes.insert(1, Note::Topology(Box::new(topology)));
    for (tid, cpus) in masks {
        ring.script.notes.push(Note::CpuSet { id: *tid, cpus: (*cpus).to_owned() });
        ring.script.on(0, 2, *tid, EventKind::Allowed { cpu_set: *tid, exact: true });
    }
    ring
}

#[test]
fn a_far_proxy_without_local_steps_has_no_price() {
    let finding = ring_with_nics_on(0, &[(3, "2")]).only_finding("remote-numa-cpu", 2);
    assert_eq!((finding.cost_ns, finding.severity), (None, Severity::Warning));
    assert!(
        finding.evidence.contains("100 % of its doorbells")
            && finding.evidence.contains("only on CPU 2, of node 1"),
        "{finding:#?}"
    );
    assert!(finding.fix.to_string().contains("`taskset -c 0-1 COMMAND`"), "{finding:#?}");
}

#[test]
fn a_move_says_that_far_buffers_stay_behind() {
    for (node, is_said) in [(0, false), (1, true)] {
        let mut ring = ring_with_nics_on(0, &[(3, "2")]);
        ring.script.notes.push(Note::Region(Region {
            pid: Pid(3),
            bytes: 4096,
            pages_asked: 1,
            pages_on_node: vec![(node, 1)],
            ..Region::default()
        }));
        let fix = ring.only_finding("remote-numa-cpu", 2).fix.to_string();
        assert_eq!(fix.contains("--apply`, which leaves its pinned buffers"), is_said, "{fix}");
    }
}

#[test]
fn ranks_that_are_all_confined_to_one_node_are_told_so() {
    let findings = ring_with_nics_on(1, &[(1, "0-1"), (2, "0-1"), (3, "0-1")]).diagnosed().findings;
    assert_eq!(findings.iter().map(|finding| finding.rank).collect::<Vec<_>>(), [Some(0), Some(1)]);
    assert!(
        findings[0].evidence.contains("All ranks on this host are confined to node 0"),
        "{findings:#?}"
    );
}

#[test]
fn a_thread_that_missed_its_processs_binding_is_told_so() {
    const PROXY: u32 = 30;
    let mut ring = ring_with_nics_on(0, &[(3, "0-1"), (PROXY, "0-3")]);
    ring.script.notes.push(Note::Task { tid: Tid(PROXY), pid: Pid(3), name: "proxy".to_owned() });
    let calls = ring.script.events.iter_mut().filter(|event| event.tid == Tid(3) && event.cpu == 2);
    calls.for_each(|event| event.tid = Tid(PROXY));
    let finding = ring.only_finding("remote-numa-cpu", 2);
    assert!(
        finding.tid == Some(Tid(PROXY)) && finding.evidence.contains("began before the binding"),
        "{finding:#?}"
    );
}

#[test]
fn a_cpuset_on_the_wrong_node_leaves_no_command() {
    let mut ring = ring_with_nics_on(0, &[(3, "2")]);
    let cpuset = Some(Cpuset { cpus: CpuSet::from_list("2-3").unwrap(), file: None });
    ring.script.notes.push(Note::LaunchContext(LaunchContext {
        pid: Pid(3),
        cpuset,
        ..LaunchContext::default()
    }));
    let fix = ring.only_finding("remote-numa-cpu", 2).fix.to_string();
    assert!(fix.contains("its cpuset has no CPU of node 0") && !fix.contains('`'), "{fix}");
}
