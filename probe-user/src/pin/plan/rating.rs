//! How good one CPU is for one proxy.

use commprobe_topology::cpu_list::CpuSet;

use super::{Proxy, Situation, Thread};

const CONTENDED: f64 = 0.3;
/// The kernel counts a CPU's time in ticks, so less than this is noise.
const IN_USE: f64 = 0.1;
/// A thread's own times are exact, so a smaller share counts.
pub const NOTICEABLE: f64 = 0.03;
const MANY_INTERRUPTS_PER_SECOND: f64 = 1000.0;

/// The gravest first, so that the least is the best. Losing the CPU costs milliseconds, and
/// distance costs a microsecond.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Flaws {
    pub contended: bool,
    pub far_from_home: bool,
    pub far_from_memory: bool,
    pub shared_core: bool,
    pub interrupted: bool,
}

pub struct Rater<'a> {
    pub situation: &'a Situation,
    /// The CPUs that proxies have been given.
    pub taken: Vec<u16>,
}

impl Rater<'_> {
    pub fn core(&self, cpu: u16) -> CpuSet {
        let core = self.situation.topology.cores.iter().find(|core| core.contains(cpu));
        core.cloned().unwrap_or_else(|| CpuSet::from_iter([cpu]))
    }

    /// What is left of a thread's mask without these cores and those of the proxies.
    pub fn elsewhere(&self, thread: &Thread, cpus: &[u16]) -> CpuSet {
        let cores: CpuSet = self
            .taken
            .iter()
            .chain(cpus)
            .flat_map(|cpu| Vec::from_iter(self.core(*cpu).iter()))
            .collect();
        thread.mask.iter().filter(|cpu| !cores.contains(*cpu)).collect()
    }

    /// The job's busy threads that ran on `cpu`, and could run on another core.
    fn movable_load(&self, cpu: u16) -> f64 {
        let others = self.situation.others.iter();
        let here = others.filter(|it| it.demand() >= NOTICEABLE && it.share_of(cpu) > 0.0);
        here.filter(|it| !self.elsewhere(it, &[cpu]).is_empty()).map(|it| it.share_of(cpu)).sum()
    }

    fn proxies_load(&self, cpu: u16) -> f64 {
        self.situation.proxies.iter().map(|proxy| proxy.thread.share_of(cpu)).sum()
    }

    /// What would remain there once the plan has been applied, but for proxies.
    pub fn lasting_load(&self, cpu: u16) -> f64 {
        let all = self.situation.cpus.get(&cpu).map_or(0.0, |load| load.tasks);
        (all - self.proxies_load(cpu) - self.movable_load(cpu)).max(0.0)
    }

    pub fn flaws(&self, proxy: &Proxy, cpu: u16) -> Flaws {
        let node = self.situation.topology.node_of_cpu(cpu);
        let is_far = |wanted: Option<u32>| node.zip(wanted).is_some_and(|(node, it)| node != it);
        let is_used = |cpu| self.taken.contains(&cpu) || self.lasting_load(cpu) > IN_USE;
        // Short bursts escape the ticks, and still show in the proxy's own waiting.
        let explained =
            self.movable_load(cpu) + self.proxies_load(cpu) - proxy.thread.share_of(cpu);
        let waited = if cpu == proxy.thread.cpu { proxy.thread.waiting - explained } else { 0.0 };
        let load = self.situation.cpus.get(&cpu).copied().unwrap_or_default();
        Flaws {
            contended: self.taken.contains(&cpu)
                || self.lasting_load(cpu) > CONTENDED
                || waited.max(load.in_interrupts) > IN_USE,
            far_from_home: is_far(proxy.home.as_ref().map(|home| home.node)),
            far_from_memory: is_far(proxy.memory_node),
            shared_core: waited > NOTICEABLE || self.core(cpu).iter().any(is_used),
            interrupted: load.in_interrupts > NOTICEABLE
                || load.interrupts_per_second > MANY_INTERRUPTS_PER_SECOND,
        }
    }

    /// Among equals: inside its mask, where it is, the idlest, and not CPU 0, which has the kernel's chores.
    pub fn best(&self, proxy: &Proxy) -> Option<(u16, Flaws)> {
        let thread = &proxy.thread;
        let rated = proxy
            .cpuset
            .as_ref()
            .unwrap_or(&thread.mask)
            .iter()
            .map(|cpu| (cpu, self.flaws(proxy, cpu)));
        // A move that trades one fault for another is no fix, and a pin outlasts a near CPU's load.
        let is_near_now = !self.flaws(proxy, thread.cpu).far_from_home;
        let rated = rated.filter(|(_, flaws)| !(is_near_now && flaws.far_from_home));
        rated.min_by_key(|(cpu, flaws)| {
            let tenths = ((self.lasting_load(*cpu) + self.movable_load(*cpu)) * 10.0) as u32;
            (*flaws, !thread.mask.contains(*cpu), *cpu != thread.cpu, tenths, *cpu == 0)
        })
    }
}

impl Flaws {
    pub fn words(self) -> Vec<&'static str> {
        let all = [
            (self.contended, "is busy with other work"),
            (self.far_from_home, "is on another node than its NIC or GPU"),
            (self.far_from_memory, "is on another node than its memory"),
            (self.shared_core && !self.contended, "shares its core with other tasks"),
            (self.interrupted, "takes many interrupts"),
        ];
        all.into_iter().filter_map(|(holds, words)| holds.then_some(words)).collect()
    }
}
