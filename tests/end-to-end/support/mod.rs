//! What the tests share.

pub mod bench;
pub mod cluster;
pub mod doctor;
pub mod driver;
pub mod fixes;
pub mod injection;
pub mod late_job;
pub mod nccl_search;
pub mod needs;
mod process;
mod report;
pub mod slurm;
pub mod topo;
pub mod whole_job;

pub use commprobe_testing::sysroot;
pub use needs::sample;
pub use process::{Background, NOBODY, Scratch, commprobe, pin, succeeded, wait_for};
pub use report::{Report, median};

/// Makes a trial of each function, with what it needs.
macro_rules! trials {
    ($($test:ident $([$($need:ident),*])?),* $(,)?) => {
        pub fn all() -> Vec<libtest_mimic::Trial> {
            vec![$({
                let module = module_path!().split_once("::").unwrap().1;
                let needs: Vec<$crate::support::needs::Need> = vec![$($($crate::support::needs::$need),*)?];
                $crate::support::needs::trial(format!("{module}::{}", stringify!($test)), needs, $test)
            }),*]
        }
    };
}
