//! The placement sources on this machine's kernel, and GPU samples from a stand-in for NVML.

use std::fs;

use serde_json::json;

use crate::support::needs::allowed_cpus;
use crate::support::{Scratch, driver};

trials! {
    no_family_fails_and_a_new_mask_is_seen [ebpf, two_cpus],
    gpus_are_sampled_and_tied_to_their_process [workloads],
}

fn no_family_fails_and_a_new_mask_is_seen() {
    let (scratch, cpu) = (Scratch::new(), allowed_cpus()[1].to_string());
    let (report, _) =
        scratch.record(&mut scratch.tracer(&format!("-- taskset -c {cpu} sleep 1.5")));
    for name in
        ["aer", "pcie-link", "iommu", "registration", "numa-scans", "page-migration", "affinity"]
    {
        assert_ne!(report.source(name).state, "failed", "{:?}", report.source(name));
    }
    // A kernel without function tracing has its masks polled instead.
    let is_exact = report.source("affinity").state == "on";
    let allowed = &scratch.json()["threads"][0]["allowed_cpus"];
    assert!(allowed[1]["cpus"] == *cpu && allowed[1]["exact"] == is_exact, "{allowed}");
}

fn gpus_are_sampled_and_tied_to_their_process() {
    let scratch = Scratch::new();
    let mut tracer = scratch.tracer("-- sh -c");
    tracer.arg("sleep 0.5; echo $$ >user; exec sleep 2");
    tracer.env("LD_LIBRARY_PATH", driver::file("nvml"));
    tracer.envs([("MOCK_NVML", "0000:3b:00.0"), ("MOCK_NVML_USER", "user")]);
    let (report, text) = (scratch.record(&mut tracer).0, scratch.text());
    assert_eq!(report.source("nvml").state, "on");
    let placement = &scratch.json()["placement"];
    let gpu = &placement["gpus"][0];
    assert_eq!(
        [&gpu["bus_id"], &gpu["sm_mhz"], &gpu["max_sm_mhz"]],
        [&json!("0000:3b:00.0"), &json!([1200, 1980]), &json!(1980)]
    );
    let capped = gpu["throttled_ns"]["power-cap"].as_u64().unwrap();
    assert!(capped > 0 && text.contains("1200-1980 MHz"), "{text}");
    let user: u32 = fs::read_to_string(scratch.path("user")).unwrap().trim().parse().unwrap();
    let process = &placement["processes"][0];
    assert!(process["pid"] == user && process["gpu"]["name"] == "GPU0", "{placement}");
}
