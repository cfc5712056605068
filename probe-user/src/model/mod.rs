//! The α-β model: a collective takes `steps × α + bytes / β`. `docs/model.md` gives the formulas.

mod collective;
pub mod curve;
pub mod fit;
mod line;
mod statistics;

pub use self::collective::{Algorithm, Collective, Operation};
pub use self::fit::Fit;
