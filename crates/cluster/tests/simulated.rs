//! Simulated clusters, where the right answers are known.

#![allow(clippy::unwrap_used, reason = "a failure here is the test's failure")]

use commprobe_cluster::*;
use commprobe_diagnosis::{Diagnosed, FindingKind, diagnose_cluster};
use commprobe_report::{Cause, Cluster, OutlierKind};
use commprobe_simulator::{Plan, Truth};
use commprobe_testing::strategies::seeded;
use commprobe_trace::Reader;
use proptest::prelude::*;

fn simulate(words: &str) -> (Truth, Vec<Vec<u8>>) {
    commprobe_simulator::run(&Plan::of(words), |_| Ok(Vec::new())).unwrap()
}

fn merged(files: &[Vec<u8>]) -> Diagnosed {
    let store = Store::default();
    let traces = files.iter().enumerate().map(|(at, file)| {
        read(format!("{at}.trace"), Reader::open(file.as_slice()).unwrap(), &store).unwrap()
    });
    let Gathered { reports, cluster, .. } = gather(traces.collect(), Vec::new(), &store);
    diagnose_cluster(reports, cluster)
}

fn cluster(diagnosed: &Diagnosed) -> &Cluster {
    diagnosed.report.cluster.as_ref().unwrap()
}

fn notices(diagnosed: &Diagnosed) -> Vec<String> {
    diagnosed.report.notices.iter().map(|notice| notice.kind.to_string()).collect()
}

fn findings(diagnosed: &Diagnosed) -> Vec<(FindingKind, Option<u32>)> {
    diagnosed.findings.iter().map(|finding| (finding.cause, finding.rank)).collect()
}

/// Gives the widest bound.
fn check_clocks(truth: &Truth, cluster: &Cluster) -> u64 {
    let errors = cluster.hosts.iter().zip(&truth.clocks).map(|(host, own)| {
        let (found, reference) = (host.clock.as_ref().unwrap(), &truth.clocks[0]);
        let mut moment = 0u64;
        for _ in 0..3 {
            moment = moment.saturating_add_signed(found.at_ns - reference.at(moment) as i64);
        }
        let offset = own.at(moment) as i64 - reference.at(moment) as i64;
        assert!(found.offset_ns.abs_diff(offset) <= found.error_ns, "{found:?}, not {offset}");
        let wall_offset = offset + own.wall_lead_ns as i64 - reference.wall_lead_ns as i64;
        assert!(found.wall_offset_ns.unwrap().abs_diff(wall_offset) <= found.error_ns + 1000);
        if let ([own], [other]) = (&own.drifts_ppm[..], &reference.drifts_ppm[..]) {
            let off_by = (found.drift_ppm.unwrap() - (own - other)).abs();
            assert!(off_by <= found.drift_error_ppm.unwrap() + 0.01, "{found:?}");
        }
        found.error_ns
    });
    assert!(
        cluster.links.iter().all(|link| link.arrived_before_sent == Some(0)),
        "{:?}",
        cluster.links
    );
    errors.max().unwrap()
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn the_true_offset_lies_within_the_bound(
        seed: u32,
        hosts in 2..7u64,
        start in prop::sample::select(&["", "--attached", "--attached --windows"][..]),
        fault in prop::sample::select(&["", "--starved 1", "--late 0"][..]),
    ) {
        let words = format!("--seed {seed} --hosts {hosts} --rails 1 --collectives 90 {start} {fault}");
        let (truth, files) = simulate(&words);
        let diagnosed = merged(&files);
        // A round trip takes 3.2 µs at best, and a ring's farthest host is half of it away.
        prop_assert!(check_clocks(&truth, cluster(&diagnosed)) < 2500 * hosts.div_ceil(2));
        for link in &cluster(&diagnosed).links {
            let least = if start.is_empty() { 90 * 16 } else { link.sent.min(link.received) / 2 };
            prop_assert!(link.paired >= least && link.paired <= link.sent, "{:?}", link);
        }
    }
}

#[test]
fn clocks_that_are_slewed_are_followed() {
    let (truth, files) = simulate("--hosts 3 --rails 1 --collectives 6000 --steps 2 --slewed");
    let diagnosed = merged(&files);
    assert!(check_clocks(&truth, cluster(&diagnosed)) < 5000);
    assert!(cluster(&diagnosed).links.iter().all(|link| link.one_way_ns.unwrap().error < 10_000));
}

#[test]
fn a_healthy_job_has_no_finding_and_no_one_way_figure_below_the_error() {
    assert_eq!(merged(&simulate("--rails 2").1).verdict.outcome.is_healthy(), Some(true));
    let diagnosed = merged(&simulate("--plugin").1);
    // The simulated plugin tells of collectives, and not of when they begin.
    assert_eq!((diagnosed.verdict.outcome.is_healthy(), notices(&diagnosed)), (None, vec![]));
    let cluster = cluster(&diagnosed);
    assert_eq!((cluster.joined_collectives, diagnosed.report.steps()), (100, 8 * 1600));
    assert_eq!(diagnosed.report.collectives[0].totals.steps, 8 * 1600);
    assert!(cluster.outliers.is_empty() && cluster.critical_path.is_empty(), "{cluster:?}");
    for link in &cluster.links {
        assert_eq!(link.receiver.rank, Some((link.sender.rank.unwrap() + 2) % 8));
        assert_eq!((link.paired, link.one_way_ns.unwrap().p50), (1600, None));
    }
}

#[test]
fn a_starved_proxy_is_the_cause_of_the_others_waiting() {
    for start in ["", "--plugin", "--attached", "--attached --windows"] {
        let diagnosed = merged(&simulate(&format!("--starved 5 --collectives 200 {start}")).1);
        assert_eq!(findings(&diagnosed), [(FindingKind::CpuContention, Some(5))], "{start}");
        assert_eq!(diagnosed.findings[0].price.as_ref().unwrap().victims, [1, 3, 7]);
        let cluster = cluster(&diagnosed);
        let [holder] = &cluster.critical_path[..] else {
            panic!("{start} {:?}", cluster.critical_path)
        };
        assert_eq!((holder.party.rank, holder.culprit.as_deref()), (Some(5), Some("hog")));
        let stalls = diagnosed.report.capture.duration_ns / 20_000_000;
        let held = stalls * 2_300_000..=(stalls + 1) * 3_000_000;
        assert!(held.contains(&holder.held_ns), "{start} {holder:?} {held:?}");
        let outliers = cluster.outliers.iter().map(|it| (it.kind, it.host.as_deref()));
        assert_eq!(Vec::from_iter(outliers), [(OutlierKind::Host, Some("node002"))]);
        assert_eq!(cluster.slow_collectives.is_empty(), start != "--plugin");
        for slow in cluster.slow_collectives.iter().take(5) {
            let holder = slow.holder.as_ref().unwrap();
            assert_eq!((holder.party.rank, holder.cause), (Some(5), Some(Cause::Preempted)));
        }
    }
}

#[test]
fn a_host_that_waited_to_send_to_a_starved_proxy_does_not_hold_the_path() {
    let diagnosed = merged(&simulate("--hosts 16 --rails 8 --starved 37 --plugin").1);
    let holders = cluster(&diagnosed).critical_path.iter().map(|it| (it.party.rank, it.count));
    assert_eq!(Vec::from_iter(holders), [(Some(37), 4)]);
    let slow = cluster(&diagnosed).slow_collectives.iter();
    assert!(slow.filter_map(|it| it.holder.as_ref()).all(|it| it.party.rank == Some(37)));
}

#[test]
fn a_late_rank_is_named_and_those_that_waited_for_it_are_not() {
    for start in ["", "--plugin"] {
        let diagnosed = merged(&simulate(&format!("--late 2 {start}")).1);
        assert_eq!(findings(&diagnosed), [(FindingKind::LateRank, Some(2))], "{start}");
        let cost = diagnosed.findings[0].cost_ns.unwrap();
        assert!((40_000_000..55_000_000).contains(&cost), "{start} {cost}");
    }
    let diagnosed = merged(&simulate("--late 2 --plugin").1);
    for slow in &cluster(&diagnosed).slow_collectives {
        let holder = slow.holder.as_ref().unwrap();
        assert_eq!(
            (slow.sequence % 4, holder.party.rank, &holder.or_ranks[..]),
            (3, Some(2), &[3][..])
        );
    }
}

#[test]
fn a_slow_nic_is_an_outlier_and_its_neighbours_are_not() {
    let diagnosed = merged(&simulate("--hosts 6 --slow-nic 5").1);
    let outliers = cluster(&diagnosed).outliers.iter();
    let outliers = outliers.map(|it| (it.kind, it.host.as_deref(), it.device.as_deref()));
    assert_eq!(Vec::from_iter(outliers), [(OutlierKind::Nic, Some("node002"), Some("mlx5_1"))]);
    let mut found = findings(&diagnosed);
    found.sort();
    assert_eq!(found, [(FindingKind::SlowLink, Some(3)), (FindingKind::SlowLink, Some(5))]);
}

#[test]
fn what_is_missing_or_foreign_is_named_and_the_rest_is_analysed() {
    let mut files = simulate("--hosts 5 --starved 0").1;
    files.remove(2);
    files.push(files[0].clone());
    files.push(simulate("--hosts 2 --seed 7").1.remove(1));
    files[3] = simulate("--hosts 5 --starved 0 --collectives 40").1.remove(4);
    let diagnosed = merged(&files);
    assert_eq!(notices(&diagnosed), ["duplicate", "other-job", "missing-hosts", "partial-overlap"]);
    let cluster = cluster(&diagnosed);
    assert_eq!(cluster.missing_ranks, [4, 5]);
    assert_eq!(cluster.missing_addresses, ["10.0.0.2", "10.1.0.2"]);
    assert_eq!(findings(&diagnosed)[0], (FindingKind::CpuContention, Some(0)));
}

#[test]
fn another_runs_transfers_are_not_paired_though_its_addresses_fit() {
    for start in ["", "--attached"] {
        let [one, other] = [1, 2].map(|seed| {
            simulate(&format!("--hosts 2 --rails 1 --steps 4 --seed {seed} {start}"))
                .1
                .remove(seed - 1)
        });
        let diagnosed = merged(&[one, other]);
        assert!(cluster(&diagnosed).links.iter().all(|link| link.paired == 0), "{start}");
        assert!(notices(&diagnosed).contains(&"unpaired".to_owned()));
    }
}
