//! Names what is wrong, how to fix it, and whether a change helped. It is pure: values in, findings out.

pub mod comparison;
mod completion;
pub mod configuration;
mod finding;
mod fix;
mod owners;
mod stack;
mod traced;
mod wording;

pub use self::finding::{Bandwidth, Finding, FindingKind, Identity, Reason, Severity, Subject};
pub use self::fix::{Action, Fix, FixStep, When};
pub use self::stack::{Counts, StackFrame, StackGroup};
pub use self::traced::{
    Diagnosed, Outcome, Problem, Verdict, diagnose, diagnose_cluster, stands_still,
};
