//! Asks the kernel whom a job's queue pair is connected to, and whether it has failed.
//!
//! The query is read-only, and goes through a copy of the job's own descriptor, so it works in any
//! namespace. RDMA netlink would give the peer's number, but not its address.

#![allow(unsafe_code)]

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::time::Duration;

use commprobe_abi::queue_pair::QueuePair;
use commprobe_abi::verbs::{self, AhAttr, Context, Qp};
use commprobe_abi::{Memory, Plain};
use commprobe_host::descriptors;
use commprobe_host::reasons::OrLog;

/// From the kernel's `rdma_user_ioctl_cmds.h` and `ib_user_verbs.h`.
const RDMA_VERBS_IOCTL: libc::c_ulong = 0xc018_1b01;
const QUERY_QP: u64 = 25;
const WANTED: u32 = verbs::QP_STATE | verbs::QP_AV | verbs::QP_DEST_QPN;
const RESPONSE_BYTES: usize = 128;
/// The call must name the device's driver, which nothing public tells.
const DRIVER_IDS: std::ops::Range<u32> = 0..32;

#[repr(C)]
struct Attribute {
    id: u16,
    length: u16,
    flags: u32,
    data: u64,
}

/// Object 0, method 0: run a command of the older `write` interface.
#[repr(C)]
struct Call {
    length: u16,
    object_and_method: [u16; 2],
    attribute_count: u16,
    reserved: u64,
    driver_id: u32,
    padding: u32,
    attributes: [Attribute; 3],
}

const UNKNOWN: &str = "a queue pair's peer is unknown";

/// A copy of the job's descriptor, if that really is an RDMA device.
fn borrow_device(pid: u32, fd: i32) -> Option<File> {
    let device = descriptors::copy_from(pid, fd).or_log(pid, UNKNOWN)?;
    let number = device.metadata().ok().filter(|file| file.file_type().is_char_device())?.rdev();
    let class = fs::read_link(format!(
        "/sys/dev/char/{}:{}/subsystem",
        libc::major(number),
        libc::minor(number)
    ))
    .ok()?;
    class.ends_with("infiniband_verbs").then_some(device)
}

fn query(device: &File, handle: u32) -> Option<[u8; RESPONSE_BYTES]> {
    let mut response = [0; RESPONSE_BYTES];
    let output = response.as_mut_ptr() as u64;
    let command = [output, u64::from(WANTED) << 32 | u64::from(handle)];
    let mut driver_ids = DRIVER_IDS;
    let succeeded = driver_ids.any(|driver_id| {
        let attributes = [
            (0, size_of_val(&command), command.as_ptr() as u64),
            (1, RESPONSE_BYTES, output),
            (2, 8, QUERY_QP),
        ];
        let attributes = attributes.map(|(id, length, data)| Attribute {
            id,
            length: length as u16,
            flags: 0,
            data,
        });
        let length = size_of::<Call>() as u16;
        let mut call = Call {
            length,
            object_and_method: [0, 0],
            attribute_count: 3,
            reserved: 0,
            driver_id,
            padding: 0,
            attributes,
        };
        // SAFETY: the structs have the kernel's layouts, and all that they point to outlives the call.
        unsafe { libc::ioctl(device.as_raw_fd(), RDMA_VERBS_IOCTL, &raw mut call) == 0 }
    });
    succeeded.then_some(response)
}

fn ask(pid: u32, memory: &impl Memory, queue_pair: &QueuePair) -> Option<[u8; RESPONSE_BYTES]> {
    let qp: Qp =
        memory.read(queue_pair.address).filter(|qp: &Qp| qp.qp_num == queue_pair.number)?;
    query(&borrow_device(pid, memory.read::<Context>(qp.context)?.cmd_fd)?, qp.handle)
}

/// Whether it is in the error state, and the job has not put it there.
pub fn has_failed(pid: u32, memory: &impl Memory, queue_pair: &QueuePair) -> bool {
    const STATE_AT: usize = 108;
    const ERROR: u8 = 6;
    if ask(pid, memory, queue_pair).is_none_or(|response| response[STATE_AT] != ERROR) {
        return false;
    }
    // A job that ends a connection notes the new state just after the kernel does.
    std::thread::sleep(Duration::from_millis(10));
    memory.read(queue_pair.address).is_some_and(|qp: Qp| qp.state == verbs::QPS_RTS)
}

pub fn fill_in_peer(pid: u32, memory: &impl Memory, queue_pair: &mut QueuePair) -> Option<()> {
    let response = ask(pid, memory, queue_pair)?;
    let path = AhAttr {
        dgid: Plain::from_bytes(&response)?,
        dlid: Plain::from_bytes(&response[20..])?,
        sgid_index: response[24],
        is_global: response[30],
        port_num: response[31],
        ..Plain::zeroed()
    };
    queue_pair.set_peer(Plain::from_bytes(&response[96..])?, &path);
    Some(())
}
