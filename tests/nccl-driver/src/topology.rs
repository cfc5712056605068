//! Asks NCCL's own topology code what it chooses for each GPU of an XML file.

use std::ffi::CString;
use std::path::PathBuf;

use crate::library::{Nccl, out};

const MAX_NODES: usize = 256;
/// More than NCCL's `ncclXmlNode` takes.
const NODE_WORDS: usize = 2048;
const CHANNELS: u64 = 32;

#[derive(clap::Args)]
pub struct Options {
    library: PathBuf,
    xml: String,
    /// Ranks 0 to this, less one
    gpus: u64,
}

/// Prints a JSON array, with an object for each rank.
pub fn run(options: &Options) {
    let nccl = Nccl::load(&options.library);
    let path = CString::new(options.xml.as_str()).unwrap();
    let (mut xml, mut system) = (vec![0u64; MAX_NODES * NODE_WORDS], 0u64);
    // Its second field is the capacity.
    xml[0] = (MAX_NODES as u64) << 32;
    let xml = xml.as_mut_ptr() as u64;
    nccl.call("ncclTopoGetXmlFromFile", &[path.as_ptr() as u64, xml, 1]);
    nccl.call("ncclTopoGetSystemFromXml", &[xml, out(&mut system), 0]);
    nccl.call("ncclTopoComputePaths", &[system, 0]);
    let entries: Vec<_> =
        (0..options.gpus).map(|rank| describe(&nccl, system, rank, options.gpus)).collect();
    println!("[{}]", entries.join(","));
}

fn describe(nccl: &Nccl, system: u64, rank: u64, gpus: u64) -> String {
    let net = |channel| {
        let (mut id, mut number) = (0u64, 0i32);
        nccl.call("ncclTopoGetLocalNet", &[system, rank, channel, out(&mut id), out(&mut number)]);
        (id, number)
    };
    let (first, first_number) = net(0);
    let later =
        (1..CHANNELS).map(|channel| net(channel).1).take_while(|number| *number != first_number);
    let nets: Vec<_> = [first_number].into_iter().chain(later).collect();
    let (mut gdr, mut sender, mut mask) = (0i32, 0i32, [0u64; 16]);
    nccl.call("ncclTopoCheckGdr", &[system, rank, first, 0, out(&mut gdr)]);
    nccl.call("ncclTopoGetIntermediateRank", &[system, rank, first, out(&mut sender)]);
    nccl.call("ncclTopoGetCpuAffinity", &[system, rank, out(&mut mask)]);
    let cpus: Vec<_> = (0..1024).filter(|cpu| mask[cpu / 64] >> (cpu % 64) & 1 == 1).collect();
    let is_direct = |peer: &u64| {
        let mut p2p = 0i32;
        nccl.call("ncclTopoCheckP2p", &[0, system, rank, *peer, out(&mut p2p)]);
        *peer != rank && p2p == 1
    };
    let peers: Vec<_> = (0..gpus).filter(is_direct).collect();
    format!(
        r#"{{"nets":{nets:?},"gdr":{},"sender":{sender},"cpus":{cpus:?},"peers":{peers:?}}}"#,
        gdr != 0
    )
}
