//! Text that is safe to show, and messages to the user.

use std::io::{self, Write};

/// Makes text from a job or a file harmless in a terminal, by spelling out control characters.
pub fn escape_control(text: &str) -> String {
    if text.bytes().all(|byte| (b' '..=b'~').contains(&byte)) {
        return text.to_owned();
    }
    let is_invisible = |c: char| {
        c.is_control()
            || matches!(c, '\u{200e}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    text.chars().fold(String::new(), |mut shown, c| {
        if is_invisible(c) {
            shown.extend(c.escape_default())
        } else {
            shown.push(c)
        }
        shown
    })
}

/// Tells the user something, without failing if standard error has closed.
pub fn say(message: &str) {
    let _ = io::stderr().write_all(format!("commprobe: {}\n", escape_control(message)).as_bytes());
}

#[cfg(test)]
mod tests {
    #[test]
    fn escape_sequences_stay_text() {
        assert_eq!(super::escape_control("a\x1b[2J\n\u{202e}µ"), "a\\u{1b}[2J\\n\\u{202e}µ");
    }
}
