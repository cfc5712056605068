//! The command line as a whole: what has been released, and what the help and the docs show of it.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use clap::{Command, CommandFactory, Parser};

use super::Cli;

fn checkout() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
}

/// Each public command, with the words that lead to it.
fn commands(words: String, command: &Command) -> Vec<(String, Command)> {
    let inner = command.get_subcommands().filter(|it| !it.is_hide_set());
    let inner = inner.flat_map(|it| commands(format!("{words} {}", it.get_name()), it));
    [(words.clone(), command.clone())].into_iter().chain(inner).collect()
}

fn all_commands() -> Vec<(String, Command)> {
    commands("commprobe".to_owned(), &Cli::command())
}

#[test]
fn the_released_commands_flags_and_values_are_all_there() {
    let offered = BTreeSet::from_iter(all_commands().into_iter().map(|(words, command)| {
        let arguments = command.get_arguments().filter(|it| !it.is_hide_set()).map(|argument| {
            let short = argument.get_short().map(|letter| format!("-{letter}"));
            let names =
                short.into_iter().chain(argument.get_long().map(|name| format!("--{name}")));
            let values = argument.get_possible_values();
            let values = values
                .iter()
                .map(|it| it.get_name())
                .filter(|_| argument.get_action().takes_values());
            let (names, values) =
                (Vec::from_iter(names).join(","), Vec::from_iter(values).join("|"));
            match (names.is_empty(), values.is_empty()) {
                (true, true) => " ARG".to_owned(),
                (false, false) => format!(" {names}={values}"),
                _ => format!(" {names}{values}"),
            }
        });
        words + &String::from_iter(arguments)
    }));
    let released = fs::read_to_string(checkout().join("tests/fixtures/command-line.txt")).unwrap();
    let offered = Vec::from_iter(offered).join("\n");
    assert!(
        offered == released.trim_end(),
        "add to the fixture, and take nothing from it:\n{offered}"
    );
}

/// The commprobe commands in lines of shell, up to a comment, pipe or redirection.
fn invocations(text: &str) -> Vec<Vec<String>> {
    let invocation = |line: &str| {
        let rest = &line[line.find("commprobe ")?..];
        let rest = rest.split(['#', '|', '>', ')', '\'']).next().filter(|_| !line.contains('%'));
        let words = rest.unwrap_or(&line[line.find("commprobe ")?..]).split(" >").next()?;
        shell_words::split(&words.replace("PID", "1")).ok()
    };
    text.lines().filter_map(invocation).collect()
}

#[track_caller]
fn assert_accepted(words: &[String]) {
    Cli::try_parse_from(words).map(drop).unwrap_or_else(|error| panic!("{words:?}: {error}"));
}

#[test]
fn each_help_has_an_example_that_is_accepted() {
    for (words, command) in all_commands() {
        let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
        let indented = help.lines().filter(|line| line.starts_with("  "));
        let examples = invocations(&Vec::from_iter(indented).join("\n"));
        assert!(!examples.is_empty(), "`{words} --help` has no example");
        examples.iter().for_each(|words| assert_accepted(words));
    }
}

fn pages() -> impl Iterator<Item = PathBuf> {
    let folders = ["", "docs", "docs/guide", "docs/reference", "docs/internals"];
    let entries = folders.into_iter().flat_map(|it| fs::read_dir(checkout().join(it)).unwrap());
    entries.map(|entry| entry.unwrap().path()).filter(|it| it.extension() == Some("md".as_ref()))
}

#[test]
fn each_link_in_the_docs_leads_somewhere() {
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches(['#', ' ']).to_lowercase().replace(' ', "-");
        words.replace(|c: char| !c.is_alphanumeric() && c != '-', "")
    };
    for page in pages() {
        let text = fs::read_to_string(&page).unwrap();
        let links = text.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_heading = || {
                let text = fs::read_to_string(&target).unwrap();
                text.lines().any(|line| line.starts_with('#') && anchor(line) == heading)
            };
            assert!(target.exists() && (heading.is_empty() || has_heading()), "{page:?}: {link}");
        }
    }
}

#[test]
fn each_command_in_the_docs_is_accepted() {
    let mut count = 0;
    for page in pages() {
        let text = fs::read_to_string(page).unwrap();
        let blocks = text.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next());
        let lines = blocks.flat_map(str::lines).filter(|line| !line.starts_with("kubectl"));
        for words in
            lines.chain(text.lines().filter(|it| it.starts_with("$ "))).flat_map(invocations)
        {
            assert_accepted(&words);
            count += 1;
        }
    }
    assert!(count > 50, "{count}");
}
