//! What pictures need beyond the report. It takes a second pass, since only the report can tell
//! which hops and steps deserve a close look. Its size does not depend on the trace's.

mod gaps;
mod scene;
mod spread;

use std::collections::BTreeMap;
use std::io::{self, Read};

use commprobe_report::{Basis, Report, StepEntry};
use commprobe_topology::Topology;
use commprobe_trace::Reader;

pub use self::gaps::{Filling, Gap};
use self::scene::Watch;
pub use self::scene::{Scene, Spotlight};
pub use self::spread::{Curve, TimeMap};
use super::analyse;
use super::histogram::{Latencies, MemoryUsed};
use super::replay::{Moment, each_moment};

/// What the first pass knows and the report does not tell.
#[derive(Default)]
pub struct Layout {
    pub topology: Option<Box<Topology>>,
    /// For each hop's number, its place among the report's hops.
    places: Vec<usize>,
}

/// Hops are known by their place in the report.
#[derive(Default)]
pub struct Detail {
    pub curves: BTreeMap<usize, Curve>,
    pub hop_maps: BTreeMap<usize, TimeMap>,
    /// Of all hops, chosen or not.
    pub basis_maps: BTreeMap<Basis, TimeMap>,
    /// One for each spotlight.
    pub scenes: Vec<Scene>,
}

pub fn survey(reader: Reader<impl Read + Send>) -> io::Result<(Report, Layout)> {
    let (report, analyser) = analyse(reader, &mut ())?;
    let places = report.places_of_hops();
    Ok((report, Layout { topology: analyser.placement.topology, places }))
}

/// Reads the trace that was surveyed once more. `visit` sees every step on the way.
pub fn gather(
    reader: Reader<impl Read + Send>,
    (report, layout): (&Report, &Layout),
    hops: &[usize],
    spotlights: &[Spotlight],
    mut visit: impl FnMut(&StepEntry),
) -> io::Result<Detail> {
    let new_map = || TimeMap::new(report.capture.duration_ns);
    let mut chosen: BTreeMap<_, _> =
        hops.iter().map(|place| (*place, (Latencies::default(), new_map()))).collect();
    let (mut basis_maps, mut memory) = (BTreeMap::new(), MemoryUsed::default());
    let mut watches: Vec<_> = spotlights.iter().map(|it| Watch::new(it, report)).collect();
    each_moment(reader, |moment| {
        match moment {
            Moment::Turn(turn) => watches.iter_mut().for_each(|watch| watch.see_turn(&turn)),
            Moment::Call(_) | Moment::Spell(_) => {}
            Moment::Step(step) => {
                let Some(&place) = layout.places.get(step.hop_number) else { return Ok(()) };
                let entry = &step.entry;
                visit(entry);
                watches.iter_mut().for_each(|watch| watch.see_step(place, step));
                if let Some((start, alpha)) =
                    entry.start_ns.zip(entry.alpha_ns).filter(|_| step.is_timed)
                {
                    basis_maps.entry(entry.basis).or_insert_with(new_map).add(start, alpha);
                    if let Some((latencies, map)) = chosen.get_mut(&place) {
                        latencies.add(alpha, &mut memory);
                        map.add(start, alpha);
                    }
                }
            }
        }
        Ok(())
    })?;
    Ok(Detail {
        curves: chosen.iter().map(|(place, hop)| (*place, spread::curve(&hop.0))).collect(),
        hop_maps: chosen.into_iter().map(|(place, hop)| (place, hop.1)).collect(),
        basis_maps,
        scenes: watches.into_iter().map(Watch::into_scene).collect(),
    })
}
