//! Asks the kernel whom a job's queue pair is connected to, when the connecting was not seen.
//!
//! The query is read-only, and goes through a copy of the job's own descriptor, so it works in any
//! namespace. RDMA netlink would give the peer's number, but not its address.

#![allow(unsafe_code)]

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use commprobe_abi::queue_pair::QueuePair;
use commprobe_abi::verbs::{self, AhAttr, Context, Qp};
use commprobe_abi::{Memory, Plain};
use commprobe_host::reasons::OrLog;

use crate::kernel::syscall::owned;

/// From the kernel's `rdma_user_ioctl_cmds.h` and `ib_user_verbs.h`.
const RDMA_VERBS_IOCTL: libc::c_ulong = 0xc018_1b01;
const QUERY_QP: u64 = 25;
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
    // SAFETY: the call takes integers.
    let process =
        owned(unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) }).or_log(pid, UNKNOWN)?;
    // SAFETY: the call takes integers.
    let device = File::from(
        owned(unsafe { libc::syscall(libc::SYS_pidfd_getfd, process.as_raw_fd(), fd, 0) })
            .or_log(pid, UNKNOWN)?,
    );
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
    let command = [output, u64::from(verbs::QP_AV | verbs::QP_DEST_QPN) << 32 | u64::from(handle)];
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

pub fn fill_in_peer(pid: u32, memory: &impl Memory, queue_pair: &mut QueuePair) -> Option<()> {
    let qp: Qp =
        memory.read(queue_pair.address).filter(|qp: &Qp| qp.qp_num == queue_pair.number)?;
    let response =
        query(&borrow_device(pid, memory.read::<Context>(qp.context)?.cmd_fd)?, qp.handle)?;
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
