//! What a fault of a link, a port or a choice of NICs costs, by NCCL's search for channels.

use std::collections::BTreeSet;

use commprobe_channels::{Change, Given, Scenario};
use commprobe_topology::nccl::Settings;

use super::Machine;
use crate::Bandwidth;

/// What follows a figure that rests on a guess.
pub fn doubt(scenario: &Scenario) -> &'static str {
    match scenario.is_guesswork() {
        true => " That is an estimate: `commprobe topo channels` lists what it assumes.",
        false => "",
    }
}

/// What would end a symptom.
#[derive(Clone, Default)]
pub struct Remedy {
    pub changes: Vec<Change>,
    /// The NICs that carry the job now, and those that it would gain.
    pub used_nics: BTreeSet<String>,
    pub more_nics: BTreeSet<String>,
}

impl From<Change> for Remedy {
    fn from(change: Change) -> Self {
        Self { changes: vec![change], ..Self::default() }
    }
}

impl Machine {
    /// The job on all its ranks' GPUs. Ranks that each have NICs of their own share them all.
    pub(super) fn scenario(&self, hosts: Option<u32>) -> Option<Scenario> {
        let ranks = Vec::from_iter(self.ranks.iter().filter(|rank| rank.unseen.is_none()));
        let (first, host) = (ranks.first()?, self.view_of(ranks.first()?));
        let gpus =
            BTreeSet::from_iter(ranks.iter().flat_map(|rank| rank.gpus(host)).map(|gpu| gpu.index));
        let mut variables = first.settings.variables.clone();
        variables.retain(|name, value| {
            !name.ends_with("_VISIBLE_DEVICES")
                && ranks.iter().all(|rank| rank.settings.get(name) == Some(value))
        });
        let settings = Settings { variables, ..Settings::default() };
        let mut scenario = Scenario::new(host, &settings, hosts, Given::default()).ok()?;
        scenario.keep_gpus(|gpu| gpus.contains(&gpu.index));
        Some(scenario)
    }
}

/// With all these remedies at once, and the sentence that says so.
pub fn price(scenario: &Scenario, remedies: &[&Remedy]) -> Option<(Bandwidth, String)> {
    let used = BTreeSet::from_iter(remedies.iter().flat_map(|it| &it.used_nics));
    let all = &used | &remedies.iter().flat_map(|it| &it.more_nics).collect();
    // Where every near NIC is in use by the wrong GPU, the search cannot show what NCCL did.
    if used == all && remedies.iter().all(|it| it.changes.is_empty()) {
        return None;
    }
    let only = |nics: BTreeSet<&String>| {
        (!nics.is_empty()).then(|| Change::OnlyNics(nics.into_iter().cloned().collect()))
    };
    let (used, all, changes) = (only(used), only(all), remedies.iter().flat_map(|it| &it.changes));
    let mended_gb_s = scenario.after(changes.chain(&all)).ok()?.search().ok()?.bus_gb_s?;
    let now_gb_s = scenario.after(&used).ok()?.search().ok()?.bus_gb_s?;
    let place = if scenario.hosts == 1 { "within the host" } else { "between such hosts" };
    let sentence = match mended_gb_s > now_gb_s {
        true => format!(
            "NCCL's rings {place} get {now_gb_s} GB/s, and {mended_gb_s} once this is mended."
        ),
        false => {
            format!("NCCL's rings {place} get {now_gb_s} GB/s, and no more once this is mended.")
        }
    };
    Some((Bandwidth { now_gb_s, mended_gb_s }, sentence + doubt(scenario)))
}
