//! `native::topo::nccl_search` holds the search against NCCL's own.

use std::collections::BTreeMap;

use commprobe_simulator::topologies;
use commprobe_topology::nccl::{Rate, Settings};
use commprobe_topology::{Link, LinkEnd, Topology};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::{Change, Channels, Given, Graph, Pattern, Scenario};

const SETTINGS: [(&str, &str); 7] = [
    ("", ""),
    ("NCCL_CROSS_NIC", "1"),
    ("NCCL_P2P_DISABLE", "1"),
    ("NCCL_PXN_DISABLE", "1"),
    ("NCCL_NET_GDR_LEVEL", "SYS"),
    ("NCCL_NETDEVS_POLICY", "MAX:1"),
    ("NCCL_MAX_NCHANNELS", "2"),
];

fn scenario(host: &Topology, hosts: u32, setting: (&str, &str)) -> Scenario {
    Scenario::new(host, &Settings::from_variables([setting]), Some(hosts), Given::default())
        .unwrap()
}

/// Counts from the channels alone, without the search's own paths or books.
fn assert_fits(host: &Topology, graph: &Graph) {
    let gpu = |index: u32| host.gpus.iter().find(|gpu| gpu.index == index).unwrap();
    let slot =
        |bus_id: Option<_>| Rate::of_pcie(host.pci_device(bus_id.unwrap()).unwrap().max_link);
    let mut used = BTreeMap::<_, (u32, Rate)>::new();
    let mut take =
        |link: String, rate: Rate, capacity| used.entry(link).or_insert((0, capacity)).0 += rate.0;
    for channel in &graph.channels {
        let mut sorted = channel.gpus.clone();
        sorted.sort();
        assert!(sorted.windows(2).all(|pair| pair[0] < pair[1]), "{channel:?}");
        for (nic, way) in channel.nics.iter().zip(["in", "out"]) {
            let nic = host.nic(&nic.to_string()).unwrap();
            let port = Rate::from_gb_s(f64::from(nic.ports[0].gbit_s.unwrap() / 8.0));
            take(
                format!("{way} {}", nic.device.name),
                graph.inter_gb_s.unwrap(),
                port.min(slot(nic.device.bus_id)),
            );
        }
        for pair in channel.gpus.windows(2) {
            for (end, way) in pair.iter().map(|index| gpu(*index)).zip(["from", "to"]) {
                let all =
                    Rate::of_one_nvlink(end).times(end.link_count()).0 + slot(end.device.bus_id).0;
                take(format!("{way} {}", end.index), graph.intra_gb_s.unwrap(), Rate(all));
            }
            let direct = gpu(pair[0]).links_to(LinkEnd::Gpu(pair[1]));
            if let Some(link) =
                direct.filter(|_| graph.intra_path <= Some(commprobe_topology::nccl::Distance::Nvb))
            {
                take(
                    format!("{pair:?}"),
                    graph.intra_gb_s.unwrap(),
                    Rate::of_one_nvlink(gpu(pair[0])).times(link.count),
                );
            }
        }
    }
    used.iter()
        .for_each(|(link, (used, capacity))| assert!(*used <= capacity.0, "{link}: {graph:?}"));
}

fn bus_gb_s(channels: &Channels) -> f64 {
    channels.bus_gb_s.map_or(0.0, Rate::gb_s)
}

proptest! {
    #![proptest_config(Config { cases: 96, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn no_result_overdraws_a_link(seed: u64, hosts in 1..3_u32, setting in prop::sample::select(&SETTINGS[..])) {
        let host = topologies::random(seed);
        let channels = scenario(&host, hosts, setting).search().unwrap();
        prop_assert!(!channels.is_cut_short);
        channels.all_graphs().filter(|graph| !graph.is_fallback()).for_each(|graph| assert_fits(&host, graph));
        prop_assert!(channels.loads.iter().all(|load| load.used_gb_s <= load.capacity_gb_s), "{:?}", channels.loads);
        let rings = channels.all_graphs().filter(|graph| graph.pattern == Pattern::Ring);
        prop_assert_eq!(rings.map(|graph| graph.channels[0].gpus.len()).sum::<usize>(), host.gpus.len());
    }
}

proptest! {
    #![proptest_config(Config { cases: 24, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_link_that_trains_lower_changes_no_channel_and_carries_no_more_than_it_can(seed: u64) {
        let healthy = scenario(&topologies::random(seed), 2, SETTINGS[0]);
        let one_lane = crate::LinkState::Pcie(Link { gt_s: Some(2.5), width: Some(1) });
        let before = healthy.search().unwrap();
        let nic = before.graphs[0].channels[0].nics[0].to_string();
        let after = healthy.after(&[Change::Link(nic.clone(), one_lane)]).unwrap().search().unwrap();
        prop_assert_eq!(&before.graphs, &after.graphs);
        if let Some((count, _)) = after.rings_in_use() {
            prop_assert!(bus_gb_s(&after) <= 0.19 * f64::from(count));
            prop_assert_eq!(after.limit.unwrap().link.devices, [nic]);
        }
    }
}
