//! Has Debian's NCCL search its channels on a host that it is only told of.

use std::fmt::Write;
use std::fs;

use commprobe_topology::{BusId, LinkEnd, Topology};
use roxmltree::{Document, Node};

use super::{Background, Scratch, driver, wait_for};

/// As `NCCL_TOPO_DUMP_FILE` would have it.
pub fn xml(host: &Topology) -> String {
    let (mut xml, cpu) = ("<system version=\"1\">\n".to_owned(), &host.processor);
    let (mut nodes, arch) = (Vec::new(), cpu.arch.as_deref().unwrap_or("x86_64"));
    for node in host.pci.iter().map(|device| device.numa_node) {
        nodes.extend((!nodes.contains(&node)).then_some(node));
    }
    for node in nodes {
        let (id, vendor, model) = (
            node.map_or(-1, i64::from),
            cpu.vendor.as_deref().unwrap_or_default(),
            cpu.model.unwrap_or_default(),
        );
        writeln!(xml, r#"<cpu numaid="{id}" affinity="3" arch="{arch}" vendor="{vendor}" familyid="6" modelid="{model}">"#).unwrap();
        let tops = host.pci.iter().filter(|it| it.numa_node == node && it.parent.is_none());
        tops.for_each(|top| add_device(&mut xml, host, top.bus_id));
        xml += "</cpu>\n";
    }
    xml + "</system>\n"
}

fn add_device(xml: &mut String, host: &Topology, bus_id: BusId) {
    let gpu = host.gpus.iter().find(|gpu| gpu.device.bus_id == Some(bus_id));
    let nic = host.nics.iter().find(|nic| nic.device.bus_id == Some(bus_id));
    let class = gpu.map(|_| "0x030200").or(nic.map(|_| "0x020700")).unwrap_or("0x060400");
    let link = host.pci_device(bus_id).unwrap().capable_link();
    let (gt_s, width) = (link.gt_s.unwrap_or(8.0), link.width.unwrap_or(16));
    writeln!(xml, r#"<pci busid="{bus_id}" class="{class}" link_speed="{gt_s:.1} GT/s PCIe" link_width="{width}">"#).unwrap();
    if let Some(gpu) = gpu {
        writeln!(xml, r#"<gpu dev="{}" sm="{}" gdr="1">"#, gpu.index, gpu.sm.unwrap()).unwrap();
        for link in gpu.links.iter().flatten() {
            let (target, class) = match link.to {
                LinkEnd::Gpu(peer) => {
                    (host.gpus[peer as usize].device.bus_id.unwrap().to_string(), "0x030200")
                }
                _ => ("ffff:fe:00.0".to_owned(), "0x068000"),
            };
            writeln!(xml, r#"<nvlink target="{target}" count="{}" tclass="{class}"/>"#, link.count)
                .unwrap();
        }
        *xml += "</gpu>\n";
    }
    if let Some(nic) = nic {
        let (name, speed) = (&nic.device.name, nic.ports[0].gbit_s.unwrap() * 1e3);
        let gdr = u8::from(nic.supports_gdr != Some(false));
        writeln!(xml, r#"<nic><net name="{name}" speed="{speed}" port="1" gdr="{gdr}"/></nic>"#)
            .unwrap();
    }
    host.pci
        .iter()
        .filter(|it| it.parent == Some(bus_id))
        .for_each(|it| add_device(xml, host, it.bus_id));
    *xml += "</pci>\n";
}

/// Writes NCCL's graph dump to `graphs.xml`. The topology must have an element for every GPU and net.
pub fn dump(scratch: &Scratch, topology: &str, hosts: u32, settings: &str) {
    let document = Document::parse(topology).unwrap();
    let address = |node: Node| {
        node.ancestors().find_map(|it| it.attribute("busid")).unwrap_or("ffff:fd:00.0").to_owned()
    };
    let all = |tag: &'static str| {
        let mut all = Vec::from_iter(document.descendants().filter(|it| it.has_tag_name(tag)));
        all.sort_by_key(|it| address(*it));
        all.into_iter()
    };
    let gpus = Vec::from_iter(all("gpu").map(address));
    let nic = |net: Node| {
        format!(
            "{}={}={}",
            net.attribute("name").unwrap(),
            address(net),
            net.attribute("speed").unwrap()
        )
    };
    let nics = Vec::from_iter(all("net").map(nic));
    fs::write(scratch.path("told.xml"), topology).unwrap();
    let _ = fs::remove_file(scratch.path("graphs.xml"));
    let meeting = Scratch::new();
    // One rank elsewhere is enough to make the first host search for its way out.
    let ranks = gpus.len() + usize::from(hosts > 1);
    let start = |(host, own): (usize, &[String])| {
        let words = format!(
            "--ranks {ranks} --per-host {} --rounds 1 --play {}",
            gpus.len(),
            own.join(",")
        );
        let mut job = scratch.program(driver::file("nccl-job"), &words);
        job.arg("--meet-in").arg(meeting.path("."));
        job.envs([
            ("STAND_IN_GPUS", gpus.join(",")),
            ("STAND_IN_NICS", nics.join(",")),
            ("NCCL_HOSTID", format!("host{host}")),
        ]);
        job.env("STAND_IN_DEVICES", meeting.path("devices"));
        match nics.is_empty() {
            true => job.env("NCCL_NET", "Socket"),
            false => job
                .env("NCCL_NET", "Pretended")
                .env("NCCL_NET_PLUGIN", driver::file("nccl-unstable/libnccl.so.2")),
        };
        let usual = "NCCL_SOCKET_IFNAME=lo NCCL_RAS_ENABLE=0 NCCL_TOPO_FILE=told.xml NCCL_GRAPH_DUMP_FILE=graphs.xml NCCL_DEBUG=WARN NCCL_DEBUG_FILE=warnings";
        job.envs(
            usual
                .split(' ')
                .chain(settings.split_whitespace())
                .map(|it| it.split_once('=').unwrap()),
        );
        Background::start(&mut job)
    };
    let ranks = Vec::from_iter((0..ranks).map(|rank| rank.to_string()));
    let mut jobs = Vec::from_iter(ranks.chunks(gpus.len()).enumerate().map(start));
    // The dump comes before any connection.
    wait_for("NCCL's graphs", || {
        let has_ended = jobs[0].0.try_wait().unwrap().is_some();
        let is_whole =
            fs::read_to_string(scratch.path("graphs.xml")).is_ok_and(|it| it.contains("</graphs>"));
        assert!(
            is_whole || !has_ended,
            "{:?}\n{topology}",
            fs::read_to_string(scratch.path("warnings"))
        );
        is_whole.then_some(())
    });
}
