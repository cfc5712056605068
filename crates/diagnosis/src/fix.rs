//! What to do about a finding.

use std::fmt;

use serde::{Serialize, Serializer};

#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
pub enum When {
    /// While the job runs.
    #[strum(to_string = "Fix now")]
    Now,
    /// It gives up more than most users would.
    #[strum(to_string = "If wanted")]
    IfWanted,
    /// It only finds out more.
    Check,
    /// It takes work on the hardware or its set-up.
    #[strum(to_string = "Fix")]
    Repair,
    #[strum(to_string = "At launch")]
    AtLaunch,
    #[strum(to_string = "At boot")]
    AtBoot,
}

/// A sentence, which may be built around a command that runs as it stands.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Action {
    before: String,
    pub command: Option<String>,
    after: String,
    /// Where the command must run, in a report of several hosts.
    pub host: Option<String>,
}

impl Action {
    pub fn run(command: impl Into<String>) -> Self {
        Self { command: Some(command.into()), ..Self::default() }
    }

    /// The command and the words after it, if the action begins with its command.
    pub fn as_command(&self) -> Option<(&str, String)> {
        let command = self.command.as_deref().filter(|_| self.before.is_empty())?;
        let host = self.host.as_ref().map(|host| format!("on {host}"));
        let after = Some(self.after.trim_start_matches([' ', ',', '.']).to_owned());
        let words = host.into_iter().chain(after.filter(|words| !words.is_empty()));
        Some((command, Vec::from_iter(words).join(", ")))
    }

    pub fn introduced_by(self, words: impl Into<String>) -> Self {
        Self { before: words.into(), ..self }
    }

    pub fn followed_by(self, words: impl Into<String>) -> Self {
        Self { after: self.after + &words.into(), ..self }
    }
}

impl From<String> for Action {
    fn from(words: String) -> Self {
        Self::default().introduced_by(words)
    }
}

impl From<&str> for Action {
    fn from(words: &str) -> Self {
        words.to_owned().into()
    }
}

impl fmt::Display for Action {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let command = self.command.as_ref().map(|command| format!("`{command}`"));
        let host = self.host.as_ref().map(|host| format!(" (on {host})"));
        let [command, host] = [command, host].map(Option::unwrap_or_default);
        write!(out, "{}{command}{}{host}", self.before, self.after)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct FixStep {
    pub when: When,
    pub action: Action,
}

impl fmt::Display for FixStep {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}: {}", self.when, self.action)
    }
}

/// As text and in JSON it has a line for each step, with commands in backticks.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Fix(pub Vec<FixStep>);

impl fmt::Display for Fix {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&Vec::from_iter(self.0.iter().map(FixStep::to_string)).join("\n"))
    }
}

impl Serialize for Fix {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(self)
    }
}
