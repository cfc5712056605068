//! The command line.

mod agent;
mod bench;
mod diff;
mod doctor;
mod early_word;
mod env;
mod export;
mod internal;
mod logs;
mod manual;
pub mod model;
mod page;
mod pin;
mod report;
mod targets;
#[cfg(test)]
mod tests;
mod top;
mod topo;
mod trace;
pub mod trace_name;
pub mod values;

use std::error::Error;
use std::io::{self, BufWriter, ErrorKind, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use commprobe_launch::LaunchError;
use commprobe_text::escape::{escape_control, say};
use commprobe_trace::OpenError;

/// The exit code of a check that ran, and found what it looks for.
const FOUND_A_FAULT: u8 = 3;

/// Shows where every microsecond of a collective's step goes, and who took it.
#[derive(Parser)]
#[command(
    name = "commprobe",
    version,
    after_help = "Start with:\n  sudo commprobe trace collective"
)]
pub struct Cli {
    /// Log what commprobe and its eBPF programs do
    #[arg(short, long, global = true)]
    verbose: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Record a job and print its report
    #[command(subcommand, after_help = "Example:\n  sudo commprobe trace collective -p 4113")]
    Trace(trace::Subject),
    Report(report::Arguments),
    Top(top::Arguments),
    Topo(topo::Arguments),
    Doctor(doctor::Arguments),
    Pin(pin::Arguments),
    Diff(diff::Arguments),
    Bench(bench::Arguments),
    Model(model::Arguments),
    Export(export::Arguments),
    Agent(agent::Arguments),
    Env(env::Arguments),
    Completions(manual::Completions),
    Man(manual::Man),
    #[command(subcommand, hide = true)]
    Internal(internal::Job),
}

/// Runs the command that this process was started with.
pub fn run() -> ExitCode {
    let cli = Cli::parse();
    commprobe_host::helper::name_thread("commprobe");
    commprobe_launch::lift_file_size_limit();
    if cli.verbose {
        env_logger::Builder::new()
            .filter_module("commprobe", log::LevelFilter::Debug)
            // A message may quote a job's own names.
            .format(|out, record| {
                writeln!(
                    out,
                    "[{}] {}",
                    record.target(),
                    escape_control(&record.args().to_string())
                )
            })
            .init();
    }
    ExitCode::from(perform(cli).unwrap_or_else(|error| fail(&error)))
}

/// Gives the exit code.
pub fn perform(cli: Cli) -> Result<u8> {
    match cli.command {
        Command::Trace(trace::Subject::Collective(arguments)) => trace::run(arguments),
        Command::Report(arguments) => report::run(&arguments),
        Command::Top(arguments) => top::run(&arguments),
        Command::Topo(arguments) => topo::run(&arguments),
        Command::Doctor(arguments) => doctor::run(&arguments),
        Command::Pin(arguments) => pin::run(&arguments),
        Command::Diff(arguments) => diff::run(&arguments),
        Command::Bench(arguments) => bench::run(&arguments),
        Command::Model(arguments) => model::run(&arguments),
        Command::Export(arguments) => export::run(&arguments).map(|()| 0),
        Command::Agent(arguments) => agent::run(arguments).map(|()| 0),
        Command::Env(arguments) => env::run(&arguments).map(|()| 0),
        Command::Completions(shell) => manual::complete(&shell, Cli::command()).map(|()| 0),
        Command::Man(page) => manual::man(&page, Cli::command()).map(|()| 0),
        Command::Internal(job) => internal::run(job).map(|()| 0),
    }
}

/// Writes a command's result, and gives its exit code. A reader that leaves early must not turn a
/// fault into a pass.
fn conclude(
    out: impl Write,
    found_fault: bool,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<u8> {
    let out = &mut BufWriter::new(out);
    match write(out).and_then(|()| out.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(anyhow::Error::new(error).context("the output is incomplete"))
        }
        _ => Ok(if found_fault { FOUND_A_FAULT } else { 0 }),
    }
}

/// The system's own words for these do not tell what to change.
fn in_plain_words(cause: &(dyn Error + 'static)) -> String {
    let error = match cause.downcast_ref() {
        Some(OpenError::Io(error)) => Some(error),
        _ => cause.downcast_ref::<io::Error>(),
    };
    match error.map(io::Error::kind) {
        Some(ErrorKind::IsADirectory) => "it is a folder, and a file is needed".to_owned(),
        Some(ErrorKind::NotADirectory) => "a file stands where a folder is needed".to_owned(),
        Some(ErrorKind::AlreadyExists) => {
            "a file is in the way: remove it, or give another name".to_owned()
        }
        _ => cause.to_string(),
    }
}

/// Prints the error, and gives its exit code.
fn fail(error: &anyhow::Error) -> u8 {
    // A reader such as `head` has seen all that it wants.
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe)
    {
        return 0;
    }
    say(&Vec::from_iter(error.chain().map(in_plain_words)).join(": "));
    error.downcast_ref::<LaunchError>().map_or(1, LaunchError::exit_code)
}
