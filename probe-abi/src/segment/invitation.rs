//! What a recorder tells the job that it launches, so that each process can hand in its rings.

use core::fmt;

pub const RECORDER_VARIABLE: &str = "COMMPROBE_RECORDER";

#[derive(Clone, Copy)]
pub struct Invitation<'a> {
    /// Anyone can see a socket's name, but only the job has this.
    pub token: &'a str,
    pub counts_cycles: bool,
    /// How many a process may use until the recorder has seen it.
    pub chunks: u32,
    /// The abstract socket's name, which only the same network namespace sees.
    pub socket: &'a str,
    /// The folder that has another socket of that name, or nothing.
    pub folder: &'a str,
}

impl<'a> Invitation<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let mut parts = text.splitn(5, ':');
        Some(Self {
            token: parts.next()?,
            counts_cycles: parts.next()?.parse().ok()?,
            chunks: parts.next()?.parse().ok()?,
            socket: parts.next()?,
            folder: parts.next()?,
        })
    }
}

impl fmt::Display for Invitation<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { token, counts_cycles, chunks, socket, folder } = self;
        write!(out, "{token}:{counts_cycles}:{chunks}:{socket}:{folder}")
    }
}
