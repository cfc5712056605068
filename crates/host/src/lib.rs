//! Reading and asking this host: `/proc`, sysfs, cgroups, NVML and libibverbs.

pub mod affinity;
pub mod cgroup;
pub mod descriptors;
pub mod facts;
pub mod helper;
pub mod job;
pub mod launcher;
pub mod nvml;
pub mod preload;
pub mod process;
pub mod ranks;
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
