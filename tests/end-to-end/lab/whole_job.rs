//! Whole jobs of real NCCL on Soft-RoCE.

use crate::support::whole_job::{SHAPES, Traced};
use crate::support::{Scratch, needs};

trials! {
    a_launch_is_exact [lab, workloads],
    every_shape_is_exact [lab, workloads],
    an_attach_is_exact [lab, workloads],
    a_tracer_for_each_rank_is_exact_under_adaptive_routing [lab, workloads],
}

const SMALL_JOB: &str = "--net rxe --bytes 65536 --rounds 5";

fn a_launch_is_exact() {
    Traced::launched(&Scratch::new(), "", SMALL_JOB).assert_exact("launched");
}

fn every_shape_is_exact() {
    // Each takes a minute under emulation. All of them run natively, on the other two paths.
    let is_wanted = |shape: &&str| needs::is_thorough() || shape.starts_with("all-to-all");
    for shape in SHAPES.into_iter().filter(is_wanted) {
        Traced::launched(&Scratch::new(), "", &format!("{shape} --net rxe --rounds 4"))
            .assert_exact(shape);
    }
}

fn an_attach_is_exact() {
    let job = Traced::attached(&Scratch::new(), SMALL_JOB);
    job.assert_exact_but_for_the_barrier("attached");
    assert!(job.hops().iter().all(|hop| hop["basis"] == "one-way"));
}

fn a_tracer_for_each_rank_is_exact_under_adaptive_routing() {
    let settings = "NCCL_IB_ADAPTIVE_ROUTING=1";
    Traced::rank_by_rank(&Scratch::new(), settings, SMALL_JOB).assert_exact_at_both_ends(settings);
}
