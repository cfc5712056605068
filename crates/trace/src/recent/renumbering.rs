//! A trace counts its queue pairs and kinds of collective from zero, without a gap. A part of a
//! recording has gaps, where the others were.

use rustc_hash::FxHashMap;

use crate::{Collective, Completion, Event, Mark, Message, Note, Post, What};

#[derive(Default)]
pub struct Renumbering {
    queue_pairs: FxHashMap<u32, u32>,
    kinds: FxHashMap<u32, u32>,
}

fn number(known: &mut FxHashMap<u32, u32>, id: u32) -> u32 {
    let next = known.len() as u32;
    *known.entry(id).or_insert(next)
}

impl Renumbering {
    /// Absent for one that would mean nothing under the new numbers.
    pub fn note(&mut self, note: &Note) -> Option<Note> {
        let mut note = note.clone();
        match &mut note {
            Note::QueuePair(known) => known.id = number(&mut self.queue_pairs, known.id),
            Note::QueueNodes(nodes) => nodes.qp = *self.queue_pairs.get(&nodes.qp)?,
            Note::CollectiveKind(kind) => kind.id = number(&mut self.kinds, kind.id),
            Note::Released(_) => return None,
            _ => {}
        }
        Some(note)
    }

    /// Absent for one that names what no note has.
    #[inline]
    pub fn event(&self, mut event: Event) -> Option<Event> {
        match &mut event.what {
            What::Post(Post { qp, .. })
            | What::Completion(Completion { qp, .. })
            | What::Message(Message { end: qp, .. })
            | What::Mark(Mark { end: qp, .. })
            | What::PostRecv { qp, .. }
            | What::Ready { qp, .. }
            | What::Flush { qp, .. }
            | What::Handoff { qp }
            | What::Label { qp, .. } => *qp = *self.queue_pairs.get(qp)?,
            What::Collective(Collective { kind, .. }) => *kind = *self.kinds.get(kind)?,
            _ => {}
        }
        Some(event)
    }
}
