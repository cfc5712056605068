mod cuda;
mod launched;
mod results;

pub fn all() -> Vec<libtest_mimic::Trial> {
    [results::all, launched::all, cuda::all].into_iter().flat_map(|all| all()).collect()
}
