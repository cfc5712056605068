//! A small client of libibverbs, which is loaded at run time so that commprobe runs without it.

#![allow(unsafe_code)]

mod library;
mod queues;

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use commprobe_abi::Plain;
use commprobe_abi::verbs::{self, Address, Context, Device, Mr, PortAttr};

pub use self::library::Library;
pub use self::queues::{Cq, Endpoint, Qp};

pub const WC_RDMA_READ: u32 = 2;
const ACCESS_REMOTE_READ: u32 = 4;
const REMOTE_ACCESS: u32 = verbs::ACCESS_REMOTE_WRITE | ACCESS_REMOTE_READ;

/// Copies a struct that libibverbs owns.
///
/// # Safety
/// `address` must point at a live `T`.
unsafe fn read<T: Plain>(address: Address) -> T {
    // SAFETY: the caller vouches for the address.
    unsafe { (address as *const T).read() }
}

fn created(address: Address, what: &str) -> Result<Address> {
    let error = io::Error::last_os_error();
    ensure!(address != 0, "cannot {what}: {error}");
    Ok(address)
}

fn succeeded(code: i32, what: &str) -> Result<()> {
    ensure!(code == 0, "cannot {what}: {}", io::Error::from_raw_os_error(code.abs()));
    Ok(())
}

/// An open device with a protection domain. It stays open until the process ends.
#[derive(Clone)]
pub struct Nic {
    library: Arc<Library>,
    pub name: String,
    pub context: Address,
    domain: Address,
}

#[derive(Clone, Copy)]
pub struct Port {
    pub number: u8,
    mtu: u32,
    lid: u16,
    /// Its index and value. InfiniBand needs none.
    gid: Option<(u8, [u8; 16])>,
}

impl Port {
    pub fn gid_index(&self) -> Option<u8> {
        self.gid.map(|(index, _)| index)
    }
}

/// Memory that a NIC may read and write.
pub struct Region {
    library: Arc<Library>,
    handle: Address,
    pub lkey: u32,
    pub rkey: u32,
}

impl Nic {
    /// Opens each device in turn, as it is asked for, and passes over those that do not open.
    pub fn each(library: Arc<Library>) -> impl Iterator<Item = Self> {
        let mut count = 0;
        // SAFETY: the call stores the list's length. The list is never freed.
        let list = unsafe { (library.get_device_list)(&mut count) };
        (0..if list == 0 { 0 } else { count as u64 }).filter_map(move |index| {
            // SAFETY: the list holds `count` live devices, and each call gets what the last made.
            let (device, context, domain) = unsafe {
                let device: Address = read(list + index * 8);
                let context = created((library.open_device)(device), "open the device").ok()?;
                (read::<Device>(device), context, (library.alloc_pd)(context))
            };
            let name =
                CStr::from_bytes_until_nul(&device.name).ok()?.to_string_lossy().into_owned();
            (domain != 0).then(|| Self { library: library.clone(), name, context, domain })
        })
    }

    fn operations(&self) -> Context {
        // SAFETY: the context is never closed.
        unsafe { read(self.context) }
    }

    /// The first of its ports that is up and has an address, at `gid_index` if that is given.
    pub fn active_port(&self, gid_index: Option<u8>) -> Option<Port> {
        (1..=4).find_map(|number| {
            let mut port = PortAttr::zeroed();
            // SAFETY: the struct is at least as long as the library's.
            let code = unsafe { (self.library.query_port)(self.context, number, &mut port) };
            if code != 0 || port.state != verbs::PORT_ACTIVE {
                return None;
            }
            let is_ethernet = u32::from(port.link_layer) == verbs::LINK_LAYER_ETHERNET;
            let indices = gid_index
                .map_or(0..port.gid_tbl_len.min(256), |only| only.into()..i32::from(only) + 1);
            let needs_gid = is_ethernet || gid_index.is_some();
            let gid = if needs_gid { Some(self.best_gid(number, indices)?) } else { None };
            Some(Port { number, mtu: port.active_mtu, lid: port.lid, gid })
        })
    }

    /// Prefers IPv4 to a link-local address, then RoCE v2 to v1.
    fn best_gid(&self, port: u8, indices: std::ops::Range<i32>) -> Option<(u8, [u8; 16])> {
        let gids = indices.rev().filter_map(|index| {
            let mut gid = [0; 16];
            // SAFETY: the array is a GID's size.
            let code = unsafe { (self.library.query_gid)(self.context, port, index, &mut gid) };
            (code == 0 && gid[8..] != [0; 8]).then_some((index as u8, gid))
        });
        gids.max_by_key(|(index, gid)| {
            let kind =
                format!("/sys/class/infiniband/{}/ports/{port}/gid_attrs/types/{index}", self.name);
            let is_v2 = std::fs::read_to_string(kind).is_ok_and(|kind| kind.contains("v2"));
            (std::net::Ipv6Addr::from(*gid).to_ipv4_mapped().is_some(), is_v2)
        })
    }

    /// Registers host or GPU memory, which must outlive the result.
    pub fn register(
        &self,
        address: Address,
        bytes: usize,
        dma_buf: Option<BorrowedFd>,
    ) -> Result<Region> {
        let access = verbs::ACCESS_LOCAL_WRITE | REMOTE_ACCESS;
        // SAFETY: the kernel checks the range, and pins it.
        let handle = unsafe {
            match dma_buf {
                Some(file) => {
                    let register =
                        self.library.reg_dmabuf_mr.context("libibverbs lacks dma-buf")?;
                    register(self.domain, 0, bytes, address, file.as_raw_fd(), access)
                }
                None => (self.library.reg_mr)(self.domain, address, bytes, access),
            }
        };
        // SAFETY: the library has just made it.
        let Mr { lkey, rkey, .. } = unsafe { read(created(handle, "register memory")?) };
        Ok(Region { library: self.library.clone(), handle, lkey, rkey })
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and never used again.
        unsafe { (self.library.dereg_mr)(self.handle) };
    }
}
