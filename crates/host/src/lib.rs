//! Reading and asking this host: `/proc`, a process's memory and libraries, sysfs, cgroups, NVML and libibverbs.

pub mod affinity;
pub mod cgroup;
pub mod code;
pub mod descriptors;
pub mod elf;
pub mod facts;
pub mod heap;
pub mod helper;
pub mod job;
pub mod launcher;
pub mod limits;
pub mod mapped_file;
pub mod nvml;
pub mod preload;
pub mod process;
pub mod ranks;
pub mod reasons;
pub mod secret;
pub mod sysfs;
pub mod untrusted;
pub mod verbs;

use commprobe_topology::Topology;

/// This host, with what NVML adds where there is a driver.
pub fn topology() -> Topology {
    let mut topology = sysfs::read(std::path::Path::new("/"));
    nvml::add_to(&mut topology);
    topology
}
