//! Predictions, against values worked out from the formulas.

use serde_json::Value;

use super::{assert_exact, assert_near, assert_refused, bench_json, json, ring_sweep, save, text};
use crate::support::Scratch;
use crate::support::sysroot::Sysroot;
use crate::support::topo::lines;

trials! {
    a_gigabyte_over_eight_ranks_takes_70_ms,
    the_two_terms_cross_where_they_should,
    each_collective_has_its_steps_and_bytes,
    steps_within_and_between_hosts_are_kept_apart,
    rails_add_up_and_an_oversubscribed_leaf_halves_each_flow,
    the_tree_wins_below_its_crossover,
    a_fit_predicts_along_its_segments,
    a_topology_gives_its_links_and_rails,
    what_is_missing_or_wrong_is_named,
}

fn predicted(words: &str) -> Value {
    json(&Scratch::new(), &format!("predict {words}"))
}

fn a_gigabyte_over_eight_ranks_takes_70_ms() {
    let words = "all-reduce --ranks 8 --bytes 1GB --alpha 0us --beta";
    for rate in ["25GB/s", "200Gb/s"] {
        let prediction = predicted(&format!("{words} {rate}"));
        assert_eq!(prediction["schema"], 1);
        assert_exact(&prediction["time_us"], 70_000.0);
        assert_exact(&prediction["busbw_gb_s"], 25.0);
    }
    assert!(text(&Scratch::new(), &format!("predict {words} 25GB/s")).contains("time 70.0 ms"));
}

fn the_two_terms_cross_where_they_should() {
    for (links, bytes) in
        [("--alpha 1.5us --beta 371GB/s", 4.5e6), ("--alpha 8us --beta 50GB/s", 3.2e6)]
    {
        let crossover =
            &predicted(&format!("all-reduce --ranks 8 --bytes 1 {links}"))["crossover_bytes"];
        assert_near(crossover, bytes, 1.5);
        let there = predicted(&format!("all-reduce --ranks 8 --bytes {crossover} {links}"));
        assert_exact(&there["bandwidth_term_us"], there["latency_term_us"].as_f64().unwrap());
    }
}

fn each_collective_has_its_steps_and_bytes() {
    let expected = [
        ("all-reduce --ranks 8", 14.0, 1750.0),
        ("all-reduce --ranks 5 --algo tree", 6.0, 2000.0),
        ("all-reduce --ranks 1", 0.0, 0.0),
        ("reduce-scatter --ranks 8", 7.0, 875.0),
        ("all-gather --ranks 8", 7.0, 875.0),
        ("all-to-all --ranks 8", 7.0, 875.0),
        ("broadcast --ranks 8", 7.0, 1000.0),
        ("ping-pong", 1.0, 1000.0),
    ];
    for (collective, latency_us, bandwidth_us) in expected {
        let prediction = predicted(&format!("{collective} --bytes 1MB --alpha 1us --beta 1GB/s"));
        assert_exact(&prediction["latency_term_us"], latency_us);
        assert_exact(&prediction["time_us"], latency_us + bandwidth_us);
    }
}

fn steps_within_and_between_hosts_are_kept_apart() {
    let cluster = "--ranks 32 --hosts 4 --bytes 1GB --alpha-intra 1us --alpha-inter 10us --beta-intra 400GB/s --beta-inter 50GB/s";
    let expected = [
        ("all-reduce", 2.0 * 28.0 + 2.0 * 3.0 * 10.0, 38_750.0),
        ("all-reduce --algo tree", 2.0 * (7.0 + 2.0 * 10.0), 40_000.0),
        ("all-reduce --algo hierarchical", 2.0 * (7.0 + 3.0 * 10.0), 4375.0 + 30_000.0),
        ("all-to-all", 7.0 + 24.0 * 10.0, 120_000.0),
    ];
    for (collective, latency_us, bandwidth_us) in expected {
        let prediction = predicted(&format!("{collective} {cluster}"));
        assert_exact(&prediction["latency_term_us"], latency_us);
        assert_exact(&prediction["bandwidth_term_us"], bandwidth_us);
    }
}

fn rails_add_up_and_an_oversubscribed_leaf_halves_each_flow() {
    let expected = [
        ("", 50.0),
        ("--rails 4", 200.0),
        ("--rails 8 --beta-intra 300GB/s", 300.0),
        ("--oversubscription 64:32", 25.0),
        ("--oversubscription 64:32 --crossing 50%", 50.0),
        ("--oversubscription 4 --crossing 50% --rails 4", 100.0),
    ];
    for (network, busbw) in expected {
        let words = format!(
            "all-reduce --ranks 64 --hosts 8 --bytes 1GB --alpha 0 --beta 400Gb/s {network}"
        );
        assert_exact(&predicted(&words)["busbw_gb_s"], busbw);
    }
}

fn the_tree_wins_below_its_crossover() {
    // It saves 8 steps of 5 µs, and sends a quarter of the buffer more.
    let words = "all-reduce --ranks 8 --bytes 1M --alpha 5us --beta 25GB/s";
    for (algorithm, other) in [("ring", "tree below 4000000"), ("tree", "ring above 4000000")] {
        let prediction = predicted(&format!("{words} --algo {algorithm}"));
        assert_eq!(lines(&prediction["alternatives"], "algorithm faster crossover_bytes"), [other]);
    }
}

fn a_fit_predicts_along_its_segments() {
    let scratch = Scratch::new();
    let sweep = [&ring_sweep(4, 12.0, 10.0)[..17], &ring_sweep(4, 120.0, 40.0)[17..]].concat();
    save(&scratch, "run", bench_json(4, 1, &sweep).to_string());
    save(&scratch, "fit", text(&scratch, "fit run --json"));
    let expected = [
        ("all-reduce --bytes 100kB", 12.0 + 15.0),
        ("all-reduce --bytes 1GB", 120.0 + 37_500.0),
        ("all-gather --ranks 8 --bytes 100kB", 14.0 + 8.75),
        ("all-reduce --bytes 100kB --beta 1GB/s", 12.0 + 150.0),
    ];
    for ((words, time_us), file) in expected.iter().flat_map(|case| [(case, "run"), (case, "fit")])
    {
        assert_exact(
            &json(&scratch, &format!("predict {words} --fit {file}"))["time_us"],
            *time_us,
        );
    }
    assert_refused(&scratch, "predict all-reduce --bytes 1 --hosts 2 --fit fit", "--alpha-inter");
}

fn a_topology_gives_its_links_and_rails() {
    let root = Sysroot::two_sockets();
    let words = format!("all-reduce --bytes 1GB --sysroot {}", root.path().display());
    assert_exact(&predicted(&format!("{words} --ranks 2"))["intra"]["beta_gb_s"], 48.0);
    let cluster = predicted(&format!("{words} --ranks 32 --beta-intra 900GB/s"));
    assert!(cluster["hosts"] == 4 && cluster["rails"] == 8, "{cluster}");
    assert_exact(&cluster["bandwidth_term_us"], 2.0 * 31.0 / 32.0 * 1e6 / 400.0);
}

fn what_is_missing_or_wrong_is_named() {
    let cases = [
        ("all-reduce --alpha 1us --beta 1GB/s", "--ranks"),
        ("all-reduce --ranks 8 --beta 1GB/s", "--alpha"),
        ("all-reduce --ranks 8 --alpha 1us", "--beta"),
        ("all-reduce --ranks 8 --alpha 1us --beta 25", "200Gb/s is bits"),
        ("all-reduce --ranks 0", "--ranks"),
        ("all-reduce --ranks 2 --hosts 3", "more than the 2 ranks"),
        ("all-reduce --ranks 8 --alpha 1us --beta 1GB/s --rails 2", "--hosts"),
        ("all-gather --ranks 8 --algo tree", "only all-reduce"),
    ];
    for (words, cause) in cases {
        assert_refused(&Scratch::new(), &format!("predict {words} --bytes 1M"), cause);
    }
}
