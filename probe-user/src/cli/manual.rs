//! `commprobe completions` and `commprobe man`, which are made from the command line's definition.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Command;
use clap_complete::Shell;

/// Print a shell's completions
#[derive(clap::Args)]
#[command(after_help = "Example:\n  source <(commprobe completions bash)")]
pub struct Completions {
    shell: Shell,
}

/// Print the manual page, or that of one command
#[derive(clap::Args)]
#[command(after_help = "Examples:
  commprobe man trace collective | man -l -
  sudo commprobe man --dir /usr/local/share/man/man1")]
pub struct Man {
    /// Such as `trace collective`
    command: Vec<String>,
    /// Write every page into this folder instead
    #[arg(long, conflicts_with = "command")]
    dir: Option<PathBuf>,
}

/// The generators would offer the hidden commands too.
fn public(all: Command) -> Command {
    let shown = all.get_subcommands().filter(|command| !command.is_hide_set());
    Command::new("commprobe")
        .version(env!("CARGO_PKG_VERSION"))
        .about(all.get_about().cloned().unwrap_or_default())
        .after_help(all.get_after_help().cloned().unwrap_or_default())
        .args(all.get_arguments())
        .subcommands(shown)
        .subcommand_required(true)
        .disable_help_subcommand(true)
}

pub fn complete(arguments: &Completions, all: Command) -> Result<()> {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(arguments.shell, &mut public(all), "commprobe", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

pub fn man(arguments: &Man, all: Command) -> Result<()> {
    let mut command = public(all);
    command.build();
    if let Some(folder) = &arguments.dir {
        return fs::create_dir_all(folder)
            .and_then(|()| write_pages(&command, folder))
            .with_context(|| format!("cannot write the pages to {}", folder.display()));
    }
    for name in &arguments.command {
        let unknown = || format!("there is no command {name}: `commprobe --help` lists them");
        command = command.find_subcommand(name).cloned().with_context(unknown)?;
    }
    Ok(page(command).render(&mut io::stdout())?)
}

fn page(command: Command) -> clap_mangen::Man {
    clap_mangen::Man::new(command).source(concat!("commprobe ", env!("CARGO_PKG_VERSION")))
}

fn write_pages(command: &Command, folder: &Path) -> io::Result<()> {
    command.get_subcommands().try_for_each(|inner| write_pages(inner, folder))?;
    page(command.clone()).generate_to(folder).map(drop)
}
