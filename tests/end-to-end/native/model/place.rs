//! Routing groups over topologies.

use super::{assert_refused, json, save, text};
use crate::support::sysroot::Sysroot;
use crate::support::topo::lines;
use crate::support::{Scratch, sample};

trials! {
    four_gpus_in_a_line_cost_their_byte_hops,
    a_ring_is_reordered_to_cross_sockets_once,
    a_matrix_gives_the_switches_that_its_classes_imply,
    many_gpus_are_regrouped_without_trying_every_order,
    behind_a_switch_every_grouping_is_alike [samples],
    wrong_groups_are_named,
}

const MIB: u64 = 1 << 20;

/// A folder whose file `host` is nvidia-smi's matrix of these classes.
fn with_matrix(gpus: usize, class: impl Fn(usize, usize) -> &'static str) -> Scratch {
    let line = |cell: &dyn Fn(usize) -> String| (0..gpus).map(cell).collect::<Vec<_>>().join("\t");
    let mut matrix = line(&|column| format!("GPU{column}"));
    for row in 0..gpus {
        matrix += &format!(
            "\nGPU{row}\t{}",
            line(&|column| if row == column { "X" } else { class(row, column) }.into())
        );
    }
    let scratch = Scratch::new();
    save(&scratch, "host", matrix);
    scratch
}

fn in_a_line() -> Scratch {
    with_matrix(4, |a, b| if a.abs_diff(b) == 1 { "NV1" } else { "PHB" })
}

fn four_gpus_in_a_line_cost_their_byte_hops() {
    let scratch = in_a_line();
    let near = json(&scratch, "place --from host --bytes 64MiB --group 0,1 --group 2,3");
    assert!(near["byte_hops"] == 256 * MIB && near["proposal"].is_null(), "{near}");
    assert_eq!(lines(&near["links"], "ends"), ["GPU0,GPU1", "GPU2,GPU3"]);
    let far = json(&scratch, "place --from host --bytes 64MiB --group 0,2;1,3");
    assert!(far["byte_hops"] == 512 * MIB && far["busiest_link"]["bytes"] == 256 * MIB, "{far}");
    assert_eq!(far["busiest_link"]["ends"], serde_json::json!(["GPU1", "GPU2"]));
    assert_eq!(far["proposal"]["groups"], serde_json::json!([[0, 1], [2, 3]]));
    let printed = text(&scratch, "place --from host --group 0,2 --group 1,3");
    assert!(printed.contains("Better: --group 0,1 --group 2,3\nbyte-hops 256 MiB"), "{printed}");
}

fn a_ring_is_reordered_to_cross_sockets_once() {
    let root = Sysroot::two_sockets();
    let placed = json(
        &Scratch::new(),
        &format!("place --group 0,4,1,5,2,6,3,7 --sysroot {}", root.path().display()),
    );
    let between_sockets =
        |links| lines(links, "kind flows").into_iter().find(|link| link.starts_with("sockets"));
    assert_eq!(placed["busiest_link"]["ends"], serde_json::json!(["NUMA 0", "NUMA 1"]));
    assert_eq!(between_sockets(&placed["links"]).unwrap(), "sockets 8");
    assert_eq!(between_sockets(&placed["proposal"]["links"]).unwrap(), "sockets 2");
}

fn sixteen_on_pcie() -> Scratch {
    with_matrix(16, |a, b| ["PIX", "PXB", "NODE", "SYS"][(a ^ b).ilog2() as usize])
}

fn a_matrix_gives_the_switches_that_its_classes_imply() {
    let scratch = sixteen_on_pcie();
    for (other, links) in [(1, 2), (2, 4), (4, 6), (8, 7)] {
        let placed = json(
            &scratch,
            &format!("place --from host --op broadcast --bytes 1 --group 0,{other}"),
        );
        assert_eq!(placed["byte_hops"], links, "{placed}");
    }
}

fn many_gpus_are_regrouped_without_trying_every_order() {
    let scratch = sixteen_on_pcie();
    let best = json(&scratch, "place --from host --op all-to-all --group-size 4");
    let strided = json(
        &scratch,
        "place --from host --op all-to-all --group 0,4,8,12;1,5,9,13;2,6,10,14;3,7,11,15",
    );
    assert!(best["proposal"].is_null() && strided["exhaustive"] == false, "{best}");
    assert_eq!(strided["proposal"]["byte_hops"], best["byte_hops"]);
}

fn behind_a_switch_every_grouping_is_alike() {
    for name in ["topo-xml/oci-h100-dump.xml", "smi-topo/gke-8gpu-8nic-spaces.txt"] {
        let scratch = Scratch::new();
        save(&scratch, "host", std::fs::read(sample(name)).unwrap());
        let placed = json(&scratch, "place --from host --group 0,2,4,6 --group 1,3,5,7");
        assert!(placed["proposal"].is_null() && placed["byte_hops"] == 16 * 96 * MIB, "{placed}");
        assert_eq!(lines(&placed["links"], "ends/1"), ["NVSwitch"; 8]);
    }
}

fn wrong_groups_are_named() {
    let scratch = in_a_line();
    let cases = [
        ("--group 0,9", "no GPU 9. This host has: 0, 1, 2, 3"),
        ("--group 0,0", "twice"),
        ("--group 0", "two GPUs or more"),
        ("--group left", "no GPU number"),
        ("--group-size 3", "does not divide"),
    ];
    for (words, cause) in cases {
        assert_refused(&scratch, &format!("place --from host {words}"), cause);
    }
}
