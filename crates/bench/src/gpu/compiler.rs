//! Compiles the kernels with NVRTC, which is loaded at run time.

#![allow(unsafe_code)]

use std::ffi::CString;

use anyhow::{Result, bail, ensure};
use cudarc::nvrtc::{result as nvrtc, sys};

const KERNELS: &str = include_str!("kernels.cu");

/// The machine code for a compute capability such as 90.
pub fn compile(capability: u32) -> Result<Vec<u8>> {
    // SAFETY: it only tries to load the library.
    let is_present = unsafe { sys::is_culib_present() };
    ensure!(
        is_present,
        "cannot load libnvrtc, which compiles the kernels: add CUDA's lib64 to LD_LIBRARY_PATH, \
         or the lib folder of `pip install nvidia-cuda-nvrtc-cu12`"
    );
    let source = CString::new(format!("{KERNELS}{}", super::layout::assertions()))?;
    let program = nvrtc::create_program(&source, Some(c"kernels.cu"))?;
    let options = [&format!("--gpu-architecture=sm_{capability}"), "--std=c++17"];
    // SAFETY: the program lives until it is destroyed here, and the buffer has the size asked for.
    unsafe {
        let cubin = nvrtc::compile_program(program, &options).and_then(|()| {
            let mut size = 0;
            sys::nvrtcGetCUBINSize(program, &mut size).result()?;
            let mut cubin = vec![0u8; size];
            sys::nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast()).result().map(|()| cubin)
        });
        let log = nvrtc::get_program_log(program).unwrap_or_default();
        nvrtc::destroy_program(program)?;
        let log: Vec<u8> = log.iter().map(|byte| byte.to_ne_bytes()[0]).collect();
        let log = String::from_utf8_lossy(&log);
        match (cubin, log.trim_matches(['\0', '\n'])) {
            (Ok(cubin), "") => Ok(cubin),
            (Ok(cubin), warnings) => {
                log::warn!("NVRTC: {warnings}");
                Ok(cubin)
            }
            (Err(_), log) => {
                bail!("NVRTC cannot compile for sm_{capability}; a newer CUDA may: {log}")
            }
        }
    }
}
