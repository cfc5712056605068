//! Ways to show a report. All of them render the same value.

mod answer;
pub mod diff;
pub mod doctor;
pub mod findings;
mod hop_names;
mod hop_order;
pub mod html;
pub mod json;
pub mod metrics;
pub mod model;
pub mod steps;
pub mod text;
pub mod top;
pub mod topo;
