//! NVIDIA's own transport on Soft-RoCE.

use libtest_mimic::Trial;

use crate::native::nccl::SHAPES;
use crate::native::tap::it_lands_on_the_kernels_clock_inside_time_and_pid_namespaces;
use crate::support::driver::{NCCL_VERSIONS, traced, transport};
use crate::support::{Scratch, needs};

pub fn all() -> Vec<Trial> {
    let needs = || vec![needs::lab, needs::workloads];
    // Here the tap reads CLOCK_MONOTONIC, which the namespace shifts, and not the cycle counter.
    let name = "lab::nccl::the_tap_lands_on_the_kernels_clock".to_owned();
    let mut trials = vec![needs::trial(
        name,
        needs(),
        it_lands_on_the_kernels_clock_inside_time_and_pid_namespaces,
    )];
    for (index, version) in NCCL_VERSIONS.into_iter().enumerate() {
        for (shift, probe) in ["tap", "uprobe"].into_iter().enumerate() {
            let name = format!("lab::nccl::transfers_are_counted_by_{probe}_in_{version}");
            trials.push(needs::trial(name, needs(), move || {
                transfers_are_counted(version, probe, index + 3 * shift)
            }));
        }
    }
    trials
}

/// The guest is slow, so each version and probe takes one shape. The native tests take them all.
fn transfers_are_counted(version: &str, probe: &str, shape: usize) {
    let (name, settings, flags) = SHAPES[shape];
    let words =
        transport(version, &format!("{flags} --collectives 5 --steps 4 --channels 2 --depth 4"));
    let (report, sent) = traced(&Scratch::new(), &format!("--probe {probe}"), settings, &words);
    assert_eq!((report.totals(), report.hops.len()), (sent, 2), "{name}: {:?}", report.counts());
    assert!(
        report.notices.is_empty() && report.hops.iter().all(|hop| hop.basis == "one-way"),
        "{:?}",
        report.notices
    );
}
