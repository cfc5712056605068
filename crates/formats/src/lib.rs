//! Readers of what other programs write.

pub mod host_file;
pub mod json;
mod nccl_graphs;
pub mod nccl_log;
pub mod nccl_xml;
mod pickle;
mod smi_matrix;
pub mod text;
mod xml;

use anyhow::{Result, bail};
use commprobe_topology::Topology;
use regex_lite::Regex;

pub const TOPOLOGY_LIMIT_MIB: u64 = 16;

/// For the patterns in the source, all of which the tests compile.
pub fn pattern(source: &str) -> Regex {
    Regex::new(source).expect("a valid pattern")
}

/// Reads NCCL's XML or `nvidia-smi`'s matrix, whichever the text holds.
pub fn topology(text: &str) -> Result<Topology> {
    if xml::find_element(text, "system").is_some() {
        return nccl_xml::read(text);
    }
    if let Some(topology) = smi_matrix::read(text) {
        return topology;
    }
    // As a string in JSON.
    if text.contains("\\n") && text.lines().any(|line| line.contains("\\nGPU")) {
        let plain = text.replace("\\n", "\n").replace("\\t", " ").replace("\\r", "");
        return topology(&plain.replace('\\', ""));
    }
    let wanted =
        "NCCL's topology XML (NCCL_TOPO_DUMP_FILE), the output of `nvidia-smi topo -m`, or a trace";
    let others = [
        (
            "<graphs",
            "an NCCL graph file (NCCL_GRAPH_FILE), which is no topology. `commprobe topo channels --log` reads it",
        ),
        ("<topology", "hwloc's XML"),
        ("NCCL INFO", "an NCCL log, which `commprobe doctor --log` reads"),
        ("NVIDIA-SMI", "nvidia-smi's status page"),
        ("<cpu ", "a part of NCCL's XML without its <system>"),
        ("CPU Affinity", "the header of a matrix without its first row"),
    ];
    for (mark, kind) in others {
        if let Some(at) = text.lines().position(|line| line.contains(mark)) {
            bail!("line {}: this is {kind}. Give {wanted}", at + 1);
        }
    }
    match text.lines().position(|line| !line.trim().is_empty()) {
        Some(at) => bail!("line {}: no topology begins here or later. Give {wanted}", at + 1),
        None => bail!("it is empty. Give {wanted}"),
    }
}
