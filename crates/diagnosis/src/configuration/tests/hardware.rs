use commprobe_topology::{Fabric, LinkEnd, Origin};

use super::*;
use crate::FindingKind::*;
use crate::Severity::*;

const VIRTUAL: &str = "vendor_id : GenuineIntel\nflags : fpu hypervisor\n";
const GPU0_PORT: &str = "0000:12:00.0";

fn acs(control: u8) -> Vec<u8> {
    let mut config = vec![0; 4096];
    config[0x100..0x108].copy_from_slice(&[0x0d, 0, 1, 0, 0x5f, 0, control, 0]);
    config
}

fn set_port(root: &Sysroot, nic: u32, file: &str, value: &str) {
    root.write(&format!("sys/class/infiniband/mlx5_{nic}/ports/1/{file}"), value);
}

/// With the device numbers that tell one model from another.
fn with_models() -> Sysroot {
    let root = Sysroot::two_sockets();
    for index in 0..8 {
        root.set(&Sysroot::gpu_at(index), "device", "0x2330");
        root.set(&Sysroot::nic_at(index), "device", "0x1021");
    }
    root
}

#[test]
fn acs_matters_below_a_shared_switch() {
    let root = Sysroot::two_sockets();
    root.set(GPU0_PORT, "config", acs(0x11));
    let diagnosis = host(&root, &[]);
    diagnosis.lacks(AcsRedirect);
    assert!(diagnosis.skipped(AcsRedirect));
    root.set("0000:10:01.0", "config", acs(0x1d));
    host(&root, &[]).only(AcsRedirect, Info);
    root.set("0000:10:01.0", "config", acs(0));
    root.set(GPU0_PORT, "config", acs(0x1d));
    let diagnosis = host(&root, &[]);
    let finding = diagnosis.only(AcsRedirect, Warning);
    assert!(finding.fix.to_string().contains(&format!("for port in {GPU0_PORT}; do sudo setpci")));
    assert!(finding.risk.as_ref().unwrap().contains("isolation"));
}

#[test]
fn only_a_translating_iommu_counts() {
    let root = Sysroot::two_sockets();
    root.set(&Sysroot::gpu_at(0), "iommu_group/type", "identity");
    host(&root, &[]).lacks(IommuTranslation);
    root.set(&Sysroot::gpu_at(0), "iommu_group/type", "DMA-FQ");
    assert!(host(&root, &[]).only(IommuTranslation, Warning).fix.to_string().contains("iommu=pt"));
    root.write("proc/cpuinfo", VIRTUAL);
    host(&root, &[]).only(IommuTranslation, Info);
}

#[test]
fn lost_lanes_are_critical_only_beside_a_whole_twin() {
    let root = with_models();
    root.set(&Sysroot::gpu_at(3), "current_link_width", "8");
    assert_eq!(host(&root, &[]).only(LinkDowngrade, Critical).device.as_deref(), Some("GPU3"));
    (0..8).for_each(|gpu| root.set(&Sysroot::gpu_at(gpu), "current_link_width", "8"));
    assert_eq!(host(&root, &[]).only(LinkDowngrade, Warning).affected.len(), 8);
    root.write("proc/cpuinfo", VIRTUAL);
    host(&root, &[]).lacks(LinkDowngrade);
}

#[test]
fn an_idle_gpu_an_unknown_width_and_a_small_slot_are_no_downgrade() {
    let root = with_models();
    root.set(&Sysroot::gpu_at(1), "current_link_speed", "2.5 GT/s PCIe");
    root.set(&Sysroot::gpu_at(2), "current_link_width", "0");
    root.set(&Sysroot::nic_at(2), "current_link_speed", "Unknown");
    root.set(&Sysroot::gpu_at(0), "current_link_width", "8");
    root.set(GPU0_PORT, "max_link_width", "8");
    host(&root, &[]).lacks(LinkDowngrade);
}

#[test]
fn a_slow_nic_counts_where_a_job_may_use_it() {
    let root = with_models();
    root.set(&Sysroot::nic_at(1), "current_link_speed", "8.0 GT/s PCIe");
    assert!(host(&root, &[]).only(LinkDowngrade, Critical).evidence.contains("8 GT/s x16"));
    host(&root, &[("NCCL_IB_HCA", "^mlx5_1")]).only(LinkDowngrade, Info);
    root.set("0000:12:03.0", "max_link_speed", "8.0 GT/s PCIe");
    assert!(host(&root, &[]).only(LinkDowngrade, Info).evidence.contains("the slot gives"));
}

#[test]
fn a_port_is_slow_only_against_its_own_model() {
    let root = with_models();
    set_port(&root, 5, "rate", "100 Gb/sec (4X EDR)");
    assert!(host(&root, &[]).only(LinkDowngrade, Warning).evidence.contains("100 Gb/s"));
    root.set(&Sysroot::nic_at(5), "device", "0x1017");
    host(&root, &[]).lacks(LinkDowngrade);
}

#[test]
fn an_unknown_node_matters_where_there_are_two() {
    let root = Sysroot::two_sockets();
    root.set(&Sysroot::nic_at(4), "numa_node", "-1");
    assert_eq!(host(&root, &[]).only(UnknownNuma, Warning).device.as_deref(), Some("mlx5_4"));
    let small = Sysroot::new(&["0-7"]);
    small.gpu("0000:00:01.0/0000:01:00.0", -1);
    host(&small, &[]).lacks(UnknownNuma);
}

#[test]
fn balancing_counts_between_nodes_only() {
    let (large, small) = (Sysroot::two_sockets(), Sysroot::new(&["0-7"]));
    let with = |root: &Sysroot, mode| {
        root.write("proc/sys/kernel/numa_balancing", mode);
        host(root, &[]).severities(NumaBalancing)
    };
    assert_eq!(with(&large, "1"), [Warning]);
    assert_eq!([with(&large, "0"), with(&large, "2"), with(&small, "1")], [[]; 3]);
}

#[test]
fn a_port_that_is_down_is_critical_only_when_asked_for() {
    let root = Sysroot::two_sockets();
    let named = [("NCCL_IB_HCA", "=mlx5_0,mlx5_2:1")];
    host(&root, &named).lacks(PortDown);
    set_port(&root, 2, "state", "1: DOWN");
    host(&root, &named).only(PortDown, Critical);
    for list in ["", "mlx5", "^mlx5_2", "mlx5_2:2"] {
        host(&root, &[("NCCL_IB_HCA", list)]).only(PortDown, Info);
    }
    set_port(&root, 3, "state", "1: DOWN");
    assert_eq!(host(&root, &[]).only(PortDown, Warning).affected.len(), 2);
}

#[test]
fn roce_counters_are_judged_by_their_share() {
    let root = Sysroot::two_sockets();
    let with = |layer, retransmissions, notifications| {
        set_port(&root, 0, "link_layer", layer);
        set_port(&root, 0, "counters/port_xmit_packets", "1000000000");
        set_port(&root, 0, "hw_counters/packet_seq_err", retransmissions);
        set_port(&root, 0, "hw_counters/rp_cnp_handled", notifications);
        host(&root, &[]).severities(RoceCongestion)
    };
    assert_eq!(with("Ethernet", "10000", "0"), [Warning]);
    assert_eq!(with("Ethernet", "0", "10000000"), [Info]);
    assert_eq!([with("Ethernet", "9999", "9999999"), with("InfiniBand", "10000", "0")], [[]; 2]);
}

#[test]
fn nvlinks_are_judged_against_the_other_gpus() {
    let root = Sysroot::two_sockets();
    let with = |origin, first_up: u32, others_up: u32| {
        let mut machine = machine(&root, vec![planned(&[])]);
        machine.topology.origin = origin;
        for gpu in &mut machine.topology.gpus {
            let up = if gpu.index == 0 { first_up } else { others_up };
            gpu.add_links(Fabric::NvLink, LinkEnd::Switch, up);
            gpu.inactive_links = (origin == Origin::Sysfs).then_some(18 - up);
        }
        examine(&machine).severities(NvlinkInactive)
    };
    assert_eq!(with(Origin::Sysfs, 17, 18), [Critical]);
    assert_eq!(with(Origin::Sysfs, 0, 18), [Info]);
    assert_eq!(with(Origin::NcclXml, 17, 18), [Warning]);
    for (origin, first_up, others_up) in
        [(Origin::Sysfs, 8, 8), (Origin::Sysfs, 0, 0), (Origin::NcclXml, 1, 2)]
    {
        assert_eq!(with(origin, first_up, others_up), []);
    }
    assert!(host(&root, &[]).skipped(NvlinkInactive));
}
