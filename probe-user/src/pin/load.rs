//! Watches for a moment how busy each CPU is, and how much of that is each of the job's threads.

use std::collections::BTreeMap;
use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use commprobe_host::affinity;

use super::plan::{CpuLoad, Thread};
use super::task::{Task, ticks_to_ns};

const LOOKS: u32 = 10;

pub struct Load {
    pub cpus: BTreeMap<u16, CpuLoad>,
    pub threads: Vec<Thread>,
}

/// Each CPU's ticks in tasks and in interrupts.
fn ticks(stat: &str) -> BTreeMap<u16, [u64; 2]> {
    let cpu = |line: &str| {
        let mut words = line.split_whitespace();
        let cpu = words.next()?.strip_prefix("cpu")?.parse().ok()?;
        let numbers: Vec<u64> = words.map_while(|word| word.parse().ok()).collect();
        let [user, nice, system, _, _, hard, soft, ..] = numbers[..] else { return None };
        Some((cpu, [user + nice + system, hard + soft]))
    };
    stat.lines().filter_map(cpu).collect()
}

/// Only devices' interrupts have numbers. The timer's reach every busy CPU.
fn device_interrupts(table: &str) -> BTreeMap<u16, u64> {
    let mut lines = table.lines().map(str::split_whitespace);
    let headings = lines.next().into_iter().flatten();
    let cpus: Vec<u16> = headings.filter_map(|it| it.strip_prefix("CPU")?.parse().ok()).collect();
    let mut counts = BTreeMap::new();
    for mut words in lines {
        if words.next().is_some_and(|name| name.starts_with(|c: char| c.is_ascii_digit())) {
            for (cpu, count) in cpus.iter().zip(words) {
                *counts.entry(*cpu).or_default() += count.parse().unwrap_or(0);
            }
        }
    }
    counts
}

fn counters() -> (BTreeMap<u16, [u64; 2]>, BTreeMap<u16, u64>) {
    let read = |path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
    (ticks(&read("/proc/stat")), device_interrupts(&read("/proc/interrupts")))
}

struct Watched {
    first: Task,
    last: Task,
    run_ns_by_cpu: BTreeMap<u16, u64>,
}

impl Watched {
    fn look(&mut self) {
        let Some(now) = Task::read(self.first.pid, self.first.tid) else { return };
        *self.run_ns_by_cpu.entry(now.cpu).or_default() +=
            now.run_ns.saturating_sub(self.last.run_ns);
        self.last = now;
    }

    fn summary(self, share: impl Fn(u64) -> f64) -> Option<Thread> {
        let Self { first, last, run_ns_by_cpu } = self;
        Some(Thread {
            pid: last.pid,
            tid: last.tid,
            started: first.started,
            mask: affinity::mask(last.tid)?,
            cpu: last.cpu,
            running: run_ns_by_cpu.into_iter().map(|(cpu, ns)| (cpu, share(ns))).collect(),
            waiting: share(last.wait_ns.saturating_sub(first.wait_ns)),
            in_kernel: share(last.kernel_ns.saturating_sub(first.kernel_ns)),
            name: last.name,
        })
    }
}

pub fn watch(pids: &[u32], length: Duration) -> Load {
    let watched =
        |task: Task| Watched { first: task.clone(), last: task, run_ns_by_cpu: [].into() };
    let own_pid = std::process::id();
    let pids = pids.iter().filter(|pid| **pid != own_pid).chain([&own_pid]);
    let mut threads: Vec<_> = pids.flat_map(|pid| Task::all_of(*pid)).map(watched).collect();
    let (start, (ticks_before, interrupts_before)) = (Instant::now(), counters());
    for look in 1..=LOOKS {
        sleep(length / LOOKS);
        // A job has thousands of idle threads, and reading them all would itself keep a CPU busy.
        let is_due =
            |it: &&mut Watched| [1, LOOKS].contains(&look) || it.last.run_ns > it.first.run_ns;
        threads.iter_mut().filter(is_due).for_each(Watched::look);
    }
    let (elapsed, (ticks, interrupts)) = (start.elapsed().as_secs_f64(), counters());
    let share = |ns: u64| ns as f64 / 1e9 / elapsed;
    let (own, threads): (Vec<_>, _) = threads
        .into_iter()
        .filter_map(|thread| thread.summary(share))
        .partition(|it| it.pid == own_pid);
    let cpus = ticks.into_iter().filter_map(|(cpu, now)| {
        let before = ticks_before.get(&cpu)?;
        let [tasks, in_interrupts] =
            [0, 1].map(|kind| share(ticks_to_ns(now[kind].saturating_sub(before[kind]))));
        let tasks = tasks - own.iter().map(|thread| thread.share_of(cpu)).sum::<f64>();
        let count = |counts: &BTreeMap<u16, u64>| counts.get(&cpu).copied().unwrap_or(0);
        let interrupts_per_second =
            count(&interrupts).saturating_sub(count(&interrupts_before)) as f64 / elapsed;
        Some((cpu, CpuLoad { tasks, in_interrupts, interrupts_per_second }))
    });
    Load { cpus: cpus.collect(), threads }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counters_follow_cpu_numbers_past_an_offline_one() {
        let stat = "cpu  9 9 9 9 9 9 9\ncpu0 1 2 3 40 50 6 7 80\ncpu2 1 0 0 0 0 0 0 0\nintr 5";
        assert_eq!(ticks(stat), [(0, [6, 13]), (2, [1, 0])].into());
        let table =
            "  CPU0 CPU2\n 24: 5 7 PCI-MSI mlx5_comp0\n 25: 1 0 x\nLOC: 90 90 timer\nERR: 0";
        assert_eq!(device_interrupts(table), [(0, 6), (2, 7)].into());
    }
}
