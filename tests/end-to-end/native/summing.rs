//! A job that outruns its recorder sums its steps, and none goes uncounted.

use std::mem::offset_of;
use std::os::unix::fs::FileExt;
use std::thread::sleep;
use std::time::Duration;

use commprobe_abi::segment::Header;

use super::nccl::SHAPES;
use crate::support::Scratch;
use crate::support::driver::{self, Endless, NCCL_VERSIONS, transport};

trials! {
    a_job_that_outruns_the_recorder_loses_no_step [workloads],
    real_nccl_is_summed_as_it_is_recorded [workloads],
}

/// Whatever this machine's speed, the recorder falls behind: it is stopped for a second.
fn a_job_that_outruns_the_recorder_loses_no_step() {
    const ROUNDS: u64 = 12_000;
    let scratch = Scratch::new();
    let mut tracer = scratch.tracer("--probe tap -- sh -c");
    tracer.arg("(sleep 0.3; kill -STOP $PPID; sleep 1; kill -CONT $PPID) & \"$0\" \"$@\"; wait");
    let words = format!("all-to-all --ranks 3 --rounds {ROUNDS} --within 1500ms");
    let (report, _) = scratch.record(driver::add_to(&mut tracer, "", &words));
    report.assert_whole();
    assert!(report.has_notice("summed") && report.hops.len() == 12, "{:?}", report.counts());
    for hop in &report.hops {
        assert!(hop.steps == 8 * ROUNDS && hop.summed_steps > 0 && hop.timed_steps > 0, "{hop:?}");
        assert!(hop.basis == "receiver-only" || hop.bytes == hop.steps << 17, "{hop:?}");
    }
}

/// NCCL on the mock is too slow to outrun anything, so the test moves its deadline into the past.
fn real_nccl_is_summed_as_it_is_recorded() {
    let scratch = Scratch::new();
    for (name, settings, flags) in SHAPES {
        for hidden in ["", "mock_1"] {
            let flags = format!("{flags} --collectives 0 --depth 4 --receiver-device 1 --plugin 4");
            let (words, settings) =
                (transport(NCCL_VERSIONS[2], &flags), format!("{settings} MOCK_HIDDEN={hidden}"));
            let mut tracer = scratch.tracer("--probe tap --");
            let job = Endless::start(driver::add_to(&mut tracer, &settings, &words));
            let rings = driver::rings_of(job.launched());
            for _ in 0..10 {
                sleep(Duration::from_millis(17));
                let at = offset_of!(Header, in_full_until) as u64;
                rings.write_all_at(&2u64.to_ne_bytes(), at).unwrap();
            }
            let sent = job.finish().lines().next().unwrap().to_owned();
            let report = scratch.report();
            report.assert_whole();
            let ([hop], (steps, bytes)) = (&report.hops[..], sent.split_once(' ').unwrap()) else {
                panic!("{name}: {:?}", report.counts())
            };
            // Summing can end between two pieces of a step, with nothing to tell whose they are.
            let doubt = u64::from(name == "split_queue_pairs");
            let is_right = hop.steps.abs_diff(steps.parse().unwrap()) <= doubt;
            assert!(is_right && hop.bytes.to_string() == bytes, "{name} {hidden}: {sent}, {hop:?}");
            assert!(hop.summed_steps > 0 && hop.timed_steps > 0, "{name}");
            assert!(!report.has_notice("hidden-collectives"), "{:?}", report.notices);
        }
    }
}
