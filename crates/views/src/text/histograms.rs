//! A line of bars for each hop's α. Both axes are logarithmic, so that one slow step in a million shows.

use commprobe_report::{BUCKETS_PER_DECADE, Hop};

const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
/// Such as `|100µs`.
const LABEL_COLUMNS: usize = 6;

/// The axis, and then a line for each hop. They are made coarser until they fit in `columns`.
pub fn lines<'a>(
    hops: impl Iterator<Item = &'a Hop> + Clone,
    columns: usize,
) -> Option<(String, Vec<String>)> {
    let decades = |ns: u64| (ns.max(1) as f64).log10();
    let starts =
        hops.clone().flat_map(|hop| &hop.alpha_ns.histogram).map(|it| decades(it.from_ns) as usize);
    let (first, last) = (starts.clone().min()?, starts.max()?);
    let finest = BUCKETS_PER_DECADE as usize;
    let per_decade = [finest, finest / 2, finest / 4]
        .into_iter()
        .find(|it| (last + 1 - first) * it <= columns)?;
    let (width, labelled) = ((last + 1 - first) * per_decade, LABEL_COLUMNS.div_ceil(per_decade));
    let label = |decade: usize| {
        let unit = (decade / 3).min(3);
        let text =
            format!("{}{}", 10u64.pow((decade - unit * 3) as u32), ["ns", "µs", "ms", "s"][unit]);
        let fits = (decade - first) * per_decade + LABEL_COLUMNS <= columns;
        format!("|{:<1$}", if fits { text } else { String::new() }, labelled * per_decade - 1)
    };
    let line = |hop: &Hop| {
        let mut steps = vec![0u64; width];
        for bucket in &hop.alpha_ns.histogram {
            let column =
                (decades(bucket.from_ns) * per_decade as f64) as usize - first * per_decade;
            steps[column] = steps[column].saturating_add(bucket.steps);
        }
        let tallest = steps.iter().copied().fold(2, u64::max) as f64;
        let bar = |steps: u64| match steps {
            0 => ' ',
            _ => {
                BARS[((steps as f64).ln() / tallest.ln() * (BARS.len() - 1) as f64).round()
                    as usize]
            }
        };
        steps.into_iter().map(bar).collect()
    };
    let axis = String::from_iter((first..=last).step_by(labelled).map(label));
    Some((axis.trim_end().to_owned(), hops.map(line).collect()))
}
