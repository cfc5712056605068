//! commprobe shows where every microsecond of a collective's step goes, and who took it.
//!
//! The supported interfaces are the command line, its JSON and the trace format. Data flows one
//! way: `capture` → `trace` → `analysis` → `views`.

mod affinity;
mod agent;
mod analysis;
mod bench;
mod capture;
mod cli;
mod comparison;
mod cpu_list;
mod descriptors;
mod diagnosis;
#[cfg(any(fuzzing, clippy))]
mod fuzzing;
mod helper;
#[cfg(test)]
mod layers;
mod model;
mod parallel;
mod pin;
mod readers;
mod secret;
mod simulation;
mod terminal_text;
mod topology;
mod trace;
mod units;
mod verbs;
mod views;
mod wc_status;

pub use cli::run;
