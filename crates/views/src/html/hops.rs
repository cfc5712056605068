//! The hops' figures, and the matrix of senders against receivers.

use std::collections::BTreeMap;

use commprobe_analysis::detail::Detail;
use commprobe_diagnosis::Diagnosed;
use commprobe_report::{Hop, Report};
use commprobe_text::units::count;
use serde_json::{Value, json};

use crate::hop_order::worst_first;
use crate::text::{hops as text, placement};

const HOPS_SHOWN: usize = 32;
const MATRIX_ENDS: usize = 64;

/// The places of all hops, or of the worst.
pub fn chosen(diagnosed: &Diagnosed) -> Vec<usize> {
    match diagnosed.report.hops.len() {
        all @ ..=HOPS_SHOWN => (0..all).collect(),
        _ => worst_first(diagnosed).into_iter().take(HOPS_SHOWN).collect(),
    }
}

pub fn named<'a>(report: &'a Report, places: &[usize]) -> Vec<(String, &'a Hop)> {
    crate::hop_names::named(&Vec::from_iter(
        places.iter().filter_map(|place| report.hops.get(*place)),
    ))
}

pub fn figures(diagnosed: &Diagnosed, places: &[usize], detail: &Detail) -> Value {
    let report = &diagnosed.report;
    let named = named(report, places);
    let each = named.iter().zip(places).map(|((name, hop), place)| {
        json!({
            "name": name,
            "alpha_ns": hop.alpha_ns,
            "curve": detail.curves.get(place),
            "over_time": detail.hop_maps.get(place),
        })
    });
    let cut = (places.len() < report.hops.len()).then(|| {
        let all = count(report.hops.len() as u64);
        format!("These are {HOPS_SHOWN} of {all} hops: the blamed ranks', and then those with the highest p99. --json has all.")
    });
    json!({
        "each": each.collect::<Vec<_>>(),
        "cut": cut,
        "overview": text::overview(&named),
        "phases": text::phases(&named),
        "causes": text::causes(&named),
        "sides": placement::local_against_remote(&named),
        "matrix": matrix(diagnosed),
    })
}

/// Each cell has the highest p99 and the slowest step among the hops from one end to another.
fn matrix(diagnosed: &Diagnosed) -> Value {
    let (mut ends, mut cells, mut is_cut) = (Vec::new(), BTreeMap::new(), false);
    for hop in worst_first(diagnosed).into_iter().map(|place| &diagnosed.report.hops[place]) {
        let Some((p99, max)) = hop.alpha_ns.p99.zip(hop.alpha_ns.max) else { continue };
        let pair = [&hop.from, &hop.to].map(|end| end.as_deref().unwrap_or("?"));
        for end in pair {
            if ends.len() < MATRIX_ENDS && !ends.contains(&end) {
                ends.push(end);
            }
        }
        match pair.iter().all(|end| ends.contains(end)) {
            true => {
                let cell: &mut (u64, u64, u64) = cells.entry(pair).or_default();
                *cell = (cell.0.max(p99), cell.1.max(max), cell.2 + 1);
            }
            false => is_cut = true,
        }
    }
    ends.sort_by_key(|end| (end.parse().unwrap_or(u64::MAX), *end));
    let place = |end| ends.iter().position(|other| *other == end);
    let cells = cells
        .iter()
        .map(|(&[from, to], &(p99, max, hops))| (place(from), place(to), p99, max, hops));
    json!({ "ends": ends, "cells": cells.collect::<Vec<_>>(), "is_cut": is_cut })
}
