//! A trace counts its queue pairs and kinds of collective from zero, without a gap. A part of a
//! recording has gaps, where the others were.

use rustc_hash::FxHashMap;

use crate::{
    Collective, Completion, Event, EventKind, Mark, Message, Note, Post, SummedTransfers, Tcp,
};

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
            Note::Connection(known) => known.id.0 = number(&mut self.queue_pairs, known.id.0),
            Note::QueueNodes(nodes) => nodes.qp.0 = *self.queue_pairs.get(&nodes.qp.0)?,
            Note::CollectiveKind(kind) => kind.id = number(&mut self.kinds, kind.id),
            Note::Released(_) => return None,
            _ => {}
        }
        Some(note)
    }

    /// Absent for one that names what no note has.
    #[inline]
    pub fn event(&self, mut event: Event) -> Option<Event> {
        match &mut event.kind {
            EventKind::Post(Post { qp, .. })
            | EventKind::Completion(Completion { qp, .. })
            | EventKind::Message(Message { end: qp, .. })
            | EventKind::Mark(Mark { end: qp, .. })
            | EventKind::Tcp(Tcp { end: qp, .. })
            | EventKind::SummedTransfers(SummedTransfers { qp, .. })
            | EventKind::PostRecv { qp, .. }
            | EventKind::Ready { qp, .. }
            | EventKind::Flush { qp, .. }
            | EventKind::Handoff { qp }
            | EventKind::Label { qp, .. } => qp.0 = *self.queue_pairs.get(&qp.0)?,
            EventKind::Collective(Collective { kind, .. }) => *kind = *self.kinds.get(kind)?,
            _ => {}
        }
        Some(event)
    }
}
