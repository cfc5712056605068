//! A launched job cannot tell that it is traced, and whatever is not recorded is owned up to.

mod differential;
mod losses;
mod memory;
mod roots;
mod signals;

pub fn all() -> Vec<libtest_mimic::Trial> {
    [differential::all, signals::all, roots::all, memory::all, losses::all]
        .into_iter()
        .flat_map(|all| all())
        .collect()
}
