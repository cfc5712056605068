//! The job's side of the socket through which a launched process hands in its rings.

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;

use commprobe_abi::segment::Invitation;

use crate::sys;

/// Fails once the recording has ended.
pub fn reach(Invitation { socket, folder, .. }: &Invitation) -> Option<OwnedFd> {
    sys::connect(&SocketAddr::from_abstract_name(socket).ok()?).or_else(|| {
        let direct = SocketAddr::from_pathname(format!("{folder}/{socket}"));
        direct.map_or_else(|_| through_descriptor(folder, socket), |it| sys::connect(&it))
    })
}

/// A socket's address holds only 107 bytes.
fn through_descriptor(folder: &str, socket: &str) -> Option<OwnedFd> {
    let folder = File::open(folder).ok()?;
    let path = format!("/proc/self/fd/{}/{socket}", folder.as_raw_fd());
    sys::connect(&SocketAddr::from_pathname(path).ok()?)
}

/// If there are no rings, or they cannot be sent, the token alone tells that calls will be missing.
pub fn offer(socket: &OwnedFd, invitation: &Invitation, rings: Option<RawFd>) -> bool {
    let token = invitation.token.as_bytes();
    let is_sent = rings.is_some() && sys::send(socket, token, rings);
    if !is_sent {
        sys::send(socket, token, None);
    }
    is_sent
}
