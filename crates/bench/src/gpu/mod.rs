//! CUDA's driver and the kernels, for the device and for the transports that reach its memory.

mod compiler;
mod driver;
pub mod layout;

pub use self::compiler::compile;
pub use self::driver::{Gpu, Mapped, visible_gpus};
