//! Writes a made-up host's sysfs into a temporary folder.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

pub struct Sysroot(tempfile::TempDir);

impl Sysroot {
    /// A host with a NUMA node for each list of CPUs.
    pub fn new(nodes: &[&str]) -> Self {
        let root = Self(tempfile::tempdir().unwrap());
        for (node, cpus) in nodes.iter().enumerate() {
            root.write(&format!("sys/devices/system/node/node{node}/cpulist"), cpus);
        }
        root
    }

    /// Two sockets with two switches each, and two GPUs and two NICs on each switch. GPU N is at
    /// `gpu_at(N)` and `mlx5_N` at `nic_at(N)`.
    pub fn two_sockets() -> Self {
        let root = Self::new(&["0-23,48-71", "24-47,72-95"]);
        for index in 0..8 {
            let (bus, node) = (Self::switch_bus(index), index as i32 / 4);
            let switch = format!("0000:{bus:02x}:01.0/0000:{:02x}:00.0", bus + 1);
            let port = |number| format!("{switch}/0000:{:02x}:{number:02x}.0", bus + 2);
            root.gpu(&format!("{}/{}", port(index % 2), Self::gpu_at(index)), node);
            root.nic(
                &format!("mlx5_{index}"),
                &format!("{}/{}", port(2 + index % 2), Self::nic_at(index)),
                node,
            );
        }
        root
    }

    fn switch_bus(index: u32) -> u32 {
        0x10 + index / 2 * 0x20
    }

    pub fn gpu_at(index: u32) -> String {
        format!("0000:{:02x}:00.0", Self::switch_bus(index) + 3 + index % 2)
    }

    pub fn nic_at(index: u32) -> String {
        format!("0000:{:02x}:00.0", Self::switch_bus(index) + 5 + index % 2)
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    fn prepare(&self, path: &str) -> PathBuf {
        let path = self.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    pub fn write(&self, path: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.prepare(path), contents).unwrap();
    }

    /// Both are relative to the root.
    pub fn link(&self, path: &str, to: &str) {
        let path = self.prepare(path);
        let _ = fs::remove_file(&path);
        symlink(self.path().join(to), path).unwrap();
    }

    pub fn set(&self, bus_id: &str, attribute: &str, value: impl AsRef<[u8]>) {
        self.write(&format!("sys/bus/pci/devices/{bus_id}/{attribute}"), value);
    }

    /// Adds the last of a chain of bus ids, such as `0000:10:01.0/0000:11:00.0`, with those before
    /// it as bridges. Every link is 32 GT/s x16. Gives its folder.
    pub fn pci(&self, chain: &str, node: i32, class: &str, vendor: &str) -> String {
        let mut folder = format!("sys/devices/pci{}", &chain[..7]);
        for bus_id in chain.split('/') {
            folder = format!("{folder}/{bus_id}");
            if self.path().join(&folder).exists() {
                continue;
            }
            let (class, vendor) =
                if chain.ends_with(bus_id) { (class, vendor) } else { ("0x060400", "0x10b5") };
            let node = node.to_string();
            for (name, value) in [("class", class), ("vendor", vendor), ("numa_node", &node)] {
                self.write(&format!("{folder}/{name}"), value);
            }
            for which in ["current", "max"] {
                self.write(&format!("{folder}/{which}_link_speed"), "32.0 GT/s PCIe");
                self.write(&format!("{folder}/{which}_link_width"), "16");
            }
            self.link(&format!("sys/bus/pci/devices/{bus_id}"), &folder);
        }
        folder
    }

    pub fn gpu(&self, chain: &str, node: i32) {
        self.pci(chain, node, "0x030200", "0x10de");
    }

    /// An InfiniBand NIC with one active port of 400 Gb/s.
    pub fn nic(&self, name: &str, chain: &str, node: i32) {
        let device = self.pci(chain, node, "0x020700", "0x15b3");
        let folder = format!("sys/class/infiniband/{name}");
        self.link(&format!("{folder}/device"), &device);
        for (file, value) in [
            ("fw_ver", "28.39.1002"),
            ("ports/1/state", "4: ACTIVE"),
            ("ports/1/phys_state", "5: LinkUp"),
            ("ports/1/rate", "400 Gb/sec (4X NDR)"),
            ("ports/1/link_layer", "InfiniBand"),
        ] {
            self.write(&format!("{folder}/{file}"), value);
        }
    }
}
