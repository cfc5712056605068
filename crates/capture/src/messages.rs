//! The recorder and its helper processes talk a JSON line at a time.

use std::io::{BufRead, BufReader, Read, Write};
use std::sync::mpsc::{Receiver, channel};

use serde::Serialize;
use serde::de::DeserializeOwned;

/// A reader that has gone is noticed by the end of its own messages.
pub fn send(pipe: &mut impl Write, message: &impl Serialize) {
    if let Ok(line) = serde_json::to_string(message) {
        let _ = pipe.write_all((line + "\n").as_bytes()).and_then(|()| pipe.flush());
    }
}

/// Reads messages on a thread, so that the other side never blocks on a full pipe.
pub fn listen<T: DeserializeOwned + Send + 'static>(
    pipe: impl Read + Send + 'static,
) -> std::io::Result<Receiver<T>> {
    let (sender, receiver) = channel();
    std::thread::Builder::new().spawn(move || {
        let lines = BufReader::new(pipe).lines().map_while(Result::ok);
        lines
            .filter_map(|line| serde_json::from_str(&line).ok())
            .try_for_each(|message| sender.send(message).ok())
    })?;
    Ok(receiver)
}
