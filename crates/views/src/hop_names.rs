//! Names that tell a report's hops apart.

use commprobe_report::{Basis, Hop};
use commprobe_text::names::hop_name;
use rustc_hash::FxHashMap;

/// Of the id of a connection that has no number.
const ID_CHARACTERS: usize = 4;

fn connection(hop: &Hop) -> String {
    match hop.sender.queue_pairs.first().or(hop.receiver.queue_pairs.first()) {
        Some(number) => format!(" qp {number}"),
        None => {
            let skipped = hop.id.chars().count().saturating_sub(ID_CHARACTERS);
            format!(" #{}", String::from_iter(hop.id.chars().skip(skipped)))
        }
    }
}

/// A name has the channel, the connection and the basis only where the ranks do not say enough.
pub fn named<'a>(hops: &[&'a Hop]) -> Vec<(String, &'a Hop)> {
    let plain = |hop: &Hop| hop_name(hop.from.as_deref(), hop.to.as_deref());
    let mut by_ranks: FxHashMap<_, Vec<&Hop>> = FxHashMap::default();
    hops.iter().for_each(|hop| by_ranks.entry(plain(hop)).or_default().push(hop));
    let name = |hop: &Hop| {
        let mut name = plain(hop);
        let alike = by_ranks.get(&name).map_or(&[][..], Vec::as_slice);
        if alike.iter().any(|other| other.channel != hop.channel) {
            name.extend(hop.channel.map(|channel| format!(" ch {channel}")));
        }
        if alike.iter().any(|other| other.id != hop.id && other.channel == hop.channel) {
            name += &connection(hop);
        }
        name
    };
    let mut best_bases = FxHashMap::default();
    for hop in hops {
        let best = best_bases.entry((plain(hop), &hop.id)).or_insert(hop.basis);
        *best = hop.basis.min(*best);
    }
    let with_basis = |hop: &&'a Hop| {
        let is_far_end = hop.basis == Basis::ReceiverOnly && hop.sender.host.is_some();
        match is_far_end || best_bases.get(&(plain(hop), &hop.id)) < Some(&hop.basis) {
            true => (format!("{} ({})", name(hop), hop.basis.name()), *hop),
            false => (name(hop), *hop),
        }
    };
    hops.iter().map(with_basis).collect()
}
