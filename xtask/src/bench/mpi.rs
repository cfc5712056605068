//! One rank of an Open MPI all-reduce, timed as `commprobe bench` times its own: with new data
//! before each call and a check after it, both off the clock.

#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

type Handle = *const u8;
type AllReduce = unsafe extern "C" fn(*const u32, *mut u32, i32, Handle, Handle, Handle) -> i32;

/// Prints the mean time in µs.
pub fn take_part(bytes: usize, iterations: u32) -> Result<()> {
    let (mut input, mut output) = (vec![0u32; bytes / 4], vec![0u32; bytes / 4]);
    let (mut total, mut overhead) = (Duration::ZERO, Duration::ZERO);
    // SAFETY: these are MPI's functions with their arguments. Open MPI's handles are its symbols.
    unsafe {
        let mpi = Library::open(Some("libmpi.so.40"), RTLD_NOW | RTLD_GLOBAL)?;
        let handle = |name: &str| mpi.get::<Handle>(name).map(|symbol| *symbol);
        let (kind, sum) = (handle("ompi_mpi_uint32_t")?, handle("ompi_mpi_op_sum")?);
        let (world, all_reduce) =
            (handle("ompi_mpi_comm_world")?, mpi.get::<AllReduce>("MPI_Allreduce")?);
        ensure!(mpi.get::<unsafe extern "C" fn(usize, usize) -> i32>("MPI_Init")?(0, 0) == 0);
        for iteration in 0..iterations + iterations / 10 {
            input.iter_mut().zip(iteration..).for_each(|(value, next)| *value = next);
            let (before, began) = (Instant::now(), Instant::now());
            all_reduce(input.as_ptr(), output.as_mut_ptr(), input.len() as i32, kind, sum, world);
            if iteration >= iterations / 10 {
                total += began.elapsed();
                overhead += began - before;
            }
            let is_wrong = |(value, own): (&u32, u32)| u32::from(*value != own.wrapping_mul(2));
            ensure!(output.iter().zip(iteration..).map(is_wrong).sum::<u32>() == 0);
        }
        mpi.get::<unsafe extern "C" fn() -> i32>("MPI_Finalize")?();
        std::mem::forget(mpi);
    }
    // This clock is slower to read than commprobe's, which must not count against Open MPI.
    println!("{}", total.saturating_sub(overhead).as_secs_f64() * 1e6 / f64::from(iterations));
    Ok(())
}
