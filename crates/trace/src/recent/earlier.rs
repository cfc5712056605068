//! What a trace's earlier part leaves standing, so that a later part can be read without it.

use super::notes::{EarlierNotes, Totals};
use super::threads::EarlierThreads;
use crate::{Block, Event, Note, Timestamp};

#[derive(Default)]
pub struct Earlier {
    notes: EarlierNotes,
    threads: EarlierThreads,
}

impl Earlier {
    pub fn note(&mut self, note: &Note) {
        self.notes.add(note);
        if let Note::Released(released) = note {
            released.tids.iter().for_each(|tid| self.threads.forget(*tid));
        }
    }

    #[inline]
    pub fn event(&mut self, event: &Event) {
        self.threads.add(event, &self.notes);
    }

    /// Forgets what was over by `cut`.
    pub fn expire(&mut self, cut: Timestamp) {
        self.notes.expire(cut);
    }

    pub fn totals(&self) -> Totals {
        self.notes.totals.clone()
    }

    /// The block with which a recording that began at `time` would open.
    pub fn restated(&self, time: Timestamp) -> Block {
        Block { notes: self.notes.restated(time), events: self.threads.restated(time) }
    }
}
