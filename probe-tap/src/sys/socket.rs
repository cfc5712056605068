//! Reaching a recorder's socket, without ever blocking.

use std::ffi::{c_int, c_uint, c_void};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::ptr;

#[repr(C)]
struct MessageHeader {
    name: *const c_void,
    name_length: c_uint,
    parts: *const [usize; 2],
    part_count: usize,
    control: *const Rights,
    control_length: usize,
    flags: c_int,
}

#[repr(C)]
struct Rights {
    length: usize,
    level: c_int,
    kind: c_int,
    descriptor: [c_int; 2],
}

unsafe extern "C" {
    fn sendmsg(socket: c_int, message: &MessageHeader, flags: c_int) -> isize;
    safe fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int;
}

pub fn connect(address: &SocketAddr) -> Option<OwnedFd> {
    const AF_UNIX: c_int = 1;
    const STREAM_NONBLOCK_AND_CLOEXEC: c_int = 0x8_0801;
    let fd = socket(AF_UNIX, STREAM_NONBLOCK_AND_CLOEXEC, 0);
    // Only this type of `std` can connect a socket that already exists.
    // SAFETY: the descriptor is new, and nothing else owns it.
    let socket = (fd >= 0).then(|| unsafe { UnixDatagram::from_raw_fd(fd) })?;
    socket.connect_addr(address).ok()?;
    Some(socket.into())
}

pub fn send(socket: &OwnedFd, text: &[u8], fd: Option<RawFd>) -> bool {
    const DONTWAIT_AND_NOSIGNAL: c_int = 0x4040;
    let rights = Rights { length: 20, level: 1, kind: 1, descriptor: [fd.unwrap_or(-1), 0] };
    let message = MessageHeader {
        name: ptr::null(),
        name_length: 0,
        parts: &[text.as_ptr() as usize, text.len()],
        part_count: 1,
        control: &rights,
        control_length: fd.map_or(0, |_| size_of::<Rights>()),
        flags: 0,
    };
    // SAFETY: the structs have the kernel's layouts, and all that they point to outlives the call.
    unsafe { sendmsg(socket.as_raw_fd(), &message, DONTWAIT_AND_NOSIGNAL) >= 0 }
}
