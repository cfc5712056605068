//! Learns this host's providers before a job starts, by opening each device in a helper process.

use std::process::Stdio;
use std::sync::Arc;

use anyhow::{Context, Result};
use commprobe_host::code::Code;
use commprobe_host::heap::ProcessMemory;
use commprobe_host::helper;
use commprobe_host::reasons::OrLog;
use commprobe_host::verbs::{Library, Nic};
use commprobe_launch::Invoker;

use super::sites::{Function, Site};
use super::tables::{context_sites, queue_pair_sites};

/// `IBV_QP_EX_WITH_*`: all that is probed, and then only writes, sends and reads.
const SEND_OPERATIONS: [u64; 2] = [0x27f, 0x1f];

/// Runs the helper, which sees the libraries that a launched command will.
pub fn run() -> Vec<Site> {
    let mut command = helper::command("survey");
    Invoker::find().inspect(|invoker| invoker.apply_to(&mut command));
    let sites =
        command.stdin(Stdio::null()).output().map_err(anyhow::Error::from).and_then(|output| {
            serde_json::from_slice(&output.stdout)
                .with_context(|| String::from_utf8_lossy(&output.stderr).trim().to_owned())
        });
    sites.or_log(std::process::id(), "the host's verbs providers are unknown").unwrap_or_default()
}

/// The helper's side: prints the sites, or nothing where there is no device.
pub fn survey_providers() -> Result<()> {
    let pid = std::process::id();
    let library = Arc::new(Library::load()?);
    let nics: Vec<_> = Nic::each(library.clone()).collect();
    let (memory, code) =
        ProcessMemory::open(pid).zip(Code::of(pid)).context("cannot read /proc")?;
    let mut sites = Vec::new();
    for nic in &nics {
        sites.extend(context_sites(&memory, &code, nic.context));
        let Some(cq) = nic.extended_cq().or_else(|| nic.cq().ok()) else { continue };
        let qp = SEND_OPERATIONS.into_iter().find_map(|flags| cq.extended_qp(flags));
        let qp = qp.or_else(|| cq.qp().ok());
        // mlx5 has a stub for `wr_complete` until the queue pair can send. Nothing is sent.
        if let Some((qp, port)) = qp.as_ref().zip(nic.active_port(None)) {
            let _ = qp.connect(&port, &qp.endpoint(&port));
        }
        sites.extend(
            qp.and_then(|qp| queue_pair_sites(&memory, &code, qp.address)).unwrap_or_default(),
        );
    }
    if !sites.is_empty() {
        // By name, aya would find the first symbol, which may be the stub of version 1.0.
        sites.extend(Site::of_verbs(&code, Function::ModifyQp, library.modify_qp as usize as u64));
        sites.extend(Site::of_verbs(
            &code,
            Function::GetDeviceList,
            library.get_device_list as usize as u64,
        ));
    }
    Ok(serde_json::to_writer(std::io::stdout(), &sites)?)
}
