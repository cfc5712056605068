//! The guest proves counts, pairing and causes. It proves no timing.

mod attach;
mod nccl;
mod scheduler;
mod topology;
mod verbs;

pub fn all() -> Vec<libtest_mimic::Trial> {
    [verbs::all, nccl::all, attach::all, scheduler::all, topology::all]
        .into_iter()
        .flat_map(|all| all())
        .collect()
}
