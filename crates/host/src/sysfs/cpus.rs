//! The processor, NUMA nodes, cores and caches.

use std::collections::BTreeSet;

use commprobe_topology::cpu_list::CpuSet;
use commprobe_topology::{Cache, NumaNode, Processor};

use super::{Folder, field};

pub fn processor(root: &Folder) -> Processor {
    let Some(text) = root.text("proc/cpuinfo") else { return Processor::default() };
    let number = |key| field(&text, key)?.parse().ok();
    let marks = [("vendor_id", "x86_64"), ("CPU implementer", "arm64"), ("revision", "ppc64")];
    Processor {
        arch: marks
            .iter()
            .find(|mark| field(&text, mark.0).is_some())
            .map(|mark| mark.1.to_owned()),
        vendor: field(&text, "vendor_id").map(str::to_owned),
        family: number("cpu family"),
        model: number("model"),
        is_virtual: field(&text, "flags")
            .map(|flags| flags.split(' ').any(|flag| flag == "hypervisor")),
    }
}

pub fn nodes(root: &Folder) -> Vec<NumaNode> {
    let folder = root.join("sys/devices/system/node");
    let nodes = folder.numbered("node");
    nodes.map(|(id, node)| NumaNode { id, cpus: node.cpus("cpumap", "cpulist") }).collect()
}

pub fn cores_and_caches(root: &Folder) -> (Vec<CpuSet>, Vec<Cache>) {
    let (mut cores, mut caches, mut seen) = (Vec::new(), BTreeSet::new(), BTreeSet::new());
    for (number, cpu) in root.join("sys/devices/system/cpu").numbered::<u16>("cpu") {
        if seen.contains(&number) {
            continue;
        }
        // An offline CPU has no siblings.
        let siblings = cpu.join("topology").cpus("thread_siblings", "thread_siblings_list");
        let Some(siblings) = siblings.filter(|siblings| !siblings.is_empty()) else { continue };
        let cache_folder = cpu.join("cache");
        let own_caches =
            cache_folder.numbered::<u8>("index").filter_map(|(_, folder)| cache(&folder));
        caches.extend(own_caches.filter(|cache| !cache.cpus.is_subset(&siblings)));
        seen.extend(siblings.iter());
        cores.push(siblings);
    }
    (cores, caches.into_iter().collect())
}

fn cache(folder: &Folder) -> Option<Cache> {
    let kibibytes = || folder.text("size")?.strip_suffix('K')?.parse::<u32>().ok();
    Some(Cache {
        cpus: folder.cpus("shared_cpu_map", "shared_cpu_list")?,
        level: folder.number("level")?,
        bytes: kibibytes().map(|kibibytes| u64::from(kibibytes) * 1024),
    })
}
