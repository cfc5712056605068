//! The hops' figures, and the matrix of senders against receivers.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use commprobe_analysis::detail::Detail;
use commprobe_report::{Hop, Report};
use commprobe_text::units::count;
use serde_json::{Value, json};

use crate::text::{hops as text, placement};

const HOPS_SHOWN: usize = 32;
const MATRIX_ENDS: usize = 64;

fn worst_first(report: &Report) -> Vec<(usize, &Hop)> {
    let mut hops: Vec<_> = report.hops.iter().enumerate().collect();
    hops.sort_by_key(|(_, hop)| Reverse(hop.alpha_ns.p99));
    hops
}

/// The places of all hops, or of those with the worst tails.
pub fn chosen(report: &Report) -> Vec<usize> {
    match report.hops.len() {
        all @ ..=HOPS_SHOWN => (0..all).collect(),
        _ => worst_first(report).iter().take(HOPS_SHOWN).map(|(place, _)| *place).collect(),
    }
}

pub fn named<'a>(report: &'a Report, places: &[usize]) -> Vec<(String, &'a Hop)> {
    crate::hop_names::named(&Vec::from_iter(
        places.iter().filter_map(|place| report.hops.get(*place)),
    ))
}

pub fn figures(report: &Report, places: &[usize], detail: &Detail) -> Value {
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
        format!("These are the {HOPS_SHOWN} of {all} hops with the highest p99. --json has all.")
    });
    json!({
        "each": each.collect::<Vec<_>>(),
        "cut": cut,
        "overview": text::overview(&named),
        "phases": text::phases(&named),
        "causes": text::causes(&named),
        "sides": placement::local_against_remote(&named),
        "matrix": matrix(report),
    })
}

/// Each cell has the highest p99 among the hops from one end to another.
fn matrix(report: &Report) -> Value {
    let (mut ends, mut cells, mut is_cut) = (Vec::new(), BTreeMap::new(), false);
    for (_, hop) in worst_first(report) {
        let Some(p99) = hop.alpha_ns.p99 else { continue };
        let pair = [&hop.from, &hop.to].map(|end| end.as_deref().unwrap_or("?"));
        for end in pair {
            if ends.len() < MATRIX_ENDS && !ends.contains(&end) {
                ends.push(end);
            }
        }
        match pair.iter().all(|end| ends.contains(end)) {
            true => cells.entry(pair).or_insert((p99, 0)).1 += 1,
            false => is_cut = true,
        }
    }
    ends.sort_by_key(|end| (end.parse().unwrap_or(u64::MAX), *end));
    let place = |end| ends.iter().position(|other| *other == end);
    let cells = cells.iter().map(|(&[from, to], &(p99, hops))| (place(from), place(to), p99, hops));
    json!({ "ends": ends, "cells": cells.collect::<Vec<_>>(), "is_cut": is_cut })
}
