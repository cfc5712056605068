//! What the merged report of a real job must show.

use serde_json::Value;

use super::Scratch;

pub struct Merged(pub Value);

impl Merged {
    #[track_caller]
    pub fn of(scratch: &Scratch, files: &str) -> Self {
        Self(super::bench::json(&mut scratch.command(&format!("report {files}"))))
    }

    /// One of the lists under `cluster`.
    pub fn list(&self, key: &str) -> &[Value] {
        self.0["cluster"][key].as_array().unwrap()
    }

    pub fn notices(&self) -> Vec<&str> {
        let notices = self.0["notices"].as_array().unwrap();
        notices.iter().map(|notice| notice["kind"].as_str().unwrap()).collect()
    }

    #[track_caller]
    pub fn assert_all_paired(&self, links: usize) {
        assert_eq!(self.list("links").len(), links, "{}", self.0["notices"]);
        for link in self.list("links") {
            assert!(link["sent"].as_u64() > Some(0) && link["arrived_before_sent"] == 0, "{link}");
            assert!(link["paired"] == link["sent"] && link["paired"] == link["received"], "{link}");
        }
    }

    /// The first finding is the culprit's taking this rank's CPU, and the other rank waited for it.
    #[track_caller]
    pub fn assert_starved(&self, rank: u32, culprit: &str, victim: u32) {
        let first = &self.0["findings"][0];
        assert!(first["cause"] == "cpu-contention" && first["culprit"] == culprit, "{first}");
        assert!(first["rank"] == rank && first["victims"][0] == victim, "{}", self.0["findings"]);
    }

    #[track_caller]
    pub fn assert_path_held_by(&self, rank: u32, culprit: &str) {
        let path = &self.0["cluster"]["critical_path"];
        assert!(path[0]["rank"] == rank && path[0]["culprit"] == culprit, "{path}");
    }
}
