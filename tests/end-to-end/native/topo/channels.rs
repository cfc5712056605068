//! `topo channels` as a user runs it, and what `doctor` and `model` take from its search.

use std::fs;

use commprobe_simulator::topologies;
use commprobe_topology::{Fabric, LinkEnd};
use serde_json::{Value, json};

use crate::native::command_line::outcome;
use crate::support::doctor::Examination;
use crate::support::sysroot::Sysroot;
use crate::support::topo::{channels, described, items, lines, plain};
use crate::support::{Scratch, nccl_search, sample, succeeded};

trials! {
    each_change_has_its_bandwidth_and_its_limit,
    wrong_changes_are_named,
    what_a_file_does_not_say_is_said_to_be_assumed [samples],
    the_tree_view_tells_of_pxn_in_rings [samples],
    public_logs_and_graph_files_show_their_channels [samples],
    older_spellings_of_graphs_are_read,
    a_real_jobs_dump_and_logs_show_what_the_search_gives [workloads],
    doctor_names_what_held_a_real_jobs_channels_back [workloads],
    doctor_names_the_host_that_found_fewer_channels [workloads],
    a_prediction_takes_its_beta_from_the_rings,
    hosts_on_which_nccl_would_search_for_long_end,
}

/// Eight GPUs on NVSwitches, each with a NIC of 400 Gb/s.
struct Host {
    scratch: Scratch,
    _root: Sysroot,
}

impl Host {
    const WORDS: &str = "--sysroot host --sm 90 --nvlinks 18";

    fn new() -> Self {
        let (scratch, root) = (Scratch::new(), Sysroot::two_sockets());
        std::os::unix::fs::symlink(root.path(), scratch.path("host")).unwrap();
        Self { scratch, _root: root }
    }

    fn text(&self, words: &str) -> String {
        let mut command = self.scratch.command(&format!("{words} {}", Self::WORDS));
        succeeded(command.env_clear().output().unwrap())
    }
}

fn each_change_has_its_bandwidth_and_its_limit() {
    let host = Host::new();
    for (words, expected) in [
        ("", "null 384.0 nic-slot mlx5_0"),
        ("--hosts 1", "null 360.0 nvlink GPU0"),
        ("--without mlx5_0", "384.0 336.0 nic-slot mlx5_1"),
        ("--without GPU0,GPU1", "384.0 288.0 nic-slot mlx5_2"),
        ("--link mlx5_3=x8", "384.0 192.0 nic-slot mlx5_3"),
        ("--link GPU5=gen3", "384.0 96.0 gpu-slot GPU5"),
        ("--hosts 1 --link GPU2=NV6", "360.0 120.0 nvlink GPU2"),
        ("--set NCCL_IB_HCA=mlx5_1", "384.0 48.0 nic-slot mlx5_1"),
        ("--set NCCL_MAX_NCHANNELS=2", "384.0 96.0 nic-slot mlx5_0"),
    ] {
        let json = channels(&host.scratch, &format!("{} {words}", Host::WORDS), "");
        let found = lines(&json!([json]), "before/bus_gb_s bus_gb_s limit/kind limit/devices");
        assert_eq!(found, [expected], "{words}");
    }
    let text = host.text("topo channels --link mlx5_3=x8");
    assert!(text.starts_with("NCCL's rings on 2 hosts would go from 384 to 192 GB/s"), "{text}");
    assert!(text.contains("The limit is the PCIe link of mlx5_3, at 32 GT/s x8."), "{text}");
    assert!(text.lines().all(|line| line.chars().count() <= 100), "{text}");
    let unset = channels(
        &host.scratch,
        &format!("{} --set NCCL_IB_HCA=", Host::WORDS),
        "NCCL_IB_HCA=mlx5_1",
    );
    assert_eq!(json!([unset["before"]["bus_gb_s"], unset["bus_gb_s"]]), json!([48.0, 384.0]));
    let drawing = host.text("topo dot --channels");
    assert_eq!(drawing.matches("label=\"GPU3\"").count(), 16, "{drawing}");
}

fn wrong_changes_are_named() {
    let host = Host::new();
    for (words, code, said) in [
        ("channels --without mlx5_9", 1, "there is no device mlx5_9. This host has: GPU0"),
        ("channels --link GPU0=100Gb/s", 1, "GPU0 has no port"),
        ("channels --link mlx5_0=NV2", 1, "mlx5_0 has no NVLink"),
        ("channels --link mlx5_0=x3", 2, "mlx5_0=x8"),
        ("channels --set NCCL_DEBUG=INFO", 2, "The search knows"),
        ("channels --set NCCL_IB_DISABLE=1", 1, "Give --hosts 1"),
        ("channels --set CUDA_VISIBLE_DEVICES=9", 1, "no GPU"),
        ("dot --hosts 2", 1, "Add --channels"),
    ] {
        let (status, _, errors) =
            outcome(&mut host.scratch.command(&format!("topo {words} --sysroot host")));
        assert!(status == code && errors.contains(said), "{words}: {status:?} {errors}");
    }
}

fn of_sample(flag: &str, name: &str, words: &str) -> Value {
    channels(&Scratch::new(), &format!("{flag} {} {words}", sample(name).display()), "")
}

fn what_a_file_does_not_say_is_said_to_be_assumed() {
    let assumed = |name, words| {
        lines(&of_sample("--from", name, words)["assumptions"], "kind value").join(", ")
    };
    assert_eq!(assumed("topo-xml/oci-h100-dump.xml", ""), "");
    assert_eq!(
        assumed("topo-xml/azure-ndv5.xml", ""),
        "sm 90, nvlinks 18, nic-gbit-s 400.0, gpu-direct null"
    );
    assert_eq!(assumed("topo-xml/azure-ndv5.xml", "--sm 90 --nvlinks 18 --hosts 1"), "");
    assert_eq!(
        assumed("topo-xml/aws-p4d.xml", "--nic-rate 100Gb/s"),
        "nvlinks 12, gpu-direct null"
    );
    assert!(assumed("smi-topo/gke-8gpu-8nic-spaces.txt", "").starts_with("sm 90, pcie "));
    for (name, said) in [("aws-g5", "which of its devices are GPUs"), ("rccl-8p-940vm", "RCCL")] {
        let mut command = Scratch::new().command("topo channels --from");
        let (code, _, errors) =
            outcome(command.current_dir("/").arg(sample(&format!("topo-xml/{name}.xml"))));
        assert!(code == 1 && errors.contains(said), "{errors}");
    }
}

fn the_tree_view_tells_of_pxn_in_rings() {
    let path = sample("topo-xml/oci-h100-dump.xml");
    let relays = lines(&described("--from", &path, "")["gpus"], "nccl/ring_pxn_via");
    assert_eq!(relays.join(" "), "GPU7 GPU0 GPU1 GPU2 GPU3 GPU4 GPU5 GPU6");
    let scratch = Scratch::new();
    let text = succeeded(scratch.command("topo --from").arg(path).output().unwrap());
    assert_eq!(text.matches("  in rings  ").count(), 8, "{text}");
}

fn public_logs_and_graph_files_show_their_channels() {
    let h100 = of_sample("--log", "nccl-log/2.19.3-ib-sharp-gdrdma.log", "");
    assert_eq!(
        lines(&h100["graphs"], "pattern count pxn intra_gb_s"),
        ["ring 8 true null", "tree 8 null null"]
    );
    assert_eq!(
        lines(&h100["graphs"][0]["channels"], "gpus nics pxn_via")[1],
        "1,0,7,6,5,4,3,2 mlx5_5,mlx5_5 1"
    );
    // Its lines end after 20 of the 32 ranks.
    let cut = of_sample("--log", "nccl-log/2.10.3-hfi1-32ranks.log", "");
    assert_eq!(
        lines(&cut["graphs"][0]["channels"], "gpus nics"),
        ["0,1,2,3,4,5,6,7 hfi1_0,hfi1_3"]
    );
    assert_eq!(
        of_sample("--log", "nccl-log/2.29.7-empty-affinity.log", "")["collective_channels"],
        64
    );
    for flag in ["--log", "--from"] {
        let file = of_sample(flag, "topo-xml/azure-ncv4-GRAPH-not-topo.xml", "");
        assert_eq!(
            lines(&file["graphs"], "count intra_gb_s intra_path inter_path"),
            ["2 12.0 SYS null", "4 12.0 SYS null"]
        );
    }
}

fn older_spellings_of_graphs_are_read() {
    let read = |name: &str| {
        let words = format!("--log {}/../tests/fixtures/cases/{name}", env!("CARGO_MANIFEST_DIR"));
        lines(
            &channels(&Scratch::new(), &words, "")["graphs"],
            "count intra_gb_s inter_gb_s cross_nic channels/0/gpus channels/0/nics",
        )
    };
    assert_eq!(
        read("graph-dump.xml"),
        ["2 24.0 24.0 true 0,1 NET/0,NET/1", "1 48.0 24.0 false 0,1 NET/0,NET/0"]
    );
    let (host, dump) = (
        Host::new(),
        concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/cases/graph-dump.xml"),
    );
    let merged =
        fs::read_to_string(dump).unwrap().replace(r#"<net dev="0x1"/>"#, r#"<net dev="0x10"/>"#);
    fs::write(host.scratch.path("merged.xml"), merged).unwrap();
    let json = channels(&host.scratch, "--log merged.xml --sysroot host", "");
    assert_eq!(lines(&json!([json]), "limit graphs/0/channels/0/nics"), ["null mlx5_0,NET/16"]);
    assert_eq!(read("graph-lines-by-rank.log"), ["2 20.0 null null 4,5 ", "2 40.0 null null 4,5 "]);
}

/// Two hosts of two GPUs and two NICs. `setting` is a line of the shell, for which `$rank` is set.
fn run_job(subsystems: &str, setting: &str) -> Scratch {
    let scratch = Scratch::new();
    let line = format!(
        "mkdir logs meeting; export NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS={subsystems} NCCL_DEBUG_FILE=logs/%p \
         NCCL_GRAPH_DUMP_FILE=graphs.xml NCCL_TOPO_DUMP_FILE=host.xml
         for rank in 0 1 2 3; do ({setting}
         nccl-job --net pxn --ranks 4 --rounds 1 --meet-in meeting --only $rank) & done; wait
         # The pretended hosts have one name.
         for log in logs/*; do rank=$(sed -n 's/.* rank \\([0-9]\\) nranks.*/\\1/p' $log | head -1)
         sed -i \"s/^[^:]*:/node$((rank / 2)):/\" $log; done"
    );
    succeeded(scratch.shell(&line).output().unwrap());
    scratch
}

fn a_real_jobs_dump_and_logs_show_what_the_search_gives() {
    let scratch = run_job("INIT,ENV,GRAPH", "");
    let searched = channels(&scratch, "--from host.xml", "");
    assert_eq!(searched["bus_gb_s"], 48.0);
    for words in ["--log graphs.xml --from host.xml", "--log logs --from host.xml"] {
        let recorded = channels(&scratch, words, "");
        assert_eq!(
            lines(&recorded["graphs"], "count intra_gb_s inter_path"),
            lines(&searched["graphs"], "count intra_gb_s inter_path")
        );
        assert_eq!(
            [&recorded["graphs"][0], &recorded["limit"]],
            [&searched["graphs"][0], &searched["limit"]],
            "{words}"
        );
    }
    succeeded(scratch.shell("sed -i '/INFO Pattern/d' logs/*").output().unwrap());
    let connected = channels(&scratch, "--log logs --from host.xml", "");
    assert_eq!(connected["collective_channels"], searched["collective_channels"]);
    assert_eq!(connected["graphs"][0]["channels"], searched["graphs"][0]["channels"]);
    let chains = |json: &Value| lines(&json["graphs"][1]["channels"], "gpus");
    assert_eq!(chains(&connected), chains(&searched));
}

fn slow_channels(scratch: &Scratch, words: &str) -> Vec<String> {
    let examination = Examination::of(scratch.command(&format!("doctor {words}")).env_clear());
    let found = examination.findings().iter().filter(|it| it["cause"] == "slow-channels");
    lines(&found.cloned().collect(), "severity bandwidth/now_gb_s bandwidth/mended_gb_s evidence")
}

#[track_caller]
fn assert_one(found: &[String], start: &str, end: &str) {
    assert!(matches!(found, [only] if only.starts_with(start) && only.ends_with(end)), "{found:?}");
}

fn doctor_names_what_held_a_real_jobs_channels_back() {
    let healthy = run_job("INIT,ENV,GRAPH", "");
    for files in ["logs", "graphs.xml"] {
        assert_eq!(slow_channels(&healthy, &format!("--log {files} --from host.xml")), [""; 0]);
    }
    let capped = run_job("INIT,ENV,GRAPH", "export NCCL_MAX_NCHANNELS=1");
    for words in ["--log logs", "--log logs --from host.xml"] {
        assert_one(
            &slow_channels(&capped, words),
            "warning 24.0 48.0",
            "The cause is NCCL_MAX_NCHANNELS=1.",
        );
    }
    let staged =
        run_job("INIT,ENV", "export NCCL_NET_GDR_LEVEL=LOC NCCL_P2P_DISABLE=1 NCCL_CROSS_NIC=2");
    let truth = plain(&channels(&staged, "--log graphs.xml", "")["bus_gb_s"]);
    let found = slow_channels(&staged, "--log logs --from host.xml");
    assert_one(&found, &format!("warning {truth} 48.0"), "NCCL_P2P_DISABLE=1.");
    assert!(!found[0].contains("CROSS_NIC"), "{found:?}");
    assert_one(
        &slow_channels(&staged, "--log graphs.xml --from host.xml"),
        "warning",
        "Nothing that was given tells why.",
    );
}

fn doctor_names_the_host_that_found_fewer_channels() {
    let scratch = run_job("INIT,ENV,GRAPH", "[ $rank -lt 2 ] || export NCCL_P2P_DISABLE=1");
    let found = slow_channels(&scratch, "--log logs");
    assert_one(&found, "warning", "The likely cause is NCCL_P2P_DISABLE=1.");
    assert!(found[0].contains("48.0 node1: "), "{found:?}");
}

fn a_prediction_takes_its_beta_from_the_rings() {
    let (scratch, mut host) =
        (Scratch::new(), (0..).map(topologies::random).find(|it| it.gpus.len() == 8).unwrap());
    host.gpus.iter_mut().for_each(|gpu| gpu.add_links(Fabric::NvLink, LinkEnd::Switch, 6));
    fs::write(scratch.path("host.xml"), nccl_search::xml(&host)).unwrap();
    // It is this machine's, and the file is of another.
    fs::write(scratch.path("nccl.conf"), "NCCL_MAX_NCHANNELS=1\n").unwrap();
    for hosts in [1, 4] {
        let bus_gb_s =
            channels(&scratch, &format!("--from host.xml --hosts {hosts}"), "")["bus_gb_s"]
                .as_f64()
                .unwrap();
        let words = format!(
            "model predict all-reduce --bytes 1GB --alpha 0us --from host.xml --channels --hosts {hosts} --json"
        );
        let said = scratch.command(&words).env_clear().env("NCCL_CONF_FILE", "nccl.conf").output();
        let json: Value = serde_json::from_str(&succeeded(said.unwrap())).unwrap();
        assert!(
            (json["busbw_gb_s"].as_f64().unwrap() / bus_gb_s - 1.0).abs() < 1e-9,
            "{bus_gb_s}: {json}"
        );
    }
}

fn hosts_on_which_nccl_would_search_for_long_end() {
    let host = |gpus: u32| {
        let device = |bus: u32, inner: String| {
            format!(r#"<pci busid="0:{bus:x}:0.0" link_speed="64.0 GT/s PCIe">{inner}</pci>"#)
        };
        let gpus = (0..gpus).map(|gpu| device(gpu, format!(r#"<gpu dev="{gpu}" sm="90"/>"#)));
        let nics = (0..64).map(|nic| {
            device(128 + nic, format!(r#"<nic><net name="n{nic}" speed="800000" gdr="1"/></nic>"#))
        });
        format!(r#"<system><cpu numaid="0">{}</cpu></system>"#, String::from_iter(gpus.chain(nics)))
    };
    let scratch = Scratch::new();
    fs::write(scratch.path("large.xml"), host(32)).unwrap();
    let json = channels(&scratch, "--from large.xml", "");
    assert!(json["is_cut_short"] == true && items(&json["graphs"]).len() == 2, "{json}");
    fs::write(scratch.path("larger.xml"), host(33)).unwrap();
    let (code, _, errors) = outcome(&mut scratch.command("topo channels --from larger.xml"));
    assert!(code == 1 && errors.contains("up to 32 GPUs"), "{errors}");
}
