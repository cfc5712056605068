//! Runs `doctor`, and reads its JSON as a user's script would.

use std::process::Command;

use serde_json::Value;

pub struct Examination {
    pub code: Option<i32>,
    pub json: Value,
}

impl Examination {
    #[track_caller]
    pub fn of(doctor: &mut Command) -> Self {
        let output = doctor.arg("--json").output().unwrap();
        let json = serde_json::from_slice(&output.stdout);
        let json = json.unwrap_or_else(|_| panic!("{}", String::from_utf8_lossy(&output.stderr)));
        Self { code: output.status.code(), json }
    }

    pub fn findings(&self) -> &[Value] {
        self.json["findings"].as_array().unwrap()
    }

    /// Such as "no-gdr warning, far-nic info".
    pub fn summary(&self) -> String {
        let named = |finding: &Value| {
            ["cause", "severity"].map(|key| finding[key].as_str().unwrap()).join(" ")
        };
        self.findings().iter().map(named).collect::<Vec<_>>().join(", ")
    }

    pub fn finding(&self, cause: &str) -> Option<&Value> {
        self.findings().iter().find(|finding| finding["cause"] == cause)
    }

    pub fn skipped(&self, cause: &str) -> bool {
        let mut entries = self.json["not_checked"].as_array().unwrap().iter();
        entries.any(|entry| entry["causes"].as_array().unwrap().contains(&cause.into()))
    }

    pub fn source(&self, name: &str) -> &Value {
        self.json["sources"].as_array().unwrap().iter().find(|one| one["name"] == name).unwrap()
    }
}
