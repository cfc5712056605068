//! The masks that one process had before it was pinned. Later releases must read every version.

use anyhow::{Result, ensure};
use commprobe_host::sysfs::Folder;
use commprobe_topology::cpu_list::CpuSet;
use serde::{Deserialize, Serialize};

use super::plan::Move;
use super::task::Task;

const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    version: u32,
    boot_id: String,
    pub pid: u32,
    /// Like every time here, in clock ticks since boot.
    started: u64,
    /// In the order in which they were made, so a thread's first has its original mask.
    pub changes: Vec<Change>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change {
    pub time: u64,
    pub tid: u32,
    pub started: u64,
    pub is_proxy: bool,
    pub from: CpuSet,
    pub to: CpuSet,
}

impl Record {
    /// An empty one, unless the process has ended.
    pub fn of(pid: u32) -> Option<Self> {
        let boot_id = Folder("/proc/sys/kernel/random".into()).text("boot_id").unwrap_or_default();
        let started = Task::read(pid, pid)?.started;
        Some(Self { version: VERSION, boot_id, pid, started, changes: Vec::new() })
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let value: serde_json::Value = serde_json::from_slice(bytes)?;
        let is_newer = value["version"].as_u64() > Some(VERSION.into());
        ensure!(!is_newer, "a newer commprobe wrote it, so use that one");
        Ok(serde_json::from_value(value)?)
    }

    /// Whether its pid still means the same process.
    pub fn is_current(&self) -> bool {
        Self::of(self.pid)
            .is_some_and(|now| now.boot_id == self.boot_id && now.started == self.started)
    }

    pub fn add(&mut self, time: u64, step: &Move) {
        let Move { tid, started, is_proxy, from, to, .. } = step.clone();
        self.changes.push(Change { time, tid, started, is_proxy, from, to });
    }

    pub fn first_change_of(&self, task: &Task) -> Option<&Change> {
        self.changes.iter().find(|it| (it.tid, it.started) == (task.tid, task.started))
    }

    /// The first change of the thread that a younger one with this mask may have inherited it from.
    pub fn bequest(&self, started: u64, mask: &CpuSet) -> Option<&Change> {
        let parent = self.changes.iter().find(|it| it.to == *mask && it.time <= started)?;
        self.changes.iter().find(|it| it.tid == parent.tid)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIXTURE: &str = include_str!("../../../tests/fixtures/pin-v1.json");

    #[test]
    fn version_1_still_reads_and_a_newer_one_is_refused() {
        let record = Record::parse(FIXTURE.as_bytes()).unwrap();
        let original = |started, mask| {
            let change = record.bequest(started, &CpuSet::from_list(mask).unwrap());
            change.map(|change| change.from.to_string())
        };
        assert_eq!(original(9500, "21").unwrap(), "0-23");
        assert_eq!([original(8000, "20"), original(9500, "5")], [None, None]);
        let newer = FIXTURE.replace("\"version\": 1", "\"version\": 2");
        assert!(Record::parse(newer.as_bytes()).unwrap_err().to_string().contains("newer"));
    }

    #[test]
    fn a_reused_pid_or_a_reboot_ends_a_record() {
        let own = Record::of(std::process::id()).unwrap();
        assert!(own.is_current());
        assert!(!Record { started: own.started + 1, ..own.clone() }.is_current());
        assert!(!Record { boot_id: "other".to_owned(), ..own }.is_current());
    }
}
