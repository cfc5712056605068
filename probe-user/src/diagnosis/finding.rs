//! A finding, as every command reports it.

use std::fmt;

use clap::ValueEnum;
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    NarrowBinding,
    EmptyAffinity,
    ProxyCpusetSyntax,
    FarNic,
    SharedNic,
    NoGdr,
    AcsRedirect,
    IommuTranslation,
    LinkDowngrade,
    UnknownNuma,
    NumaBalancing,
    MemlockLimit,
    PortDown,
    RoceCongestion,
    NvlinkInactive,
    RailMismatch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Severity {
    Info,
    Warning,
    Critical,
}

/// In a finding on several subjects, a field that they do not all share is absent.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    pub cause: Cause,
    pub severity: Severity,
    pub host: Option<String>,
    pub rank: Option<u32>,
    pub pid: Option<u32>,
    pub tid: Option<u32>,
    /// A task's or an IRQ's name.
    pub culprit: Option<String>,
    pub cost_ns: Option<u64>,
    pub device: Option<String>,
    pub evidence: String,
    /// A line for each step, such as "Fix now: …" or "At launch: …", with commands in backticks.
    pub fix: String,
    /// What the fix gives up.
    pub risk: Option<String>,
    /// Every subject, of which the evidence may name only the first.
    pub affected: Vec<Subject>,
}

/// A host, or a process or a device on it.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Subject {
    pub host: Option<String>,
    pub rank: Option<u32>,
    pub pid: Option<u32>,
    pub device: Option<String>,
    /// What was seen of this one alone.
    pub detail: Option<String>,
}

impl Finding {
    /// One that is on nothing in particular.
    pub fn new(cause: Cause, severity: Severity, evidence: String, fix: String) -> Self {
        Self {
            cause,
            severity,
            host: None,
            rank: None,
            pid: None,
            tid: None,
            culprit: None,
            cost_ns: None,
            device: None,
            evidence,
            fix,
            risk: None,
            affected: Vec::new(),
        }
    }
}

fn write_name(value: &impl ValueEnum, out: &mut fmt::Formatter) -> fmt::Result {
    value.to_possible_value().map_or(Ok(()), |value| out.write_str(value.get_name()))
}

impl fmt::Display for Cause {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write_name(self, out)
    }
}

impl fmt::Display for Severity {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write_name(self, out)
    }
}
