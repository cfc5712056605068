//! Both guests run these tests in step. Only the first has rank 0, and so the results.

use serde_json::Value;

use crate::support::bench::{AWKWARD_SIZES, COLLECTIVES, assert_exact, launch};
use crate::support::{Scratch, succeeded};

trials! {
    every_collective_is_exact_across_two_hosts [lab],
    pairs_name_the_slow_rail [lab],
}

/// Rank 0's exit code and output, in the first guest. Each run has a `number` of its own.
fn run(number: usize, ranks_here: u32, words: &str) -> Option<(i32, Value)> {
    let (scratch, guest) = (Scratch::new(), std::env::var("RANK").unwrap().parse::<u32>().unwrap());
    let start = |local| {
        let mut command = scratch.command(&format!("bench {words} --json"));
        launch(
            command.env("MASTER_PORT", number.to_string()),
            guest * ranks_here + local,
            2 * ranks_here,
        )
    };
    let mut ranks: Vec<_> = (0..ranks_here).map(start).collect();
    let first = (guest == 0).then(|| ranks.remove(0).wait_with_output().unwrap());
    let first = first.map(|output| {
        let json = serde_json::from_slice(&output.stdout);
        (output.status.code().unwrap(), json.unwrap_or_else(|_| panic!("{output:?}")))
    });
    ranks.into_iter().for_each(|rank| assert_eq!(succeeded(rank.wait_with_output().unwrap()), ""));
    first
}

fn every_collective_is_exact_across_two_hosts() {
    for (number, collective) in COLLECTIVES.iter().enumerate() {
        let here = if collective.contains("hierarchical") { 2 } else { 1 };
        let (transport, nic) = if *collective == "all-gather" {
            ("tcp", "--transport tcp")
        } else {
            ("verbs", "--nic rxe0")
        };
        if let Some((code, sweep)) =
            run(number, here, &format!("{collective} {nic} {AWKWARD_SIZES}"))
        {
            assert_exact(&sweep, transport, 2 * here);
            let phases = sweep["rows"][2]["phases_ns"]["between_hosts"].as_object().unwrap();
            assert!(code == 0 && sweep["hosts"] == 2 && phases.contains_key("handoff"), "{sweep}");
            assert!(transport == "verbs" || !phases.contains_key("flight"), "{sweep}");
        }
    }
}

fn pairs_name_the_slow_rail() {
    if let Some((code, pairs)) = run(99, 1, "--pairs -b 16K -n 3 -w 0") {
        let tests = pairs["tests"].as_array().unwrap();
        assert!(
            code == 0 && tests.len() == 4 && tests.iter().all(|test| test["error"].is_null()),
            "{pairs}"
        );
        let slow_link = serde_json::json!([{ "host": "lab1", "nic": "rxe1" }, { "host": "lab2", "nic": "rxe1" }]);
        assert!(pairs["suspects"].as_array().unwrap().contains(&slow_link), "{pairs}");
    }
}
