//! What lies between the turns that a scene draws, so that no CPU's lane is blank without a word.

use std::collections::BTreeMap;

use crate::replay::{Turn, TurnKind};

pub struct Gap {
    pub cpu: u16,
    pub span: [u64; 2],
    pub filling: Filling,
}

#[derive(Debug, PartialEq)]
pub enum Filling {
    /// Turns that are too short to draw one by one, and the task that had most of them.
    ShortTurns {
        count: u64,
        mostly: Option<String>,
    },
    /// The CPU went idle. Tasks that are not traced may have woken it since.
    Idle,
    Unrecorded,
}

/// Those of one CPU within `span`.
pub fn between(cpu: u16, [from, to]: [u64; 2], drawn: &[Turn], left_out: &[Turn]) -> Vec<Gap> {
    let tasks = |all| {
        let mut own = Vec::from_iter(
            <[Turn]>::iter(all).filter(|it| it.cpu == cpu && it.kind != TurnKind::Interrupt),
        );
        own.sort_by_key(|turn| turn.start_ns);
        own
    };
    let (drawn, left_out) = (tasks(drawn), tasks(left_out));
    let (mut gaps, mut before) = (Vec::new(), None::<&Turn>);
    for next in drawn.into_iter().map(Some).chain([None]) {
        let span = [before.map_or(from, |it| it.end_ns), next.map_or(to, |it| it.start_ns)];
        if span[0] < span[1] {
            let inside =
                left_out.iter().copied().filter(|it| it.end_ns > span[0] && it.start_ns < span[1]);
            split(cpu, span, before, inside, &mut gaps);
        }
        before = next;
    }
    gaps
}

/// Short turns that follow one another closely are one gap, and a long pause among them is its own.
fn split<'a>(
    cpu: u16,
    [from, to]: [u64; 2],
    before: Option<&'a Turn>,
    short: impl Iterator<Item = &'a Turn>,
    gaps: &mut Vec<Gap>,
) {
    const PAUSE_PART: u64 = 8;
    let (short, pause_ns) = (Vec::from_iter(short), (to - from) / PAUSE_PART);
    let blank = |before: Option<&Turn>, span: [u64; 2]| {
        let is_idle = before.and_then(|turn| turn.ending).is_some_and(|ending| ending.is_idle);
        (span[0] < span[1]).then_some(Gap {
            cpu,
            span,
            filling: if is_idle { Filling::Idle } else { Filling::Unrecorded },
        })
    };
    let (mut before, mut at) = (before, from);
    for run in short.chunk_by(|one, next| next.start_ns.saturating_sub(one.end_ns) <= pause_ns) {
        let Some((&first, &last)) = run.first().zip(run.last()) else { continue };
        let span = [first.start_ns.max(at), last.end_ns.min(to)];
        gaps.extend(blank(before, [at, span[0]]));
        let mut times = BTreeMap::<_, u64>::new();
        run.iter()
            .for_each(|turn| *times.entry(&turn.name).or_default() += turn.end_ns - turn.start_ns);
        let mostly = times.into_iter().max_by_key(|(_, ns)| *ns).and_then(|(name, _)| name.clone());
        gaps.push(Gap {
            cpu,
            span,
            filling: Filling::ShortTurns { count: run.len() as u64, mostly },
        });
        (before, at) = (Some(last), span[1]);
    }
    gaps.extend(blank(before, [at, to]));
}

#[cfg(test)]
mod tests {
    use commprobe_trace::{Leave, Tid};

    use super::*;
    use crate::replay::Ending;

    #[test]
    fn every_moment_of_a_lane_is_accounted_for() {
        let turn = |start_ns, end_ns, name: &str, is_idle| Turn {
            cpu: 1,
            start_ns,
            end_ns,
            tid: Tid(9),
            name: Some(name.to_owned()),
            kind: TurnKind::Other,
            ending: Some(Ending { leave: Leave::Slept, is_idle }),
        };
        let drawn = [turn(10, 100, "long", false), turn(900, 950, "long", true)];
        let short = [turn(100, 102, "a", false), turn(102, 110, "b", false)];
        let gaps = Vec::from_iter(
            between(1, [0, 1000], &drawn, &short).into_iter().map(|it| (it.span, it.filling)),
        );
        let crowd = Filling::ShortTurns { count: 2, mostly: Some("b".to_owned()) };
        let expected = [
            ([0, 10], Filling::Unrecorded),
            ([100, 110], crowd),
            ([110, 900], Filling::Unrecorded),
            ([950, 1000], Filling::Idle),
        ];
        assert_eq!(gaps, expected);
    }
}
