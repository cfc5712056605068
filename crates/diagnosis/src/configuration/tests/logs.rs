use std::io::Cursor;

use commprobe_formats::nccl_log::{Log, Reader};

use super::*;
use crate::FindingKind::*;
use crate::Severity::*;

const TWO_NICS: &str = "NET/IB : Using [0]mlx5_0:1/IB [1]mlx5_1:1/IB [RO]; OOB eth0:192.0.2.1<0>";

fn said(host: &str, gpu: u32, messages: &[&str]) -> String {
    let line = |message| format!("{host}:{}:7 [{gpu}] NCCL INFO {message}\n", 100 + gpu);
    ["Using network IB"].iter().chain(messages).map(line).collect()
}

fn channel(way: &str, route: &str) -> String {
    format!("Channel 00/0 : 0[0] -> 1[0] [{way}] via NET/{route}")
}

fn on_nic(host: &str, gpu: u32, nic: u32) -> String {
    said(host, gpu, &[TWO_NICS, &channel("send", &format!("IB/{nic}/GDRDMA"))])
}

fn read(parts: &[String]) -> Log {
    let mut reader = Reader::default();
    reader.read(Cursor::new(parts.concat()), "log").unwrap();
    reader.finish().unwrap()
}

pub fn logged(parts: &[String]) -> Diagnosis {
    diagnose(None, Some(&read(parts)), &[])
}

#[test]
fn alike_ranks_make_one_finding() {
    let rank = |rank: u32| {
        said(
            &format!("n{}", rank / 8),
            rank % 8,
            &[&format!("Setting affinity for GPU {} to 0-15", rank % 8)],
        )
    };
    let diagnosis = logged(&(0..32).map(rank).collect::<Vec<_>>());
    let finding = diagnosis.only(NarrowBinding, Warning);
    assert!(finding.evidence.contains("GPU7 (CPUs 0-15) on n0, n1, n2, n3: 8 ranks share 16"));
    assert_eq!((finding.affected.len(), &finding.host), (32, &None));
    logged(&(0..7).map(rank).collect::<Vec<_>>()).lacks(NarrowBinding);
    let rerun = |run: u32| rank(0).replace(":100:", &format!(":{run}:"));
    logged(&(1..9).map(rerun).collect::<Vec<_>>()).lacks(NarrowBinding);
}

#[test]
fn an_empty_affinity_is_the_launchers_only_if_the_gpu_has_cpus() {
    let with = |near| {
        let line = format!(
            "ncclTopoGetCpuAffinity: Affinity for GPU 0 is empty, ignoring. (GPU affinity = {near} ; CPU affinity = 0-23)."
        );
        logged(&[said("a", 0, &[&line])])
    };
    with("24-47").only(EmptyAffinity, Warning);
    with("24-47").lacks(UnknownNuma);
    with("").only(UnknownNuma, Info);
    with("").lacks(EmptyAffinity);
}

#[test]
fn a_missing_affinity_line_counts_only_in_a_whole_start_up() {
    let (bound, silent) =
        (said("a", 0, &["Setting affinity for GPU 0 to ffff"]), on_nic("a", 1, 1));
    let whole = logged(&[bound.clone(), silent.clone()]);
    assert_eq!(whole.only(EmptyAffinity, Warning).device.as_deref(), Some("GPU1"));
    logged(&[bound.clone(), said("a", 1, &[])]).lacks(EmptyAffinity);
    logged(&[bound, silent.clone(), "ing affinity for GPU 1 to ffff\n".to_owned()])
        .lacks(EmptyAffinity);
    assert!(logged(&[silent]).skipped(EmptyAffinity));
}

#[test]
fn a_logged_cpuset_is_checked() {
    let with = |value| {
        logged(&[said(
            "a",
            0,
            &[
                &format!("NCCL_PROXY_CPUSET = {value}: 0,1 changed to 4"),
                "Setting affinity for GPU 0 to ffff",
            ],
        )])
    };
    with("4-7").only(ProxyCpusetSyntax, Warning);
    assert_eq!(with("4").findings, []);
}

#[test]
fn only_whole_lines_show_that_gpudirect_is_off() {
    let with = |lines: &[&str]| logged(&[said("a", 0, lines)]);
    let (staged, direct) = (channel("receive", "IB/0"), channel("receive", "IB/0/GDRDMA"));
    with(&[&staged]).only(NoGdr, Warning);
    assert!(with(&[&channel("send", "Socket/0")]).only(NoGdr, Warning).evidence.contains("TCP"));
    with(&[&direct, &channel("send", "IB/0")]).lacks(NoGdr);
    for torn in ["/GDEpoch 1", "Epoch 1", "\n/GDRDMA"] {
        with(&[&(staged.clone() + torn)]).lacks(NoGdr);
    }
}

#[test]
fn a_host_that_maps_or_lists_its_nics_differently_is_off_its_rail() {
    let host = |name, [first, second]: [u32; 2]| on_nic(name, 0, first) + &on_nic(name, 1, second);
    let with_third = |third| logged(&[host("a", [0, 1]), host("b", [0, 1]), third]);
    assert_eq!(
        with_third(host("c", [1, 0])).only(RailMismatch, Warning).host.as_deref(),
        Some("c")
    );
    let short = with_third(on_nic("c", 0, 0).replace(" [1]mlx5_1:1/IB", ""));
    assert_eq!(short.only(RailMismatch, Warning).device.as_deref(), Some("mlx5_1"));
    let listed_backwards =
        host("c", [1, 0]).replace("[0]mlx5_0:1/IB [1]mlx5_1", "[0]mlx5_1:1/IB [1]mlx5_0");
    let relayed = host("c", [0, 1]) + &said("c", 0, &[&channel("send", "IB/1(1)/GDRDMA")]);
    for third in
        [host("c", [0, 1]), listed_backwards, relayed, host("c", [1, 0]).replace("mlx5_", "ibp")]
    {
        assert_eq!(with_third(third).findings, []);
    }
}

#[test]
fn all_gpus_on_one_of_several_nics_are_noted() {
    logged(&[on_nic("a", 0, 0), on_nic("a", 1, 0)]).only(SharedNic, Info);
    logged(&[on_nic("a", 0, 0), on_nic("a", 1, 1)]).lacks(SharedNic);
}

#[test]
fn warnings_name_the_limit_and_the_port() {
    let with = |warning| logged(&[format!("a:1:2 [0] misc/ibvwrap.cc:262 NCCL WARN {warning}\n")]);
    with("Call to ibv_reg_mr failed with error Cannot allocate memory")
        .only(MemlockLimit, Critical);
    let port = with("NET/IB : mlx5_3:1 Got async event : port error");
    assert_eq!(port.only(PortDown, Warning).device.as_deref(), Some("mlx5_3"));
    with("Call to ibv_reg_mr failed with error Bad address").lacks(MemlockLimit);
    assert_eq!(with("NET/IB : mlx5_3:1 Got async event : port active").findings, []);
}

#[test]
fn an_observed_nic_overrides_the_predicted_one() {
    let root = Sysroot::two_sockets();
    let with = |gpu, variables: &[_]| {
        diagnose(
            Some(&machine(&root, vec![planned(variables)])),
            Some(&read(&[on_nic("a", gpu, 0)])),
            &[],
        )
    };
    assert!(
        with(7, &[])
            .only(FarNic, Warning)
            .evidence
            .contains("GPU7 (mlx5_0 is SYS, mlx5_6 is PIX) on a: NCCL used")
    );
    with(0, &[("NCCL_IB_HCA", "mlx5_7")]).lacks(FarNic);
}
