//! Both guests trace their rank of one collective, and the first reports on both traces.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use nix::time::{ClockId, clock_gettime, clock_settime};

use crate::support::cluster::Merged;
use crate::support::{Background, Scratch, commprobe, succeeded, wait_for};
use crate::workloads;

trials! {
    a_busy_loop_on_one_guest_is_the_cause_of_the_others_waiting [lab],
    the_cause_is_found_after_a_late_attach_without_the_tap [lab],
}

/// On the NIC's node.
const PROXY_CPU: usize = 0;
const WALL_CLOCK_AHEAD_S: i64 = 100;
const HOG: &str = "updatedb";

/// The guests' shared folder, and which guest this is.
struct Run {
    folder: PathBuf,
    rank: u32,
    scratch: Scratch,
}

impl Run {
    fn new(name: &str) -> Self {
        let (scratch, rank) = (Scratch::new(), std::env::var("RANK").unwrap().parse().unwrap());
        let folder = PathBuf::from(std::env::var("LAB_SHARED").unwrap()).join(name);
        fs::create_dir_all(&folder).unwrap();
        Self { folder, rank, scratch }
    }

    /// In the second guest. Each takes as much of the CPU as the proxy gets.
    fn hogs(&self) -> Vec<Background> {
        (0..3 * self.rank).map(|_| workloads::spinner(&self.scratch, HOG, PROXY_CPU)).collect()
    }

    fn meet(&self, point: &str) {
        fs::write(self.folder.join(format!("{point}-{}", self.rank)), "").unwrap();
        let other = self.folder.join(format!("{point}-{}", 1 - self.rank));
        wait_for("the other guest", || other.exists().then_some(()));
    }

    fn as_rank<'a>(&self, command: &'a mut Command, length: &str) -> &'a mut Command {
        let words = format!(
            "bench all-reduce --nic rxe0 -b 1K -w 0 --proxy-cpu {PROXY_CPU} --proxy inline {length}"
        );
        command.args(words.split(' ')).env("RANK", self.rank.to_string())
    }

    /// Not into the shared folder: 9p's cache zeroes part of a file that is read as it grows.
    fn tracer(&self, words: &str) -> Command {
        let mut tracer = self.scratch.command(&format!("trace collective -o %r.trace {words}"));
        tracer.env("RANK", self.rank.to_string());
        tracer
    }

    fn trace_name(&self) -> String {
        format!("{}.trace", self.rank)
    }

    /// In the first guest.
    fn merged(self) -> Option<Merged> {
        let name = self.trace_name();
        fs::copy(self.scratch.path(&name), self.folder.join(name)).unwrap();
        self.meet("traced");
        (self.rank == 0).then(|| Merged::of(&self.scratch, self.folder.to_str().unwrap()))
    }
}

/// Their clocks are real, so a busy host can take more from a guest than its own busy loop does.
#[track_caller]
fn assert_second_guest_is_starved(merged: &Merged) {
    merged.assert_starved(1, HOG, 0);
    if merged.0["cluster"]["critical_path"][0]["cause"] != "unexplained" {
        merged.assert_path_held_by(1, HOG);
    }
}

fn a_busy_loop_on_one_guest_is_the_cause_of_the_others_waiting() {
    let run = Run::new("launched");
    if run.rank == 1 {
        let now = clock_gettime(ClockId::CLOCK_REALTIME).unwrap();
        let ahead = nix::sys::time::TimeSpec::new(WALL_CLOCK_AHEAD_S, 0);
        clock_settime(ClockId::CLOCK_REALTIME, now + ahead).unwrap();
    }
    let (hogs, mut tracer) = (run.hogs(), run.tracer(&format!("-- {}", commprobe())));
    succeeded(run.as_rank(&mut tracer, "-n 60").env("MASTER_PORT", "101").output().unwrap());
    drop(hogs);
    let Some(merged) = run.merged() else { return };
    merged.assert_all_paired(2);
    assert!(merged.list("links").iter().all(|link| link["sent"] == 120), "each is counted once");
    let clock = &merged.list("hosts")[1]["clock"];
    let ahead_s = clock["wall_offset_ns"].as_f64().unwrap() / 1e9;
    // A guest reads its wall clock in whole seconds as it boots.
    assert!((ahead_s - WALL_CLOCK_AHEAD_S as f64).abs() < 3.0, "{clock}");
    assert_second_guest_is_starved(&merged);
}

fn the_cause_is_found_after_a_late_attach_without_the_tap() {
    let run = Run::new("attached");
    let mut bench = run.scratch.command("");
    let mut job = Background::start(run.as_rank(&mut bench, "-d 200s").env("MASTER_PORT", "102"));
    wait_for("the ranks to connect", || {
        let listing = run.scratch.program("rdma", "resource show qp").output().unwrap().stdout;
        (String::from_utf8(listing).unwrap().matches("type RC state RTS").count() >= 2)
            .then_some(())
    });
    let mut tracer = run.tracer(&format!("-p {} -d 200s --probe uprobe --budget 100%", job.pid()));
    let tracer = Background::start(&mut tracer);
    // Emulation makes attaching slow, and by how much differs between the guests.
    let report =
        || run.scratch.command("report --details").arg(run.trace_name()).output().unwrap().stdout;
    let has_steps = (0..20).any(|_| {
        std::thread::sleep(std::time::Duration::from_secs(2));
        String::from_utf8(report()).unwrap().contains("proxy time:")
    });
    assert!(has_steps, "{:?}\n{}", job.0.try_wait(), String::from_utf8(report()).unwrap());
    run.meet("attached");
    let hogs = run.hogs();
    std::thread::sleep(std::time::Duration::from_secs(6));
    drop(hogs);
    run.meet("recorded");
    assert_eq!(tracer.interrupt(), Some(0));
    let Some(merged) = run.merged() else { return };
    let sources = merged.0["capture"]["sources"].as_array().unwrap();
    let is_on = |name| sources.iter().any(|it| it["name"] == name && it["state"] == "on");
    assert!(is_on("uprobe") && !is_on("tap") && !is_on("marks"), "{sources:?}");
    assert_eq!(merged.list("links").len(), 2);
    for link in merged.list("links") {
        assert!(link["paired"].as_u64() >= Some(20) && link["arrived_before_sent"] == 0, "{link}");
    }
    assert_second_guest_is_starved(&merged);
}
