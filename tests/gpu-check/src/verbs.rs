//! rdma-core's own ping-pong on this host's NIC, counted through the tap and through uprobes.

use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::{Bundle, json};

pub const PROGRAM: &str = "ibv_rc_pingpong";
const ITERATIONS: u64 = 200;
/// The client waits for the server to listen.
const BOTH_ENDS: &str =
    r#"timeout 60 "$@" >&2 & sleep 3; timeout 60 "$@" 127.0.0.1 >&2 && wait $!"#;

pub fn is_installed() -> bool {
    Command::new(PROGRAM).arg("--help").output().is_ok()
}

/// The flags for the NIC and the GID that the built-in collective chooses, once that has worked.
pub fn flags_for_a_nic(bundle: &Bundle) -> Result<String> {
    let sweep =
        json(&mut bundle.commprobe("bench all-reduce --transport verbs -b 1K -n 9 --json")?)?;
    let seat = &sweep["seats"][0];
    let gid = seat["gid_index"].as_u64().map(|index| format!(" -g {index}"));
    Ok(format!("-d {}{}", seat["nic"].as_str().context("no NIC")?, gid.unwrap_or_default()))
}

pub fn counted(bundle: &Bundle, probe: &str, flags: &str) -> Result<String> {
    let words = format!("trace collective --probe {probe} --force -o verbs.trace --json -- sh -c");
    let mut tracer = bundle.commprobe(&words)?;
    tracer.args([BOTH_ENDS, "sh", PROGRAM, "-n", &ITERATIONS.to_string()]).args(flags.split(' '));
    let report = json(&mut tracer)?;
    let hops = report["hops"].as_array().context("no hops")?;
    let steps = hops.iter().filter_map(|hop| hop["steps"].as_u64()).sum::<u64>();
    ensure!(steps == 2 * ITERATIONS, "{steps} of {} transfers were seen", 2 * ITERATIONS);
    Ok(format!("{steps} steps, α p50 {} ns", hops[0]["alpha_ns"]["p50"]))
}
