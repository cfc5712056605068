//! What NCCL's search says of faults. `native::topo::channels` has the logs of real jobs.

use commprobe_topology::{Fabric, LinkEnd};

use super::*;

/// Each GPU is on NVSwitches, and has a NIC that is good for a ring of 48 GB/s.
fn examined(root: &Sysroot, ranks: Vec<Rank>) -> Diagnosis {
    let mut machine = machine(root, ranks);
    machine.topology.processor.vendor = Some("AuthenticAMD".to_owned());
    for gpu in &mut machine.topology.gpus {
        gpu.sm = Some(90);
        gpu.add_links(Fabric::NvLink, LinkEnd::Switch, 18);
    }
    examine(&machine)
}

#[track_caller]
fn assert_priced(diagnosis: &Diagnosis, cause: FindingKind, [now, mended]: [f64; 2]) {
    let finding = diagnosis.findings.iter().find(|finding| finding.cause == cause).unwrap();
    assert_eq!(
        finding.bandwidth.map(|it| [it.now_gb_s.gb_s(), it.mended_gb_s.gb_s()]),
        Some([now, mended])
    );
    assert!(
        finding.evidence.contains(&format!("get {now} GB/s"))
            && !finding.evidence.contains("estimate"),
        "{finding:?}"
    );
}

#[test]
fn a_narrow_link_holds_all_rings_back_since_nccl_does_not_see_it() {
    let root = Sysroot::two_sockets();
    root.set(&Sysroot::nic_at(3), "current_link_width", "4");
    assert_priced(&examined(&root, vec![planned(&[])]), FindingKind::LinkDowngrade, [96.0, 384.0]);
    let elsewhere = examined(&root, vec![planned(&[("NCCL_IB_HCA", "mlx5_0")])]);
    assert_priced(&elsewhere, FindingKind::LinkDowngrade, [48.0, 48.0]);
}

#[test]
fn a_port_that_is_down_costs_its_ring() {
    let root = Sysroot::two_sockets();
    root.write("sys/class/infiniband/mlx5_2/ports/1/state", "1: DOWN");
    root.write("sys/class/infiniband/mlx5_2/ports/1/rate", "10 Gb/sec (4X SDR)");
    assert_priced(&examined(&root, vec![planned(&[])]), FindingKind::PortDown, [336.0, 384.0]);
}

#[test]
fn nics_that_are_left_out_cost_their_rings() {
    let only = |list| examined(&Sysroot::two_sockets(), vec![planned(&[("NCCL_IB_HCA", list)])]);
    assert_priced(&only("mlx5_0,mlx5_2,mlx5_4,mlx5_6"), FindingKind::SharedNic, [192.0, 240.0]);
    assert_priced(&only("mlx5_0,mlx5_1"), FindingKind::FarNic, [96.0, 384.0]);
}

#[test]
fn only_a_variable_that_costs_a_running_job_bandwidth_is_named() {
    let with = |variables: &[_]| {
        examined(
            &Sysroot::two_sockets(),
            (0..8).map(|rank| running(rank, "0-95", variables)).collect(),
        )
    };
    with(&[("NCCL_CROSS_NIC", "0"), ("NCCL_MIN_NCHANNELS", "32")]).lacks(FindingKind::SlowChannels);
    let slowed = with(&[("NCCL_MAX_NCHANNELS", "2"), ("NCCL_CROSS_NIC", "0")]);
    let finding = slowed.only(FindingKind::SlowChannels, Severity::Warning);
    assert!(finding.evidence.ends_with("The cause is NCCL_MAX_NCHANNELS=2."), "{finding:?}");
    assert!(finding.fix.to_string().contains("`unset NCCL_MAX_NCHANNELS`"));
}
