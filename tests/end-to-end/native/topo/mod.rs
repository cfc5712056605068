//! `commprobe topo`.

mod channels;
mod diff;
mod hosts;
mod nccl_code;
mod nccl_search;
mod pasted;
mod samples;

pub fn all() -> Vec<libtest_mimic::Trial> {
    [
        hosts::all,
        samples::all,
        nccl_code::all,
        nccl_search::all,
        channels::all,
        pasted::all,
        diff::all,
    ]
    .into_iter()
    .flat_map(|all| all())
    .collect()
}
