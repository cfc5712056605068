//! The command line's way in for the fuzz targets.

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::Path;

use anyhow::Result;
use clap::{ArgMatches, Command, CommandFactory, FromArgMatches};
use commprobe::cli::trace_name::{Instance, Pattern};
use commprobe::cli::{Cli, model, perform, values};

// Building the command line anew would take longer than most inputs do.
thread_local! {
    static DEFINITION: RefCell<Command> = RefCell::new(Cli::command());
    static PARSED: RefCell<HashMap<String, ArgMatches>> = RefCell::default();
}

fn parse<'a>(words: impl Iterator<Item = &'a str>) -> Result<ArgMatches> {
    let words = ["commprobe"].into_iter().chain(words);
    Ok(DEFINITION.with_borrow_mut(|command| command.try_get_matches_from_mut(words))?)
}

/// Runs a command. Any error is a right answer, but one in these words would fuzz nothing.
pub fn run(words: &str) -> Result<()> {
    let cli = PARSED.with_borrow_mut(|parsed| {
        if !parsed.contains_key(words) {
            parsed.insert(words.to_owned(), parse(words.split(' '))?);
        }
        anyhow::Ok(Cli::from_arg_matches(&parsed[words])?)
    })?;
    drop(perform(cli));
    Ok(())
}

/// Gives the text to each parser of an argument's value.
pub fn parse_as_every_value(text: &str) {
    use model::values::{gb_s, link, microseconds, ratio, share};
    let _ = (values::duration(text), values::bytes(text), values::budget(text));
    let _ = (microseconds(text), gb_s(text), link(text), ratio(text), share(text));
    let _ = parse(text.split('\n'));
    let name = Pattern::new(Path::new(text));
    let _ = (name.expand_among_many(&Instance::this()), name.folders());
}
