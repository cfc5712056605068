//! A row of findings above the hosts, with an arrow to each step that a finding names.

use std::io;

use commprobe_diagnosis::Finding;
use commprobe_report::StepEntry;
use rustc_hash::FxHashMap;

use super::lanes::Lanes;
use super::packets::Packets;
use super::proto::Event;
use crate::Source;

pub struct Findings<'a> {
    lanes: Lanes,
    /// By the start of a step, with that step's hop.
    by_start: FxHashMap<u64, Vec<(&'a str, &'a Finding)>>,
}

impl<'a> Findings<'a> {
    /// Marks each finding where the export begins, since it may have no step in the range.
    pub fn new(
        packets: &mut Packets,
        source: &Source,
        host: &str,
        findings: &'a [Finding],
    ) -> io::Result<Self> {
        let mut lanes = Lanes::new(packets, None, 0, &format!("Findings on {host}"));
        let mut by_start = FxHashMap::<_, Vec<_>>::default();
        for finding in findings {
            lanes.instant(packets, source.start_ns(), event("finding", finding))?;
            for step in finding.price.iter().flat_map(|price| &price.steps) {
                if let Some(start) = step.start_ns {
                    let named = by_start.entry(source.shifted(start)).or_default();
                    named.push((step.hop.as_str(), finding));
                }
            }
        }
        Ok(Self { lanes, by_start })
    }

    /// Marks the step if a finding names it, and gives the flow that must end at it.
    pub fn mark(
        &mut self,
        packets: &mut Packets,
        step: &StepEntry,
        span: [u64; 2],
    ) -> io::Result<Option<u64>> {
        let named = step.start_ns.and_then(|start| self.by_start.get_mut(&start));
        let mut flow = None;
        for (_, finding) in
            named.into_iter().flat_map(|named| named.extract_if(.., |(hop, _)| *hop == step.hop))
        {
            let starts_flow = Some(*flow.get_or_insert_with(|| packets.new_id()));
            self.lanes.slice(packets, span, Event { starts_flow, ..event("evidence", finding) })?;
        }
        Ok(flow)
    }
}

fn event(category: &str, finding: &Finding) -> Event {
    let rank = finding.rank.map(|rank| format!(" on rank {rank}")).unwrap_or_default();
    let culprit = finding.culprit.as_ref().map(|name| format!(": {name}")).unwrap_or_default();
    Event::new(category, &format!("{}{rank}{culprit}", finding.cause))
        .with_text("severity", Some(&finding.severity.to_string()))
        .with_number("cost_ns", finding.cost_ns)
        .with_text("evidence", Some(&finding.evidence.replace('\n', " ")))
        .with_text("fix", Some(&finding.fix.to_string().replace('\n', " ")))
}
