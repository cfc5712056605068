//! Sets of CPUs in Linux's list syntax, such as `0-23,48-71`.

/// The kernel's largest `NR_CPUS`.
const CPU_LIMIT: u16 = 8192;

pub fn parse(text: &str) -> Option<Vec<u16>> {
    let mut cpus = Vec::new();
    for range in text.trim().split(',').filter(|range| !range.is_empty()) {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last): (u16, u16) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
        if first > last || last >= CPU_LIMIT || cpus.len() > usize::from(CPU_LIMIT) {
            return None;
        }
        cpus.extend(first..=last);
    }
    Some(cpus)
}

/// Formats CPUs that come in ascending order.
pub fn format(cpus: impl IntoIterator<Item = u16>) -> String {
    let cpus: Vec<u16> = cpus.into_iter().collect();
    let ranges = cpus.chunk_by(|a, b| a.checked_add(1) == Some(*b)).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    ranges.collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_read_back_as_written() {
        for list in ["", "3", "0-1", "0-23,48-71", "1,3,5-6"] {
            assert_eq!(format(parse(list).unwrap()), list);
        }
    }

    #[test]
    fn nonsense_is_refused() {
        for list in ["x", "3-1", "0-9999", "1-2-3"] {
            assert_eq!(parse(list), None, "{list}");
        }
    }
}
