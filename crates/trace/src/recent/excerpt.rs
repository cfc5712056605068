//! A stretch of a trace that reads as a trace of its own, as if the recording had begun there.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::sync::Arc;

use super::NOTE_WEIGHT;
use super::notes::Totals;
use super::renumbering::Renumbering;
use crate::{Block, Note, Pid, Reader, Timestamp, Writer};

/// An event takes about as much, with its share of the notes.
const BYTES_PER_WEIGHT: usize = 4;

/// One block, with its events packed as in a file.
pub(super) struct Slice {
    pub notes: Vec<Note>,
    packed: Box<[u8]>,
    pub weight: usize,
    pub end: Timestamp,
}

impl Slice {
    pub fn pack(block: &Block, end: Timestamp) -> io::Result<Self> {
        let mut writer = Writer::new(Vec::new())?;
        block.events.iter().try_for_each(|event| writer.event(event))?;
        let notes = block.notes.iter().map(|note| match note {
            Note::Stacks(stacks) => NOTE_WEIGHT + stacks.bytes() / BYTES_PER_WEIGHT,
            _ => NOTE_WEIGHT,
        });
        let weight = block.events.len() + NOTE_WEIGHT + notes.sum::<usize>();
        Ok(Self { notes: block.notes.clone(), packed: writer.finish()?.into(), weight, end })
    }

    /// Gives its events to `visit`, in `block`.
    pub fn unpack(
        &self,
        block: &mut Block,
        mut visit: impl FnMut(&mut Block) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut reader = Reader::open(&*self.packed).map_err(io::Error::other)?;
        while reader.next_block(block)? {
            visit(block)?;
        }
        Ok(())
    }
}

/// It shares its events with the keeper, so it is cheap to make and to hold.
pub struct Excerpt {
    /// On the trace's clock.
    pub start: Timestamp,
    pub end: Timestamp,
    /// From the whole trace's start to this one's end.
    pub elapsed_ns: u64,
    /// For what its taker knows about its end, such as where the threads stand.
    pub closing: Vec<Note>,
    /// Absent if it starts where the whole trace does.
    pub(super) opening: Option<Block>,
    pub(super) totals: Totals,
    pub(super) slices: Vec<Arc<Slice>>,
}

impl Excerpt {
    fn notes(&self) -> impl Iterator<Item = &Note> {
        let opening = self.opening.iter().flat_map(|block| &block.notes);
        opening.chain(self.slices.iter().flat_map(|slice| &slice.notes))
    }

    /// The traced processes that were not seen to end.
    pub fn pids(&self) -> BTreeSet<Pid> {
        self.notes().fold(BTreeSet::new(), |mut pids, note| {
            match note {
                Note::Process(process) => _ = pids.insert(process.pid),
                Note::ExitStatus(ending) => _ = pids.remove(&ending.pid),
                _ => {}
            }
            pids
        })
    }

    fn own_note(&self, note: &Note) -> Option<Note> {
        match note {
            Note::End { .. } => None,
            // These cover the whole recording, and cannot be divided.
            Note::Stolen { .. } | Note::CpuLoad { .. } if self.opening.is_some() => None,
            _ => Some(self.totals.taken_from(note)),
        }
    }

    pub fn each_block(&self, mut visit: impl FnMut(&Block) -> io::Result<()>) -> io::Result<()> {
        self.opening.iter().try_for_each(&mut visit)?;
        let mut unpacked = Block::default();
        for slice in &self.slices {
            let notes = slice.notes.iter().filter_map(|note| self.own_note(note)).collect();
            visit(&Block { notes, events: Vec::new() })?;
            slice.unpack(&mut unpacked, |block| {
                if self.opening.is_some() {
                    block.events.retain(|event| event.time >= self.start);
                }
                visit(block)
            })?;
        }
        let notes = self.closing.iter().cloned().chain([Note::End { time: self.end }]).collect();
        visit(&Block { notes, events: Vec::new() })
    }

    pub fn write(&self, output: impl Write) -> io::Result<()> {
        let (mut writer, mut ids) = (Writer::new(output)?, Renumbering::default());
        self.each_block(|block| {
            let mut notes = block.notes.iter().filter_map(|note| ids.note(note));
            notes.try_for_each(|note| writer.note(&note))?;
            let mut events = block.events.iter().filter_map(|event| ids.event(*event));
            events.try_for_each(|event| writer.event(&event))?;
            if block.events.is_empty() { Ok(()) } else { writer.end_block() }
        })?;
        writer.finish().map(drop)
    }
}
