//! A small client of libibverbs, which is loaded at run time so that commprobe runs without it.

#![allow(unsafe_code)]

mod library;
mod queues;

use std::ffi::CStr;
use std::io;
use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use commprobe_abi::Plain;
use commprobe_abi::verbs::{self, Address, Context, Device, Mr, PortAttr};

pub use self::library::Library;
pub use self::queues::{Cq, Endpoint, Qp};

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

/// An open device with a protection domain. What is made from it lasts until the process ends.
#[derive(Clone)]
pub struct Nic {
    library: Arc<Library>,
    pub name: String,
    pub context: Address,
    domain: Address,
}

#[derive(Clone, Copy)]
pub struct Port {
    number: u8,
    mtu: u32,
    lid: u16,
    /// Its index and value. InfiniBand needs none.
    gid: Option<(u8, [u8; 16])>,
}

/// Memory that a NIC may read and write.
#[derive(Clone, Copy)]
pub struct Region {
    pub address: Address,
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

    /// The first of its ports that is up and has an address.
    pub fn active_port(&self) -> Option<Port> {
        (1..=4).find_map(|number| {
            let mut port = PortAttr::zeroed();
            // SAFETY: the struct is at least as long as the library's.
            let code = unsafe { (self.library.query_port)(self.context, number, &mut port) };
            if code != 0 || port.state != verbs::PORT_ACTIVE {
                return None;
            }
            let is_ethernet = u32::from(port.link_layer) == verbs::LINK_LAYER_ETHERNET;
            let gid =
                if is_ethernet { Some(self.best_gid(number, port.gid_tbl_len)?) } else { None };
            Some(Port { number, mtu: port.active_mtu, lid: port.lid, gid })
        })
    }

    /// Prefers IPv4 to a link-local address, then RoCE v2 to v1.
    fn best_gid(&self, port: u8, table_length: i32) -> Option<(u8, [u8; 16])> {
        let gids = (0..table_length.min(256)).rev().filter_map(|index| {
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

    /// Allocates and registers zeroed memory.
    pub fn region(&self, bytes: usize) -> Result<Region> {
        let memory = Box::leak(Box::new(memmap2::MmapMut::map_anon(bytes)?));
        let address = memory.as_mut_ptr() as Address;
        let access = verbs::ACCESS_LOCAL_WRITE | verbs::ACCESS_REMOTE_WRITE;
        // SAFETY: the memory is never freed.
        let mr = unsafe { (self.library.reg_mr)(self.domain, address, bytes, access) };
        let mr =
            created(mr, "register memory").context("raise the limit with `ulimit -l unlimited`")?;
        // SAFETY: the library has just made it.
        let Mr { lkey, rkey, .. } = unsafe { read(mr) };
        Ok(Region { address, lkey, rkey })
    }
}
