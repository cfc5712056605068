//! A file that describes a host, whichever kind its content shows it to be.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use commprobe_topology::Topology;
use commprobe_topology::nccl::Settings;
use commprobe_trace::{Block, Note, Reader, SIGNATURE};
use serde::Deserialize;

use super::{TOPOLOGY_LIMIT_MIB, json, text};

/// The host, and this shell's settings with what the file shows of its job.
pub fn read(path: &Path) -> Result<(Topology, Settings)> {
    let mut settings =
        Settings::from_variables(std::env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        }));
    // It names a file on this machine, and the host is another.
    settings.variables.remove("NCCL_TOPO_FILE");
    let name =
        if path == Path::new("-") { "standard input".into() } else { path.to_string_lossy() };
    let topology = by_content(path, &mut settings)
        .with_context(|| format!("cannot read a topology from {name}"))?;
    Ok((topology, settings))
}

fn by_content(path: &Path, settings: &mut Settings) -> Result<Topology> {
    let (mut input, mut start) = (text::open(path)?, Vec::new());
    input.by_ref().take(SIGNATURE.len() as u64).read_to_end(&mut start)?;
    let whole = start.chain(input);
    let topology = if start == SIGNATURE {
        from_trace(whole, settings)?
    } else {
        let text = text::decode(&text::read_limited(whole, TOPOLOGY_LIMIT_MIB)?)?;
        from_own_json(&text).unwrap_or_else(|| super::topology(&text))?
    };
    topology.excess().map_or(Ok(topology), |excess| bail!(excess))
}

/// What `topo --json` printed.
fn from_own_json(text: &str) -> Option<Result<Topology>> {
    #[derive(Deserialize)]
    struct Stored {
        schema: u32,
        topology: Option<Topology>,
    }
    Some(json::objects::<Stored>(text, &["\"schema\""]).next()?.and_then(|stored| {
        ensure!(stored.schema == 1, "it is from a newer commprobe (schema {}). Upgrade this one", stored.schema);
        stored.topology.context("it is the JSON of another command. Give that of `commprobe topo --json`, or the trace itself")
    }))
}

fn from_trace(input: impl Read, settings: &mut Settings) -> Result<Topology> {
    let (mut reader, mut block) = (Reader::open(input)?, Block::default());
    let (mut topology, mut gpus, mut nics) = (None, BTreeMap::new(), BTreeSet::new());
    while reader.next_block(&mut block)? {
        for note in block.notes.drain(..) {
            match note {
                Note::Topology(stored) => topology = Some(*stored),
                Note::Process(process) => gpus.extend(process.gpu.map(|gpu| (process.pid, gpu))),
                Note::Connection(pair) if !pair.in_memory => {
                    nics.extend(pair.device.map(|nic| (pair.pid, nic)))
                }
                _ => {}
            }
        }
    }
    let used = nics.into_iter().filter_map(|(pid, nic)| Some((*gpus.get(&pid)?, nic)));
    settings.observed_nics = used.collect::<BTreeSet<_>>().into_iter().collect();
    match topology {
        Some(topology) => Ok(topology),
        None => {
            bail!("this trace is from a release that stored none. Run `commprobe topo` on its host")
        }
    }
}
