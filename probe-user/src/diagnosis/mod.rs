//! Names what is wrong, and how to fix it. It is pure: values in, findings out.

pub mod configuration;
mod finding;
mod traced;
mod wording;

pub use self::finding::{Cause, Finding, Severity, Subject};
pub use self::traced::{Diagnosed, diagnose, diagnose_cluster};
