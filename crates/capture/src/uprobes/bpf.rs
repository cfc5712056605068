//! Loads and attaches uprobe programs by system call. aya 0.14 cannot make a `uprobe_multi` link,
//! and only that kind detaches fast enough for windows of a few milliseconds.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString};
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::{fs, io};

use anyhow::{Context, Result};
use aya::maps::MapData;
use aya_obj::Object;
use aya_obj::generated::{
    BPF_F_SLEEPABLE, bpf_attach_type, bpf_cmd, bpf_prog_type, perf_event_attr,
};
use commprobe_host::untrusted;
use nix::errno::Errno;

use super::sites::Site;
use crate::kernel::syscall::{bpf, owned};
use crate::kernel::{OBJECT, Shared};

const MULTI: u32 = bpf_attach_type::BPF_TRACE_UPROBE_MULTI as u32;
/// An instruction that calls a helper, and two helpers that take the same arguments.
const CALL: u8 = 0x85;
const PROBE_READ_USER: i32 = 112;
const COPY_FROM_USER: i32 = 148;
const GET_ATTACH_COOKIE: i32 = 174;
/// Puts a number of 32 bits in the register of a helper's result.
const SET_RESULT: u8 = 0xb4;

/// How this kernel can attach a program to a uprobe.
#[derive(Clone, Copy, PartialEq)]
pub enum Linkage {
    /// One link takes several sites.
    Multi,
    /// A link for each site, from Linux 5.15 on.
    Single,
    /// Neither links nor cookies, so each cookie has a copy of its program.
    EventOnly,
}

/// In a collective library a return probe comes first, so that no call is entered without it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Edge {
    Return,
    Entry,
}

/// The embedded object, bound to the maps that the recorder has made for it.
pub struct Loader {
    object: Object,
    btf: OwnedFd,
    _maps: Vec<(String, MapData)>,
}

impl Loader {
    pub fn new(shared: &Shared) -> Result<Self> {
        let mut object = Object::parse(OBJECT)?;
        let maps = shared.maps.iter().map(|(name, id)| Ok((name.clone(), MapData::from_id(*id)?)));
        let maps = maps.collect::<Result<Vec<_>>>()?;
        let definitions = std::mem::take(&mut object.maps);
        let bound = maps.iter().filter_map(|(name, map)| {
            Some((name.as_str(), map.fd().as_fd().as_raw_fd(), definitions.get(name)?))
        });
        let text_sections = object.functions.keys().map(|(section, _)| *section).collect();
        object.relocate_maps(bound, &text_sections)?;
        object.relocate_calls(&text_sections)?;
        let btf = bpf(bpf_cmd::BPF_BTF_GET_FD_BY_ID, |attributes| {
            attributes.__bindgen_anon_6.__bindgen_anon_1.btf_id = shared.btf;
        })?;
        Ok(Self { object, btf, _maps: maps })
    }

    /// From Linux 6.0 a uprobe may sleep, and so read a page that NUMA balancing has just unmapped.
    pub fn load(&self, name: &str, linkage: Linkage, cookie: u64) -> Result<OwnedFd> {
        self.load_as(name, linkage, cookie, true).or_else(|error| {
            log::debug!("{name} may not sleep: {error:#}");
            self.load_as(name, linkage, cookie, false)
        })
    }

    pub fn best_linkage(&self) -> Linkage {
        let multi = self.load("get_device_list", Linkage::Multi, 0);
        if multi.is_ok_and(|program| has_multi_links(&program)) {
            Linkage::Multi
        } else if self.load("call_entry", Linkage::Single, 0).is_ok() {
            Linkage::Single
        } else {
            Linkage::EventOnly
        }
    }

    fn load_as(
        &self,
        name: &str,
        linkage: Linkage,
        cookie: u64,
        may_sleep: bool,
    ) -> Result<OwnedFd> {
        let key = self.object.programs.get(name).context("no such program")?.function_key();
        let function = self.object.functions.get(&key).context("no such function")?;
        let function_types = function.func_info.func_info_bytes();
        let mut instructions = function.instructions.clone();
        for call in instructions.iter_mut().filter(|it| (it.code, it.src_reg()) == (CALL, 0)) {
            match call.imm {
                PROBE_READ_USER if may_sleep => call.imm = COPY_FROM_USER,
                GET_ATTACH_COOKIE if linkage == Linkage::EventOnly => {
                    (call.code, call.imm) = (SET_RESULT, cookie as i32)
                }
                _ => {}
            }
        }
        let load = |log: &mut [u8]| {
            bpf(bpf_cmd::BPF_PROG_LOAD, |attributes| {
                // SAFETY: every variant of the union is integers.
                let program = unsafe { &mut attributes.__bindgen_anon_3 };
                program.prog_type = bpf_prog_type::BPF_PROG_TYPE_KPROBE as u32;
                program.expected_attach_type = if linkage == Linkage::Multi { MULTI } else { 0 };
                program.prog_flags = if may_sleep { BPF_F_SLEEPABLE } else { 0 };
                program.insns = instructions.as_ptr() as u64;
                program.insn_cnt = instructions.len() as u32;
                program.license = self.object.license.as_ptr() as u64;
                program
                    .prog_name
                    .iter_mut()
                    .zip(name.bytes().take(15))
                    .for_each(|(slot, byte)| *slot = byte as _);
                program.prog_btf_fd = self.btf.as_raw_fd() as u32;
                program.func_info = function_types.as_ptr() as u64;
                program.func_info_cnt = function.func_info.len() as u32;
                program.func_info_rec_size = function.func_info_rec_size as u32;
                if !log.is_empty() {
                    (program.log_buf, program.log_size, program.log_level) =
                        (log.as_mut_ptr() as u64, log.len() as u32, 1);
                }
            })
        };
        load(&mut []).or_else(|error| {
            let mut log = vec![0; 1 << 20];
            let _ = load(&mut log);
            let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
            let verdict =
                log.lines().rfind(|line| !line.starts_with("processed")).unwrap_or_default();
            Err(error).context(format!("the verifier says \"{verdict}\""))
        })
    }
}

fn create_multi(
    program: &OwnedFd,
    path: &CStr,
    pid: u32,
    edge: Edge,
    points: [&[u64]; 3],
) -> io::Result<OwnedFd> {
    bpf(bpf_cmd::BPF_LINK_CREATE, |attributes| {
        // SAFETY: every variant of both unions is integers.
        let link = unsafe { &mut attributes.link_create };
        (link.__bindgen_anon_1.prog_fd, link.attach_type) = (program.as_raw_fd() as u32, MULTI);
        // SAFETY: as above.
        let multi = unsafe { &mut link.__bindgen_anon_3.uprobe_multi };
        let [offsets, cookies, semaphores] = points;
        multi.ref_ctr_offsets = semaphores.as_ptr() as u64;
        (multi.path, multi.pid, multi.flags) =
            (path.as_ptr() as u64, pid, (edge == Edge::Return).into());
        (multi.offsets, multi.cookies, multi.cnt) =
            (offsets.as_ptr() as u64, cookies.as_ptr() as u64, offsets.len() as u32);
    })
}

/// At first such a link fired only in a process's main thread. The fix for that also began to
/// refuse negative pids, before it looks at the path.
fn has_multi_links(program: &OwnedFd) -> bool {
    let error =
        |pid| create_multi(program, c"/", pid, Edge::Entry, [&[0]; 3]).err()?.raw_os_error();
    error(0) == Some(libc::EBADF) && error(u32::MAX) == Some(libc::EINVAL)
}

/// The path holds while the file is kept.
fn pinned_path(site: &Site) -> Result<(CString, File)> {
    let file = site.pin_file().context("the library is no longer mapped")?;
    Ok((CString::new(untrusted::path_of(&file))?, file))
}

pub fn multi_link(program: &OwnedFd, pid: u32, edge: Edge, sites: &[&Site]) -> Result<OwnedFd> {
    let (offsets, cookies): (Vec<_>, Vec<_>) =
        sites.iter().map(|site| (site.offset, site.function.cookie())).unzip();
    let semaphores = Vec::from_iter(sites.iter().map(|site| site.semaphore));
    let (path, _file) = pinned_path(sites.first().context("no site")?)?;
    Ok(create_multi(program, &path, pid, edge, [&offsets, &cookies, &semaphores])?)
}

fn perf_event(pid: u32, edge: Edge, site: &Site) -> Result<OwnedFd> {
    const CLOSE_ON_EXEC: libc::c_ulong = 8;
    let kind = fs::read_to_string("/sys/bus/event_source/devices/uprobe/type")
        .context("this kernel has no uprobes")?;
    let (path, _file) = pinned_path(site)?;
    // SAFETY: the struct is all integers, and the path outlives the call.
    Ok(owned(unsafe {
        let mut event: perf_event_attr = std::mem::zeroed();
        (event.type_, event.size) = (kind.trim().parse()?, size_of::<perf_event_attr>() as u32);
        event.config = site.semaphore << 32 | u64::from(edge == Edge::Return);
        (event.__bindgen_anon_3.config1, event.__bindgen_anon_4.config2) =
            (path.as_ptr() as u64, site.offset);
        libc::syscall(libc::SYS_perf_event_open, &raw mut event, pid, -1, -1, CLOSE_ON_EXEC)
    })?)
}

pub fn event_with(program: &OwnedFd, pid: u32, edge: Edge, site: &Site) -> Result<OwnedFd> {
    const SET_BPF: libc::c_ulong = 0x4004_2408;
    let event = perf_event(pid, edge, site)?;
    // SAFETY: the request takes a descriptor.
    Errno::result(unsafe { libc::ioctl(event.as_raw_fd(), SET_BPF, program.as_raw_fd()) })?;
    Ok(event)
}

pub fn perf_link(program: &OwnedFd, pid: u32, edge: Edge, site: &Site) -> Result<OwnedFd> {
    // The link keeps the event open.
    let event = perf_event(pid, edge, site)?;
    Ok(bpf(bpf_cmd::BPF_LINK_CREATE, |attributes| {
        // SAFETY: every variant of the union is integers.
        let link = unsafe { &mut attributes.link_create };
        link.__bindgen_anon_1.prog_fd = program.as_raw_fd() as u32;
        link.__bindgen_anon_2.target_fd = event.as_raw_fd() as u32;
        link.attach_type = bpf_attach_type::BPF_PERF_EVENT as u32;
        link.__bindgen_anon_3.perf_event.bpf_cookie = site.function.cookie();
    })?)
}
