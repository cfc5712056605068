//! What one check saw of one subject, before alike ones are made one finding.

use std::str::FromStr;

use commprobe_topology::{BusId, Device};
use strum::VariantArray;

use super::pricing::Remedy;
use crate::{Action, Bandwidth, FindingKind, Fix, FixStep, Severity, Subject, When};

/// Is given the operands of every subject that has the symptom.
type Template = Box<dyn Fn(&str) -> Action>;

/// Symptoms that differ only in their subject and operands are alike.
pub struct Symptom {
    pub cause: FindingKind,
    pub severity: Severity,
    pub subject: Subject,
    /// Reads on from a list of subjects and a colon.
    pub evidence: String,
    fix: Vec<(When, Template)>,
    pub risk: Option<&'static str>,
    /// It ended the job, and so stands before others as severe.
    pub is_first_failure: bool,
    /// Ready for the shell.
    pub operands: Vec<String>,
    /// Further names by which `--ignore` knows it.
    aliases: Vec<String>,
    pub remedy: Option<Remedy>,
    pub bandwidth: Option<Bandwidth>,
}

impl Symptom {
    pub fn new(
        cause: FindingKind,
        severity: Severity,
        subject: Subject,
        evidence: impl Into<String>,
    ) -> Self {
        let (evidence, (fix, operands, aliases)) = (evidence.into(), Default::default());
        Self {
            cause,
            severity,
            subject,
            evidence,
            fix,
            risk: None,
            is_first_failure: false,
            operands,
            aliases,
            remedy: None,
            bandwidth: None,
        }
    }

    pub fn detail(mut self, detail: impl Into<String>) -> Self {
        self.subject.detail = Some(detail.into());
        self
    }

    pub fn fix(self, when: When, action: impl Into<Action>) -> Self {
        let action = action.into();
        self.fix_for_all(when, move |_| action.clone())
    }

    /// A step that names the operands of all subjects at once.
    pub fn fix_for_all<A: Into<Action>>(
        mut self,
        when: When,
        template: impl Fn(&str) -> A + 'static,
    ) -> Self {
        self.fix.push((when, Box::new(move |operands| template(operands).into())));
        self
    }

    pub fn fix_with(&self, operands: &str) -> Fix {
        let step = |(when, template): &(When, Template)| FixStep {
            when: *when,
            action: template(operands),
        };
        Fix(self.fix.iter().map(step).collect())
    }

    pub fn risk(self, risk: &'static str) -> Self {
        Self { risk: Some(risk), ..self }
    }

    pub fn mended_by(self, remedy: Option<impl Into<Remedy>>) -> Self {
        Self { remedy: remedy.map(Into::into), ..self }
    }

    pub fn costing(self, bandwidth: Option<Bandwidth>) -> Self {
        Self { bandwidth, ..self }
    }

    pub fn first_failure(self) -> Self {
        Self { is_first_failure: true, ..self }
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

/// `CAUSE` or `CAUSE:DEVICE`.
#[derive(Clone, Debug)]
pub struct Ignore {
    cause: FindingKind,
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
        let known = FindingKind::VARIANTS.iter().filter(|cause| cause.is_configuration());
        let cause = *known
            .clone()
            .find(|known| known.to_string().eq_ignore_ascii_case(cause))
            .ok_or_else(|| {
                let all: Vec<_> = known.map(FindingKind::to_string).collect();
                format!("the causes are {}", all.join(", "))
            })?;
        if device == Some("") {
            return Err("give a device after the colon, such as mlx5_2, or leave it out".to_owned());
        }
        let spelled = |name: &str| BusId::parse(name).map_or_else(|| name.to_owned(), String::from);
        Ok(Self { cause, device: device.map(spelled) })
    }
}
