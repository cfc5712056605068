//! One element of NCCL's XML, from among whatever was pasted around it.

use anyhow::{Context, Result, anyhow, bail, ensure};
use roxmltree::{Document, Node, ParsingOptions};

const MAX_ELEMENTS: u32 = 100_000;
/// The parser recurses, so depth is checked before it runs.
const DEEPEST_NESTING: usize = 32;

/// Where the element `name` starts, outside any comment.
pub fn find_element(text: &str, name: &str) -> Option<usize> {
    tags(text).find_map(|(at, tag)| {
        let rest = tag.strip_prefix(name)?;
        (rest.is_empty() || rest.starts_with([' ', '\n', '/'])).then_some(at)
    })
}

/// Each tag's position, and what stands between its brackets.
fn tags(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let mut at = 0;
    std::iter::from_fn(move || {
        loop {
            let start = at + text[at..].find('<')?;
            let inner = &text[start + 1..];
            if inner.starts_with("!--") {
                at = start + 1 + inner.find("-->").unwrap_or(0);
                continue;
            }
            at = start + 1;
            return Some((start, &inner[..inner.find(['<', '>']).unwrap_or(inner.len())]));
        }
    })
}

/// The element `name` alone, on the lines where it stood, so that errors name the right one.
pub fn isolate(text: &str, name: &str) -> Result<String> {
    let start = find_element(text, name).with_context(|| format!("it has no <{name}> element"))?;
    let line_of = |at: usize| text[..at].matches('\n').count() + 1;
    let mut depth = 0_usize;
    for (at, tag) in tags(&text[start..]) {
        match tag.strip_prefix('/') {
            Some(_) => depth = depth.saturating_sub(1),
            None => depth += usize::from(!tag.ends_with('/')),
        }
        ensure!(
            depth <= DEEPEST_NESTING,
            "line {}: elements are nested more than {DEEPEST_NESTING} deep",
            line_of(start + at)
        );
        if depth == 0 || tag.trim_end().strip_prefix('/') == Some(name) {
            let end = start + at + tag.len() + 1;
            if let Some(next) = find_element(&text[end..], name) {
                bail!(
                    "line {}: a second <{name}> begins. Give each host a file of its own",
                    line_of(end + next)
                );
            }
            let lines = text[start..end].lines().map(|line| line.trim_start_matches(['>', ' ']));
            return Ok("\n".repeat(line_of(start) - 1)
                + &lines.collect::<Vec<_>>().join("\n")
                + ">");
        }
    }
    bail!("line {}: the file ends before </{name}>. Give all of it", line_of(text.len()))
}

pub fn parse(isolated: &str) -> Result<Document<'_>> {
    let options = ParsingOptions { nodes_limit: MAX_ELEMENTS, ..ParsingOptions::default() };
    Document::parse_with_options(isolated, options).map_err(|error| match error {
        roxmltree::Error::NodesLimitReached => {
            anyhow!("it has more than {MAX_ELEMENTS} XML nodes")
        }
        error => anyhow!("line {}: broken XML: {error}", error.pos().row),
    })
}

pub fn children<'a>(
    parent: Node<'a, 'a>,
    name: &'static str,
) -> impl Iterator<Item = Node<'a, 'a>> {
    parent.children().filter(move |child| child.has_tag_name(name))
}

pub fn fault(element: Node, what: &str) -> anyhow::Error {
    let line = element.document().text_pos_at(element.range().start).row;
    anyhow!("line {line}: <{}> {what}", element.tag_name().name())
}

/// An attribute that is missing, empty or -1 is unknown. One that makes no sense is an error.
pub fn attribute<T>(
    element: Node,
    name: &str,
    parse: impl Fn(&str) -> Option<T>,
) -> Result<Option<T>> {
    let value = element.attribute(name).map(str::trim).filter(|value| !["", "-1"].contains(value));
    let unreadable = |value| fault(element, &format!("has an unreadable {name}: \"{value:.40}\""));
    value.map(|value| parse(value).ok_or_else(|| unreadable(value))).transpose()
}

pub fn number<T: std::str::FromStr>(element: Node, name: &str) -> Result<Option<T>> {
    attribute(element, name, |value| value.parse().ok())
}

pub fn flag(element: Node, name: &str) -> Result<Option<bool>> {
    Ok(number::<u32>(element, name)?.map(|value| value != 0))
}
