//! Ways to show a report. All of them render the same value.

pub mod bench;
pub mod diff;
pub mod doctor;
pub mod export;
pub mod findings;
pub mod html;
pub mod json;
pub mod metrics;
pub mod model;
pub mod pin;
pub mod progress;
pub mod steps;
mod table;
pub mod terminal;
pub mod text;
pub mod top;
pub mod topo;

pub use crate::terminal_text::{inert, say};
use crate::units;

fn hop_name(from: Option<&str>, to: Option<&str>) -> String {
    format!("{} → {}", from.unwrap_or("?"), to.unwrap_or("?"))
}
