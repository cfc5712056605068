//! Sets of CPUs, in Linux's list syntax (`0-23,48-71`) and as its masks (`ff,00ffffff`).

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

/// The kernel's largest `NR_CPUS`.
const MAX_CPUS: u16 = 8192;

pub fn parse(text: &str) -> Option<Vec<u16>> {
    let mut cpus = Vec::new();
    for range in text.trim().split(',').filter(|range| !range.is_empty()) {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last): (u16, u16) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
        if first > last || last >= MAX_CPUS || cpus.len() > usize::from(MAX_CPUS) {
            return None;
        }
        cpus.extend(first..=last);
    }
    Some(cpus)
}

/// Formats CPUs that come in ascending order.
pub fn format(cpus: impl IntoIterator<Item = impl Into<u32>>) -> String {
    let cpus: Vec<u32> = cpus.into_iter().map(Into::into).collect();
    let ranges = cpus.chunk_by(|a, b| a.checked_add(1) == Some(*b)).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    ranges.collect::<Vec<_>>().join(",")
}

/// Shown and stored as a list.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct CpuSet(BTreeSet<u16>);

impl CpuSet {
    pub fn from_list(text: &str) -> Option<Self> {
        parse(text).map(Self::from_iter)
    }

    /// Groups of 32 bits in hexadecimal, the highest first. Leading zeros may be left out.
    pub fn from_mask(text: &str) -> Option<Self> {
        let mut cpus = BTreeSet::new();
        for (index, group) in text.trim().rsplit(',').enumerate() {
            let bits = u32::from_str_radix(group, 16).ok()?;
            let first = u16::try_from(index * 32).ok().filter(|first| *first < MAX_CPUS)?;
            cpus.extend((0..32).filter(|bit| bits >> bit & 1 == 1).map(|bit| first + bit));
        }
        Some(Self(cpus))
    }

    pub fn iter(&self) -> impl Iterator<Item = u16> + '_ {
        self.0.iter().copied()
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, cpu: u16) -> bool {
        self.0.contains(&cpu)
    }

    pub fn is_subset(&self, other: &Self) -> bool {
        self.0.is_subset(&other.0)
    }

    pub fn intersection(&self, other: &Self) -> Self {
        Self(&self.0 & &other.0)
    }

    pub fn without(&self, other: &Self) -> Self {
        Self(&self.0 - &other.0)
    }
}

impl FromIterator<u16> for CpuSet {
    fn from_iter<T: IntoIterator<Item = u16>>(cpus: T) -> Self {
        Self(cpus.into_iter().collect())
    }
}

impl fmt::Display for CpuSet {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&format(self.iter()))
    }
}

impl From<CpuSet> for String {
    fn from(cpus: CpuSet) -> Self {
        cpus.to_string()
    }
}

impl TryFrom<String> for CpuSet {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Self::from_list(&text).ok_or("not a list of CPUs")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_read_back_as_written() {
        for list in ["", "3", "0-1", "0-23,48-71", "1,3,5-6"] {
            assert_eq!(format(parse(list).unwrap()), list);
        }
    }

    #[test]
    fn masks_have_their_highest_group_first() {
        let read = |mask| CpuSet::from_mask(mask).unwrap().to_string();
        assert_eq!(read("000000ff,ffff0000,00ffffff"), "0-23,48-71");
        assert_eq!(read("0f,00000001"), "0,32-35");
        assert_eq!(read("0"), "");
    }

    #[test]
    fn nonsense_is_refused() {
        for list in ["x", "3-1", "0-9999", "1-2-3"] {
            assert_eq!(parse(list), None, "{list}");
        }
        for mask in ["", "fg", "1ffffffff", "ff,,ff", &"1,".repeat(300)] {
            assert_eq!(CpuSet::from_mask(mask), None, "{mask}");
        }
    }
}
