//! Puts text from jobs and files into a finding's sentences and commands.

use commprobe_topology::cpu_list::CpuSet;

/// "CPU 3" or "CPUs 0-3".
pub fn cpus(set: &CpuSet) -> String {
    format!("CPU{} {set}", if set.len() == 1 { "" } else { "s" })
}

/// Text from a job or a file, short and on one line, so that it cannot pass for a step of a fix.
pub fn plain(text: &str) -> String {
    const LONGEST: usize = 200;
    let shown = text.chars().take(LONGEST).map(|c| match c {
        '`' => "\\x60".to_owned(),
        c if c.is_control() => c.escape_default().to_string(),
        c => c.to_string(),
    });
    shown.chain(text.chars().nth(LONGEST).map(|_| "…".to_owned())).collect()
}

/// Such text as one word of a command.
pub fn word(text: &str) -> String {
    shell_words::quote(&plain(text)).into_owned()
}

/// A short list of such texts.
pub fn listed<T: AsRef<str>>(names: &[T]) -> String {
    commprobe_text::units::listed(&Vec::from_iter(names.iter().map(|name| plain(name.as_ref()))))
}

/// Such as "Ranks 0, 1 and 3".
pub fn ranks(ranks: &[u32]) -> String {
    let names: Vec<_> = ranks.iter().map(u32::to_string).collect();
    match names.split_last() {
        Some((only, [])) => format!("Rank {only}"),
        Some((last, rest)) if rest.len() < 8 => format!("Ranks {} and {last}", rest.join(", ")),
        _ => format!("Ranks {}", listed(&names)),
    }
}

pub fn capitalised(sentence: &str) -> String {
    let mut letters = sentence.chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).collect()
}
