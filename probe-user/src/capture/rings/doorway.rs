//! The socket through which a launched process hands in its rings, however short its life.

use std::fs::File;
use std::io::{IoSliceMut, Read};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::Path;

use anyhow::Result;
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg, setsockopt, sockopt};

/// The kernel's `SCM_MAX_FD`. With less room, descriptors could arrive unseen and stay open.
const MAX_DESCRIPTORS: usize = 253;
const MESSAGES_AT_ONCE: usize = 64;

pub struct Doorway {
    socket: UnixDatagram,
    name: String,
    /// Anyone can see an abstract socket's name, but only the job has this.
    token: String,
}

fn random_word() -> Result<String> {
    let mut bytes = [0; 16];
    File::open("/dev/urandom")?.read_exact(&mut bytes)?;
    Ok(format!("{:032x}", u128::from_ne_bytes(bytes)))
}

impl Doorway {
    pub fn open() -> Result<Self> {
        let name = format!("commprobe-{}", random_word()?);
        let socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
        setsockopt(&socket, sockopt::PassCred, &true)?;
        Ok(Self { socket, name, token: random_word()? })
    }

    pub fn setting(&self) -> String {
        format!("{}:{}", self.name, self.token)
    }

    /// The next sender's pid, as the kernel vouches for it, and its rings.
    #[allow(unsafe_code)]
    pub fn receive(&self) -> Option<(u32, File)> {
        for _ in 0..MESSAGES_AT_ONCE {
            let mut text = [0; 64];
            let mut parts = [IoSliceMut::new(&mut text)];
            let mut control = nix::cmsg_space!([RawFd; MAX_DESCRIPTORS], libc::ucred);
            let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_CMSG_CLOEXEC;
            let message =
                recvmsg::<()>(self.socket.as_raw_fd(), &mut parts, Some(&mut control), flags)
                    .ok()?;
            let (mut pid, mut descriptors) = (None, Vec::new());
            for part in message.cmsgs().into_iter().flatten() {
                match part {
                    ControlMessageOwned::ScmCredentials(sender) => pid = Some(sender.pid() as u32),
                    ControlMessageOwned::ScmRights(new) => {
                        // SAFETY: the kernel has just made these descriptors for this process.
                        descriptors
                            .extend(new.into_iter().map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }));
                    }
                    _ => {}
                }
            }
            let length = message.bytes;
            if let (Some(pid), [descriptor]) = (pid, descriptors.as_slice())
                && text.get(..length) == Some(self.token.as_bytes())
                && let Ok(file) = super::segment::reopen(Path::new(&format!(
                    "/proc/self/fd/{}",
                    descriptor.as_raw_fd()
                )))
            {
                return Some((pid, file));
            }
        }
        None
    }
}
