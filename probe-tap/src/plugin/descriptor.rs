//! Reads an event's descriptor in any version, and restates it for an older one as NCCL would.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};

use commprobe_abi::nccl::{ALGORITHMS, Descriptor, FUNCTIONS, PROTOCOLS, ProxyOp, event, layout};
use commprobe_abi::queue_pair::field;
use commprobe_abi::verbs::Address;

use crate::sys::read;

/// Version 1 gives each of these by its place.
const V1_FUNCTIONS: [&str; 8] =
    ["Broadcast", "Reduce", "AllGather", "ReduceScatter", "AllReduce", "SendRecv", "Send", "Recv"];
const V1_ALGORITHMS: [&str; 7] =
    ["TREE", "RING", "COLLNET_DIRECT", "COLLNET_CHAIN", "NVLS", "NVLS_TREE", "PAT"];
const V1_TYPES: [&str; 10] = [
    "ncclInt8",
    "ncclUint8",
    "ncclInt32",
    "ncclUint32",
    "ncclInt64",
    "ncclUint64",
    "ncclFloat16",
    "ncclFloat32",
    "ncclFloat64",
    "ncclBfloat16",
];
const V1_FLOAT64: u8 = 8;

/// Room for a descriptor of any version.
pub type Words = [u64; 20];

pub struct Event {
    pub version: u32,
    pub kind: u32,
    pub parent: u64,
    pub rank: u32,
    address: Address,
}

/// A collective, a send or a receive. Its names are places in the lists of `commprobe_abi::nccl`.
pub struct Task {
    /// Only before version 4.
    pub hash: Option<u64>,
    pub function: u8,
    pub algorithm: u8,
    pub protocol: u8,
    /// Of a collective its sequence number, and else the peer.
    pub number: u32,
}

/// What follows version 8's time stamps, in the arguments of a state.
#[inline(always)]
pub fn payload_of(version: u32, arguments: Address) -> Address {
    if arguments == 0 { 0 } else { field(arguments, layout::stamp_bytes(version)) }
}

fn place(names: &[&str], name: Option<&[u8]>) -> Option<u8> {
    Some(names.iter().position(|known| Some(known.as_bytes()) == name)? as u8)
}

fn text(name: Address) -> Option<&'static [u8]> {
    // SAFETY: it is called only on the fields in which NCCL passes a static string, or null.
    (name != 0).then(|| unsafe { CStr::from_ptr(name as *const c_char) }.to_bytes())
}

impl Event {
    /// # Safety
    /// `address` must hold a descriptor of this version for as long as the event is used.
    #[inline(always)]
    pub unsafe fn at(version: u32, address: Address) -> Self {
        // SAFETY: every version starts so.
        let Descriptor { kind, parent, rank } = unsafe { read(address) };
        let kind = if version <= 4 { kind as u8 as u32 } else { kind as u32 };
        Self { version, kind, parent, rank: rank as u32, address }
    }

    #[inline(always)]
    fn body(&self) -> Address {
        field(self.address, size_of::<Descriptor>() + layout::stamp_bytes(self.version))
    }

    #[inline(always)]
    fn word(&self, index: usize) -> u64 {
        if index >= layout::body_words(self.version) {
            return 0;
        }
        // SAFETY: the body is a union, of which every event has all.
        unsafe { read(field(self.body(), 8 * index)) }
    }

    #[inline(always)]
    pub fn operation(&self) -> ProxyOp {
        // SAFETY: as for a word.
        unsafe { read(self.body()) }
    }

    #[inline(always)]
    pub fn step(&self) -> u32 {
        self.word(0) as u32
    }

    /// When a kernel's channel began, on the GPU's clock.
    #[inline(always)]
    pub fn gpu_time(&self) -> Option<u64> {
        (self.version >= 4).then(|| self.word(1))
    }

    /// Of a task. The first number in a type's name is its bits, as in `ncclFloat8e4m3`.
    #[inline]
    pub fn bytes(&self) -> Option<u64> {
        let [count, datatype] = layout::count_and_type(self.version, self.kind == event::P2P);
        let name = (self.version > 1).then(|| text(self.word(datatype / 8)))??;
        let each = match name.iter().find(|letter| letter.is_ascii_digit())? {
            b'8' => 1,
            b'1' => 2,
            b'3' => 4,
            _ => 8,
        };
        self.word(count / 8).checked_mul(each)
    }

    /// Whether it is a call of the API, or a group of them, that goes into a graph.
    #[inline(always)]
    pub fn is_captured(&self) -> bool {
        let flag = match self.kind {
            event::GROUP_API => 0,
            event::P2P_API => 4,
            event::COLL_API => 5,
            _ => return false,
        };
        self.word(flag) as u8 != 0
    }

    /// Of a call of the API.
    #[inline]
    pub fn is_broadcast(&self) -> bool {
        text(self.word(0)) == Some(b"Broadcast")
    }

    #[inline]
    pub fn task(&self) -> Task {
        let (coll, p2p) = (layout::coll(self.version), layout::p2p(self.version));
        let name = |offset: usize, numbered: &[&'static str]| match self.word(offset / 8) {
            word if self.version > 1 => text(word),
            word => Some(numbered.get((word >> (offset % 8 * 8)) as u8 as usize)?.as_bytes()),
        };
        let code = |names: &[&str], offset, numbered: &[&'static str]| {
            place(names, name(offset, numbered)).unwrap_or(u8::MAX)
        };
        let hash = (self.version <= 3).then(|| self.word(layout::HASH / 8));
        if self.kind == event::P2P {
            let function = code(&FUNCTIONS, p2p.function, &V1_FUNCTIONS);
            let number = self.word(p2p.peer / 8) as u32;
            return Task { hash, function, algorithm: u8::MAX, protocol: u8::MAX, number };
        }
        Task {
            hash,
            function: code(&FUNCTIONS, coll.function, &V1_FUNCTIONS),
            algorithm: code(&ALGORITHMS, coll.algorithm, &V1_ALGORITHMS),
            protocol: code(&PROTOCOLS, coll.protocol, &PROTOCOLS),
            number: self.word(coll.sequence / 8) as u32,
        }
    }

    /// Where a task's descriptor has its group, which was its parent before version 5.
    fn group_word(&self) -> Option<usize> {
        match self.kind {
            _ if self.version < 5 => None,
            event::COLL => Some(layout::COLL_GROUP / 8),
            event::P2P => Some(layout::P2P_GROUP / 8),
            _ => None,
        }
    }

    pub fn group(&self) -> Option<u64> {
        self.group_word().map(|index| self.word(index))
    }

    /// The descriptor for a plugin of this version or an older one, with that plugin's own handles.
    pub fn restated(&self, version: u32, parent: u64, group: u64) -> Words {
        let mut body: Words = std::array::from_fn(|index| match self.group_word() {
            Some(at) if at == index => group,
            _ => self.word(index),
        });
        for newer in (version + 1..=self.version).rev() {
            body = one_version_older(newer, self.kind, body);
        }
        let parent = if version < 5 && self.group_word().is_some() { group } else { parent };
        let stamps = (0..layout::stamp_bytes(version)).step_by(8).map(|offset| {
            // SAFETY: a descriptor that is not older has the stamps too.
            unsafe { read(field(self.address, size_of::<Descriptor>() + offset)) }
        });
        filled([self.kind.into(), parent, self.rank.into()].into_iter().chain(stamps).chain(body))
    }
}

fn filled(words: impl IntoIterator<Item = u64>) -> Words {
    let mut words = words.into_iter();
    std::array::from_fn(|_| words.next().unwrap_or(0))
}

/// From version 4 on, each only adds fields at the end.
fn one_version_older(version: u32, kind: u32, body: Words) -> Words {
    let number = |names: &[&str], name, other| u64::from(place(names, text(name)).unwrap_or(other));
    match (version, kind) {
        // The communicator's name and hash came first.
        (4, event::COLL | event::P2P) => filled([0, 0].into_iter().chain(body)),
        // The traffic came after the data type.
        (3, event::COLL) => {
            filled(body.into_iter().take(9).chain([0]).chain(body.into_iter().skip(9)))
        }
        (2, event::COLL) => {
            let [name, hash, sequence, function, input, output, count, root, ..] = body;
            let [datatype, traffic, widths, algorithm, protocol] =
                [body[8], body[9], body[10], body[11], body[12]];
            let function = number(&V1_FUNCTIONS, function, 0);
            let root = root & 0xffff_ffff | number(&V1_TYPES, datatype, V1_FLOAT64) << 32;
            let choices = widths & 0xffff
                | number(&V1_ALGORITHMS, algorithm, 0) << 16
                | number(&PROTOCOLS, protocol, 0) << 24;
            filled([
                name, hash, sequence, function, input, output, count, root, 0, traffic, choices,
            ])
        }
        (2, event::P2P) => {
            let [name, hash, function, buffer, datatype, count, peer, ..] = body;
            let function = number(&V1_FUNCTIONS, function, 0);
            filled([
                name,
                hash,
                function,
                buffer,
                number(&V1_TYPES, datatype, V1_FLOAT64),
                count,
                peer,
            ])
        }
        _ => body,
    }
}
