mod command_line;
mod files;
mod ring;
mod scheduler;

pub fn all() -> Vec<libtest_mimic::Trial> {
    [command_line::all, files::all, ring::all, scheduler::all]
        .into_iter()
        .flat_map(|all| all())
        .collect()
}
