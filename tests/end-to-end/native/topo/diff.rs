//! `topo diff`.

use std::fs;

use serde_json::Value;

use crate::support::Scratch;
use crate::support::sysroot::Sysroot;
use crate::support::topo::{described, lines};

trials! {
    the_odd_hosts_are_named,
    two_hosts_need_a_good_one,
    what_one_source_does_not_say_is_no_difference,
    a_stored_host_still_reads,
}

fn store(scratch: &Scratch, name: &str, change: impl FnOnce(&Sysroot)) {
    let root = Sysroot::two_sockets();
    change(&root);
    fs::write(scratch.path(name), described("--sysroot", root.path(), "").to_string()).unwrap();
}

/// The exit code, and a line for each difference.
fn diff(scratch: &Scratch, words: &str) -> (i32, Vec<String>) {
    let output = scratch.command(&format!("topo diff --json {words}")).output().unwrap();
    let printed: Value = serde_json::from_slice(&output.stdout).unwrap();
    (
        output.status.code().unwrap(),
        lines(&printed["differences"], "host aspect subject found expected"),
    )
}

fn the_odd_hosts_are_named() {
    let scratch = Scratch::new();
    store(&scratch, "good", |_| {});
    store(&scratch, "idle", |root| {
        root.set(&Sysroot::gpu_at(2), "current_link_speed", "2.5 GT/s PCIe")
    });
    store(&scratch, "slow", |root| {
        root.write("sys/class/infiniband/mlx5_3/ports/1/rate", "200 Gb/sec (2X NDR)")
    });
    store(&scratch, "old", |root| root.write("sys/class/infiniband/mlx5_6/fw_ver", "28.36.1010"));
    store(&scratch, "moved", |root| {
        root.nic("mlx5_1", "0000:30:01.0/0000:31:00.0/0000:32:04.0/0000:37:00.0", 0)
    });
    assert_eq!(diff(&scratch, "good idle"), (0, vec![]));
    let (code, differences) = diff(&scratch, "good idle slow old moved");
    assert_eq!(code, 3);
    assert_eq!(
        differences[..4],
        [
            "slow port-rate mlx5_3:1's rate 200 Gb/s 400 Gb/s",
            "old firmware mlx5_6's firmware 28.36.1010 28.39.1002",
            "moved slot mlx5_1's slot 0000:37:00.0 0000:16:00.0",
            "moved rail-mismatch GPU0's nearest NICs mlx5_0 (PIX) mlx5_0,mlx5_1 (PIX)",
        ]
    );
    assert_eq!(differences.len(), 7);
    let text = scratch.command("topo diff good idle slow").output().unwrap().stdout;
    assert!(text.starts_with(b"1 of 3 hosts differs from the rest."));
}

fn two_hosts_need_a_good_one() {
    let scratch = Scratch::new();
    store(&scratch, "good", |_| {});
    store(&scratch, "bad", |root| root.set(&Sysroot::nic_at(0), "current_link_width", "8"));
    let link = "pcie-link mlx5_0's PCIe link 32 GT/s";
    assert_eq!(
        diff(&scratch, "good bad"),
        (3, vec![format!("good {link} x16 null"), format!("bad {link} x8 null")])
    );
    assert_eq!(
        diff(&scratch, "--expect good bad"),
        (3, vec![format!("bad {link} x8 32 GT/s x16")])
    );
    assert_eq!(scratch.command("topo diff good").output().unwrap().status.code(), Some(1));
}

fn what_one_source_does_not_say_is_no_difference() {
    let (scratch, root) = (Scratch::new(), Sysroot::new(&["0-3"]));
    root.gpu("0000:00:01.0/0000:01:00.0", 0);
    root.nic("mlx5_0", "0000:00:02.0/0000:02:00.0", 0);
    fs::write(scratch.path("pasted"), "GPU0 mlx5_0 CPU Affinity\nGPU0 X PHB 0-3\nmlx5_0 PHB X\n")
        .unwrap();
    assert_eq!(diff(&scratch, &format!("pasted {}", root.path().display())), (0, vec![]));
}

fn a_stored_host_still_reads() {
    let scratch = Scratch::new();
    store(&scratch, "new", |_| {});
    let stored = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/topo-schema-1.json");
    assert_eq!(described("--from", stored, ""), described("--from", scratch.path("new"), ""));
}
