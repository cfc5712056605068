//! Runs a command with the user, environment, limits, signals and streams that it would have had
//! without commprobe.

mod command;
mod environment;
mod inheritance;
mod job;
pub mod signals;
mod sudo;
mod user;

pub use self::command::{Launch, LaunchError, leave_pipes_to_command};
pub use self::environment::Environment;
pub use self::inheritance::lift_file_size_limit;
pub use self::job::Job;
pub use self::user::{Invoker, as_invoker};
