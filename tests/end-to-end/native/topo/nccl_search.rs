//! `topo channels`, held against the search in Debian's NCCL. `--thorough` has every sample under
//! several settings, and 100 random hosts.

use std::fs;

use commprobe_channels::{Given, Scenario};
use commprobe_formats::host_file;
use commprobe_simulator::topologies;
use commprobe_topology::Topology;
use commprobe_topology::nccl::Settings;

use super::nccl_code::completed;
use super::samples::unpacked;
use crate::support::needs::is_thorough;
use crate::support::topo::{channels, items, lines};
use crate::support::{Scratch, nccl_search, sample};

trials! {
    the_sample_files_get_nccls_own_channels [samples, workloads],
    the_sample_matrices_get_nccls_own_channels [samples, workloads],
    random_hosts_get_nccls_own_channels [workloads],
    nccls_variables_have_the_same_effect [workloads],
}

const FIGURES: &str = "pattern count intra_gb_s inter_gb_s intra_path inter_path";
const SETTINGS: [&str; 12] = [
    "NCCL_P2P_DISABLE=1",
    "NCCL_CROSS_NIC=1",
    "NCCL_PXN_DISABLE=1",
    "NCCL_NET_GDR_LEVEL=SYS",
    "NCCL_CROSS_NIC=0",
    "NCCL_NET_GDR_LEVEL=LOC",
    "NCCL_P2P_LEVEL=SYS",
    "NCCL_NVB_DISABLE=1",
    "NCCL_SHM_DISABLE=1",
    "NCCL_NET_DISABLE_INTRA=1",
    "NCCL_NETDEVS_POLICY=ALL",
    "NCCL_NETDEVS_POLICY=MAX:1",
];

#[derive(Debug, Default)]
struct Score {
    hosts: usize,
    /// The count, the speeds and the classes of both graphs agree.
    same_figures: usize,
    /// So does every channel's order of GPUs and its NICs.
    same_channels: usize,
}

impl Score {
    /// commprobe reads `source`, and NCCL `told`.
    fn compare(&mut self, name: &str, source: &str, told: &str, hosts: u32, settings: &str) {
        let scratch = Scratch::new();
        nccl_search::dump(&scratch, told, hosts, settings);
        let source = if source.is_empty() { "--from told.xml" } else { source };
        let own = channels(&scratch, &format!("{source} --hosts {hosts}"), settings);
        let nccls = channels(&scratch, &format!("{source} --log graphs.xml"), "");
        let [own, nccls] = [own, nccls].map(|json| {
            let each =
                items(&json["graphs"]).iter().map(|graph| lines(&graph["channels"], "gpus nics"));
            (lines(&json["graphs"], FIGURES), Vec::from_iter(each))
        });
        self.hosts += 1;
        self.same_figures += usize::from(own.0 == nccls.0);
        self.same_channels += usize::from(own == nccls);
        if own != nccls {
            eprintln!(
                "\n{name} on {hosts} with \"{settings}\":\n{own:?}\nis not NCCL's\n{nccls:?}"
            );
        }
    }

    #[track_caller]
    fn assert_all_agree(&self) {
        eprint!("{self:?} ");
        assert_eq!(self.same_channels, self.hosts);
    }
}

fn host_counts() -> &'static [u32] {
    if is_thorough() { &[2, 1] } else { &[2] }
}

fn the_sample_files_get_nccls_own_channels() {
    let mut score = Score::default();
    // For makers' files, what their machines have.
    let known = [
        ("azure-ndv5", 90, 18, 400),
        ("oci-h100-dump", 0, 0, 0),
        ("rtx3090-one-nic-dump", 0, 0, 0),
        ("aws-p4d", 80, 12, 100),
        ("azure-nc48v4-dump", 0, 0, 0),
        ("azure-ncv4", 0, 0, 0),
        ("azure-ndv4", 80, 12, 200),
        ("azure-ndv5", 80, 12, 200),
        ("azure-ndv5", 80, 0, 200),
        ("azure-ndv4", 80, 0, 200),
        ("aws-p4d", 80, 0, 200),
    ];
    for (name, sm, nvlinks, gbit_s) in
        known.into_iter().take(if is_thorough() { usize::MAX } else { 3 })
    {
        let path = sample(&format!("topo-xml/{name}.xml"));
        let told = completed(&fs::read_to_string(&path).unwrap(), sm, nvlinks, gbit_s);
        let given =
            (sm > 0).then(|| format!("--sm {sm} --nvlinks {nvlinks} --nic-rate {gbit_s}Gb/s"));
        let source = format!("--from {} {}", path.display(), given.unwrap_or_default());
        host_counts()
            .iter()
            .for_each(|hosts| score.compare(name, &source, told.trim(), *hosts, ""));
    }
    score.assert_all_agree();
}

/// NCCL cannot read these sources, so it is told the tree and the figures that commprobe takes them for.
fn the_sample_matrices_get_nccls_own_channels() {
    let (mut score, scratch) = (Score::default(), Scratch::new());
    let told = |host: &Topology| {
        nccl_search::xml(
            &Scenario::new(host, &Settings::default(), None, Given::default()).unwrap().host,
        )
    };
    let names = [
        "v100-old-header-indented",
        "v100-old-header-ragged-tabs",
        "gke-8gpu-8nic-spaces",
        "epyc-4gpu-4nic-spaces",
    ];
    for name in names.into_iter().take(if is_thorough() { usize::MAX } else { 1 }) {
        let path = sample(&format!("smi-topo/{name}.txt"));
        let (source, told) =
            (format!("--from {}", path.display()), told(&host_file::read(&path).unwrap().0));
        host_counts().iter().for_each(|hosts| score.compare(name, &source, &told, *hosts, ""));
    }
    if is_thorough() {
        let root = unpacked(&scratch, "nvidiagpunumanodes");
        let told = told(&commprobe_host::sysfs::read_copy(&root).unwrap());
        score.compare("POWER9", &format!("--sysroot {}", root.display()), &told, 1, "");
    }
    score.assert_all_agree();
}

fn random_hosts_get_nccls_own_channels() {
    let mut score = Score::default();
    for seed in 0..if is_thorough() { 100 } else { 5 } {
        let hosts = if seed % 4 == 3 { 1 } else { 2 };
        score.compare(
            &format!("seed {seed}"),
            "",
            &nccl_search::xml(&topologies::random(seed)),
            hosts,
            "",
        );
    }
    score.assert_all_agree();
}

fn nccls_variables_have_the_same_effect() {
    let mut score = Score::default();
    for (seed, settings) in
        (100..).zip(SETTINGS.iter().cycle()).take(if is_thorough() { 48 } else { 3 })
    {
        score.compare(
            &format!("seed {seed}"),
            "",
            &nccl_search::xml(&topologies::random(seed)),
            2,
            settings,
        );
    }
    score.assert_all_agree();
}
