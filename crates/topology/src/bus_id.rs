//! The address of a PCI function.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(into = "String", try_from = "String")]
pub struct BusId {
    domain: u32,
    bus: u8,
    device: u8,
    function: u8,
}

impl BusId {
    /// Reads `0000:3b:00.1`, in either case and with a domain of any length, as NVML has.
    pub fn parse(text: &str) -> Option<Self> {
        let (slot, function) = text.trim().split_once('.')?;
        let mut parts = slot.split(':');
        let id = Self {
            domain: u32::from_str_radix(parts.next()?, 16).ok()?,
            bus: u8::from_str_radix(parts.next()?, 16).ok()?,
            device: u8::from_str_radix(parts.next()?, 16).ok()?,
            function: u8::from_str_radix(function, 16).ok()?,
        };
        parts.next().is_none().then_some(id)
    }

    /// For a device whose source gives no addresses.
    pub(crate) fn made_up(level: u8, number: usize) -> Self {
        Self { domain: number as u32, bus: level, ..Self::default() }
    }

    /// Reads NCCL's number for an address.
    pub fn from_number(id: u64) -> Option<Self> {
        let (bus, device, function) = ((id >> 12) as u8, (id >> 4) as u8, id as u8 & 0xf);
        Some(Self { domain: (id >> 20).try_into().ok()?, bus, device, function })
    }

    /// What the functions of one card have in common.
    pub fn slot(self) -> Self {
        Self { function: 0, ..self }
    }
}

impl fmt::Display for BusId {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { domain, bus, device, function } = self;
        write!(out, "{domain:04x}:{bus:02x}:{device:02x}.{function:x}")
    }
}

impl From<BusId> for String {
    fn from(id: BusId) -> Self {
        id.to_string()
    }
}

impl TryFrom<String> for BusId {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Self::parse(&text).ok_or("not a PCI bus id")
    }
}

#[cfg(test)]
mod tests {
    use super::BusId;

    #[test]
    fn every_spelling_gives_the_kernels() {
        for text in ["0000:3b:00.1", "00000000:3B:00.1", " 0:3b:0.1\n"] {
            assert_eq!(BusId::parse(text).unwrap().to_string(), "0000:3b:00.1");
        }
        for text in ["", "pci0000:00", "3b:00.1", "0000:3b:00", "0000:100:00.0", "0:0:0:0.0"] {
            assert_eq!(BusId::parse(text), None, "{text}");
        }
    }
}
