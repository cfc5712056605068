//! The guest proves counts, pairing and causes. It proves no timing.

mod scheduler;
mod verbs;

pub fn all() -> Vec<libtest_mimic::Trial> {
    [verbs::all, scheduler::all].into_iter().flat_map(|all| all()).collect()
}
