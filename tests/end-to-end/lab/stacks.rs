//! Stacks on the older kernels.

use crate::native::hangs::{Hang, MPI};

trials! {
    a_hung_rank_is_named_with_its_function [lab, late_jobs],
}

fn a_hung_rank_is_named_with_its_function() {
    let report = Hang::NeverEnters.provoke(MPI, 1).sample(4.0);
    assert!(Hang::NeverEnters.is_named(1, &report["findings"][0]), "{}", report["findings"]);
}
