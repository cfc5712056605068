//! The JSON keys that have been released.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use serde_json::Value;

use super::command_line::outcome;
use crate::support::Scratch;
use crate::support::sysroot::Sysroot;

trials! {
    no_released_json_key_is_gone,
}

/// Each has a name in the fixture. Their output does not depend on this host.
const COMMANDS: [(&str, &str); 13] = [
    ("report", "report given/v1-ring.trace --steps"),
    ("report", "report given/v1-nccl.trace --steps"),
    ("report", "report given/v2-far-rank.trace"),
    ("report", "report given/v4-h100-late-rank.trace"),
    ("report", "report given/v4-garbage.trace"),
    ("report", "report given/v4-hung.trace"),
    ("report", "report run"),
    ("diff", "diff given/v1-ring.trace given/v1-ring.trace"),
    ("topo", "topo --sysroot host"),
    ("doctor", "doctor --sysroot host"),
    ("fit", "model fit sweep"),
    ("predict", "model predict all-reduce --ranks 8 --bytes 1GB --alpha 5us --beta 25GB/s"),
    ("place", "model place --group 0,2 --group 1,3 --sysroot host"),
];

type Keys = BTreeMap<String, BTreeSet<String>>;

fn collect(path: &str, value: &Value, keys: &mut Keys) {
    match value {
        Value::Array(all) => all.iter().for_each(|one| collect(&format!("{path}[]"), one, keys)),
        Value::Object(members) => {
            for (key, member) in members {
                keys.entry(path.to_owned()).or_default().insert(key.replace(' ', "_"));
                collect(&format!("{path}.{}", key.replace(' ', "_")), member, keys);
            }
        }
        _ => {}
    }
}

fn no_released_json_key_is_gone() {
    let (scratch, host) = (Scratch::new(), Sysroot::two_sockets());
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures");
    host.set(&Sysroot::nic_at(0), "current_link_width", "4");
    symlink(&fixtures, scratch.path("given")).unwrap();
    symlink(host.path(), scratch.path("host")).unwrap();
    scratch.simulate("run", "--starved 5 --plugin");
    let rows = (3..24).map(|power| (1u64 << power, 9.0 + f64::from(1 << power) / 1e4));
    let rows = rows.map(|(bytes, us)| {
        let gb_s = bytes as f64 / us / 1e3;
        format!("{bytes} {} float sum -1 {us:.2} {gb_s:.2} {gb_s:.2} 0\n", bytes / 4)
    });
    fs::write(scratch.path("sweep"), String::from_iter(rows)).unwrap();

    let mut offered = Keys::new();
    for (name, words) in COMMANDS {
        let (_, json, errors) = outcome(&mut scratch.command(&format!("{words} --json")));
        collect(name, &serde_json::from_str(&json).expect(&errors), &mut offered);
    }
    let lines = offered
        .iter()
        .map(|(path, keys)| keys.iter().fold(path.clone(), |line, key| line + " " + key) + "\n");
    let now = Path::new(env!("CARGO_TARGET_TMPDIR")).join("json-keys.txt");
    let _ = fs::write(&now, String::from_iter(lines));

    let released = fs::read_to_string(fixtures.join("json-keys.txt")).unwrap();
    assert!(released.lines().count() > 50, "today's keys are in {}", now.display());
    for (path, keys) in released.lines().filter_map(|line| line.split_once(' ')) {
        for key in keys.split(' ') {
            assert!(offered.get(path).is_some_and(|all| all.contains(key)), "{path}.{key} is gone");
        }
    }
}
