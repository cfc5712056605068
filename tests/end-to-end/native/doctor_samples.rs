//! `doctor` on the public samples. The expected values are those of their `SOURCES.md`.

use std::fs;

use serde_json::{Value, json};

use crate::support::doctor::Examination;
use crate::support::{Scratch, sample};

trials! {
    logs_give_their_values_and_no_false_finding [samples],
    topology_files_give_no_false_finding [samples],
    copies_of_sysfs_give_no_false_finding [samples],
}

struct Expected {
    file: &'static str,
    version: &'static str,
    network: &'static str,
    nranks: Option<u32>,
    /// Hosts, processes, and lines via NET, with GDRDMA, and of WARN.
    counts: [usize; 5],
    devices: &'static str,
    /// By GPU, on each host. Hosts that are alike have one entry.
    affinities: &'static [&'static str],
    findings: &'static str,
}

const LOGS: [Expected; 6] = [
    Expected {
        file: "2.10.3-hfi1-32ranks.log",
        version: "2.10.3+cuda11.3",
        network: "IB",
        nranks: Some(32),
        counts: [4, 32, 40, 0, 0],
        devices: "hfi1_1:1/IB hfi1_0:1/IB hfi1_2:1/IB hfi1_3:1/IB",
        affinities: &["0=0-31 1=0-31 2=0-31 3=0-31 4=32-39 5=32-39 6=32-39 7=32-39"],
        findings: "narrow-binding warning, no-gdr warning",
    },
    Expected {
        file: "2.12.7-efa-no-gdr-mpirun-prefix.log",
        version: "2.12.7+cuda11.4",
        network: "AWS Libfabric",
        nranks: Some(2),
        counts: [2, 2, 8, 0, 0],
        devices: "",
        affinities: &["0=24-47,72-95", "0=0-23,48-71"],
        findings: "no-gdr warning",
    },
    Expected {
        file: "2.17.1-sagemaker-ansi-prefix.log",
        version: "2.17.1+cuda11.8",
        network: "AWS Libfabric",
        nranks: None,
        counts: [2, 16, 64, 64, 16],
        devices: "",
        affinities: &[
            "0=0-5,48-53 1=6-11,54-59 2=12-17,60-65 3=18-23,66-71 4=24-29,72-77 5=30-35,78-83 6=36-41,84-89 7=42-47,90-95",
        ],
        findings: "",
    },
    Expected {
        file: "2.19.3-ib-sharp-gdrdma.log",
        version: "2.19.3+cuda12.3",
        network: "IBext",
        nranks: Some(16),
        counts: [2, 16, 576, 575, 0],
        devices: "mlx5_0:1/IB/SHARP mlx5_1:1/IB/SHARP mlx5_2:1/IB/SHARP mlx5_3:1/IB/SHARP \
                  mlx5_4:1/IB/SHARP mlx5_5:1/IB/SHARP mlx5_6:1/IB/SHARP mlx5_7:1/IB/SHARP",
        affinities: &["0=0-15 2=16-31 5=112-127"],
        // The five GPUs without a line.
        findings: "empty-affinity warning",
    },
    Expected {
        file: "2.29.7-empty-affinity.log",
        version: "2.29.7+cuda12.9",
        network: "Socket",
        nranks: Some(1),
        counts: [1, 1, 0, 0, 0],
        devices: "",
        affinities: &["0="],
        findings: "unknown-numa info",
    },
    Expected {
        file: "2.7.8-hfi1-4gpu.log",
        version: "2.7.8+cuda10.2",
        network: "IB",
        nranks: Some(4),
        counts: [1, 4, 0, 0, 0],
        devices: "hfi1_2:1/IB hfi1_0:1/IB hfi1_3:1/IB hfi1_1:1/IB",
        affinities: &["0=0-19,40-59 1=0-19,40-59 2=20-39,60-79 3=20-39,60-79"],
        findings: "",
    },
];

fn affinities(host: &Value) -> String {
    let gpus = host["gpus"].as_array().unwrap().iter();
    let known = gpus
        .filter_map(|gpu| Some(format!("{}={}", gpu["gpu"], gpu["affinity"]["cpus"].as_str()?)));
    known.collect::<Vec<_>>().join(" ")
}

fn logs_give_their_values_and_no_false_finding() {
    for expected in LOGS {
        let file = sample("nccl-log").join(expected.file);
        let examination = Examination::of(Scratch::new().command("doctor --log").arg(file));
        let (log, file) = (&examination.json["log"], expected.file);
        let (hosts, lines) = (log["hosts"].as_array().unwrap(), &log["lines"]);
        assert_eq!(
            json!([
                log["versions"],
                log["networks"],
                log["nranks"],
                [hosts.len(), log["processes"], lines["via_net"], lines["gdrdma"], lines["warn"]]
            ]),
            json!([[expected.version], [expected.network], expected.nranks, expected.counts]),
            "{file}"
        );
        let devices: Vec<_> = expected.devices.split_whitespace().collect();
        let lists = if devices.is_empty() { json!([]) } else { json!([devices]) };
        assert!(hosts.iter().all(|host| host["device_lists"] == lists), "{file}");
        let mut seen: Vec<_> = hosts.iter().map(affinities).collect();
        seen.dedup();
        assert_eq!(seen, expected.affinities, "{file}");
        assert_eq!(
            (examination.code, examination.summary().as_str()),
            (Some(0), expected.findings),
            "{file}"
        );
        assert!(examination.json["host"].is_null());
    }
}

fn topology_files_give_no_false_finding() {
    for entry in
        ["topo-xml", "smi-topo"].iter().flat_map(|folder| fs::read_dir(sample(folder)).unwrap())
    {
        let (path, scratch) = (entry.unwrap().path(), Scratch::new());
        let name = path.file_name().unwrap().to_str().unwrap();
        let expected = match name {
            "azure-ncv4-GRAPH-not-topo.xml" => {
                assert_eq!(
                    scratch.command("doctor --from").arg(&path).output().unwrap().status.code(),
                    Some(1)
                );
                continue;
            }
            // One NIC for two sockets, and GPUs that cannot do GPUDirect.
            "rtx3090-one-nic-dump.xml" => "far-nic info, no-gdr info",
            // No NIC shares a switch with a GPU.
            "epyc-4gpu-4nic-spaces.txt" => "no-gdr info",
            // Some GPUs have neither a NIC on their switch nor a link to a GPU that has.
            "v100-old-header-indented.txt" => "far-nic info, no-gdr info",
            _ => "",
        };
        let examination = Examination::of(scratch.command("doctor --from").arg(&path));
        assert_eq!(
            (examination.code, examination.summary().as_str()),
            (Some(0), expected),
            "{name}"
        );
    }
}

fn copies_of_sysfs_give_no_false_finding() {
    for name in
        ["32em64t-2n8c+dax+nvme+mic+dimms", "40intel64-2g2n4c+pcilocality", "nvidiagpunumanodes"]
    {
        let (scratch, archive) = (Scratch::new(), sample(&format!("sysfs/{name}.tar.bz2")));
        assert!(
            scratch
                .program("tar", "--strip-components=1 -xf")
                .arg(archive)
                .status()
                .unwrap()
                .success()
        );
        let examination = Examination::of(&mut scratch.command("doctor --sysroot ."));
        assert!(examination.json["host"]["numa_nodes"].as_u64().unwrap() >= 2);
        assert_eq!((examination.code, examination.summary().as_str()), (Some(0), ""), "{name}");
    }
}
