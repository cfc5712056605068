//! A network interface's statistics, as `ethtool -S` shows them. Reading them needs no privileges.

#![allow(unsafe_code)]

use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;

use commprobe_abi::Plain;
use memmap2::MmapMut;

use crate::catalogue::text;

/// From the kernel's `ethtool.h`.
const GET_STRINGS: u32 = 0x1b;
const GET_STATISTICS: u32 = 0x1d;
const STATISTICS_SET: u32 = 1;
const NAME_BYTES: usize = 32;
/// The kernel writes as many entries as the driver has at that moment, whatever room it is told of.
/// This is far more than any driver has, and only the pages that it writes take memory.
const ROOM_BYTES: usize = 64 << 20;

#[repr(C)]
struct Request {
    interface: [u8; libc::IFNAMSIZ],
    data: *mut u8,
    _rest: [u64; 2],
}

fn ask(socket: &UnixDatagram, interface: &str, command: [u32; 2]) -> Option<MmapMut> {
    let mut answer = MmapMut::map_anon(ROOM_BYTES).ok()?;
    answer[..8].copy_from_slice(command.map(u32::to_ne_bytes).as_flattened());
    let mut request = Request { interface: [0; _], data: answer.as_mut_ptr(), _rest: [0; 2] };
    let name = request.interface[..libc::IFNAMSIZ - 1].get_mut(..interface.len())?;
    name.copy_from_slice(interface.as_bytes());
    // SAFETY: the request is an `ifreq`, and its buffer has room for any answer.
    let result =
        unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) };
    if result != 0 {
        log::info!("{interface:?} gives no statistics: {}", std::io::Error::last_os_error());
    }
    (result == 0).then_some(answer)
}

pub fn statistics(interface: &str) -> Option<Vec<(String, u64)>> {
    let socket = UnixDatagram::unbound().ok()?;
    let names = ask(&socket, interface, [GET_STRINGS, STATISTICS_SET])?;
    let values = ask(&socket, interface, [GET_STATISTICS, 0])?;
    let ([.., name_count], [_, count]) =
        (<[u32; 3]>::from_bytes(&names)?, <[u32; 2]>::from_bytes(&values)?);
    let names = names[12..].chunks(NAME_BYTES).map(text);
    let values = values[8..].chunks(8).filter_map(u64::from_bytes);
    // If the queues were changed between the two calls, the names no longer fit.
    (name_count == count).then(|| names.zip(values).take(count as usize).collect())
}
