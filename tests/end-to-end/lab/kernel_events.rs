//! PCIe errors, NUMA balancing and CPU masks, as the guest's kernel reports them.

use std::fs;
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::support::{Background, Scratch, pin, wait_for};
use crate::workloads;

trials! {
    an_injected_pcie_error_is_against_the_right_device [lab],
    balancing_is_seen_to_scan_fault_and_migrate_pages [lab],
    balancing_is_seen_to_move_a_thread_to_its_memory [lab],
    masks_are_followed_through_calls_and_cpusets [lab],
}

/// The bus id of the NIC on this node.
fn nic_on(node: u32) -> String {
    let interfaces = fs::read_dir("/sys/class/net").unwrap().flatten();
    let mut functions =
        interfaces.filter_map(|entry| entry.path().join("device/..").canonicalize().ok());
    let is_on_node = |function: &Path| {
        fs::read_to_string(function.join("numa_node")).unwrap() == format!("{node}\n")
    };
    let function = functions.find(|function| is_on_node(function)).unwrap();
    function.file_name().unwrap().to_str().unwrap().to_owned()
}

/// Writes the kernel's `aer_error_inj`.
fn inject(bus_id: &str, uncorrectable: u32, correctable: u32) {
    let bus = u32::from_str_radix(&bus_id[5..7], 16).unwrap();
    let record = [bus, uncorrectable, correctable, 0, 0, 0, 0, 0].map(u32::to_le_bytes);
    fs::write("/dev/aer_inject", record.as_flattened()).unwrap();
}

fn an_injected_pcie_error_is_against_the_right_device() {
    let scratch = Scratch::new();
    let job = Background::start(&mut scratch.program("sleep", "300"));
    let tracer = scratch.attach(&format!("-p {} -d 60 --probe sched", job.pid()));
    let (near, far) = (nic_on(0), nic_on(1));
    for (device, status) in [(&near, 1 << 6), (&near, 1 << 6), (&far, 1 << 12)] {
        inject(device, 0, status);
        sleep(Duration::from_millis(500));
    }
    assert_eq!(tracer.interrupt(), Some(0));
    let report = scratch.json();
    let events = report["placement"]["device_events"].as_array().unwrap();
    let rows: Vec<_> = events
        .iter()
        .map(|it| json!([it["kind"], it["device"], it["severity"], it["detail"], it["count"]]))
        .collect();
    assert_eq!(
        rows,
        [
            json!(["pcie-error", near, "corrected", "bad TLP", 2]),
            json!(["pcie-error", far, "corrected", "replay timer timeout", 1]),
        ]
    );
    assert_eq!(events[0]["affects"], json!(["rxe0"]));
    assert_ne!(events[1]["affects"], json!(["rxe0"]));
    let failed = scratch.report().capture.sources.into_iter().find(|it| it.state == "failed");
    assert!(failed.is_none(), "{failed:?}");
}

/// Traces a job that keeps touching memory on node 0 from node 1, until `is_seen` in its thread.
fn far_from_its_memory(
    policy: &str,
    allowed: &[usize],
    is_seen: fn(&Value) -> bool,
) -> (Value, String) {
    let scratch = Scratch::new();
    let job = Background::start(workloads::command(&scratch, "touch").arg(policy));
    let tracer = scratch.attach(&format!("-p {} -d 120 --probe sched", job.pid()));
    job.descendant("touching");
    let mut mask = CpuSet::new();
    allowed.iter().for_each(|cpu| mask.set(*cpu).unwrap());
    let activity = || scratch.json()["threads"][0]["activity"].clone();
    wait_for("NUMA balancing", || {
        // The load balancer may have taken it home, and then nothing is left to move.
        pin(job.pid(), 2);
        sched_setaffinity(Pid::from_raw(job.pid() as i32), &mask).unwrap();
        sleep(Duration::from_secs(1));
        is_seen(&activity()).then_some(())
    });
    assert_eq!(tracer.interrupt(), Some(0));
    (activity(), scratch.text())
}

fn is_positive(value: &Value) -> bool {
    value.as_u64() > Some(0)
}

fn balancing_is_seen_to_scan_fault_and_migrate_pages() {
    let (activity, text) =
        far_from_its_memory("free", &[2], |it| is_positive(&it["balancing_migrations"]["pages"]));
    for path in [
        "/numa_scans/count",
        "/numa_scans/max_ns",
        "/remote_hint_faults",
        "/balancing_migrations/total_ns",
    ] {
        assert!(is_positive(activity.pointer(path).unwrap()), "{path} in {activity}");
    }
    assert_eq!(activity["numa_moves"], 0);
    assert!(text.contains("NUMA balancing: ") && text.contains("hint fault"), "{text}");
}

fn balancing_is_seen_to_move_a_thread_to_its_memory() {
    let (activity, text) =
        far_from_its_memory("bound", &[0, 1, 2, 3], |it| is_positive(&it["numa_moves"]));
    assert!(is_positive(&activity["remote_hint_faults"]) && text.contains("task move"), "{text}");
}

fn masks_are_followed_through_calls_and_cpusets() {
    let scratch = Scratch::new();
    let job = workloads::spinner(&scratch, "job", 0);
    fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+cpuset").unwrap();
    fs::create_dir("/sys/fs/cgroup/narrow").unwrap();
    fs::write("/sys/fs/cgroup/narrow/cpuset.cpus", "2-3").unwrap();
    let tracer = scratch.attach(&format!("-p {} -d 60 --probe sched", job.pid()));
    pin(job.pid(), 1);
    pin(job.pid(), 1);
    sleep(Duration::from_millis(300));
    fs::write("/sys/fs/cgroup/narrow/cgroup.procs", job.pid().to_string()).unwrap();
    assert_eq!(tracer.interrupt(), Some(0));
    let report = scratch.json();
    let allowed = report["threads"][0]["allowed_cpus"].as_array().unwrap();
    let sets: Vec<_> = allowed.iter().map(|set| json!([set["cpus"], set["exact"]])).collect();
    assert_eq!(sets, [json!(["0", false]), json!(["1", true]), json!(["2-3", true])]);
    let [pinned, confined] = [1, 2].map(|at| allowed[at]["from_ns"].as_u64().unwrap());
    assert!(confined - pinned >= 300_000_000, "{allowed:?}");
}
