//! A host with two nodes of four cores. CPUs N and N + 8 are siblings.

use commprobe_topology::NumaNode;

use super::*;

fn set(list: &str) -> CpuSet {
    CpuSet::from_list(list).unwrap()
}

struct Host(Situation);

impl Host {
    fn new() -> Self {
        let mut host = Situation::default();
        let nodes = [(0, "0-3,8-11"), (1, "4-7,12-15")];
        host.topology.nodes = nodes.map(|(id, cpus)| NumaNode { id, cpus: Some(set(cpus)) }).into();
        host.topology.cores = (0..8).map(|cpu| CpuSet::from_iter([cpu, cpu + 8])).collect();
        Self(host)
    }

    fn busy(mut self, cpus: &str) -> Self {
        set(cpus).iter().for_each(|cpu| self.0.cpus.entry(cpu).or_default().tasks += 1.0);
        self
    }

    fn thread(&mut self, mask: &str, cpu: u16) -> Thread {
        self.0.cpus.entry(cpu).or_default().tasks += 1.0;
        let tid = 100 + (self.0.proxies.len() + self.0.others.len()) as u32;
        Thread {
            pid: 1,
            tid,
            mask: set(mask),
            cpu,
            running: [(cpu, 1.0)].into(),
            ..Thread::default()
        }
    }

    /// Its NIC is on node 0.
    fn proxy(mut self, mask: &str, cpu: u16, cpuset: &str) -> Self {
        let thread = self.thread(mask, cpu);
        self.0.proxies.push(Proxy {
            thread,
            rank: None,
            found_by: FoundBy::Recording,
            cpuset: Some(set(cpuset)),
            has_nccl: true,
            home: Some(Home { device: "mlx5_0".to_owned(), node: 0 }),
            memory_node: None,
        });
        self
    }

    fn other(mut self, mask: &str, cpu: u16) -> Self {
        let thread = self.thread(mask, cpu);
        self.0.others.push(thread);
        self
    }

    fn plan(&self) -> Plan {
        plan(&self.0, &BTreeMap::new())
    }

    fn choices(&self) -> Vec<(Action, Option<u16>)> {
        self.plan().proxies.iter().map(|it| (it.action, it.cpu)).collect()
    }
}

#[test]
fn a_well_placed_proxy_stays_and_its_own_load_does_not_count() {
    let plan = Host::new().proxy("2", 2, "0-15").plan();
    assert!(plan.proxies[0].action == Action::WellPlaced && plan.moves.is_empty());
}

#[test]
fn a_far_proxy_goes_to_a_whole_idle_core_near_its_nic() {
    let mut host = Host::new().proxy("4-7", 5, "0-15").busy("0,9");
    for cpu in [2, 10] {
        host.0.cpus.entry(cpu).or_default().interrupts_per_second = 9000.0;
    }
    let plan = host.plan();
    assert!(plan.proxies[0].cpu == Some(3) && plan.proxies[0].leaves_mask);
    assert_eq!(plan.launch[0].taskset, set("0-3,8-11"));
}

#[test]
fn the_present_mask_is_preferred_and_the_cpuset_is_never_left() {
    assert_eq!(Host::new().proxy("2-3", 2, "0-15").busy("2").choices(), [(Action::Pin, Some(3))]);
    assert_eq!(Host::new().proxy("4", 4, "4,6").busy("4").choices(), [(Action::Pin, Some(6))]);
    assert_eq!(Host::new().proxy("4", 4, "4-7").choices(), [(Action::NoBetterCpu, Some(4))]);
}

#[test]
fn memory_decides_where_no_device_does() {
    let mut host = Host::new().proxy("0-15", 1, "0-15");
    (host.0.proxies[0].home, host.0.proxies[0].memory_node) = (None, Some(1));
    assert_eq!(host.choices(), [(Action::Pin, Some(4))]);
}

#[test]
fn proxies_get_a_core_each_and_their_setting_has_no_range() {
    let plan = Host::new().proxy("1", 1, "0-15").proxy("1", 1, "0-15").proxy("9", 9, "0-15").plan();
    assert_eq!(plan.launch[0].nccl_proxy_cpuset, "1,2,3");
}

#[test]
fn the_core_of_a_sleeping_proxy_that_was_pinned_before_is_avoided() {
    let host = Host::new().proxy("4", 4, "0-15").busy("0");
    assert_eq!(plan(&host.0, &[(7, 1), (8, 10)].into()).proxies[0].cpu, Some(3));
}

#[test]
fn a_proxy_is_not_tied_to_a_busy_cpu() {
    let plan = Host::new().proxy("0-1", 1, "0-1").busy("0-1").plan();
    assert!(plan.proxies[0].action == Action::NoBetterCpu && plan.moves.is_empty());
    assert!(plan.launch.is_empty());
}

#[test]
fn data_loaders_make_way_where_they_can() {
    let host = Host::new().proxy("0-1,8-9", 1, "0-1,8-9");
    let plan = [0, 1, 8, 9].into_iter().fold(host, |host, cpu| host.other("0-1,8-9", cpu)).plan();
    let masks: Vec<_> = plan.moves.iter().map(|it| it.to.to_string()).collect();
    assert_eq!(masks, ["1", "0,8", "0,8", "0,8", "0,8"]);
}

#[test]
fn a_main_thread_with_one_cpu_is_left_behind_or_named() {
    assert_eq!(Host::new().proxy("1", 1, "1-2").other("1", 1).choices(), [(Action::Pin, Some(2))]);
    let plan = Host::new().proxy("1", 1, "1").other("1", 1).plan();
    assert!(plan.proxies[0].notes.iter().any(|note| note.contains("(tid 101) has no other core")));
}

#[test]
fn a_proxy_never_leaves_its_nics_node() {
    let beside_its_main_thread = || Host::new().proxy("0", 0, "0-15").other("0", 0);
    assert_eq!(beside_its_main_thread().busy("1-2,8-11").choices(), [(Action::Pin, Some(3))]);
    assert_eq!(
        beside_its_main_thread().busy("1-3,8-11").choices(),
        [(Action::NoBetterCpu, Some(0))]
    );
}

#[test]
fn a_proxy_that_waits_for_its_cpu_leaves_its_memorys_node_for_a_free_one() {
    let mut host = Host::new().proxy("0", 0, "0,4");
    let proxy = &mut host.0.proxies[0];
    (proxy.home, proxy.memory_node, proxy.thread.waiting) = (None, Some(0), 0.2);
    assert_eq!(host.choices(), [(Action::Pin, Some(4))]);
}
