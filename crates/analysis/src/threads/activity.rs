//! Sums the kernel's work on a job's memory: NUMA balancing, migration, registration and mapping.

use commprobe_report::{Activity, Mappings, PageMigrations, Registrations, Timed, add};
use commprobe_trace::{Event, EventKind, Summed, Timestamp, placement_source as source};

use crate::capture_state::CaptureState;

#[derive(Clone, Copy, Default)]
struct Sum {
    count: u64,
    amount: u64,
    ns: u64,
}

#[derive(Default)]
pub struct Work {
    scans: Timed,
    moves: u64,
    registrations: Registrations,
    sums: [Sum; Summed::ALL.len()],
}

fn add_interval(timed: &mut Timed, since: Timestamp, until: Timestamp) {
    let ns = until.since(since);
    timed.count += 1;
    add(&mut timed.total_ns, ns);
    timed.max_ns = timed.max_ns.max(ns);
}

impl Work {
    pub fn add(&mut self, event: &Event) {
        match event.kind {
            EventKind::NumaScan { since } => add_interval(&mut self.scans, since, event.time),
            EventKind::NumaMove { .. } => self.moves += 1,
            EventKind::Registration { since, bytes, failed } => {
                add_interval(&mut self.registrations.calls, since, event.time);
                self.registrations.failed += u64::from(failed);
                add(&mut self.registrations.bytes, if failed { 0 } else { bytes });
            }
            EventKind::Sum { kind, count, amount, ns } => {
                let sum = &mut self.sums[kind as usize];
                add(&mut sum.count, count);
                add(&mut sum.amount, amount);
                add(&mut sum.ns, ns);
            }
            _ => {}
        }
    }

    pub fn report(&self, capture: &CaptureState) -> Activity {
        let sum = |name, kind| capture.is_on(name).then_some(self.sums[kind as usize]);
        let faults = |kind: Summed| sum(source::NUMA_FAULTS, kind).map(|sum| sum.count);
        let migrations = |kind| {
            let Sum { amount: pages, ns: total_ns, .. } = sum(source::PAGE_MIGRATION, kind)?;
            Some(PageMigrations { pages, total_ns })
        };
        let mappings = |kind| {
            sum(source::IOMMU, kind).map(|sum| Mappings { count: sum.count, bytes: sum.amount })
        };
        Activity {
            numa_scans: capture.is_on(source::NUMA_SCANS).then_some(self.scans),
            local_hint_faults: faults(Summed::LocalHintFaults),
            remote_hint_faults: faults(Summed::RemoteHintFaults),
            numa_moves: capture.is_on(source::NUMA_MOVES).then_some(self.moves),
            balancing_migrations: migrations(Summed::BalancingMigrations),
            other_migrations: migrations(Summed::OtherMigrations),
            registrations: capture.is_on(source::REGISTRATION).then_some(self.registrations),
            iommu_maps: mappings(Summed::IommuMaps),
            iommu_unmaps: mappings(Summed::IommuUnmaps),
        }
    }
}
