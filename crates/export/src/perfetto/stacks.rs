//! Each thread's samples as nested slices, and each collection of garbage. A sample is drawn up to
//! the next one.

use std::collections::BTreeMap;
use std::io;

use commprobe_report::{Report, Sample};
use commprobe_trace::Frame;

use super::packets::Packets;
use super::proto::Event;
use super::rows::{Row, Rows};
use crate::Source;

/// Even the agent takes a thread's samples more often, while it takes any.
const LONGEST_SAMPLE_NS: u64 = 1_000_000_000;

fn event(frame: &Frame) -> Event {
    Event::new("stack", frame.function.as_deref().unwrap_or("?"))
        .with_text("file", frame.file.as_deref())
        .with_number("line", frame.line)
}

pub fn draw(
    packets: &mut Packets,
    rows: &mut Rows,
    report: &Report,
    source: &Source,
) -> io::Result<()> {
    let placed = |span: [u64; 2]| {
        let [start, end] =
            span.map(|ns| source.shifted(ns).clamp(source.range.start, source.range.end));
        (start < end).then_some([start, end])
    };
    for (pid, sampled) in &report.evidence.sampled {
        for span in sampled.collections.iter().filter_map(|span| placed(*span)) {
            let lanes = rows.get(packets, Row::Garbage(*pid))?;
            lanes.slice(packets, span, Event::new("gc", "garbage collection"))?;
        }
        let mut threads = BTreeMap::<_, Vec<&Sample>>::new();
        sampled.samples.iter().for_each(|it| threads.entry(it.tid).or_default().push(it));
        for (tid, samples) in threads {
            let spans = samples.iter().zip(&samples[1..]).filter_map(|(sample, next)| {
                Some((
                    placed([sample.at, next.at.min(sample.at.saturating_add(LONGEST_SAMPLE_NS))])?,
                    &sample.stack[..],
                ))
            });
            let spans = Vec::from_iter(spans);
            let Some((([start, _], _), ([_, end], _))) = spans.first().zip(spans.last()) else {
                continue;
            };
            let track = rows.get(packets, Row::Stacks(*pid, tid))?.reserve(
                packets,
                [*start, *end],
                None,
            )?;
            let (mut open, mut drawn_to) = (&[][..], *start);
            for ([start, end], stack) in spans.iter().copied().chain([([*end; 2], open)]) {
                let kept = stack
                    .iter()
                    .zip(open)
                    .take_while(|(new, old)| start == drawn_to && new == old)
                    .count();
                (kept..open.len()).try_for_each(|_| packets.end(track, drawn_to))?;
                stack[kept..]
                    .iter()
                    .try_for_each(|frame| packets.begin(track, start, event(frame)))?;
                (open, drawn_to) = (stack, end);
            }
        }
    }
    Ok(())
}
