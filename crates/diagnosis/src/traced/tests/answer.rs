//! The answer that a report opens with.

use super::*;

#[test]
fn a_cause_is_told_once_with_its_ranks_and_its_slowdown() {
    let mut ring = Ring::warm_up(|_| ());
    ring.starve();
    let mut diagnosed = ring.diagnosed();
    let alike = Finding { rank: Some(2), ..diagnosed.findings[0].clone() };
    diagnosed.findings.push(alike);
    for (share, slowdown) in [
        (0.04, "makes the job 4.2 % slower"),
        (0.5, "makes the job 2.0 times slower"),
        (0.99, "takes 99 % of the job's time"),
    ] {
        diagnosed.findings[0].price.as_mut().unwrap().cost_share = Some(share);
        let [problem] = &diagnosed.problems()[..] else { panic!("{:?}", diagnosed.findings) };
        let (headline, explanation) = (problem.headline(), problem.explanation());
        assert!(headline.starts_with("Rank 1") && headline.contains(slowdown), "{headline}");
        assert!(
            explanation.contains("Rank 0 waits for it. The same cause shows in rank 2"),
            "{explanation}"
        );
    }
}
