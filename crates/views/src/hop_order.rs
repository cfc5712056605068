//! Which hops a view with little room shows.

use std::cmp::Reverse;

use commprobe_diagnosis::Diagnosed;
use commprobe_report::Hop;

/// So many problems have their hops put first.
const PROBLEMS: usize = 4;
/// In an all-to-all, a blamed rank's hops alone would fill any view.
const HOPS_OF_A_PROBLEM: usize = 6;

/// The places of all hops: those that a finding cites, the blamed processes' others by their
/// slowest step, and the rest by p99. A rare stall does not show in a p99.
pub fn worst_first(diagnosed: &Diagnosed) -> Vec<usize> {
    let (hops, problems) = (&diagnosed.report.hops, diagnosed.problems());
    let blamed = Vec::from_iter(problems.iter().take(PROBLEMS).map(|problem| problem.worst));
    let key = |hop: &Hop| {
        let problem = blamed.iter().position(|finding| {
            [&hop.sender, &hop.receiver].into_iter().any(|end| match finding.rank {
                Some(_) => end.rank == finding.rank,
                None => {
                    end.pid.is_some()
                        && end.pid == finding.pid
                        && (end.host.is_none() || end.host == finding.host)
                }
            })
        });
        let cited = problem.iter().flat_map(|at| &blamed[*at].price).flat_map(|price| &price.steps);
        let is_cited = cited.into_iter().any(|step| step.hop == hop.id);
        let tail = if problem.is_some() { hop.alpha_ns.max } else { hop.alpha_ns.p99 };
        (problem.unwrap_or(PROBLEMS), !is_cited, Reverse(tail))
    };
    let mut places = Vec::from_iter(0..hops.len());
    places.sort_by_cached_key(|place| key(&hops[*place]));
    let mut shown = [0; PROBLEMS + 1];
    let (first, mut rest): (Vec<_>, Vec<_>) = places.into_iter().partition(|place| {
        let (problem, ..) = key(&hops[*place]);
        shown[problem] += 1;
        problem < PROBLEMS && shown[problem] <= HOPS_OF_A_PROBLEM
    });
    rest.sort_by_key(|place| Reverse(hops[*place].alpha_ns.p99));
    [first, rest].concat()
}
