//! Files as people save and paste them.

use std::fs::{self, File};

use serde_json::Value;

use crate::support::topo::{described, lines};
use crate::support::{Scratch, succeeded};

trials! {
    pasted_text_reads_like_the_clean_one,
    torn_and_wrapped_matrices_are_put_together,
    what_cannot_be_trusted_is_refused_by_line,
    input_past_the_limits_is_refused,
}

const MATRIX: &str = "\
\tGPU0\tGPU1\tNIC0\tNIC1\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID
GPU0\t X \tNV4\tPIX\tSYS\t0-3,8-11\t0\t\tN/A
GPU1\tNV4\t X \tSYS\tPXB\t4-7\t1\t\tN/A
NIC0\tPIX\tSYS\t X \tSYS
NIC1\tSYS\tPXB\tSYS\t X

Legend:

  X    = Self

NIC Legend:

  NIC0: mlx5_4
  NIC1: mlx5_2
";

const XML: &str = r#"<system version="1">
  <cpu numaid="0" affinity="0000000f">
    <pci busid="0000:01:00.0" class="0x060400" link_speed="16 GT/s" link_width="16">
      <pci busid="0000:03:00.0" class="0x030200"/>
      <pci busid="0000:04:00.0" class="0x020700"><nic><net name="mlx5_0" speed="200000"/></nic></pci>
    </pci>
  </cpu>
</system>
"#;

#[track_caller]
fn read(contents: impl AsRef<[u8]>) -> Value {
    let scratch = Scratch::new();
    fs::write(scratch.path("host"), contents).unwrap();
    described("--from", scratch.path("host"), "")
}

fn each_line(text: &str, change: impl Fn(&str) -> String) -> String {
    text.lines().map(|line| change(line) + "\n").collect()
}

fn pasted_text_reads_like_the_clean_one() {
    let gpus = lines(&read(MATRIX)["gpus"], "cpus numa_node nearest_nics nearest_class");
    assert_eq!(gpus, ["0-3,8-11 0 mlx5_4 PIX", "4-7 1 mlx5_2 PXB"]);
    let own_json = format!("{:#}\n", read(XML));
    for text in [MATRIX, XML, &own_json] {
        let (clean, scratch) = (read(text), Scratch::new());
        let utf16 = format!("\u{feff}{}", text.replace('\n', "\r\n"))
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect();
        let pasted = [
            format!("\u{feff}{}", text.replace('\n', "\r\n")),
            text.replace('\t', "    ").replace(' ', "\u{a0}"),
            each_line(text, |line| format!("\x1b[4m{line}\x1b[0m")),
            format!("me@node07:~$ cat host\n{text}me@node07:~$ "),
            format!(
                "GPU0 and GPU1 are slow, <sigh>.\nGPU 0: H100\n\n```text\n{text}```\nNIC0: is it you?\n"
            ),
            text.replace('\n', "\n\n"),
        ];
        for variant in pasted.map(String::into_bytes).into_iter().chain([utf16]) {
            assert!(read(&variant) == clean, "{}", String::from_utf8_lossy(&variant));
        }
        fs::write(scratch.path("host"), text).unwrap();
        let mut piped = scratch.command("topo --json --from -");
        let printed =
            succeeded(piped.stdin(File::open(scratch.path("host")).unwrap()).output().unwrap());
        assert_eq!(serde_json::from_str::<Value>(&printed).unwrap(), clean);
    }
    assert_eq!(read(each_line(XML, |line| format!("> {line}"))), read(XML));
}

fn torn_and_wrapped_matrices_are_put_together() {
    let table = each_line(MATRIX, |line| format!("| {} |", line.replace('\t', " | ")));
    for variant in [
        table.replacen("|\n", "|\n|---|:---:|---|\n", 1).replace("GPU1", "**GPU1**"),
        each_line(MATRIX, |line| format!("[rank0]: 2026-01-02 12:00:01 {line}")),
        MATRIX.replace("\nGPU1", "\nepoch 3 done\nGPU1"),
        MATRIX
            .replace("\tCPU Affinity", "\nCPU Affinity")
            .replace("\tSYS\t0-3", "\nSYS\t0-3")
            .replace("\t4-7", "\n4-7"),
        format!("{MATRIX}\n$ nvidia-smi topo -mp\n{}", MATRIX.replace("NV4", "SYS")),
    ] {
        assert!(read(&variant) == read(MATRIX), "{variant}");
    }
}

#[track_caller]
fn assert_refused(contents: impl AsRef<[u8]>, message: &str) {
    let scratch = Scratch::new();
    fs::write(scratch.path("host"), contents).unwrap();
    let output = scratch.command("topo --from host").output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(1) && said.contains(message), "{said}");
}

fn what_cannot_be_trusted_is_refused_by_line() {
    let from_line = |text: &str, first| text.lines().skip(first).collect::<Vec<_>>().join("\n");
    for (contents, message) in [
        (
            MATRIX.replace("\tNV4\tPIX", "\tPIX"),
            "line 2: the row of GPU0 has 3 cells for 4 columns",
        ),
        (MATRIX.replacen("PXB", "PXQ", 1), "line 3: \"PXQ\""),
        (MATRIX.replacen("PXB", "PIX", 1), "line 5: mlx5_2 and GPU1 disagree"),
        (MATRIX.replace("NIC1\tSYS\tPXB\tSYS\t X", ""), "line 4: no row for NIC1"),
        (MATRIX.replace("4-7", "4-"), "line 3: \"4-\" is no list of CPUs"),
        (MATRIX.replace("\t4-7\t1\t\tN/A", "\t4"), "line 3: the row of GPU1 is cut short"),
        (from_line(MATRIX, 1), "line 1: this row has no header"),
        (MATRIX.to_owned() + &MATRIX.replace("PXB", "PIX"), "line 16: a matrix of another host"),
        (XML.replace("</system>", ""), "ends before </system>"),
        (XML.replace("</nic>", ""), "line 5: broken XML"),
        (XML.replace("0000000f", "all"), "line 2: <cpu> has an unreadable affinity"),
        (XML.replace("0000:04", "0000:03"), "line 5: <pci> repeats the bus id"),
        (XML.repeat(2), "line 9: a second <system>"),
        (from_line(XML, 1), "line 1: this is a part of NCCL's XML"),
        ("\nnode:1:1 [0] NCCL INFO Bootstrap".to_owned(), "line 2: this is an NCCL log"),
        ("{\"schema\": 1, \"hops\": []}".to_owned(), "JSON of another command"),
        (" \n".to_owned(), "it is empty"),
    ] {
        assert_refused(contents, message);
    }
    assert_refused((0..=255).cycle().take(4096).collect::<Vec<u8>>(), "not text");
}

fn input_past_the_limits_is_refused() {
    let host = |inner: String| format!("<system><cpu numaid=\"0\">{inner}</cpu></system>");
    assert_refused(vec![b'x'; 17 << 20], "limit of 16 MiB");
    assert_refused(host("<pci>".repeat(100_000)), "nested more than 32 deep");
    assert_refused(host("<a/>".repeat(200_000)), "more than 100000 XML nodes");
    assert_refused(
        host(
            (0..300).map(|at| format!("<pci busid=\"{at}:0:0.0\" class=\"0x030200\"/>")).collect(),
        ),
        "more than 256",
    );
    assert_refused(
        host((0..40_000).map(|at| format!("<nic><net name=\"{at}\"/></nic>")).collect()),
        "more than 256",
    );
    assert_refused(
        format!("<!DOCTYPE a [<!ENTITY b \"c\">]>{}", host("&b;".to_owned())),
        "broken XML",
    );
    let mut looped = read(XML);
    looped["topology"]["pci"][0]["parent"] = "0000:03:00.0".into();
    assert_refused(format!("{looped:#}"), "PCI tree");
}
