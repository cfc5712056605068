//! Each rank's part in a collective, from its first step's start to its last step's end. Nothing
//! tells which step is the last, so a collective is written once many others have begun.

use std::collections::VecDeque;
use std::io;

use commprobe_report::NcclStep;
use rustc_hash::FxHashMap;

use super::packets::Packets;
use super::proto::Event;
use super::rows::{Owner, Row, Rows};

const OPEN_COLLECTIVES: usize = 1 << 14;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Collective {
    pid: Owner,
    communicator: Option<String>,
    function: Option<String>,
    sequence: u32,
}

struct Extent {
    id: u64,
    span: [u64; 2],
    steps: u64,
}

#[derive(Default)]
pub struct Collectives {
    open: FxHashMap<Collective, Extent>,
    oldest_first: VecDeque<Collective>,
}

impl Collective {
    /// Point-to-point operations have no sequence number, and cannot be told apart.
    pub fn of(pid: Owner, label: &NcclStep) -> Option<Self> {
        let (communicator, function) = (label.communicator.clone(), label.function.clone());
        Some(Self { pid, communicator, function, sequence: label.sequence? })
    }

    pub fn event(&self, category: &str) -> Event {
        Event::new(category, self.function.as_deref().unwrap_or("collective"))
            .with_text("communicator", self.communicator.as_deref())
            .with_number("sequence", Some(self.sequence))
    }
}

impl Collectives {
    /// Adds a step to its collective, and gives an id for that.
    pub fn extend(&mut self, packets: &mut Packets, key: &Collective, span: [u64; 2]) -> u64 {
        if let Some(extent) = self.open.get_mut(key) {
            extent.span = [extent.span[0].min(span[0]), extent.span[1].max(span[1])];
            extent.steps += 1;
            return extent.id;
        }
        let id = packets.new_id();
        self.open.insert(key.clone(), Extent { id, span, steps: 1 });
        self.oldest_first.push_back(key.clone());
        id
    }

    pub fn write_old(&mut self, packets: &mut Packets, rows: &mut Rows) -> io::Result<()> {
        self.write_beyond(OPEN_COLLECTIVES, packets, rows)
    }

    pub fn write_all(&mut self, packets: &mut Packets, rows: &mut Rows) -> io::Result<()> {
        self.write_beyond(0, packets, rows)
    }

    fn write_beyond(
        &mut self,
        kept: usize,
        packets: &mut Packets,
        rows: &mut Rows,
    ) -> io::Result<()> {
        while self.open.len() > kept
            && let Some(key) = self.oldest_first.pop_front()
            && let Some(Extent { span, steps, .. }) = self.open.remove(&key)
        {
            let event = key.event("collective").with_number("steps", Some(steps));
            rows.get(packets, Row::Collectives(key.pid))?.slice(packets, span, event)?;
        }
        Ok(())
    }
}
