use std::io::Cursor;

use anyhow::Result;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{Log, Reader};

const LOG: &str = "\
NCCL version 2.21.5+cuda12.4
n-1:40:41 [1] NCCL INFO NET/IB : Using [0]={[0] mlx5_0:1/RoCE, [1] mlx5_1:1/RoCE} [1]mlx5_2:1/IB ; OOB e0:192.0.2.1<0>
n-1:40:41 [1] NCCL INFO Using network IB
n-1:40:41 [1] NCCL INFO ncclCommInitRank comm 0x55 rank 9 nranks 16 cudaDev 1 nvmlDev 5 busId 101c0 commId 0x7 - Init START
n-1:40:41 [1] NCCL INFO Setting affinity for GPU 5 to 0f,00000001
n-1:40:41 [1] NCCL INFO Channel 00/0 : 9[5] -> 1[5] [send] via NET/IB/0/GDRDMA/Shared
n-1:40:41 [1] transport/net.cc:9 NCCL WARN Something
n-1:40:41 [1] NCCL INFO Channel 00/0 : 1[5] -> 9[5] [receive] via NET/IB/0
";

fn read(bytes: impl Into<Vec<u8>>) -> Result<Log> {
    let mut reader = Reader::default();
    reader.read(Cursor::new(bytes.into()), "log")?;
    reader.finish()
}

fn seen(bytes: impl Into<Vec<u8>>) -> serde_json::Value {
    serde_json::to_value(read(bytes).unwrap()).unwrap()
}

fn refusal(bytes: impl Into<Vec<u8>>) -> String {
    format!("{:#}", read(bytes).unwrap_err())
}

#[test]
fn a_log_gives_its_hosts_and_gpus() {
    let log = read(LOG).unwrap();
    let (lines, gpu) = (&log.lines, &log.hosts[0].gpus[0]);
    assert_eq!([lines.info, lines.warn, lines.via_net, lines.gdrdma, lines.torn], [6, 1, 2, 1, 0]);
    assert_eq!(
        (log.hosts[0].name.as_str(), log.nranks, gpu.gpu, gpu.rank),
        ("n-1", Some(16), 5, Some(9))
    );
    assert_eq!(gpu.bus_id.unwrap().to_string(), "0000:10:1c.0");
    assert_eq!(gpu.affinity.as_ref().unwrap().cpus.to_string(), "0,32-35");
    assert_eq!(Vec::from_iter(&gpu.nics), ["mlx5_0", "mlx5_1"]);
}

#[test]
fn every_prefix_and_wrapping_reads_alike() {
    let each = |before: &str, after: &str| {
        LOG.lines().map(|line| format!("{before}{line}{after}\n")).collect::<String>()
    };
    let utf16 = |text: String| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    let texts = [
        each("\x1b[35m[1,mpirank:0,other]<stdout>:", "\x1b[0m"),
        each(" 3: [2025-01-02 10:11:12] ", "\r"),
        each("[default0]:", " "),
        each("> | ", " |"),
        each(
            "(Worker pid=7, ip=192.0.2.1) ",
            " \x1b[32m[repeated 3x across cluster] (Ray deduplicates logs by default.)\x1b[0m",
        ),
        each("pod {\"a\":1,\"jsonPayload\":{\"message\":\"", "\"},\"severity\":\"INFO\"}"),
        each("{\"log\":\"", "\\n\",\"stream\":\"stdout\"}").replace('>', "\\u003e"),
        format!("\u{feff}$ cat job.out\n```\n{}```", LOG.replace(' ', "  ")),
        LOG.replace('\n', "\r"),
        LOG.replace('\n', " "),
    ];
    for text in texts {
        assert_eq!(seen(text.clone()), seen(LOG), "{text}");
    }
    for bytes in [utf16(format!("\u{feff}{LOG}")), [b"caf\xe9\n", LOG.as_bytes()].concat()] {
        assert_eq!(seen(bytes), seen(LOG));
    }
}

#[test]
fn output_that_runs_into_a_host_name_makes_no_new_host() {
    let torn =
        LOG.replacen("n-1:", "loadingn-1:", 1).replace("\nn-1:40:41 [1] tr", "\n1:40:41 [1] tr");
    assert_eq!(seen(torn), seen(LOG));
}

#[test]
fn containers_with_the_same_ids_stay_apart() {
    assert_eq!(read(LOG.to_owned() + &LOG.replace("n-1:", "n-2:")).unwrap().hosts.len(), 2);
}

#[test]
fn a_blanked_out_host_is_a_host() {
    for name in ["<node>", "[redacted]", "{host}", "gpu***", ""] {
        let log = read(LOG.replace("n-1:", &format!("{name}:"))).unwrap();
        assert_eq!((log.hosts.len(), log.lines.torn, log.nranks), (1, 0, Some(16)), "{name}");
    }
}

#[test]
fn the_version_decides_whether_digits_are_a_mask() {
    let cpus = |version: &str, value: &str| {
        let log = read(format!(
            "NCCL version {version}\na:1:1 [0] NCCL INFO Setting affinity for GPU 0 to {value}\n"
        ))
        .unwrap();
        Some(log.hosts[0].gpus.first()?.affinity.as_ref()?.cpus.to_string())
    };
    assert_eq!(cpus("2.26.2", "10").as_deref(), Some("4"));
    assert_eq!(cpus("2.27.5", "10").as_deref(), Some("10"));
    assert_eq!(cpus("", "0-3,8").as_deref(), Some("0-3,8"));
    assert_eq!(
        [cpus("", "10"), cpus("2.21.5", "ff,ffff"), cpus("2.21.5", "ffEpoch")],
        [None, None, None]
    );
}

#[test]
fn the_oldest_and_newest_spellings_name_the_nic() {
    for lines in [
        ["NET/IB: [0] mlx5_0:1/IB ", "Ring 00 : 3 -> 0 via NET/IB/0/GDRDMA"],
        [
            "NET/IB : Made virtual device [4] name=mlx5_0 speed=400000 ndevs=1",
            "Channel 00/0 : 0[0] -> 8[0] [receive] via NET/IB/4/GDRDMA(PCI)/flush=None",
        ],
    ] {
        let log = read(lines.map(|line| format!("a:1:1 [0] NCCL INFO {line}\n")).concat()).unwrap();
        assert_eq!(Vec::from_iter(&log.hosts[0].gpus[0].nics), ["mlx5_0"]);
    }
}

#[test]
fn other_files_are_refused_with_the_line_and_the_cause() {
    assert!(refusal("").contains("empty"));
    assert!(refusal([0; 999]).contains("not text"));
    assert!(refusal("\n<system version=\"1\">").contains("line 2: this is NCCL's topology XML"));
    assert!(
        refusal("a\r\n\r\nNCCL version 2.21.5+cuda12.4\r\n")
            .contains("line 3: this is NCCL's version")
    );
    assert!(refusal("{\"pg_config\": {}}").contains("name ends with that rank"));
    assert!(refusal("\n{\"pg_config\": {").starts_with("line 2: the JSON"));
}

#[test]
fn two_marks_may_share_a_letter() {
    let torn = format!("{LOG}n-1:40:41 [1] net.cc:9 NCCL WARNCCL INFO Connected all rings\n");
    assert_eq!(read(torn).unwrap().lines.info, read(LOG.to_owned()).unwrap().lines.info + 1);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn no_tear_makes_it_panic(at in 0..LOG.len(), length in 0..40_usize, other in "[\\[\\]:/ (){}=,é0-9a-z-]{0,9}") {
        let torn = format!("{}{other}{}", &LOG[..at], &LOG[LOG.len().min(at + length)..]);
        prop_assert!(read(torn).unwrap().lines.info >= 4);
    }
}
