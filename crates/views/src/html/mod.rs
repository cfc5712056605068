//! A report or a comparison as one web page that needs nothing else.
//!
//! The page is a fixed frame around one JSON value, which the scripts in `page` draw and
//! `page/data.js` describes. No text from a trace ever becomes markup.

pub mod cluster;
pub mod diff;
mod findings;
mod flames;
mod hops;
mod places;
mod ranks;
pub mod report;
mod scenes;

use anyhow::{Result, bail};
use commprobe_text::escape::escape_control;
use serde_json::Value;

/// How every page begins.
pub const SIGNATURE: &str = "<!doctype html>\n<!-- Written by commprobe";
const MAX_BYTES: usize = 5_000_000;
/// Only absurd names make a page too large. They are then cut at each of these lengths in turn.
const MAX_TEXTS: [usize; 4] = [4000, 1000, 200, 40];

const LIBRARY: &str = include_str!("vendor/echarts-6.1.0.min.js");
const LIBRARY_LICENCE: &str = include_str!("vendor/echarts-LICENSE.txt");
const STYLE: &str = concat!(
    include_str!("page/style.css"),
    include_str!("page/findings.css"),
    include_str!("page/flames.css"),
    include_str!("page/topology.css")
);
/// Each comes after those that it imports.
const MODULES: [&str; 18] = [
    include_str!("page/units.js"),
    include_str!("page/elements.js"),
    include_str!("page/terms.js"),
    include_str!("page/theme.js"),
    include_str!("page/chart.js"),
    include_str!("page/findings.js"),
    include_str!("page/flames.js"),
    include_str!("page/waterfall.js"),
    include_str!("page/heat.js"),
    include_str!("page/hops.js"),
    include_str!("page/topology.js"),
    include_str!("page/sizes.js"),
    include_str!("page/report.js"),
    include_str!("page/diff.js"),
    include_str!("page/timeline.js"),
    include_str!("page/ranks.js"),
    include_str!("page/cluster.js"),
    include_str!("page/main.js"),
];

/// The modules as one, which leaves them nothing to import.
fn script() -> String {
    let mut is_import = false;
    let lines = MODULES.iter().flat_map(|module| module.split_inclusive('\n'));
    let own = lines.filter(|line| {
        let is_dropped = is_import || line.starts_with("import ");
        is_import = is_dropped && !line.trim_end().ends_with(';');
        !is_dropped
    });
    own.collect()
}

fn each_text(value: &mut Value, change: &impl Fn(&mut String)) {
    match value {
        Value::String(text) => change(text),
        Value::Array(items) => items.iter_mut().for_each(|item| each_text(item, change)),
        Value::Object(items) => items.values_mut().for_each(|item| each_text(item, change)),
        _ => {}
    }
}

fn document(mut data: Value) -> Result<String> {
    each_text(&mut data, &|text| *text = escape_control(text));
    // The trace was written before this was drawn, so nothing in it can know the value.
    let nonce = format!("{:016x}{:016x}", getrandom::u64()?, getrandom::u64()?);
    let (script, version) = (script(), env!("CARGO_PKG_VERSION"));
    for longest in MAX_TEXTS {
        each_text(&mut data, &|text| {
            if let Some((end, _)) = text.char_indices().nth(longest) {
                text.replace_range(end.., "…");
            }
        });
        let json = data.to_string().replace('<', "\\u003c");
        let page = format!(
            r#"{SIGNATURE} {version}. -->
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'; trusted-types default">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>commprobe</title>
<style nonce="{nonce}">{STYLE}</style>
</head>
<body>
<noscript>This page draws itself with JavaScript. Save it, and open it in a browser.</noscript>
<script type="application/json" id="data">{json}</script>
<!-- The charts are drawn by {LIBRARY_LICENCE} -->
<script nonce="{nonce}">{LIBRARY}</script>
<script nonce="{nonce}" type="module">{script}</script>
</body>
</html>
"#
        );
        if page.len() <= MAX_BYTES {
            return Ok(page);
        }
    }
    bail!("this trace does not fit on a page of 5 MB: use --json")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn huge_names_are_cut_until_the_page_fits() {
        let page = document(json!({ "names": vec!["<".repeat(5000); 1000] })).unwrap();
        assert!(page.len() <= MAX_BYTES && page.contains("\\u003c…\""));
    }

    #[test]
    fn no_script_can_end_its_element_early() {
        for text in [LIBRARY, &script()] {
            assert!(!text.to_lowercase().contains("</script") && !text.contains("<!--"));
        }
        assert!(!LIBRARY_LICENCE.contains("-->"));
    }
}
