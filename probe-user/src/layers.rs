//! Holds the modules to the direction in which data flows.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

/// A module may use those of earlier layers, and no other.
const LAYERS: [&str; 10] = [
    "cpu_list descriptors helper parallel secret terminal_text units wc_status",
    "affinity topology verbs",
    "trace",
    "readers",
    "analysis capture simulation",
    "comparison diagnosis model pin",
    "bench",
    "views",
    "agent",
    "cli",
];

/// Only these may use each of these.
const RESERVED: [(&str, &str); 6] = [
    ("aya", "capture"),
    ("aya_log", "capture"),
    ("aya_obj", "capture"),
    ("tokio", "agent capture"),
    ("capture", "agent bench cli pin"),
    ("verbs", "bench capture"),
];

fn has(list: &str, name: &str) -> bool {
    list.split(' ').any(|one| one == name)
}

fn layer(module: &str) -> Option<usize> {
    LAYERS.iter().position(|layer| has(layer, module))
}

/// A module's source, without its tests.
fn source(path: &Path) -> String {
    let name = path.file_name().unwrap().to_str().unwrap();
    if name.starts_with("tests") || name.starts_with("fuzzing") || name == "node_modules" {
        String::new()
    } else if path.is_dir() {
        fs::read_dir(path).unwrap().map(|entry| source(&entry.unwrap().path())).collect()
    } else {
        let text = name.ends_with(".rs").then(|| fs::read_to_string(path).unwrap());
        text.unwrap_or_default().split("\nmod tests {").next().unwrap().to_owned()
    }
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_')
}

/// The modules and the reserved crates that it names.
fn used_by(source: &str) -> BTreeSet<&str> {
    let modules = source.split("crate::").skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(group) => Vec::from_iter(words(group.split(';').next().unwrap())),
        None => Vec::from_iter(words(rest).next()),
    });
    let crates = RESERVED.iter().map(|pair| pair.0).filter(|name| layer(name).is_none());
    let crates = crates.filter(|name| source.contains(&format!("{name}::")));
    modules.filter(|name| layer(name).is_some()).chain(crates).collect()
}

#[test]
fn data_flows_one_way() {
    let mut breaches = Vec::new();
    for entry in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src")).unwrap() {
        let path = entry.unwrap().path();
        let module = path.file_stem().unwrap().to_str().unwrap();
        if has("fuzzing layers lib main", module) {
            continue;
        }
        assert!(layer(module).is_some(), "give {module} a layer");
        for used in used_by(&source(&path)).into_iter().filter(|used| *used != module) {
            let is_barred = RESERVED.iter().any(|(name, by)| *name == used && !has(by, module));
            if is_barred || layer(used) >= layer(module) {
                breaches.push(format!("{module} uses {used}"));
            }
        }
    }
    assert_eq!(breaches, [""; 0]);
}

#[test]
fn every_form_of_path_is_seen() {
    let source = "use crate::{cli, views::json};\nfn f() { crate::trace::g(aya::h()) }";
    assert_eq!(used_by(source), ["aya", "cli", "trace", "views"].into());
}
