//! commprobe's prediction, held against the topology code in NVIDIA's own library.

use std::fmt::Write;
use std::fs;
use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::{Value, json};

use crate::support::topo::{cpus, described, items};
use crate::support::{Scratch, driver, sample, succeeded};

trials! {
    the_samples_get_nccls_own_choice [samples, workloads],
    made_up_hosts_get_nccls_own_choice [workloads],
}

const SETTINGS: [&str; 5] = [
    "",
    "NCCL_NET_GDR_LEVEL=SYS NCCL_P2P_LEVEL=NVL",
    "NCCL_NET_GDR_LEVEL=1 NCCL_P2P_LEVEL=PHB",
    "NCCL_PXN_DISABLE=1 NCCL_P2P_LEVEL=PIX",
    "NCCL_NET_GDR_LEVEL=LOC NCCL_P2P_DISABLE=1",
];

/// NCCL reads `complete`, which has an element for every GPU and net. commprobe reads `given`.
fn assert_same_choice(scratch: &Scratch, given: &Path, complete: &str, settings: &str) {
    fs::write(scratch.path("complete.xml"), complete).unwrap();
    let document = roxmltree::Document::parse(complete).unwrap();
    let lookup = |tag: &str, key, number: &Value, wanted| {
        let mut elements = document.descendants().filter(|element| element.has_tag_name(tag));
        elements
            .find(|element| element.attribute(key) == Some(&number.to_string()))
            .unwrap()
            .attribute(wanted)
            .unwrap()
    };
    let gpu_of_rank = |rank: &Value| format!("GPU{}", lookup("gpu", "rank", rank, "dev"));
    // Without a communicator, NCCL does not weigh the network against P2P.
    let own = described("--from", given, &format!("{settings} NCCL_NET_DISABLE_INTRA=1"));
    let gpus = items(&own["gpus"]);
    let words = format!(
        "topology {} complete.xml {}",
        driver::file("libnccl-2.27.5.so").display(),
        gpus.len()
    );
    // The first two keep NCCL from asking this machine about its GPUs and CPUs.
    let all_settings = format!("NCCL_IGNORE_DISABLED_P2P=2 NCCL_IGNORE_CPU_AFFINITY=1 {settings}");
    let printed = succeeded(
        driver::add_to(&mut scratch.program("env", ""), &all_settings, &words).output().unwrap(),
    );
    for (nccl, rank) in items(&serde_json::from_str(&printed).unwrap()).iter().zip(0..) {
        let name = gpu_of_rank(&json!(rank));
        let choice = &gpus.iter().find(|gpu| gpu["name"] == name).unwrap()["nccl"];
        let mut peers: Vec<_> = items(&nccl["peers"]).iter().map(gpu_of_rank).collect();
        peers.sort();
        let nics: Vec<_> =
            items(&nccl["nets"]).iter().map(|net| lookup("net", "dev", net, "name")).collect();
        let relay = (nccl["sender"] != rank).then(|| gpu_of_rank(&nccl["sender"]));
        let predicted = json!([
            choice["nics"],
            choice["gdr"] != false,
            choice["pxn_via"],
            choice["p2p_peers"],
            cpus(&choice["proxy_cpus"])
        ]);
        let expected = json!([nics, nccl["gdr"], relay, peers, nccl["cpus"]]);
        assert!(
            predicted == expected,
            "{name} with \"{settings}\" in\n{complete}\n{predicted}\nis not NCCL's\n{expected}"
        );
    }
}

/// Adds what NCCL would detect to a file that knows its devices only by class.
pub fn completed(xml: &str, sm: u32, nvlinks: u32, gbit_s: u32) -> String {
    let document = roxmltree::Document::parse(xml).unwrap();
    let bare = |class| {
        let of_class = document
            .descendants()
            .filter(|pci| pci.attribute("class").is_some_and(|own| own.starts_with(class)));
        let mut bare: Vec<_> = of_class.filter(|pci| !pci.has_children()).collect();
        bare.sort_by_key(|pci| pci.attribute("busid"));
        bare.into_iter().enumerate()
    };
    let links = format!(r#"<nvlink target="ffff:fe:00.0" count="{nvlinks}" tclass="0x068000"/>"#);
    let links = if nvlinks > 0 { &links[..] } else { "" };
    let gpus = bare("0x03").map(|(dev, pci)| {
        (
            pci.range().end,
            format!(r#"<gpu dev="{dev}" sm="{sm}" rank="{dev}" gdr="1">{links}</gpu>"#),
        )
    });
    let nets = bare("0x02").map(|(dev, pci)| {
        let name = pci.attribute("busid").unwrap();
        (
            pci.range().end,
            format!(
                r#"<nic><net name="{name}" dev="{dev}" speed="{gbit_s}000" port="1" gdr="1"/></nic>"#
            ),
        )
    });
    let mut additions: Vec<_> = gpus.chain(nets).collect();
    additions.sort();
    let mut xml = xml.to_owned();
    for (end, inner) in additions.into_iter().rev() {
        xml.replace_range(end - 2..end, &format!(">{inner}</pci>"));
    }
    xml
}

fn the_samples_get_nccls_own_choice() {
    let scratch = Scratch::new();
    for name in [
        "aws-p4d",
        "azure-nc48v4-dump",
        "azure-ncv4",
        "azure-ndv4",
        "azure-ndv5",
        "oci-h100-dump",
        "rtx3090-one-nic-dump",
        "rccl-8p-940vm",
    ] {
        let path = sample(&format!("topo-xml/{name}.xml"));
        // NCCL knows RCCL's links and version by other names.
        let xml = fs::read_to_string(&path)
            .unwrap()
            .replace("version=\"2\"", "version=\"1\"")
            .replace("<xgmi", "<nvlink");
        let complete =
            completed(&xml.replace("tclass=\"0x120000\"", "tclass=\"0x030200\""), 80, 0, 200);
        SETTINGS
            .iter()
            .for_each(|settings| assert_same_choice(&scratch, &path, &complete, settings));
    }
}

#[derive(Clone, Debug)]
enum Part {
    Gpu,
    Nic { gbit_s: u32, has_gdr: bool },
    Switch(Vec<(Part, &'static str)>),
}

fn parts() -> impl Strategy<Value = Vec<(Part, &'static str)>> {
    let speed = || {
        prop::sample::select(vec![
            "32.0 GT/s PCIe",
            "32.0 GT/s PCIe",
            "32.0 GT/s PCIe",
            "16 GT/s",
            "",
        ])
    };
    let nic = (prop::sample::select(vec![100, 400, 400, 400]), prop::bool::weighted(0.85));
    let leaf = prop_oneof![
        Just(Part::Gpu),
        nic.prop_map(|(gbit_s, has_gdr)| Part::Nic { gbit_s, has_gdr })
    ];
    let part = leaf.prop_recursive(2, 6, 3, move |inner| {
        prop::collection::vec((inner, speed()), 1..4).prop_map(Part::Switch)
    });
    prop::collection::vec((part, speed()), 1..4)
}

#[derive(Default)]
struct Writer {
    xml: String,
    nvlink: &'static str,
    functions: u32,
    gpus: u32,
    nets: u32,
}

impl Writer {
    fn add(&mut self, (part, speed): &(Part, &str)) {
        self.functions += 1;
        let Self { xml, nvlink, functions, gpus, nets } = self;
        let mut open = |class| {
            writeln!(xml, r#"<pci busid="0000:{functions:02x}:00.0" class="{class}" link_speed="{speed}" link_width="16">"#).unwrap()
        };
        match part {
            // One digit keeps the names in the order of their numbers.
            Part::Gpu if *gpus < 10 => {
                open("0x030200");
                write!(xml, r#"<gpu dev="{gpus}" sm="90" rank="{gpus}" gdr="1">{nvlink}</gpu>"#)
                    .unwrap();
                *gpus += 1;
            }
            Part::Gpu => return,
            Part::Nic { gbit_s, has_gdr } => {
                open("0x020700");
                write!(xml, r#"<nic><net name="ib{nets}" dev="{nets}" speed="{gbit_s}000" port="1" gdr="{}"/></nic>"#, u8::from(*has_gdr)).unwrap();
                *nets += 1;
            }
            Part::Switch(below) => {
                open("0x060400");
                below.iter().for_each(|part| self.add(part));
            }
        }
        self.xml += "</pci>\n";
    }
}

fn made_up_hosts_get_nccls_own_choice() {
    let scratch = Scratch::new();
    let config = Config {
        cases: 150,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let processor = prop::sample::select(vec![
        ("GenuineIntel", 85),
        ("GenuineIntel", 143),
        ("GenuineIntel", 207),
        ("AuthenticAMD", 1),
    ]);
    let nvlink = prop::sample::select(vec![
        "",
        r#"<nvlink target="0000:ff:00.0" count="18" tclass="0x068000"/>"#,
    ]);
    let hosts = (
        prop::collection::vec(parts(), 1..3),
        processor,
        nvlink,
        prop::sample::select(&SETTINGS[..]),
    );
    let outcome = TestRunner::new(config).run(&hosts, |(nodes, (vendor, model), nvlink, settings)| {
        let mut writer = Writer { xml: "<system version=\"1\">\n".to_owned(), nvlink, ..Writer::default() };
        for (parts, node) in nodes.iter().zip(0..) {
            let mask = 0xff << (8 * node);
            writeln!(writer.xml, r#"<cpu numaid="{node}" affinity="{mask:08x}" arch="x86_64" vendor="{vendor}" familyid="6" modelid="{model}">"#).unwrap();
            parts.iter().for_each(|part| writer.add(part));
            writer.xml += "</cpu>\n";
        }
        prop_assume!(writer.gpus > 0 && writer.nets > 0);
        assert_same_choice(&scratch, &scratch.path("complete.xml"), &(writer.xml + "</system>\n"), settings);
        Ok(())
    });
    outcome.unwrap();
}
