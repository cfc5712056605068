//! Made-up hosts, and the settings that change NCCL's choice on them.

use std::fs;

use serde_json::Value;

use crate::support::sysroot::Sysroot;
use crate::support::topo::{described, lines};
use crate::support::{Background, Scratch, driver, needs, pin, succeeded};

trials! {
    two_sockets_give_their_matrix_and_nics,
    a_far_nic_has_no_gpudirect_without_a_relay,
    settings_choose_among_nics_and_gpus,
    the_ports_of_one_card_are_used_together,
    only_a_link_that_is_really_slower_narrows_a_path,
    an_unknown_node_gives_no_class,
    a_topology_file_moves_devices,
    amd_gpus_have_their_xgmi_links,
    nvml_gives_order_and_links [workloads],
    a_process_brings_its_settings_and_cpus,
    names_stay_text_in_every_view,
    a_trace_has_its_hosts_topology,
}

fn described_root(root: &Sysroot, settings: &str) -> Value {
    described("--sysroot", root.path(), settings)
}

fn printed(root: &Sysroot, words: &str) -> String {
    let scratch = Scratch::new();
    succeeded(
        scratch.command(&format!("topo {words} --sysroot")).arg(root.path()).output().unwrap(),
    )
}

fn two_sockets_give_their_matrix_and_nics() {
    let root = Sysroot::two_sockets();
    let matrix = printed(&root, "matrix");
    let row = |name| {
        matrix
            .lines()
            .find(|line| line.starts_with(name))
            .unwrap()
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ")
    };
    assert_eq!(
        row("GPU0"),
        "GPU0 X PIX NODE NODE SYS SYS SYS SYS PIX PIX NODE NODE SYS SYS SYS SYS 0 0-23,48-71"
    );
    assert_eq!(
        row("mlx5_7"),
        "mlx5_7 SYS SYS SYS SYS NODE NODE PIX PIX SYS SYS SYS SYS NODE NODE PIX X 1 24-47,72-95"
    );
    let gpus = lines(
        &described_root(&root, "")["gpus"],
        "nearest_nics nccl/nics nccl/path nccl/p2p_peers nccl/proxy_cpus",
    );
    assert_eq!(gpus[0], "mlx5_0,mlx5_1 mlx5_0 PIX GPU1 0-23,48-71");
    assert_eq!(gpus[5], "mlx5_4,mlx5_5 mlx5_5 PIX GPU4 24-47,72-95");
    let path = printed(&root, "path gpu0 mlx5_4");
    assert!(
        path.starts_with(
            "GPU0 → 0000:11:00.0 → NUMA 0 → NUMA 1 → 0000:51:00.0 → mlx5_4\nclass: SYS\n"
        ),
        "{path}"
    );
}

fn a_far_nic_has_no_gpudirect_without_a_relay() {
    let (root, scratch) = (Sysroot::two_sockets(), Scratch::new());
    root.write("sys/module/nvidia_peermem/version", "1");
    let first =
        |host: &Value| lines(&host["gpus"], "nccl/nics nccl/path nccl/gdr nccl/pxn_via").remove(0);
    let mut host = described_root(&root, "NCCL_IB_HCA==mlx5_4");
    assert_eq!(first(&host), "mlx5_4 SYS false null");
    assert_eq!(
        first(&described_root(&root, "NCCL_IB_HCA==mlx5_4 NCCL_NET_GDR_LEVEL=SYS")),
        "mlx5_4 SYS true null"
    );
    for gpu in host["topology"]["gpus"].as_array_mut().unwrap() {
        gpu["links"] = serde_json::json!([{ "fabric": "nvlink", "to": "switch", "count": 18 }]);
    }
    fs::write(scratch.path("host.json"), format!("{host:#}")).unwrap();
    assert_eq!(
        first(&described("--from", scratch.path("host.json"), "NCCL_IB_HCA==mlx5_4")),
        "mlx5_4 SYS true GPU4"
    );
}

fn settings_choose_among_nics_and_gpus() {
    let root = Sysroot::two_sockets();
    let nics =
        |settings| lines(&described_root(&root, settings)["gpus"], "nccl/nics")[..3].join(" ");
    assert_eq!(nics("NCCL_IB_HCA=^mlx5_0"), "mlx5_1 mlx5_1 mlx5_2");
    assert_eq!(nics("NCCL_IB_HCA=mlx5_3:1,mlx5_0:2"), "mlx5_3 mlx5_3 mlx5_3");
    assert_eq!(nics("NCCL_IB_HCA==mlx5"), "  ");
    assert_eq!(nics("CUDA_VISIBLE_DEVICES=1,2,9,0"), "null mlx5_1,mlx5_0 mlx5_2,mlx5_3");
    root.write("etc/nccl.conf", "# the storage NIC\nNCCL_IB_HCA=^mlx5_1\n");
    assert_eq!(
        [nics(""), nics("NCCL_IB_HCA=mlx5")],
        ["mlx5_0 mlx5_0 mlx5_2", "mlx5_0 mlx5_1 mlx5_2"]
    );
    root.write("sys/class/infiniband/mlx5_2/ports/1/state", "1: DOWN");
    assert_eq!(nics(""), "mlx5_0 mlx5_0 mlx5_3");
    let cpus =
        |settings| lines(&described_root(&root, settings)["gpus"], "nccl/proxy_cpus").remove(0);
    assert_eq!([cpus("NCCL_PROXY_CPUSET=4,5"), cpus("NCCL_PROXY_CPUSET=4-7,010")], ["4-5", "4,8"]);
}

fn the_ports_of_one_card_are_used_together() {
    let root = Sysroot::new(&["0-3"]);
    root.gpu("0000:00:01.0/0000:01:00.0", 0);
    root.gpu("0000:00:02.0/0000:02:00.0", 0);
    root.nic("mlx5_0", "0000:00:03.0/0000:03:00.0", 0);
    root.nic("mlx5_1", "0000:00:03.0/0000:03:00.1", 0);
    let choice =
        |settings| lines(&described_root(&root, settings)["gpus"], "nearest_class nccl/nics");
    assert_eq!(choice(""), ["PHB mlx5_0,mlx5_1"; 2]);
    assert_eq!(choice("NCCL_IB_MERGE_NICS=0"), ["PHB mlx5_0", "PHB mlx5_1"]);
}

fn only_a_link_that_is_really_slower_narrows_a_path() {
    let root = Sysroot::two_sockets();
    root.set(&Sysroot::gpu_at(0), "current_link_speed", "2.5 GT/s PCIe");
    assert!(
        printed(&root, "path GPU0 mlx5_0")
            .contains("32 GT/s x16 above 0000:13:00.0, nominally 63.0 GB/s")
    );
    root.set(&Sysroot::nic_at(0), "current_link_width", "8");
    assert!(
        printed(&root, "path GPU0 mlx5_0")
            .contains("32 GT/s x8 above 0000:15:00.0, nominally 31.5 GB/s")
    );
    assert!(printed(&root, "tree").contains("32 GT/s x8 (capable of 32 GT/s x16)"));
    for file in ["current_link_width", "max_link_width"] {
        root.set(&Sysroot::nic_at(0), file, "0");
    }
    assert!(printed(&root, "path GPU0 mlx5_0").contains("narrowest PCIe link: unknown"));
}

/// A virtual machine whose devices each have a domain of their own, on no node.
fn flat_host() -> Sysroot {
    let root = Sysroot::new(&["0-3", "4-7"]);
    root.gpu("0001:00:00.0", -1);
    root.nic("ib0", "0101:00:00.0", -1);
    root.nic("ib1", "0102:00:00.0", -1);
    root
}

fn an_unknown_node_gives_no_class() {
    let host = described_root(&flat_host(), "");
    assert_eq!(lines(&host["paths"], "class"), ["null"; 3]);
    assert_eq!(lines(&host["gpus"], "numa_node cpus nearest_class"), ["null null null"]);
}

fn a_topology_file_moves_devices() {
    let root = flat_host();
    let switch = r#"<pci busid="ffff:ff:01.0" class="0x060400"><pci busid="0001:00:00.0"/><pci busid="0102:00:00.0"/></pci>"#;
    root.write(
        "opt/topo.xml",
        format!(r#"<system version="1"><cpu numaid="1">{switch}</cpu></system>"#),
    );
    let host = described_root(&root, "NCCL_TOPO_FILE=/opt/topo.xml");
    assert_eq!(
        lines(&host["gpus"], "numa_node nccl/nics nccl/path nccl/proxy_cpus"),
        ["1 ib1 PIX 4-7"]
    );
    let outside = described_root(
        &flat_host(),
        &format!("NCCL_TOPO_FILE={}/opt/topo.xml", root.path().display()),
    );
    assert_eq!(outside["gpus"], host["gpus"]);
}

fn amd_gpus_have_their_xgmi_links() {
    let root = Sysroot::new(&["0-3"]);
    for (node, peer, bus) in [(2, 3, 0x21), (3, 2, 0x11)] {
        root.pci(&format!("0000:{bus:02x}:00.0"), 0, "0x120000", "0x1002");
        let folder = format!("sys/class/kfd/kfd/topology/nodes/{node}");
        root.write(
            &format!("{folder}/properties"),
            format!("simd_count 1216\nlocation_id {}\ndomain 0\n", bus << 8),
        );
        root.write(&format!("{folder}/io_links/0/properties"), "type 2\nnode_to 0\n");
        root.write(
            &format!("{folder}/io_links/1/properties"),
            format!("type 11\nnode_to {peer}\n"),
        );
    }
    root.pci("0000:03:00.0", 0, "0x030000", "0x1002");
    root.set("0000:03:00.0", "device", "0x515e");
    assert_eq!(lines(&described_root(&root, "")["paths"], "from to class"), ["GPU0 GPU1 XGMI1"]);
}

fn nvml_gives_order_and_links() {
    let scratch = Scratch::new();
    let gpus =
        "00f0:b3:00.0=up,up,down 00f0:a3:00.0=up,up,up,00f0:c3:00.0 00f0:c3:00.0=00f0:a3:00.0";
    let mut command = scratch.command("topo --json");
    command.env("MOCK_NVML", gpus).env("LD_LIBRARY_PATH", driver::file("nvml"));
    let host: Value = serde_json::from_str(&succeeded(command.output().unwrap())).unwrap();
    let expected = ["GPU0 00f0:b3:00.0 90 1", "GPU1 00f0:a3:00.0 90 0", "GPU2 00f0:c3:00.0 90 0"];
    assert_eq!(lines(&host["gpus"], "name bus_id sm inactive_links"), expected);
    let paths = lines(&host["paths"], "from to class");
    assert!(
        ["GPU0 GPU1 NV2", "GPU1 GPU2 NV1"].iter().all(|path| paths.contains(&(*path).to_owned())),
        "{paths:?}"
    );

    let (job, cpu) =
        (Background::start(&mut scratch.program("sleep", "60")), needs::allowed_cpus()[0]);
    pin(job.descendant("sleep"), cpu);
    let host: Value =
        serde_json::from_str(&succeeded(command.arg(format!("-p{}", job.pid())).output().unwrap()))
            .unwrap();
    assert_eq!(host["gpus"][0]["nccl"]["proxy_cpus"], cpu.to_string());
}

fn a_process_brings_its_settings_and_cpus() {
    let scratch = Scratch::new();
    let job = Background::start(
        scratch.program("sleep", "60").env("NCCL_IB_HCA", "mlx5_9").env("SECRET", "x"),
    );
    let mut command = scratch.command(&format!("topo --json -p {}", job.descendant("sleep")));
    let host: Value =
        serde_json::from_str(&succeeded(command.env("NCCL_P2P_LEVEL", "SYS").output().unwrap()))
            .unwrap();
    assert_eq!(host["settings"], serde_json::json!({ "NCCL_IB_HCA": "mlx5_9" }));
    let gone = scratch.command("topo -p 4194305").output().unwrap();
    assert!(String::from_utf8_lossy(&gone.stderr).contains("no such process"));
}

fn names_stay_text_in_every_view() {
    let root = Sysroot::new(&["0-3"]);
    root.gpu("0000:00:01.0", 0);
    root.nic("<a\x1b[2J\"];\\", "0000:00:02.0", 0);
    for view in ["tree", "matrix", "dot"] {
        let text = printed(&root, view);
        assert!(text.contains("<a") && !text.contains('\x1b'), "{text}");
    }
    assert!(printed(&root, "dot").contains(r#"<a\\u{1b}[2J\"];\\\n"#));
}

fn a_trace_has_its_hosts_topology() {
    let scratch = Scratch::new();
    scratch.record(&mut scratch.tracer("-d 100ms"));
    let (stored, live) =
        (described("--from", scratch.path(Scratch::TRACE), ""), described("", "--verbose", ""));
    assert!(!lines(&live["topology"]["cores"], "").is_empty());
    assert_eq!(stored, live);
}
