//! `commprobe env`.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use commprobe_capture::tap;
use commprobe_launch::Environment;

/// Print shell lines that load the tap into a job, dormant until `trace collective -p` wakes it
#[derive(clap::Args)]
#[command(after_help = "Example:\n  eval \"$(commprobe env)\"; torchrun train.py")]
pub struct Arguments {
    /// Keep the library in this folder, which the job's hosts and containers must see [default: ~/.cache/commprobe]
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let mut lines = String::new();
    for (name, value) in
        tap::variables(&tap::install(arguments.dir.as_deref())?, &Environment::own())
    {
        let value = value.to_str().with_context(|| format!("{name} would not be UTF-8"))?;
        lines += &format!("export {name}={}\n", shell_words::quote(value));
    }
    Ok(io::stdout().write_all(lines.as_bytes())?)
}
