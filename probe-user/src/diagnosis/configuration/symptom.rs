//! What one check saw of one subject, before alike ones are made one finding.

use std::str::FromStr;

use clap::ValueEnum;

use crate::diagnosis::{Cause, Severity, Subject};
use crate::topology::{BusId, Device};

/// In a fix, it stands for the [`Symptom::operands`] of every subject. [`plain`] text cannot hold it.
pub const OPERANDS: &str = "\0";

/// Symptoms that differ only in their subject and operands are alike.
pub struct Symptom {
    pub cause: Cause,
    pub severity: Severity,
    pub subject: Subject,
    /// Reads on from a list of subjects and a colon.
    pub evidence: String,
    pub fix: Vec<String>,
    pub risk: Option<&'static str>,
    /// Ready for the shell.
    pub operands: Vec<String>,
    /// Further names by which `--ignore` knows it.
    aliases: Vec<String>,
}

impl Symptom {
    pub fn new(
        cause: Cause,
        severity: Severity,
        subject: Subject,
        evidence: impl Into<String>,
    ) -> Self {
        let (evidence, [fix, operands, aliases]) = (evidence.into(), Default::default());
        Self { cause, severity, subject, evidence, fix, risk: None, operands, aliases }
    }

    pub fn detail(mut self, detail: impl Into<String>) -> Self {
        self.subject.detail = Some(detail.into());
        self
    }

    pub fn fix(mut self, when: &str, what: impl AsRef<str>) -> Self {
        self.fix.push(format!("{when}: {}", what.as_ref()));
        self
    }

    pub fn risk(self, risk: &'static str) -> Self {
        Self { risk: Some(risk), ..self }
    }

    pub fn operand(mut self, operand: impl ToString) -> Self {
        self.operands.push(operand.to_string());
        self
    }

    pub fn alias(mut self, name: impl ToString) -> Self {
        self.aliases.push(name.to_string());
        self
    }

    pub fn involving(mut self, device: &Device) -> Self {
        self.aliases.extend(device.bus_id.map(String::from));
        self.alias(&device.name)
    }
}

/// Text from a job or a file, short and on one line, so that it cannot pass for a step of a fix.
pub fn plain(text: &str) -> String {
    const LONGEST: usize = 200;
    let shown = text.chars().take(LONGEST).map(|c| match c {
        '`' => "\\x60".to_owned(),
        c if c.is_control() => c.escape_default().to_string(),
        c => c.to_string(),
    });
    shown.chain(text.chars().nth(LONGEST).map(|_| "…".to_owned())).collect()
}

/// Such text as one word of a command.
pub fn word(text: &str) -> String {
    shell_words::quote(&plain(text)).into_owned()
}

/// "a, b, c and 5 more".
pub fn listed<T: AsRef<str>>(names: &[T]) -> String {
    const MOST: usize = 8;
    let shown: Vec<_> = names.iter().take(MOST).map(|name| plain(name.as_ref())).collect();
    match names.len() - shown.len() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// `CAUSE` or `CAUSE:DEVICE`.
#[derive(Clone, Debug)]
pub struct Ignore {
    cause: Cause,
    device: Option<String>,
}

impl Ignore {
    pub(super) fn covers(&self, symptom: &Symptom) -> bool {
        let mut names = symptom.subject.device.iter().chain(&symptom.aliases);
        self.cause == symptom.cause
            && self.device.as_ref().is_none_or(|wanted| names.any(|name| name == wanted))
    }
}

impl FromStr for Ignore {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (cause, device) =
            text.split_once(':').map_or((text, None), |(cause, device)| (cause, Some(device)));
        let cause = <Cause as ValueEnum>::from_str(cause, true).map_err(|_| {
            let all: Vec<_> = Cause::value_variants().iter().map(Cause::to_string).collect();
            format!("the causes are {}", all.join(", "))
        })?;
        if device == Some("") {
            return Err("give a device after the colon, such as mlx5_2, or leave it out".to_owned());
        }
        let spelled = |name: &str| BusId::parse(name).map_or_else(|| name.to_owned(), String::from);
        Ok(Self { cause, device: device.map(spelled) })
    }
}
