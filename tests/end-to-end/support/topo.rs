//! Running `topo`, and holding it against hwloc.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;

use roxmltree::{Document, Node};
use serde_json::Value;

use super::{Scratch, succeeded};

/// What `topo --json` prints with `flag` and `path`. `settings` are `NAME=VALUE` words.
#[track_caller]
pub fn described(flag: &str, path: impl AsRef<OsStr>, settings: &str) -> Value {
    let mut command = Scratch::new().command(&format!("topo tree --json {flag}"));
    command.current_dir("/").env_clear().arg(path);
    command.envs(settings.split_whitespace().map(|setting| setting.split_once('=').unwrap()));
    serde_json::from_str(&succeeded(command.output().unwrap())).unwrap()
}

/// What `topo channels --json` prints, with nothing in its environment but `settings`.
#[track_caller]
pub fn channels(scratch: &Scratch, words: &str, settings: &str) -> Value {
    let mut command = scratch.command(&format!("topo channels --json {words}"));
    command.env_clear().envs(settings.split_whitespace().map(|it| it.split_once('=').unwrap()));
    serde_json::from_str(&succeeded(command.output().unwrap())).unwrap()
}

pub fn items(array: &Value) -> &[Value] {
    array.as_array().unwrap()
}

/// A string without its quotes, or an array's items with commas between.
pub fn plain(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(plain).collect::<Vec<_>>().join(","),
        other => other.to_string(),
    }
}

/// A line for each item of `array`, of the values at these JSON pointers.
pub fn lines(array: &Value, pointers: &str) -> Vec<String> {
    let value =
        |item: &Value, pointer| plain(item.pointer(&format!("/{pointer}")).unwrap_or(&Value::Null));
    let line = |item| {
        pointers.split(' ').map(|pointer| value(item, pointer)).collect::<Vec<_>>().join(" ")
    };
    items(array).iter().map(line).collect()
}

pub fn cpus(list: &Value) -> BTreeSet<u32> {
    let range = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        first.parse().unwrap()..=last.parse().unwrap()
    };
    list.as_str().unwrap_or_default().split_terminator(',').flat_map(range).collect()
}

/// The CPUs of the nearest object that has any.
fn hwloc_cpus(object: Node) -> BTreeSet<u32> {
    let mask = object.ancestors().find_map(|above| above.attribute("cpuset")).unwrap();
    let groups = mask
        .rsplit(',')
        .map(|group| u32::from_str_radix(group.trim_start_matches("0x"), 16).unwrap_or(0));
    groups
        .zip(0..)
        .flat_map(|(bits, group)| {
            (0..32).filter(move |bit| bits >> bit & 1 == 1).map(move |bit| group * 32 + bit)
        })
        .collect()
}

/// Runs hwloc and commprobe on one root, and compares nodes, cores, caches and the PCI tree.
pub fn assert_agrees_with_hwloc(root: &Path) -> Value {
    let mut lstopo = Command::new("lstopo-no-graphics");
    lstopo
        .args(["--whole-io", "--disallowed", "--of", "xml"])
        .env("HWLOC_FSROOT", root)
        .env("HWLOC_COMPONENTS", "linux,stop");
    let xml = succeeded(lstopo.output().unwrap());
    let options = roxmltree::ParsingOptions { allow_dtd: true, ..Default::default() };
    let document = Document::parse_with_options(&xml, options).unwrap();
    let objects = |kind| {
        document.descendants().filter(move |object| {
            object.has_tag_name("object") && object.attribute("type") == Some(kind)
        })
    };
    let own = described("--sysroot", root, "");
    let topology = &own["topology"];

    let nodes =
        items(&topology["nodes"]).iter().map(|node| (plain(&node["id"]), cpus(&node["cpus"])));
    let hwlocs = objects("NUMANode")
        .map(|node| (node.attribute("os_index").unwrap().to_owned(), hwloc_cpus(node)));
    assert_eq!(BTreeSet::from_iter(nodes.filter(|node| !node.1.is_empty())), hwlocs.collect());
    let cores = items(&topology["cores"]).iter().map(cpus);
    assert_eq!(BTreeSet::from_iter(cores), objects("Core").map(hwloc_cpus).collect());
    let caches = items(&topology["caches"])
        .iter()
        .filter(|cache| cache["level"] == 3)
        .map(|cache| cpus(&cache["cpus"]));
    assert_eq!(BTreeSet::from_iter(caches), objects("L3Cache").map(hwloc_cpus).collect());

    let functions: Vec<_> =
        document.descendants().filter(|object| object.has_attribute("pci_busid")).collect();
    assert!(!items(&topology["pci"]).is_empty());
    for device in items(&topology["pci"]) {
        let object = functions
            .iter()
            .find(|object| object.attribute("pci_busid") == device["bus_id"].as_str())
            .unwrap();
        let mut above = object.ancestors().skip(1).map(|above| above.attribute("pci_busid"));
        assert_eq!(device["port"]["bus_id"].as_str(), above.next().flatten());
        assert_eq!(device["parent"].as_str(), above.next().flatten());
        assert_eq!(cpus(&device["local_cpus"]), hwloc_cpus(*object), "{device}");
    }
    own
}
