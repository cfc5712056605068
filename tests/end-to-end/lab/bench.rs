//! The collectives over Soft-RoCE.

use crate::support::bench::{AWKWARD_SIZES, COLLECTIVES, assert_exact, json, with_mock_cuda};
use crate::support::{Scratch, succeeded};

trials! {
    every_collective_is_exact_over_verbs [lab],
    the_proxy_sits_by_its_nic_unless_told_otherwise [lab],
    a_gpu_is_written_directly_and_flushed_or_else_staged [lab, mock_cuda],
}

/// Each collective gets one rank count, or all eight in a thorough run.
fn every_collective_is_exact_over_verbs() {
    let (scratch, wants_all) = (Scratch::new(), crate::support::needs::is_thorough());
    for (collective, usual) in COLLECTIVES.iter().zip([2, 3, 1, 4, 8, 6, 7, 5, 3]) {
        for ranks in (1..=8).filter(|ranks| wants_all || *ranks == usual) {
            let sweep = json(
                &mut scratch
                    .command(&format!("bench {collective} --ranks {ranks} {AWKWARD_SIZES}")),
            );
            assert_exact(&sweep, "verbs", ranks);
        }
    }
}

fn the_proxy_sits_by_its_nic_unless_told_otherwise() {
    let scratch = Scratch::new();
    let run =
        |flags| scratch.command(&format!("bench ping-pong -b 8 -n 3 {flags}")).output().unwrap();
    let near = succeeded(run(""));
    assert!(
        near.contains("rank 0: lab, rxe0 (node 0), GID 1, proxy on CPU 1 (node 0)\n")
            && !near.contains("far"),
        "{near}"
    );
    let far = succeeded(run("--nic rxe0 --gid-index 1 --proxy inline --proxy-cpu 3,0 --flush"));
    assert!(far.contains("proxy on CPU 3 (node 1), far from its NIC\n"), "{far}");
    let refused = String::from_utf8(run("--transport verbs --gid-index 9").stderr).unwrap();
    assert!(refused.contains("no active RDMA port has that GID"), "{refused}");
}

fn a_gpu_is_written_directly_and_flushed_or_else_staged() {
    let scratch = Scratch::new();
    for (flag, path) in [("", "peer-memory"), ("--no-gdr", "staged")] {
        let words =
            format!("all-reduce --ranks 2 --transport verbs --proxy-cpu 0 {flag} {AWKWARD_SIZES}");
        let sweep = json(&mut with_mock_cuda(&scratch, &words));
        assert_exact(&sweep, "verbs", 2);
        let flush_ns = sweep["rows"][5]["phases_ns"]["within_hosts"]["flush"].as_u64().unwrap();
        assert!(sweep["gpu_path"] == path && (flush_ns > 0) == flag.is_empty(), "{sweep}");
    }
}
