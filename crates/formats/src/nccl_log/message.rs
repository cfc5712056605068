//! The messages that matter, in the spellings of NCCL 2.3 and later.

use commprobe_topology::BusId;
use commprobe_topology::cpu_list::CpuSet;

use super::built::{self, Crossing, Edge};
use super::{Affinity, Obstacle};

const MAX_NAME: usize = 64;
const MAX_VALUE: usize = 2048;

pub enum Message<'a> {
    Network(&'a str),
    /// By NCCL's index, the ports of each device. A merged device has several.
    Devices(Vec<(u32, Vec<String>)>),
    /// One more of them.
    Device(u32, Vec<String>),
    /// A device that stands for the named ones.
    Merged(u32, Vec<String>),
    Affinity(u32, Mask),
    Communicator(Communicator),
    Channel(Channel<'a>),
    Built(built::Line),
    Variable(&'a str, &'a str),
    /// The interface on which the ranks meet, and its address.
    Address(&'a str, &'a str),
    Obstacle(Obstacle),
    /// Whether a NIC can do GPUDirect RDMA.
    GdrNic(bool),
    /// A channel inside the host, which comes after the affinity.
    LocalChannel,
    /// It begins like one of the others, and does not end like it.
    Torn,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mask {
    Read(Affinity),
    /// Digits that are a hexadecimal mask up to 2.26, and a list of CPUs from 2.27.
    Ambiguous(String),
}

pub struct Communicator {
    pub rank: u32,
    pub nranks: u32,
    /// The prefix has the thread's, and a thread that only ends communicators has chosen none.
    pub cuda: Option<u32>,
    pub nvml: Option<u32>,
    pub bus_id: Option<BusId>,
    pub stage: Stage,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    Started,
    Destroyed,
    Aborted,
    Other,
}

pub struct Channel<'a> {
    pub network: &'a str,
    pub edge: Option<Edge>,
    pub crossing: Crossing,
    pub is_send: bool,
    pub has_gdr: bool,
}

pub fn parse(text: &str) -> Option<Message<'_>> {
    let after = |start: &str| text.strip_prefix(start);
    let whole = if text.contains("via NET/") {
        channel(text).map(Message::Channel)
    } else if text.contains(" via P2P") || text.contains(" via SHM") {
        Some(Message::LocalChannel)
    } else if let Some(rest) = after("Setting affinity for GPU ") {
        old_affinity(rest)
    } else if let Some((_, rest)) = text.split_once("Affinity for GPU ") {
        new_affinity(rest)
    } else if let Some(name) = after("Using network ").or(after("Using internal Network ")) {
        (name.len() <= MAX_NAME).then_some(Message::Network(name))
    } else if let Some(rest) = after("Bootstrap : Using ").or(after("Bootstrap: Using ")) {
        return address(rest);
    } else if text.starts_with("Failed to open libibverbs") {
        Some(Message::Obstacle(Obstacle::NoLibibverbs))
    } else if text.starts_with("NET/IB : No device found") {
        Some(Message::Obstacle(Obstacle::NoDevice))
    } else if text.starts_with("NET/")
        && text.contains(" GPU Direct RDMA ")
        && text.contains(" for HCA ")
    {
        Some(Message::GdrNic(!text.contains("Disabled")))
    } else if let Some(rest) =
        after("NET/IB : Using").filter(|rest| !rest.starts_with(" interface"))
    {
        rest.split_once(';').and_then(|(list, _)| devices(list)).map(Message::Devices)
    } else if let Some(rest) = after("NET/IB: [") {
        let (index, port) = rest.split_once("] ")?;
        Some(Message::Device(index.parse().ok()?, vec![port_of(port)?]))
    } else if let Some(rest) = after("NET/IB : Made virtual device [") {
        let (index, rest) = rest.split_once("] name=")?;
        let names = rest.split_once(" speed=")?.0;
        let names = (names.len() <= 4 * MAX_NAME).then(|| names.split('+').map(str::to_owned))?;
        Some(Message::Merged(index.parse().ok()?, names.collect()))
    } else if text.contains("comm 0x") && text.contains(" nranks ") {
        communicator(text).map(Message::Communicator)
    } else {
        return variable(text).or_else(|| built::parse(text).map(Message::Built));
    };
    Some(whole.filter(is_plausible).unwrap_or(Message::Torn))
}

/// `eth0:10.0.0.1<0>`.
fn address(text: &str) -> Option<Message<'_>> {
    let text = text.strip_prefix("[0]").unwrap_or(text);
    let (interface, address) = text.split_once('<')?.0.split_once(':')?;
    (interface.len().max(address.len()) <= MAX_NAME).then_some(Message::Address(interface, address))
}

/// The one that ends a list of devices.
pub fn listed_address(text: &str) -> Option<Message<'_>> {
    address(text.split_once("; OOB ")?.1)
}

/// NCCL's sets of CPUs have a fixed size, which also bounds the memory that a log can take.
fn is_plausible(message: &Message) -> bool {
    let Message::Affinity(_, Mask::Read(Affinity { cpus, near_gpu, allowed })) = message else {
        return true;
    };
    [cpus]
        .into_iter()
        .chain(near_gpu)
        .chain(allowed)
        .all(|set| set.len() <= libc::CPU_SETSIZE as usize)
}

/// Such as `2.19.3+cuda12.3`, from a line with or without a prefix.
pub fn version(text: &str) -> Option<&str> {
    let rest = text.split_once("CCL version ")?.1.trim_start_matches([':', ' ']);
    let word =
        rest.split(|c: char| !c.is_ascii_alphanumeric() && !matches!(c, '.' | '+')).next()?;
    let word = word.trim_end_matches('.');
    (release(word).is_some() && word.len() <= MAX_NAME).then_some(word)
}

/// A version's major and minor number.
pub fn release(version: &str) -> Option<(u32, u32)> {
    let mut numbers = version.split('.').map(|part| part.parse().ok());
    let release = (numbers.next()??, numbers.next()??);
    numbers.next().map(|_| release)
}

/// `… [send] via NET/IB/0(1)/GDRDMA/Shared`. Suffixes that a later version adds are let through,
/// but only after GDRDMA can they be told from another program's output.
fn channel(text: &str) -> Option<Channel<'_>> {
    let (ends, route) = text.split_once("via NET/")?;
    // RCCL adds the communicator.
    let route = route.split_once(" comm 0x").map_or(route, |parts| parts.0);
    let mut parts = route.split('/');
    let (network, device) = (parts.next()?, parts.next()?);
    let (device, relay) =
        device.split_once('(').map_or((device, None), |(own, relay)| (own, Some(relay)));
    let relay = match relay {
        Some(relay) => Some(relay.strip_suffix(')')?.parse().ok()?),
        None => None,
    };
    let has_gdr = route.contains("/GDRDMA");
    let is_whole =
        (ends.starts_with("Channel ") || ends.starts_with("Ring ") || ends.starts_with("CollNet "))
            && network.len() <= MAX_NAME
            && (has_gdr || parts.all(|part| part == "Shared" || part.starts_with("flush=")));
    let crossing = Crossing { net: device.parse().ok()?, relay };
    let (edge, is_send) = (built::edge(ends), ends.contains("[send]"));
    is_whole.then_some(Channel { network, edge, crossing, is_send, has_gdr })
}

/// NCCL prints whole bytes, in groups of four.
pub fn hexadecimal_mask(text: &str) -> Option<CpuSet> {
    let mut groups = text.split(',');
    let is_whole = groups.next()?.len().is_multiple_of(2) && groups.all(|group| group.len() == 8);
    CpuSet::from_mask(text).filter(|cpus| is_whole && !cpus.is_empty())
}

fn old_affinity(text: &str) -> Option<Message<'_>> {
    let (gpu, value) = text.split_once(" to ")?;
    let has_leading_zero = value
        .split(',')
        .any(|group| group.len() > 1 && group.starts_with('0') && !group.starts_with("0-"));
    let list = CpuSet::from_list(value).filter(|cpus| !cpus.is_empty() && !has_leading_zero);
    let mask = match (hexadecimal_mask(value), list) {
        (Some(_), Some(_)) => Mask::Ambiguous(value.to_owned()),
        (None, Some(_)) if !value.contains('-') => Mask::Ambiguous(value.to_owned()),
        (mask, list) => Mask::Read(Affinity { cpus: mask.or(list)?, ..Affinity::default() }),
    };
    Some(Message::Affinity(gpu.parse().ok()?, mask))
}

/// `0 is 0-3. (GPU affinity = 0-23 ; CPU affinity = 0-3).`
fn new_affinity(text: &str) -> Option<Message<'_>> {
    let (gpu, rest) = text.split_once(" is ")?;
    let (cpus, rest) = rest.split_once(". (GPU affinity =")?;
    let sets = rest.split_once(')')?.0;
    let (near, allowed) = match sets.split_once("; CPU affinity =") {
        Some((near, allowed)) => (near, Some(CpuSet::from_list(allowed)?)),
        None => (sets, None),
    };
    let cpus = CpuSet::from_list(if cpus.starts_with("empty") { "" } else { cpus })?;
    let affinity = Affinity { cpus, near_gpu: Some(CpuSet::from_list(near)?), allowed };
    Some(Message::Affinity(gpu.parse().ok()?, Mask::Read(affinity)))
}

fn port_of(text: &str) -> Option<String> {
    let port = text.trim_matches([' ', ',', '}']);
    (port.contains(':') && port.len() <= MAX_NAME && !port.contains(' ')).then(|| port.to_owned())
}

/// `[0]mlx5_0:1/IB [1]={[1] mlx5_1:1/IB, [2] mlx5_2:1/IB} [RO]`.
fn devices(list: &str) -> Option<Vec<(u32, Vec<String>)>> {
    let mut devices: Vec<(u32, Vec<String>)> = Vec::new();
    let mut is_inside = false;
    for entry in list.split('[').skip(1).filter(|entry| !entry.starts_with("RO]")) {
        let (index, rest) = entry.split_once(']')?;
        if !is_inside {
            devices.push((index.parse().ok()?, Vec::new()));
        }
        if rest == "={" {
            is_inside = true;
        } else {
            devices.last_mut()?.1.push(port_of(rest)?);
            is_inside &= !rest.contains('}');
        }
    }
    (list.len() <= 2 * MAX_VALUE).then_some(devices)
}

fn communicator(text: &str) -> Option<Communicator> {
    let words: Vec<_> = text.split(' ').collect();
    // A value that ends the line may have been cut.
    let value = |key: &str| words.windows(3).find(|three| three[0] == key).map(|three| three[1]);
    let bus_id =
        value("busId").and_then(|id| BusId::from_number(u64::from_str_radix(id, 16).ok()?));
    let stages = [
        ("Destroy COMPLETE", Stage::Destroyed),
        ("Abort COMPLETE", Stage::Aborted),
        ("COMPLETE", Stage::Started),
    ];
    Some(Communicator {
        cuda: value("cudaDev").and_then(|number| number.parse().ok()),
        rank: value("rank")?.parse().ok()?,
        nranks: value("nranks")?.parse().ok()?,
        nvml: value("nvmlDev").and_then(|number| number.parse().ok()),
        bus_id,
        stage: stages.iter().find(|it| text.contains(it.0)).map_or(Stage::Other, |it| it.1),
    })
}

fn variable(text: &str) -> Option<Message<'_>> {
    let (name, rest) = text.split_once(' ').filter(|pair| pair.0.starts_with("NCCL_"))?;
    let value = match rest.strip_prefix("= ") {
        Some(rest) => rest.split_once(": ")?.0,
        None => {
            ["set by environment to ", "set to "].iter().find_map(|verb| rest.strip_prefix(verb))?
        }
    };
    (value.len() <= MAX_VALUE).then(|| Message::Variable(name, value.trim_end_matches('.')))
}
