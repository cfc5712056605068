//! Keeps the reason when capture gives something up, for `-v`.

use std::fmt::Display;

pub trait OrLog<T> {
    /// `loss` says what the trace will lack of the process.
    fn or_log(self, pid: u32, loss: impl Display) -> Option<T>;
}

impl<T, E: Display> OrLog<T> for Result<T, E> {
    fn or_log(self, pid: u32, loss: impl Display) -> Option<T> {
        self.inspect_err(|error| log::info!("pid {pid}: {loss}: {error:#}")).ok()
    }
}

impl<T> OrLog<T> for Option<T> {
    fn or_log(self, pid: u32, loss: impl Display) -> Option<T> {
        if self.is_none() {
            log::info!("pid {pid}: {loss}");
        }
        self
    }
}
