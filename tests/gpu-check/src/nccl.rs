//! An ordinary NCCL job of two ranks. Each claims a host of its own, so that even on one GPU their
//! data goes through proxy threads and the network.

#![allow(unsafe_code)]

use std::io::{self, Read, Write};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use libloading::Library;

pub const COLLECTIVES: usize = 20;
const COUNT: usize = 1 << 18;
const UINT32: i32 = 3;
const SUM: i32 = 0;

#[repr(C)]
#[derive(Clone, Copy)]
struct UniqueId([u8; 128]);

macro_rules! call {
    ($library:ident.$name:ident($($argument:expr => $type:ty),*)) => {{
        // SAFETY: these are the function's arguments, and every pointer is to a live value.
        let code = unsafe {
            $library.get::<unsafe extern "C" fn($($type),*) -> i32>(stringify!($name))?($($argument),*)
        };
        ensure!(code == 0, "{} failed with {code}", stringify!($name));
    }};
}

pub fn has_driver() -> bool {
    // SAFETY: loading it is what every CUDA job does.
    unsafe { Library::new("libcuda.so.1") }.map(std::mem::forget).is_ok()
}

/// Rank 0's output carries the communicator's id to rank 1.
pub fn launch() -> Result<bool> {
    let start = |rank: u32, input: Stdio| -> Result<_> {
        let mut command = Command::new("timeout");
        command.arg("120").arg(std::env::current_exe()?).args(["nccl-rank", &rank.to_string()]);
        command.env("RANK", rank.to_string()).env("NCCL_HOSTID", format!("gpu-check-{rank}"));
        command.env("NCCL_SOCKET_IFNAME", "lo");
        Ok(command
            .env("NCCL_DEBUG_FILE", "/dev/stderr")
            .stdin(input)
            .stdout(Stdio::piped())
            .spawn()?)
    };
    let mut first = start(0, Stdio::null())?;
    let second = start(1, first.stdout.take().context("no pipe")?.into())?;
    Ok(second.wait_with_output()?.status.success() & first.wait()?.success())
}

pub fn take_part(rank: i32) -> Result<()> {
    // SAFETY: loading them is what every CUDA job does.
    let (cuda, nccl) = unsafe { (Library::new("libcuda.so.1")?, Library::new("libnccl.so.2")?) };
    let (mut gpus, mut context, mut buffer, mut communicator) = (0, 0, 0, 0);
    call!(cuda.cuInit(0 => u32));
    call!(cuda.cuDeviceGetCount(&mut gpus => &mut i32));
    call!(cuda.cuDevicePrimaryCtxRetain(&mut context => &mut u64, rank % gpus.max(1) => i32));
    call!(cuda.cuCtxSetCurrent(context => u64));
    call!(cuda.cuMemAlloc_v2(&mut buffer => &mut u64, COUNT * 4 => usize));
    let mut id = UniqueId([0; _]);
    if rank == 0 {
        call!(nccl.ncclGetUniqueId(&mut id => &mut UniqueId));
        io::stdout().write_all(&id.0).and_then(|()| io::stdout().flush())?;
    } else {
        io::stdin().read_exact(&mut id.0).context("rank 0 gave no id")?;
    }
    call!(nccl.ncclCommInitRank(&mut communicator => &mut u64, 2 => i32, id => UniqueId, rank => i32));
    for round in 1..=COLLECTIVES as u32 {
        let mut values = vec![round * (rank as u32 + 1); COUNT];
        call!(cuda.cuMemcpyHtoD_v2(buffer => u64, values.as_ptr() => *const u32, COUNT * 4 => usize));
        call!(nccl.ncclAllReduce(buffer => u64, buffer => u64, COUNT => usize, UINT32 => i32, SUM => i32, communicator => u64, 0 => u64));
        call!(cuda.cuCtxSynchronize());
        call!(cuda.cuMemcpyDtoH_v2(values.as_mut_ptr() => *mut u32, buffer => u64, COUNT * 4 => usize));
        ensure!(values.iter().all(|value| *value == 3 * round), "NCCL's result is wrong");
    }
    call!(nccl.ncclCommDestroy(communicator => u64));
    // Their threads may outlive this function.
    std::mem::forget((cuda, nccl));
    Ok(())
}
