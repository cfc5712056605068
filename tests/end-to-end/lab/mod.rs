//! The guest proves counts, pairing and causes. It proves no timing.

mod agent;
mod attach;
mod bench;
mod bench_two_guests;
mod cluster_two_guests;
mod doctor;
mod doctor_iommu;
mod fixes;
mod kernel_events;
mod limits;
mod nccl;
mod pin;
mod placement;
mod scheduler;
mod stacks;
mod tcp;
mod topology;
mod verbs;
mod whole_job;
mod whole_job_verdicts;

pub fn all() -> Vec<libtest_mimic::Trial> {
    [
        verbs::all,
        bench::all,
        bench_two_guests::all,
        cluster_two_guests::all,
        nccl::all,
        whole_job::all,
        whole_job_verdicts::all,
        attach::all,
        agent::all,
        limits::all,
        scheduler::all,
        tcp::all,
        stacks::all,
        topology::all,
        placement::all,
        pin::all,
        fixes::all,
        kernel_events::all,
        doctor::all,
        doctor_iommu::all,
    ]
    .into_iter()
    .flat_map(|all| all())
    .collect()
}
