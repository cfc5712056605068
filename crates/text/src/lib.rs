//! Text for people: numbers with units, tables, and names from a job made safe for a terminal.

pub mod escape;
pub mod names;
pub mod progress;
pub mod table;
pub mod terminal;
pub mod units;
