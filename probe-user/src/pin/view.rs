//! What `pin` planned and did.

use std::collections::BTreeSet;
use std::io::{self, Write};

use commprobe_diagnosis::comparison::Comparison;
use commprobe_text::escape::escape_control;
use commprobe_text::table::Table;
use commprobe_text::units;
use commprobe_views::diff;
use serde::Serialize;

use crate::pin::plan::{Action, FoundBy, Move, Plan};

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Planned,
    Unchanged,
    Applied,
    Reverted,
    Undone,
}

#[derive(Serialize)]
pub struct Pinning {
    pub schema: u32,
    pub outcome: Outcome,
    #[serde(flatten)]
    pub plan: Plan,
    /// Why no recording could look for the proxies.
    pub not_recorded: Option<String>,
    pub verification: Option<Comparison>,
    pub restored: Vec<Move>,
}

fn write_moves<'a>(
    out: &mut dyn Write,
    title: &str,
    moves: impl Iterator<Item = &'a Move>,
) -> io::Result<()> {
    let mut table = Table::new(["pid", "tid", "<thread", "<from CPUs", "<to CPUs"]);
    for Move { pid, tid, name, from, to, .. } in moves {
        table.row([
            pid.to_string(),
            tid.to_string(),
            name.clone(),
            from.to_string(),
            to.to_string(),
        ]);
    }
    table.unless_empty().map_or(Ok(()), |table| writeln!(out, "{title}\n{table}"))
}

impl Pinning {
    pub fn new(outcome: Outcome) -> Self {
        let (plan, restored) = Default::default();
        Self { schema: 1, outcome, plan, not_recorded: None, verification: None, restored }
    }

    pub fn write_text(&self, out: &mut dyn Write) -> io::Result<()> {
        self.write_proxies(out)?;
        let others = self.plan.moves.iter().filter(|step| !step.is_proxy);
        write_moves(out, "The job's other busy threads make way:", others)?;
        if self.outcome != Outcome::Reverted {
            self.write_launch(out)?;
        }
        if let Some(comparison) = &self.verification {
            diff::write(out, comparison, &[])?;
            writeln!(out)?;
        }
        write_moves(out, "Restored:", self.restored.iter())?;
        let pids: BTreeSet<_> = self.plan.moves.iter().map(|step| step.pid).collect();
        let pids = pids.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
        match self.outcome {
            Outcome::Planned => writeln!(
                out,
                "Nothing was changed. Add --apply, or --verify to keep the change only if it does no harm."
            ),
            Outcome::Unchanged => writeln!(out, "There is nothing to change."),
            Outcome::Reverted
                if self
                    .verification
                    .as_ref()
                    .is_some_and(|it| it.progress.is_none() && !it.shows_harm()) =>
            {
                writeln!(
                    out,
                    "Neither the job's speed nor any gain was seen, so the change was undone."
                )
            }
            Outcome::Reverted => writeln!(out, "The change made things worse, and was undone."),
            Outcome::Undone => writeln!(out, "Every mask is as it was before."),
            Outcome::Applied => {
                let done = if self.verification.is_some() { "Applied and kept" } else { "Applied" };
                writeln!(out, "{done}. To restore the masks: commprobe pin -p {pids} --undo")
            }
        }
    }

    fn write_proxies(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut table = Table::new([
            "rank",
            "pid",
            "tid",
            "<proxy",
            "<found by",
            "<near",
            "<CPUs now",
            "<plan",
        ]);
        for proxy in &self.plan.proxies {
            let found_by = match proxy.found_by {
                FoundBy::User => "--thread",
                FoundBy::Recording => "its calls",
                FoundBy::Name => "its name",
                FoundBy::Load => "being alone busy",
            };
            table.row([
                units::or_absent(proxy.rank, |rank| rank.to_string()),
                proxy.pid.to_string(),
                proxy.tid.to_string(),
                proxy.name.clone(),
                found_by.to_owned(),
                units::or_absent(proxy.near.as_ref(), |it| {
                    format!("{}, node {}", it.device, it.node)
                }),
                proxy.mask.to_string(),
                match (proxy.action, proxy.cpu) {
                    (Action::Pin, Some(cpu)) => format!("pin to CPU {cpu}"),
                    (Action::WellPlaced, _) => "leave: well placed".to_owned(),
                    _ => "leave: no better CPU".to_owned(),
                },
            ]);
        }
        let Some(table) = table.unless_empty() else { return Ok(()) };
        write!(out, "{table}")?;
        for proxy in self.plan.proxies.iter().filter(|proxy| !proxy.notes.is_empty()) {
            writeln!(out, "tid {}: {}", proxy.tid, escape_control(&proxy.notes.join(" ")))?;
        }
        if let Some(why) = &self.not_recorded {
            writeln!(out, "The job's calls were not seen: {}.", escape_control(why))?;
        }
        writeln!(out)
    }

    fn write_launch(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut table = Table::new(["<At launch", "<NCCL 2.28 or later", "<older"]);
        for launch in self.plan.launch.iter().filter(|launch| launch.has_nccl) {
            table.row([
                launch.rank.map_or(format!("pid {}", launch.pid), |rank| format!("rank {rank}")),
                format!("NCCL_PROXY_CPUSET={}", launch.nccl_proxy_cpuset),
                format!("taskset -c {}", launch.taskset),
            ]);
        }
        let Some(table) = table.unless_empty() else { return Ok(()) };
        writeln!(
            out,
            "{table}Each rank needs its own value. taskset only keeps the whole rank near, so run pin --apply after it.\n"
        )
    }
}
