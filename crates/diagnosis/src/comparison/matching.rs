//! Finds the same hop or thread in two traces, whose pids and queue pairs may all differ.

use std::collections::BTreeMap;

/// A hop or a thread of one trace.
pub struct Subject {
    /// A hop's index in the series, or a thread's id.
    pub id: usize,
    pub name: String,
    /// What to call it among others that it cannot be told from.
    pub pooled_name: String,
    /// From the most exact to the loosest.
    pub keys: [String; 3],
}

/// The subjects of each trace that share a key.
pub type Sides = [Vec<Subject>; 2];

/// Gives the matches in the first trace's order, and what is left over.
pub fn pair(mut left: Sides) -> (Vec<Sides>, Sides) {
    let mut matches = Vec::new();
    for level in 0..3 {
        let mut groups: BTreeMap<String, Sides> = BTreeMap::new();
        for (side, subjects) in std::mem::take(&mut left).into_iter().enumerate() {
            for subject in subjects {
                groups.entry(subject.keys[level].clone()).or_default()[side].push(subject);
            }
        }
        for sides in groups.into_values() {
            if sides.iter().all(|side| !side.is_empty()) {
                matches.push(sides);
            } else {
                left.iter_mut().zip(sides).for_each(|(left, side)| left.extend(side));
            }
        }
    }
    matches.sort_by_key(|sides| sides[0][0].id);
    (matches, left)
}

pub fn name([before, after]: &Sides) -> String {
    match (&before[..], &after[..]) {
        ([one], [other]) if one.name == other.name => one.name.clone(),
        ([one], [_]) => one.pooled_name.clone(),
        _ if before.len() == after.len() => format!("{} ×{}", before[0].pooled_name, after.len()),
        _ => format!("{} ×{}, then ×{}", before[0].pooled_name, before.len(), after.len()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn subjects(all: &[(&str, &str)]) -> Vec<Subject> {
        let subject = |(id, (exact, loose)): (usize, &(&str, &str))| Subject {
            id,
            name: exact.to_string(),
            pooled_name: loose.to_string(),
            keys: [exact, loose, loose].map(|key| key.to_string()),
        };
        all.iter().enumerate().map(subject).collect()
    }

    #[test]
    fn exact_keys_match_first_and_lookalikes_are_pooled() {
        let (matches, [gone, new]) = pair([
            subjects(&[("qp1", "0>1"), ("qp2", "0>1"), ("qp3", "0>1"), ("qp4", "1>2")]),
            subjects(&[("qp8", "0>1"), ("qp9", "0>1"), ("qp1", "0>1"), ("qp7", "2>3")]),
        ]);
        assert_eq!(matches.iter().map(name).collect::<Vec<_>>(), ["qp1", "0>1 ×2"]);
        assert_eq!([&gone[0].name, &new[0].name], ["qp4", "qp7"]);
    }
}
