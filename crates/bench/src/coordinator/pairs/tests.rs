use std::collections::BTreeSet;

use super::*;

#[test]
fn every_two_hosts_meet_once_and_none_twice_in_a_round() {
    for hosts in 2..12 {
        let mut met = BTreeSet::new();
        for round in rounds(hosts) {
            assert_eq!(round.iter().flatten().collect::<BTreeSet<_>>().len(), round.len() * 2);
            assert!(
                round.iter().all(|[a, b]| *a.max(b) < hosts && met.insert((*a.min(b), *a.max(b))))
            );
        }
        assert_eq!(met.len(), hosts * (hosts - 1) / 2);
    }
}

/// Four rails, on which a test gives `rate(from, to, rail)`.
fn judged(
    hosts: usize,
    threshold_gb_s: Option<f64>,
    rate: impl Fn(usize, usize, usize) -> f64,
) -> (Vec<String>, bool) {
    let mut pairs = Pairs { threshold_gb_s, ..Pairs::default() };
    for (from, to) in rounds(hosts).flatten().flat_map(|[a, b]| [(a, b), (b, a)]) {
        for rail in 0..4 {
            let gb_s = Some(rate(from, to, rail));
            let [from, to] = [from, to]
                .map(|host| Endpoint { host: format!("h{host}"), nic: format!("n{rail}") });
            pairs.tests.push(Test {
                from,
                to,
                latency_us: None,
                gb_s,
                error: None,
                is_slow: false,
            });
        }
    }
    pairs.judge();
    let name = |nics: &Vec<Endpoint>| {
        nics.iter().map(|nic| format!("{}{}", nic.host, nic.nic)).collect::<Vec<_>>().join("-")
    };
    (pairs.suspects.iter().map(name).collect(), pairs.has_fault())
}

#[test]
fn a_nic_that_is_slow_with_every_partner_is_named_alone() {
    let slow_sender = |from, _, rail| if (from, rail) == (2, 1) { 23.0 } else { 48.0 };
    assert_eq!(judged(4, None, slow_sender), (vec!["h2n1".to_owned()], false));
    assert_eq!(judged(4, Some(45.0), slow_sender), (vec!["h2n1".to_owned()], true));
    assert_eq!(judged(4, Some(20.0), slow_sender), (vec![], false));
}

#[test]
fn one_slow_link_names_both_its_ends() {
    let slow_link = |from: usize, to, rail| if (from + to, rail) == (1, 3) { 9.0 } else { 48.0 };
    assert_eq!(judged(2, None, slow_link).0, ["h0n3-h1n3"]);
    assert_eq!(judged(5, None, slow_link).0, ["h0n3-h1n3"]);
}
