//! Public files give the values that their notes state.

use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

use crate::support::topo::{assert_agrees_with_hwloc, described, items, lines, plain};
use crate::support::{Scratch, sample};

trials! {
    xml_files_place_each_gpu [samples],
    xml_files_keep_unknown_what_they_do_not_say [samples],
    xml_files_give_their_links [samples],
    matrices_place_each_gpu [samples],
    sysfs_snapshots_give_their_devices [samples],
    sysfs_snapshots_agree_with_hwloc [samples, hwloc],
}

fn xml(name: &str) -> Value {
    described("--from", sample(&format!("topo-xml/{name}.xml")), "")
}

fn xml_files_place_each_gpu() {
    let p4d = ["10", "20", "90", "a0"].iter().zip([0, 0, 1, 1]).flat_map(|(bus, node)| {
        ["1c", "1d"].map(|device| format!("0000:{bus}:{device}.0 {node} 0000:{bus}:1b.0 PIX"))
    });
    let ndv4 = [
        (1, 1, 1),
        (2, 1, 1),
        (3, 0, 3),
        (4, 0, 3),
        (0xb, 3, 5),
        (0xc, 3, 5),
        (0xd, 2, 7),
        (0xe, 2, 7),
    ]
    .map(|(gpu, node, nic)| {
        format!("{gpu:04x}:00:00.0 {node} 010{nic}:00:00.0,010{}:00:00.0 PIX", nic + 1)
    });
    let ndv5 = [1, 2, 3, 8, 9, 10, 11, 12]
        .iter()
        .zip(0..)
        .map(|(gpu, at)| format!("{gpu:04x}:00:00.0 {} 010{}:00:00.0 PIX", at / 4, at + 1));
    let oci = ["0f", "2d", "44", "5b", "89", "a8", "c0", "d8"]
        .iter()
        .zip([0, 3, 5, 7, 9, 12, 14, 16])
        .zip(0..);
    let oci = oci.map(|((bus, nic), at)| {
        format!("0000:{bus}:00.0 {} mlx5_{nic},mlx5_{} PXB", at / 4, nic + 1)
    });
    let rccl = (0..8).map(|dev| {
        let nics: Vec<_> = (0..4).map(|nic| format!("mlx5_{}", dev / 4 * 4 + nic)).collect();
        format!("00{}1:00:00.0 {} {} NODE", dev + 1, dev / 4, nics.join(","))
    });
    let rtx =
        ["0f", "10", "11", "12"].map(|bus| format!("0000:{bus}:00.0 0 mlx5_0 SYS")).into_iter();
    let rtx =
        rtx.chain(["9b", "9c", "9d", "9e"].map(|bus| format!("0000:{bus}:00.0 1 mlx5_0 PIX")));
    let azure = |count| {
        (0..count).map(|dev| {
            format!("000{}:00:00.0 {dev} eth0 {}", dev + 1, if dev == 0 { "NODE" } else { "SYS" })
        })
    };
    let by_24 = "0-23 24-47 48-71 72-95";
    for (name, cpus, nics, gpus) in [
        ("aws-p4d", "0-23,48-71 24-47,72-95", 4, Vec::from_iter(p4d)),
        ("azure-nc48v4-dump", "0-23 24-47", 1, azure(2).collect()),
        ("azure-ncv4", by_24, 1, azure(4).collect()),
        ("azure-ndv4", by_24, 8, ndv4.into()),
        ("azure-ndv5", "0-47 48-95", 8, ndv5.collect()),
        ("oci-h100-dump", "0-55,112-167 56-111,168-223", 16, oci.collect()),
        ("rccl-8p-940vm", "0-47 48-95", 8, rccl.collect()),
        ("rtx3090-one-nic-dump", "0-15,32-47 16-31,48-63", 1, rtx.collect()),
    ] {
        let host = xml(name);
        assert_eq!(
            lines(&host["gpus"], "bus_id numa_node nearest_nics nearest_class"),
            gpus,
            "{name}"
        );
        assert_eq!(lines(&host["topology"]["nodes"], "cpus").join(" "), cpus, "{name}");
        assert_eq!(items(&host["nics"]).len(), nics, "{name}");
        for (gpu, index) in items(&host["gpus"]).iter().zip(0..) {
            assert_eq!(gpu["name"], format!("GPU{index}"));
            assert_eq!(
                gpu["cpus"],
                cpus.split(' ').nth(gpu["numa_node"].as_u64().unwrap() as usize).unwrap()
            );
        }
    }
}

fn xml_files_keep_unknown_what_they_do_not_say() {
    let g5 = xml("aws-g5");
    assert!(g5["gpus"].is_null() && g5["nics"].is_null());
    assert_eq!(lines(&g5["topology"]["nodes"], "id cpus"), ["0 null", "1 null"]);
    assert_eq!(lines(&g5["topology"]["pci"], "numa_node").concat(), "000011111");
    assert_eq!(
        lines(&xml("azure-nc48v4-dump")["topology"]["pci"], "max_link/gt_s max_link/width"),
        ["null null"; 2]
    );

    let graph = Scratch::new()
        .command("topo --from")
        .current_dir("/")
        .arg(sample("topo-xml/azure-ncv4-GRAPH-not-topo.xml"))
        .output()
        .unwrap();
    assert_eq!(graph.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&graph.stderr).contains("NCCL_GRAPH_FILE"));
}

fn xml_files_give_their_links() {
    let path = |host: &Value, ends: &str| {
        let paths = lines(&host["paths"], "from to class narrowest/gt_s");
        paths.iter().find_map(|line| line.strip_prefix(&format!("{ends} "))).unwrap().to_owned()
    };
    let oci = xml("oci-h100-dump");
    assert_eq!(path(&oci, "GPU0 GPU7"), "NV18 null");
    // The slow link above the top switch is not on the way to the GPU's own NIC.
    assert_eq!([path(&oci, "GPU0 mlx5_0"), path(&oci, "GPU0 mlx5_3")], ["PXB 32.0", "NODE 5.0"]);
    assert_eq!(path(&xml("azure-nc48v4-dump"), "GPU0 GPU1"), "NV12 null");
    let xgmi = lines(&xml("rccl-8p-940vm")["paths"], "class");
    assert_eq!(xgmi.iter().filter(|class| *class == "XGMI1").count(), 56 / 2);
    for (name, link, count) in [
        ("aws-p4d", "8.0 16", 16),
        ("azure-ndv4", "16.0 16", 20),
        ("azure-ndv5", "32.0 16", 24),
        ("rccl-8p-940vm", "32.0 16", 16),
        ("rtx3090-one-nic-dump", "16.0 16", 11),
    ] {
        assert_eq!(
            lines(&xml(name)["topology"]["pci"], "max_link/gt_s max_link/width"),
            vec![link; count]
        );
    }
}

fn matrices_place_each_gpu() {
    let (first, second) = ("0-55,112-167 0", "56-111,168-223 1");
    let gke = [(first, 0), (first, 2), (second, 4), (second, 6)]
        .map(|(place, nic)| format!("{place} mlx5_{nic},mlx5_{} PIX", nic + 1));
    let far = "12-23,36-47 null mlx5_0 SYS";
    for (name, nics, pairs) in [
        (
            "epyc-4gpu-4nic-spaces",
            4,
            vec!["0-31 0 mlx5_0,mlx5_1 NODE", "32-63 1 mlx5_2,mlx5_3 NODE"],
        ),
        ("gke-8gpu-8nic-spaces", 8, gke.iter().map(String::as_str).collect()),
        (
            "v100-old-header-indented",
            1,
            vec!["0-11,24-35 null mlx5_0 NODE", "0-11,24-35 null mlx5_0 PIX", far, far],
        ),
        (
            "v100-old-header-ragged-tabs",
            2,
            vec![
                "0-23,48-71 0 mlx5_0 NODE",
                "0-23,48-71 0 mlx5_0 PIX",
                "24-47,72-95 1 mlx5_1 NODE",
                "24-47,72-95 1 mlx5_1 PIX",
            ],
        ),
    ] {
        let host = described("--from", sample(&format!("smi-topo/{name}.txt")), "");
        let expected: Vec<_> = pairs.iter().flat_map(|pair| [*pair; 2]).collect();
        assert_eq!(
            lines(&host["gpus"], "cpus numa_node nearest_nics nearest_class"),
            expected,
            "{name}"
        );
        assert!(items(&host["gpus"]).iter().all(|gpu| gpu["memory_node"].is_null()));
        assert_eq!(items(&host["nics"]).len(), nics);
    }
}

const SNAPSHOTS: [&str; 3] =
    ["32em64t-2n8c+dax+nvme+mic+dimms", "40intel64-2g2n4c+pcilocality", "nvidiagpunumanodes"];

pub fn unpacked(scratch: &Scratch, name: &str) -> PathBuf {
    let folder = scratch.path(name);
    std::fs::create_dir(&folder).unwrap();
    let mut tar = Command::new("tar");
    tar.args(["--strip-components=1", "-xf"])
        .arg(sample(&format!("sysfs/{name}.tar.bz2")))
        .current_dir(&folder);
    assert!(tar.status().unwrap().success());
    folder
}

fn sysfs_snapshots_give_their_devices() {
    let scratch = Scratch::new();
    let [phi, qib, power] =
        SNAPSHOTS.map(|name| described("--sysroot", unpacked(&scratch, name), ""));
    let nic = "name bus_id numa_node ports/0/state ports/0/gbit_s";

    assert_eq!(lines(&phi["topology"]["nodes"], "cpus"), ["0-7", "8-15"]);
    assert_eq!(lines(&phi["nics"], nic)[0], "mlx4_0 0000:82:00.0 1 ACTIVE 56.0");
    assert_eq!(lines(&phi["nics"], "name bus_id numa_node")[1..], ["scif0 null null"]);

    assert_eq!(qib["topology"]["nodes"][1]["cpus"], "1,5,9,13,17,21,25,29,33,37");
    assert_eq!(lines(&qib["nics"], nic), ["qib0 0000:43:00.0 2 ACTIVE 40.0"]);
    assert_eq!(qib["nics"][0]["cpus"], qib["topology"]["nodes"][2]["cpus"]);
    assert!(
        lines(&qib["topology"]["pci"], "bus_id link/gt_s link/width")
            .contains(&"0000:43:00.0 8.0 4".to_owned())
    );
    assert_eq!(lines(&qib["topology"]["other_interfaces"], "numa_node"), ["null"; 4]);

    assert_eq!([&phi, &qib].map(|host| plain(&host["topology"]["pci_functions"])), ["137", "37"]);
    assert!([&phi["gpus"], &qib["gpus"], &power["nics"]].iter().all(|list| items(list).is_empty()));
    assert_eq!(lines(&power["topology"]["nodes"], "id").join(" "), "0 8 250 251 252 253 254 255");
    let expected = [
        "0004:05:00.0 255 0 0-15",
        "0004:06:00.0 254 0 0-15",
        "0006:00:00.0 253 0 0-15",
        "0007:00:00.0 252 8 88-103",
        "0035:04:00.0 251 8 88-103",
        "0035:05:00.0 250 8 88-103",
    ];
    assert_eq!(lines(&power["gpus"], "bus_id memory_node numa_node cpus"), expected);
}

fn sysfs_snapshots_agree_with_hwloc() {
    let scratch = Scratch::new();
    for name in SNAPSHOTS {
        assert_agrees_with_hwloc(&unpacked(&scratch, name));
    }
}
