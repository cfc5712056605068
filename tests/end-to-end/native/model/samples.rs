//! Public output of nccl-tests, perftest and nvbandwidth.

use serde_json::Value;

use super::{assert_exact, assert_near, json, save, text};
use crate::support::topo::{items, lines};
use crate::support::{Scratch, sample};

trials! {
    every_nccl_tests_table_is_read [samples],
    nccl_tests_fits_follow_their_tables [samples],
    one_rank_has_no_link_to_fit [samples],
    a_lone_perftest_row_gives_one_term [samples],
    a_failed_perftest_keeps_its_rows [samples],
    interleaved_perftest_output_is_one_run [samples],
    nvbandwidth_leaves_out_the_diagonal [samples],
    every_nvbandwidth_test_is_a_fit [samples],
}

fn holding(name: &str) -> Scratch {
    let scratch = Scratch::new();
    save(&scratch, "sample", std::fs::read(sample(name)).unwrap());
    scratch
}

#[track_caller]
fn only_fit(name: &str) -> Value {
    let all = json(&holding(name), "fit sample");
    let [only] = items(&all["fits"]) else { panic!("{name}: {all}") };
    only.clone()
}

/// The file, what ran and how many rows, the first row, and the last.
const NCCL_TESTS: [[&str; 4]; 8] = [
    ["nccl-tests/2.17.1-gh200-fast.txt", "all-reduce 8 2 25", "8 17.93", "134217728 1916.4 122.57"],
    ["nccl-tests/2.17.1-gh200-slow.txt", "all-reduce 8 2 25", "8 85.47", "134217728 43293.0 5.43"],
    [
        "nccl-tests/2.18.0-tail-one-rank.txt",
        "all-reduce 1 1 12",
        "65536 2.84",
        "134217728 176.33 0.0",
    ],
    [
        "nccl-tests/old-allgather-no-redop.txt",
        "all-gather 8 1 34",
        "0 34.27",
        "8589934592 33646.0 223.39",
    ],
    [
        "nccl-tests/old-error-column-allreduce.txt",
        "all-reduce 8 1 34",
        "0 35.2",
        "8589934592 63896.0 235.26",
    ],
    [
        "nccl-tests/old-table-only.txt",
        "all-reduce 32 null 13",
        "1048576 135.3",
        "4294967296 43557.0 191.05",
    ],
    [
        "nccl-tests/wrong-column-h200-2ranks.txt",
        "all-reduce 2 2 24",
        "1024 35.59",
        "8589934592 269368.0 31.89",
    ],
    [
        "nccl-log/2.12.7-efa-no-gdr-mpirun-prefix.log",
        "all-reduce 2 2 31",
        "0 6.36",
        "1073741824 344981.0 3.11",
    ],
];

fn every_nccl_tests_table_is_read() {
    for [name, subject, first, last] in NCCL_TESTS {
        let fits = &json(&holding(name), "fit sample")["fits"];
        assert_eq!(lines(fits, "operation ranks hosts points"), [subject], "{name}");
        assert_eq!(lines(&fits[0]["rows"], "size time_us")[0], first, "{name}");
        assert_eq!(
            lines(&fits[0]["rows"], "size time_us busbw_gb_s").pop().unwrap(),
            last,
            "{name}"
        );
        assert!(fits[0]["failure"].is_null(), "{name}");
    }
}

fn nccl_tests_fits_follow_their_tables() {
    // The time of the small sizes, the steps, and the bus rate between the two largest sizes.
    let expected = [
        (0, 18.3, 14, 142.0),
        (1, 54.0, 14, 5.33),
        (3, 34.5, 7, 226.0),
        (4, 35.0, 14, 236.0),
        (6, 34.0, 2, 31.9),
        (7, 65.5, 2, 3.1),
    ];
    for (at, latency_us, steps, beta_gb_s) in expected {
        let fit = only_fit(NCCL_TESTS[at][0]);
        assert_near(&fit["latency_us"], latency_us, 6.0);
        assert_near(&fit["alpha_us"], latency_us / f64::from(steps), 6.0);
        assert_near(&fit["beta_gb_s"], beta_gb_s, if at == 1 { 15.0 } else { 4.0 });
        assert!(at == 1 || fit["holdout_median_error_percent"].as_f64().unwrap() < 15.0, "{fit}");
    }
    assert_eq!(only_fit(NCCL_TESTS[4][0])["link"]["name"], "nvlink-a100");
}

fn one_rank_has_no_link_to_fit() {
    let fit = only_fit("nccl-tests/2.18.0-tail-one-rank.txt");
    assert!(fit["alpha_us"].is_null() && fit["beta_gb_s"].is_null(), "{fit}");
    assert!(fit["notes"].to_string().contains("busbw of 0 is normal"), "{fit}");
}

fn a_lone_perftest_row_gives_one_term() {
    let latency = only_fit("perftest/read-lat-table-only.txt");
    assert!(latency["test"] == "ib_read_lat" && latency["beta_gb_s"].is_null(), "{latency}");
    assert_eq!(lines(&latency["rows"], "size time_us"), ["2 5.49"]);
    assert_exact(&latency["alpha_us"], 5.49);
    let bandwidth = only_fit("perftest/write-bw-cpu-freq-warning.txt");
    assert!(bandwidth["test"] == "ib_write_bw" && bandwidth["device"] == "mlx5_0", "{bandwidth}");
    assert!(bandwidth["points"] == 1 && bandwidth["alpha_us"].is_null(), "{bandwidth}");
    assert_exact(&bandwidth["beta_gb_s"], 92.40 / 8.0);
}

fn a_failed_perftest_keeps_its_rows() {
    let name = "perftest/write-bw-fails-midway.txt";
    let fit = only_fit(name);
    assert!(
        fit["points"] == 16 && fit["device"] == "mlx5_3" && fit["rows"][15]["size"] == 65536,
        "{fit}"
    );
    assert_exact(&fit["rows"][15]["busbw_gb_s"], 381.41 / 8.0);
    assert_near(&fit["beta_gb_s"], 381.41 / 8.0, 1.0);
    let printed = text(&holding(name), "fit sample --link roce-400");
    assert!(
        ["FAILED", "status 10", "healthy"].iter().all(|words| printed.contains(words)),
        "{printed}"
    );
}

fn interleaved_perftest_output_is_one_run() {
    let fit = only_fit("perftest/write-bw-loopback-interleaved.txt");
    assert!(fit["points"] == 23 && fit["device"] == "ib0" && fit["scope"].is_null(), "{fit}");
    assert_exact(&fit["rows"][0]["busbw_gb_s"], 5.30 * 1.048_576e-3);
    assert_exact(&fit["rows"][22]["busbw_gb_s"], 23_240.68 * 1.048_576e-3);
    assert_near(&fit["beta_gb_s"], 24.2, 1.0);
}

fn nvbandwidth_leaves_out_the_diagonal() {
    let fit = only_fit("nvbandwidth/d2d-8gpu-matrix.txt");
    let mut rates = lines(&fit["cells"], "value");
    rates.sort();
    assert_eq!((rates.len(), &*rates[0], &*rates[55]), (56, "274.89", "276.76"));
    assert!(fit["alpha_us"].is_null() && fit["scope"] == "intra", "{fit}");
    assert_near(&fit["beta_gb_s"], 276.3, 0.1);
}

fn every_nvbandwidth_test_is_a_fit() {
    let all = json(&holding("nvbandwidth/v0.6-gh200.txt"), "fit sample");
    let fits = items(&all["fits"]);
    let test = |name: &str| fits.iter().find(|fit| fit["test"] == name).unwrap();
    assert_eq!((fits.len(), &test("host_to_device_memcpy_ce")["points"]), (15, &6.into()));
    assert_exact(&test("host_to_device_memcpy_sm")["beta_gb_s"], 372.33);
    assert_exact(&test("host_device_latency_sm")["latency_us"], 0.772_58);
}
