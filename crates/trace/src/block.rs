//! What a reader takes from a trace at once.

use crate::{Event, Note};

/// Its notes come before its events.
#[derive(Default, Debug, PartialEq)]
pub struct Block {
    pub notes: Vec<Note>,
    pub events: Vec<Event>,
}
