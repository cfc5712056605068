//! One GPU, through the CUDA driver, which is loaded at run time. Only the thread that opened a GPU
//! uses it.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use commprobe_topology::BusId;
use cudarc::driver::result::{self as cuda, DriverError};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use super::compiler;
use super::layout::{KERNELS, Kernel};
use crate::fifo::Memory;

/// Allocations that are shared or registered must be whole pages of the GPU.
const GPU_PAGE: usize = 2 << 20;
/// cudarc panics on a function that the driver lacks, and all that are called here are this old.
const OLDEST_DRIVER: i32 = 11_070;

fn called<T>(what: &str, result: Result<T, DriverError>) -> Result<T> {
    result.map_err(|error| anyhow!("CUDA cannot {what}: {:?}", error.0))
}

fn start() -> Result<()> {
    // SAFETY: it only tries to load the library.
    let is_present = unsafe { sys::is_culib_present() };
    ensure!(
        is_present,
        "--device cuda needs NVIDIA's driver, and libcuda.so.1 is not here: run on a GPU host (in \
         a container, with --gpus), or use --device cpu"
    );
    called("start (check nvidia-smi and CUDA_VISIBLE_DEVICES)", cuda::init())?;
    let mut version = 0;
    // SAFETY: it stores one integer.
    called("tell its version", unsafe { sys::cuDriverGetVersion(&mut version) }.result())?;
    ensure!(version >= OLDEST_DRIVER, "NVIDIA's driver is too old: CUDA 11.7 is needed");
    Ok(())
}

/// The address of each GPU that this process can see, in CUDA's order.
pub fn visible_gpus() -> Result<Vec<Option<BusId>>> {
    start()?;
    let bus_id = |ordinal| {
        let (device, mut text) = (cuda::device::get(ordinal).ok()?, [0u8; 32]);
        // SAFETY: the buffer is longer than stated.
        unsafe { sys::cuDeviceGetPCIBusId(text.as_mut_ptr().cast(), 31, device) }.result().ok()?;
        BusId::parse(CStr::from_bytes_until_nul(&text).ok()?.to_str().ok()?)
    };
    Ok((0..called("count the GPUs", cuda::device::get_count())?).map(bus_id).collect())
}

#[derive(Clone)]
pub struct Gpu {
    functions: [sys::CUfunction; KERNELS.len()],
    stream: sys::CUstream,
}

struct Allocation(u64, unsafe fn(u64) -> CUresult);

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: this is the function that undoes what gave the address.
        unsafe { (self.1)(self.0) };
    }
}

/// Host memory that the GPU can reach for as long as this lives.
pub struct Mapped {
    _registration: Allocation,
    pub memory: Arc<Memory>,
    pub address: u64,
}

impl Gpu {
    pub fn open(ordinal: u32) -> Result<Self> {
        start()?;
        let device = called(&format!("find GPU {ordinal}"), cuda::device::get(ordinal as i32))?;
        // SAFETY: each call gets what the last made, and the context and module are never freed.
        unsafe {
            let context = called("open the GPU", cuda::primary_ctx::retain(device))?;
            called("open the GPU", cuda::ctx::set_current(context))?;
            let ask = |what| called("describe the GPU", cuda::device::get_attribute(device, what));
            let capability = ask(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? * 10
                + ask(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
            let cubin = compiler::compile(capability as u32)?;
            let loading = "load the kernels (is libnvrtc newer than the driver?)";
            let module = called(loading, cuda::module::load_data(cubin.as_ptr().cast()))?;
            let mut functions = [ptr::null_mut(); _];
            for (function, name) in functions.iter_mut().zip(KERNELS) {
                *function = called(loading, cuda::module::get_function(module, name.to_owned()))?;
            }
            let stream = cuda::stream::create(cuda::stream::StreamKind::NonBlocking);
            Ok(Self { functions, stream: called("create a stream", stream)? })
        }
    }

    pub fn allocate(&self, bytes: usize) -> Result<Arc<Memory>> {
        let bytes = bytes.max(1).next_multiple_of(GPU_PAGE);
        // SAFETY: no host code reads the memory.
        let address = called("allocate (lower -e)", unsafe { cuda::malloc_sync(bytes) })?;
        Ok(Memory::on_gpu(address, bytes, Allocation(address, sys::cuMemFree_v2)))
    }

    pub fn upload<T: Copy>(&self, values: &[T]) -> Result<Arc<Memory>> {
        let memory = self.allocate(size_of_val(values))?;
        // SAFETY: the allocation is long enough.
        called("copy", unsafe { cuda::memcpy_htod_sync(memory.address(), values) })?;
        // From pageable memory, the copy returns before it has landed.
        called("copy", cuda::ctx::synchronize())?;
        Ok(memory)
    }

    pub fn first_word(&self, memory: &Memory) -> Result<u64> {
        let mut word = [0];
        // SAFETY: every allocation is at least a page.
        called("copy", unsafe { cuda::memcpy_dtoh_sync(&mut word, memory.address()) })?;
        Ok(word[0])
    }

    pub fn map(&self, memory: &Arc<Memory>) -> Result<Mapped> {
        let (start, mut address) = (memory.address() as *mut c_void, 0);
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the result keeps the memory until it has been unregistered.
        unsafe {
            let pinned = sys::cuMemHostRegister_v2(start, memory.bytes(), flags);
            called("pin host memory", pinned.result())?;
            let _registration = Allocation(start as u64, |at| sys::cuMemHostUnregister(at as _));
            let found = sys::cuMemHostGetDevicePointer_v2(&mut address, start, 0);
            called("map host memory", found.result())?;
            Ok(Mapped { _registration, memory: memory.clone(), address })
        }
    }

    pub fn export(&self, memory: &Memory) -> Result<Vec<u8>> {
        let mut handle = sys::CUipcMemHandle { reserved: [0; _] };
        // SAFETY: it stores one handle.
        let exported = unsafe { sys::cuIpcGetMemHandle(&mut handle, memory.address()) };
        called("share GPU memory (try --transport shm)", exported.result())?;
        Ok(handle.reserved.iter().map(|byte| byte.to_ne_bytes()[0]).collect())
    }

    pub fn import(&self, handle: &[u8], bytes: usize) -> Result<Arc<Memory>> {
        let handle = <[u8; 64]>::try_from(handle).context("the peer's GPU handle is garbled")?;
        let reserved = handle.map(|byte| std::ffi::c_char::from_ne_bytes([byte]));
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        let mut address = 0;
        // SAFETY: it stores one address, and checks the handle.
        let opened = unsafe {
            sys::cuIpcOpenMemHandle_v2(&mut address, sys::CUipcMemHandle { reserved }, flags)
        };
        called("reach the peer's GPU directly (try --transport shm)", opened.result())?;
        Ok(Memory::on_gpu(address, bytes, Allocation(address, sys::cuIpcCloseMemHandle)))
    }

    pub fn dma_buf(&self, memory: &Memory) -> Option<OwnedFd> {
        let kind = sys::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
        let mut descriptor = -1;
        // SAFETY: it stores one new descriptor, which nothing else owns.
        unsafe {
            let (place, start) = ((&raw mut descriptor).cast(), memory.address());
            sys::cuMemGetHandleForAddressRange(place, start, memory.bytes(), kind, 0)
                .result()
                .ok()?;
            Some(OwnedFd::from_raw_fd(descriptor))
        }
    }

    pub fn launch<K: Kernel>(&self, blocks: u32, threads: u32, mut argument: K) -> Result<()> {
        let (function, arguments) = (self.functions[K::INDEX], &mut [(&raw mut argument).cast()]);
        // SAFETY: the argument is the kernel's own struct, and a wrong address in it faults the GPU.
        let launched = unsafe {
            cuda::launch_kernel(
                function,
                (blocks, 1, 1),
                (threads, 1, 1),
                0,
                self.stream,
                arguments,
            )
        };
        called("launch a kernel", launched)
    }

    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream is never destroyed.
        match unsafe { sys::cuStreamQuery(self.stream) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            other => called("run a kernel", other.result()).map(|()| true),
        }
    }

    pub fn finish(&self) -> Result<()> {
        // SAFETY: the stream is never destroyed.
        called("run a kernel", unsafe { cuda::stream::synchronize(self.stream) })
    }
}
