//! Reads the counters of every RDMA port.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use commprobe_trace::{NicCounters, Timestamp};

use super::ethtool;
use crate::{clock, host};

/// Each counter can cost a command to the NIC's firmware, and a host can have many virtual functions.
const MAX_PORTS: usize = 64;
const MAX_COUNTERS: usize = 512;
/// An interface has thousands of statistics. These words mark those that tell of trouble.
const WANTED: [&str; 10] =
    ["pause", "pfc", "pci", "discard", "drop", "err", "ecn", "cong", "out_of_buffer", "exceeded"];

fn entries(folder: &Path) -> Vec<(String, PathBuf)> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut named: Vec<_> = entries
        .filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry.path())))
        .collect();
    named.sort();
    named
}

/// A queue's own statistics, such as `rx3_dropped` or `tx_queue_0_drops`, repeat the totals.
fn is_wanted(name: &str) -> bool {
    let first_word = name.split('_').next().unwrap_or_default();
    let is_of_one_queue =
        first_word.ends_with(|c: char| c.is_ascii_digit()) || name.contains("queue_");
    !is_of_one_queue && WANTED.iter().any(|word| name.contains(word))
}

fn port_values(port: &Path) -> BTreeMap<String, u64> {
    let files =
        ["counters", "hw_counters"].into_iter().flat_map(|group| entries(&port.join(group)));
    // `lifespan` is a setting.
    let files = files.filter(|(name, _)| name != "lifespan");
    let own = files.filter_map(|(name, path)| Some((name, host::read(path)?.parse().ok()?)));
    let interface = host::read(port.join("gid_attrs/ndevs/0"));
    let statistics = interface.and_then(|name| ethtool::statistics(&name)).unwrap_or_default();
    own.chain(statistics.into_iter().filter(|(name, _)| is_wanted(name)))
        .take(MAX_COUNTERS)
        .collect()
}

pub fn read(sysfs: &Path) -> Vec<NicCounters> {
    let ports =
        entries(&sysfs.join("class/infiniband")).into_iter().flat_map(|(device, folder)| {
            let ports = entries(&folder.join("ports")).into_iter();
            ports.filter_map(move |(port, folder)| {
                Some((device.clone(), port.parse().ok()?, folder))
            })
        });
    let readings = ports.take(MAX_PORTS).map(|(device, port, folder)| NicCounters {
        time: Timestamp(clock::now()),
        device,
        port,
        values: port_values(&folder),
    });
    readings.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_groups_are_read_and_what_is_no_counter_is_left_out() {
        let sysfs = tempfile::tempdir().unwrap();
        for (file, value) in [
            ("counters/port_xmit_wait", "7\n"),
            ("counters/symbol_error", "N/A (no PMA)\n"),
            ("hw_counters/np_cnp_sent", "12\n"),
            ("hw_counters/lifespan", "10\n"),
        ] {
            let path = sysfs.path().join("class/infiniband/mlx5_0/ports/1").join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, value).unwrap();
        }
        let [reading] = &read(sysfs.path())[..] else { panic!() };
        assert_eq!((reading.device.as_str(), reading.port), ("mlx5_0", 1));
        let expected = [("np_cnp_sent".to_owned(), 12), ("port_xmit_wait".to_owned(), 7)];
        assert_eq!(reading.values, expected.into());
    }

    #[test]
    fn only_an_interfaces_totals_of_trouble_are_kept() {
        let kept = ["rx_prio3_pause", "outbound_pci_stalled_wr_events", "rx_discards_phy"];
        assert!(kept.into_iter().all(is_wanted));
        assert!(!["rx_packets", "tx12_dropped", "rx_queue_0_drops"].into_iter().any(is_wanted));
    }
}
