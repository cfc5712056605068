//! How long `topo channels` takes.

use std::fs;
use std::process::Command;
use std::time::Instant;

use anyhow::Result;
use commprobe_simulator::topologies;
use serde_json::json;

use super::jobs::{Bench, quietly};
use super::{median, show};

pub fn of_eight_gpus(bench: &Bench) -> Result<()> {
    let (file, mut all_ms) = (bench.scratch.join("host.json"), Vec::new());
    for host in (0..).map(topologies::random).filter(|host| host.gpus.len() == 8).take(300) {
        fs::write(&file, json!({ "schema": 1, "topology": host }).to_string())?;
        let start = Instant::now();
        quietly(Command::new(&bench.commprobe).args(["topo", "channels", "--from"]).arg(&file))?;
        all_ms.push(start.elapsed().as_secs_f64() * 1e3);
    }
    let longest_ms = all_ms.iter().copied().fold(0.0, f64::max);
    let measured = format!("{:.0} ms, and {longest_ms:.0} ms at worst", median(all_ms));
    show("topo channels: 300 random hosts of 8 GPUs", measured, "a second", longest_ms < 1e3);
    Ok(())
}
