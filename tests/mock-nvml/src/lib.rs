//! NVML for GPUs of generation 9.0 that `MOCK_NVML` describes, such as
//! `0000:13:00.0=up,up,down 0000:14:00.0=0000:13:00.0`: each GPU's address, and what each of its
//! NVLinks leads to. `up` is a switch that a virtual machine cannot see.
//!
//! A process may come to use the first GPU, whose clocks are then held down by its power cap.

#![allow(non_snake_case, clippy::missing_safety_doc, reason = "the interface is NVIDIA's")]

use std::ffi::{c_int, c_uint};

use nvml_wrapper_sys::bindings::{nvmlPciInfo_t, nvmlProcessInfo_t};

const INVALID_ARGUMENT: c_uint = 2;
const INSUFFICIENT_SIZE: c_uint = 7;
const POWER_CAP: u64 = 4;

/// A handle is the GPU's index, plus one.
type Handle = usize;

fn gpus() -> Vec<(String, Vec<String>)> {
    let gpu = |text: &str| {
        let (bus_id, links) = text.split_once('=').unwrap_or((text, ""));
        (bus_id.to_owned(), links.split_terminator(',').map(str::to_owned).collect())
    };
    std::env::var("MOCK_NVML").unwrap_or_default().split_whitespace().map(gpu).collect()
}

fn link(gpu: Handle, number: c_uint) -> Option<String> {
    gpus()[gpu - 1].1.get(number as usize).cloned()
}

fn answer<T>(place: &mut T, value: Option<T>) -> c_uint {
    value.map(|value| *place = value).map_or(INVALID_ARGUMENT, |()| 0)
}

fn write_address(info: &mut nvmlPciInfo_t, bus_id: &str) -> c_uint {
    let spelled = format!("0000{}\0", bus_id.to_uppercase());
    info.busId.iter_mut().zip(spelled.bytes()).for_each(|(slot, byte)| *slot = byte as _);
    0
}

#[unsafe(no_mangle)]
extern "C" fn nvmlInit_v2() -> c_uint {
    0
}

#[unsafe(no_mangle)]
extern "C" fn nvmlInitWithFlags(_flags: c_uint) -> c_uint {
    0
}

#[unsafe(no_mangle)]
extern "C" fn nvmlShutdown() -> c_uint {
    0
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetCount_v2(count: &mut c_uint) -> c_uint {
    answer(count, Some(gpus().len() as c_uint))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetHandleByIndex_v2(index: c_uint, handle: &mut Handle) -> c_uint {
    answer(handle, Some(index as usize + 1).filter(|handle| *handle <= gpus().len()))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetPciInfo_v3(gpu: Handle, info: &mut nvmlPciInfo_t) -> c_uint {
    write_address(info, &gpus()[gpu - 1].0)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetCudaComputeCapability(
    _: Handle,
    major: &mut c_int,
    minor: &mut c_int,
) -> c_uint {
    (*major, *minor) = (9, 0);
    0
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetNvLinkState(
    gpu: Handle,
    number: c_uint,
    is_active: &mut c_uint,
) -> c_uint {
    answer(is_active, link(gpu, number).map(|end| (end != "down").into()))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetNvLinkRemotePciInfo_v2(
    gpu: Handle,
    number: c_uint,
    info: &mut nvmlPciInfo_t,
) -> c_uint {
    match link(gpu, number).as_deref() {
        Some("up") => write_address(info, "ffff:ff:ff.0"),
        Some("down") | None => INVALID_ARGUMENT,
        Some(peer) => write_address(info, peer),
    }
}

/// The pid in the file that `MOCK_NVML_USER` names, once there is one.
fn user(gpu: Handle) -> Option<c_uint> {
    let path = std::env::var_os("MOCK_NVML_USER").filter(|_| gpu == 1)?;
    std::fs::read_to_string(path).ok()?.trim().parse().ok()
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetClockInfo(gpu: Handle, _clock: c_uint, mhz: &mut c_uint) -> c_uint {
    answer(mhz, Some(if user(gpu).is_some() { 1200 } else { 1980 }))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMaxClockInfo(_: Handle, _clock: c_uint, mhz: &mut c_uint) -> c_uint {
    answer(mhz, Some(1980))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetCurrentClocksThrottleReasons(gpu: Handle, reasons: &mut u64) -> c_uint {
    answer(reasons, Some(if user(gpu).is_some() { POWER_CAP } else { 0 }))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetComputeRunningProcesses_v3(
    gpu: Handle,
    count: &mut c_uint,
    first: Option<&mut nvmlProcessInfo_t>,
) -> c_uint {
    let user = user(gpu);
    let room = std::mem::replace(count, user.is_some().into());
    match (user, first) {
        (None, _) => 0,
        (Some(_), Some(first)) if room > 0 => answer(&mut first.pid, user),
        (Some(_), _) => INSUFFICIENT_SIZE,
    }
}
