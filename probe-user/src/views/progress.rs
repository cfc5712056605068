//! A line on the terminal that says how far long work has come, and is gone when it ends.

use std::io::{self, IsTerminal, Write};

pub struct Progress {
    is_shown: bool,
}

impl Progress {
    pub fn new() -> Self {
        let is_dumb = std::env::var_os("TERM").is_some_and(|name| name == "dumb");
        Self { is_shown: io::stderr().is_terminal() && !is_dumb }
    }

    pub fn show(&self, text: &str) {
        if self.is_shown {
            let _ = io::stderr().write_all(format!("\r{}\x1b[K", super::inert(text)).as_bytes());
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.show("");
    }
}
