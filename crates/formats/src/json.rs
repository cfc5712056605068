//! JSON among other text, such as prompts, fences and a job's log.

use anyhow::{Result, anyhow};
use serde::de::{DeserializeOwned, IgnoredAny};

/// The objects that have one of these `marks`, up to the first that is broken.
pub fn objects<T: DeserializeOwned>(text: &str, marks: &[&str]) -> impl Iterator<Item = Result<T>> {
    let is_marked = |text: &str| marks.iter().any(|mark| text.contains(mark));
    let mut next = is_marked(text).then_some(0);
    std::iter::from_fn(move || {
        loop {
            let from = next?;
            let start = from + opening(&text[from..])?;
            let object = &text[start..start + length(text, start)];
            next = Some(start + object.len());
            if is_marked(object) {
                return Some(serde_json::from_str(object).map_err(|error| {
                    next = None;
                    let line = text[..start].matches('\n').count() + error.line();
                    match error.is_data() {
                        true => {
                            anyhow!("line {line}: the JSON is altered. Give it as it was written")
                        }
                        false => anyhow!("line {line}: the JSON is broken or cut short"),
                    }
                }));
            }
        }
    })
}

/// A shell's braces and Python's have no quoted key after them.
fn opening(text: &str) -> Option<usize> {
    let mut braces = text.match_indices('{').map(|(at, _)| at);
    braces.find(|at| text[at + 1..].trim_start().starts_with('"'))
}

/// A broken object runs up to a line that opens another and is no deeper, so that no part of it passes for a whole.
fn length(text: &str, start: usize) -> usize {
    let mut stream = serde_json::Deserializer::from_str(&text[start..]).into_iter::<IgnoredAny>();
    let Some(Err(error)) = stream.next() else { return stream.byte_offset() };
    let depth = |line: &str| line.len() - line.trim_start().len();
    let own_depth = depth(&text[text[..start].rfind('\n').map_or(0, |at| at + 1)..]);
    let is_inside = |(index, line): &(usize, &str)| {
        *index < error.line() || depth(line) > own_depth || !line.trim_start().starts_with('{')
    };
    let lines = text[start..].split_inclusive('\n').enumerate();
    lines.take_while(is_inside).map(|(_, line)| line.len()).sum()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use serde_json::{Value, json};

    use super::*;

    fn read(text: &str) -> Result<Vec<Value>, String> {
        objects(text, &["\"a\""]).collect::<Result<_>>().map_err(|error| error.to_string())
    }

    #[test]
    fn other_braces_are_passed_over() {
        let text = "$ for i in {1..2}; do cat ${F}$i; done\n{'loss': 1}\n{\"b\": 1}\n{\"b\": nan}\n\
                    ```\n{\n  \"a\": 1\n}\n0: {\"a\": 2}$ \n```";
        assert_eq!(read(text), Ok(vec![json!({ "a": 1 }), json!({ "a": 2 })]));
    }

    #[test]
    fn a_part_of_a_broken_object_is_not_taken_for_it() {
        let text = "$ cat\n{\n  \"b\": ...,\n  \"c\": [\n    {\"a\": 1}\n  ]\n}";
        assert_eq!(read(text), Err("line 3: the JSON is broken or cut short".to_owned()));
    }

    #[test]
    fn a_value_of_another_type_is_told_from_broken_text() {
        let mut all = objects::<BTreeMap<String, u32>>("\n{\"a\": \"1\"}", &["\"a\""]);
        let error = all.next().unwrap().unwrap_err().to_string();
        assert!(error.starts_with("line 2: the JSON is altered"), "{error}");
    }

    #[test]
    fn objects_that_never_close_are_read_once() {
        assert_eq!(read(&"{\"b\":\n".repeat(200_000)), Ok(Vec::new()));
    }
}
