use commprobe_topology::limits::{Cpuset, Quota};
use commprobe_topology::rank::Memlock;
use commprobe_trace::Pid;

use super::*;
use crate::FindingKind::*;
use crate::Severity::*;

fn job(masks: &[&str], variables: &[(&str, &str)]) -> Diagnosis {
    let ranks = masks.iter().zip(0..).map(|(cpus, rank)| running(rank, cpus, variables));
    examine(&machine(&Sysroot::two_sockets(), ranks.collect()))
}

#[test]
fn two_cpus_a_rank_are_too_few() {
    let diagnosis = job(&["0,48", "1,49", "2,50"], &[]);
    let finding = diagnosis.only(NarrowBinding, Warning);
    assert!(finding.evidence.starts_with("rank 0 (CPUs 0,48), rank 1 (CPUs 1,49), rank 2"));
    assert!(
        finding.fix.to_string().contains("taskset -acp 0-23,48-71 101;") && finding.rank.is_none()
    );
    assert!(
        job(&["0-7"; 4], &[]).only(NarrowBinding, Warning).evidence.contains("4 ranks share 8")
    );
    job(&["0-8"; 4], &[]).lacks(NarrowBinding);
    job(&["0-2", "3-5"], &[]).lacks(NarrowBinding);
    job(&["0"], &[("NCCL_IGNORE_CPU_AFFINITY", "1")]).lacks(NarrowBinding);
    examine(&machine(&Sysroot::new(&["0-1"]), vec![running(0, "0-1", &[])])).lacks(NarrowBinding);
}

#[test]
fn proxies_need_one_cpu_each_of_their_own_set() {
    let own = [("NCCL_PROXY_CPUSET", "20,21")];
    job(&["0-23"; 2], &own).lacks(NarrowBinding);
    job(&["0-23"; 3], &own).only(NarrowBinding, Warning);
}

#[test]
fn a_rank_bound_to_the_other_node_has_an_empty_affinity() {
    let diagnosis = job(&["0-11", "24-35"], &[]);
    let finding = diagnosis.only(EmptyAffinity, Warning);
    assert_eq!((finding.rank, finding.pid), (Some(1), Some(Pid(101))));
    job(&["0-11", "20-35"], &[]).lacks(EmptyAffinity);
    job(&["24-35"], &[("NCCL_IGNORE_CPU_AFFINITY", "1")]).lacks(EmptyAffinity);
    let on_any_gpu = Rank { local_rank: None, ..running(0, "24-35", &[]) };
    examine(&machine(&Sysroot::two_sockets(), vec![on_any_gpu])).lacks(EmptyAffinity);
}

#[test]
fn a_cpuset_must_read_as_it_was_meant() {
    let with = |value| job(&["0-23"], &[("NCCL_PROXY_CPUSET", value)]);
    let range = with("4-7");
    let finding = range.only(ProxyCpusetSyntax, Warning);
    assert!(
        finding.evidence.contains("as CPU 4")
            && finding.fix.to_string().contains("CPUSET=4,5,6,7`")
    );
    for wrong in ["010", "ff00", "4 5", "96", "4\nFix now: `reboot`"] {
        assert_eq!(with(wrong).only(ProxyCpusetSyntax, Warning).fix.to_string().lines().count(), 1);
    }
    for right in ["4,5,6,7", "0", "07", "0x10", "4, 5,", ""] {
        with(right).lacks(ProxyCpusetSyntax);
    }
}

#[test]
fn a_far_nic_is_a_warning_where_a_near_one_is_up() {
    let root = Sysroot::two_sockets();
    let diagnosis = host(&root, &[("NCCL_IB_HCA", "^mlx5_6,mlx5_7")]);
    let finding = diagnosis.only(FarNic, Warning);
    assert!(
        finding.evidence.starts_with("GPU6, GPU7 (mlx5_4 is NODE, mlx5_6 is PIX)"),
        "{finding:?}"
    );
    assert!(finding.fix.to_string().ends_with("mlx5_6 mlx5_7"));
    host(&root, &[("NCCL_IB_HCA", "^mlx5_7")]).lacks(FarNic);

    let lopsided = Sysroot::new(&["0-7", "8-15"]);
    lopsided.gpu("0000:00:01.0/0000:01:00.0", 0);
    lopsided.nic("mlx5_0", "0000:80:01.0/0000:81:00.0", 1);
    host(&lopsided, &[]).only(FarNic, Info);
}

#[test]
fn sharing_counts_only_beside_an_idle_nic_as_good() {
    let (root, without_one) = (Sysroot::two_sockets(), [("NCCL_IB_HCA", "^mlx5_7")]);
    assert!(
        host(&root, &without_one).only(SharedNic, Warning).evidence.contains("mlx5_6 for 2 GPUs")
    );
    host(&root, &[without_one[0], ("CUDA_VISIBLE_DEVICES", "0,6")]).lacks(SharedNic);
    root.write("sys/class/infiniband/mlx5_7/ports/1/rate", "25 Gb/sec (1X EDR)");
    host(&root, &without_one).lacks(SharedNic);
}

#[test]
fn settings_can_take_gpudirect_away() {
    let root = Sysroot::two_sockets();
    let unseen = host(&root, &[("NCCL_NET_GDR_LEVEL", "PIX")]);
    unseen.lacks(NoGdr);
    assert!(unseen.skipped(NoGdr));
    root.write("sys/module/nvidia_peermem/version", "550");
    assert!(!host(&root, &[]).skipped(NoGdr));
    assert_eq!(
        host(&root, &[("NCCL_NET_GDR_LEVEL", "LOC")]).only(NoGdr, Warning).affected.len(),
        8
    );
    for setting in [("NCCL_IB_DISABLE", "1"), ("NCCL_IB_HCA", "mlx4")] {
        assert!(host(&root, &[setting]).only(NoGdr, Warning).evidence.contains("TCP"));
    }
}

#[test]
fn a_memlock_limit_is_critical_once_it_is_spent() {
    let with = |root: &Sysroot, limit_mib: Option<u64>, pinned_mib: u64| {
        let memlock =
            Memlock { limit_bytes: limit_mib.map(|mib| mib << 20), pinned_bytes: pinned_mib << 20 };
        let rank = Rank { memlock: Some(memlock), ..running(0, "0-23", &[]) };
        examine(&machine(root, vec![rank])).severities(MemlockLimit)
    };
    let (root, without_rdma) = (Sysroot::two_sockets(), Sysroot::new(&["0-23"]));
    assert_eq!([with(&root, Some(8), 1), with(&root, Some(2048), 2000)], [[Warning], [Critical]]);
    assert_eq!(
        [with(&root, None, 9), with(&root, Some(1024), 9), with(&without_rdma, Some(8), 0)],
        [[]; 3]
    );
}

fn in_cpuset(rank: Rank, cpus: &str) -> Rank {
    let file = Some("/sys/fs/cgroup/job/cpuset.cpus".to_owned());
    Rank { cpuset: Some(Cpuset { cpus: CpuSet::from_list(cpus).unwrap(), file }), ..rank }
}

fn without_nccl(number: u32, cpus: &str) -> Rank {
    Rank { lacks_nccl: true, ..running(number, cpus, &[]) }
}

#[test]
fn no_fix_leaves_a_cpuset() {
    let fix = |cause, mask, cpuset| {
        let rank = in_cpuset(running(0, mask, &[]), cpuset);
        examine(&machine(&Sysroot::two_sockets(), vec![rank])).only(cause, Warning).fix.to_string()
    };
    assert!(fix(NarrowBinding, "0", "0-5").contains("taskset -acp 0-5 100;"));
    for held in [fix(NarrowBinding, "0", "0"), fix(EmptyAffinity, "24-35", "24-47")] {
        assert!(held.contains("Root can give it") && !held.contains("taskset"), "{held}");
    }
}

#[test]
fn a_job_without_a_proxy_needs_one_core_a_rank() {
    let with = |masks: [&str; 2]| {
        examine(&machine(
            &Sysroot::two_sockets(),
            vec![without_nccl(0, masks[0]), without_nccl(1, masks[1])],
        ))
    };
    with(["0", "1"]).lacks(NarrowBinding);
    assert!(!with(["0", "0"]).only(NarrowBinding, Warning).evidence.contains("proxy"));
}

#[test]
fn a_quota_must_cover_the_threads_that_poll() {
    let with = |quota_us, rank: fn(u32) -> Rank| {
        let quota =
            Quota { file: "/sys/fs/cgroup/job/cpu.max".to_owned(), quota_us, period_us: 100 };
        let ranks = (0..2).map(|number| Rank { quota: Some(quota.clone()), ..rank(number) });
        examine(&machine(&Sysroot::new(&["0-23"]), ranks.collect())).severities(CpuThrottling)
    };
    let (nccl, mpi) =
        (|number| running(number, "0-23", &[]), |number| without_nccl(number, "0-23"));
    assert_eq!([with(399, nccl), with(199, mpi)], [[Warning]; 2]);
    assert_eq!([with(400, nccl), with(200, mpi)], [[]; 2]);
}

#[test]
fn a_rank_far_from_its_open_nic_is_found_without_a_gpu() {
    let root = Sysroot::new(&["0-7", "8-15"]);
    root.nic("mlx5_0", "0000:80:01.0/0000:81:00.0", 1);
    let on = |cpus| {
        let rank = Rank { open_nics: ["mlx5_0".to_owned()].into(), ..without_nccl(0, cpus) };
        examine(&machine(&root, vec![rank]))
    };
    assert!(
        on("0-7").only(RemoteNumaCpu, Warning).fix.to_string().contains("taskset -acp 8-15 100;")
    );
    on("0-15").lacks(RemoteNumaCpu);
}
