//! Names what is wrong, how to fix it, and whether a change helped. It is pure: values in, findings out.

pub mod comparison;
pub mod configuration;
mod finding;
mod traced;
mod wording;

pub use self::finding::{Cause, Finding, Severity, Subject};
pub use self::traced::{Diagnosed, diagnose, diagnose_cluster};
