use std::net::Ipv4Addr;
use std::time::Duration;

use commprobe_model::{Algorithm, Operation};
use commprobe_topology::cpu_list::CpuSet;

use super::*;
use crate::facts::Gpu;
use crate::plan::Length;

/// Two nodes, each with eight CPUs, two NICs and a GPU.
fn host(name: &str, cpus: &str) -> Facts {
    let nic =
        |index: u32| Nic { name: format!("mlx5_{index}"), node: Some(index / 2), ..Nic::default() };
    let gpu = |node: u32| Gpu { node: Some(node), nic: Some(format!("mlx5_{}", node * 2 + 1)) };
    Facts {
        host: name.to_owned(),
        cpus: CpuSet::from_list(cpus).unwrap().iter().collect(),
        nodes: vec![(0, (0..8).collect()), (1, (8..16).collect())],
        rdma_nics: (0..4).map(nic).collect(),
        gpus: (0..2).map(gpu).collect(),
        ..Facts::default()
    }
}

fn roster(facts: Vec<Facts>) -> Roster {
    let addresses = vec![Ipv4Addr::LOCALHOST.into(); facts.len()];
    Roster::new(facts, addresses)
}

fn plan(device: DeviceKind, overrides: Overrides) -> Plan {
    Plan {
        operation: Operation::AllReduce,
        algorithm: Algorithm::Ring,
        group: None,
        channels: None,
        slot_bytes: None,
        transport: None,
        device,
        overrides,
        wants_gdr: true,
        always_flushes: false,
        sizes: vec![8],
        length: Length { warmup: 0, iterations: Some(1), duration: None },
        compute: Duration::ZERO,
        delays: Vec::new(),
        is_marking: true,
        timeout: Duration::from_secs(1),
    }
}

fn seats(cpus: &[&str], device: DeviceKind, overrides: Overrides) -> Result<Vec<String>> {
    let (roster, plan) =
        (roster(cpus.iter().map(|cpus| host("a", cpus)).collect()), plan(device, overrides));
    let seats = roster.seats(&roster.hosts[0], &plan.overrides, &plan, Some(Transport::Verbs))?;
    let show = |seat: Seat| match (seat.proxy_cpu, seat.compute_cpu) {
        (Some(proxy), Some(compute)) => format!("{} {proxy}+{compute}", seat.nic.unwrap()),
        (Some(proxy), None) => format!("{} {proxy}", seat.nic.unwrap()),
        _ => format!("{} yields {}", seat.nic.unwrap(), seat.yields),
    };
    Ok(seats.into_iter().map(show).collect())
}

#[test]
fn a_proxy_sits_by_its_nic_and_a_nic_by_its_rank() {
    let cpu = |cpus: &[&str]| seats(cpus, DeviceKind::Cpu, Overrides::default()).unwrap();
    assert_eq!(cpu(&["0-15"; 3]), ["mlx5_0 1+3", "mlx5_1 2+4", "mlx5_2 8+9"]);
    assert_eq!(cpu(&["9", "3"]), ["mlx5_2 9", "mlx5_1 3"]);
    assert_eq!(cpu(&["9", "9"]), ["mlx5_2 yields true", "mlx5_3 yields true"]);
    let cuda = seats(&["0-15"; 3], DeviceKind::Cuda, Overrides::default()).unwrap();
    assert_eq!(cuda, ["mlx5_1 1", "mlx5_3 8", "mlx5_1 2"]);
}

#[test]
fn flags_put_a_rank_on_a_far_nic_or_cpu() {
    let far =
        Overrides { nics: vec!["mlx5_3".into()], proxy_cpus: vec![5, 6], ..Overrides::default() };
    assert_eq!(seats(&["0-15"; 2], DeviceKind::Cuda, far).unwrap(), ["mlx5_3 5", "mlx5_3 6"]);
    let absent = Overrides { nics: vec!["mlx5_9".into()], ..Overrides::default() };
    let error = format!("{:#}", seats(&["0-15"], DeviceKind::Cpu, absent).unwrap_err());
    assert!(error.contains("rank 0 on a: mlx5_9") && error.ends_with("mlx5_2, mlx5_3"), "{error}");
}

#[test]
fn ranks_dealt_out_in_turn_are_gathered_by_host() {
    let mut roster = roster(["a", "b", "a", "b"].map(|name| host(name, "0-15")).into());
    assert_eq!(roster.hosts, [[0, 2], [1, 3]]);
    let plan = plan(DeviceKind::Cpu, Overrides::default());
    let both = |roster: &Roster| {
        let chosen = roster.transports(&plan, &roster.members()).unwrap();
        (chosen.within_host, chosen.between_hosts)
    };
    assert_eq!(both(&roster), (Transport::Shm, Transport::Verbs));
    roster.facts[3].rdma_nics.clear();
    assert_eq!(both(&roster), (Transport::Shm, Transport::Tcp));
}
