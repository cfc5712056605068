//! The α-β model: a collective takes `steps × α + bytes / β`. `docs/reference/model.md` gives the formulas.
//!
//! A reader gives a `run`, `fit` gives its α and β, and `assessment` holds them against the link.
//! `store` keeps them, `figures` gathers them, and `predict` turns them into a time.

pub mod assessment;
pub mod benchmarks;
mod collective;
pub mod curve;
pub mod figures;
pub mod fit;
pub mod healthy;
mod line;
pub mod medians;
pub mod place;
pub mod predict;
pub mod run;
pub mod statistics;
pub mod store;
#[cfg(test)]
mod tests;

pub use self::collective::{Algorithm, Collective, Operation, Sides};
pub use self::fit::Fit;
