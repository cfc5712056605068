//! One row of the timeline. A track's slices must nest, so those that overlap go on further
//! tracks, which Perfetto shows as one row.

use std::io;

use super::packets::Packets;
use super::proto::{Event, Track};

/// As many requests as a queue pair can have outstanding in the ledger.
const REMEMBERED_LANES: usize = 8192;

pub struct Lanes {
    row: Track,
    lanes: Vec<Lane>,
}

struct Lane {
    track: u64,
    free_at: u64,
    /// The id of a slice that is still open around the lane's last ones.
    enclosed_by: Option<u64>,
}

impl Lanes {
    /// A row is written once it has a slice.
    pub fn new(packets: &mut Packets, parent: Option<u64>, order: u32, name: &str) -> Self {
        Self { row: packets.row(parent, order, name), lanes: Vec::new() }
    }

    pub fn slice(&mut self, packets: &mut Packets, span: [u64; 2], event: Event) -> io::Result<()> {
        let track = self.reserve(packets, span, None)?;
        packets.slice(track, span, event)
    }

    pub fn instant(&mut self, packets: &mut Packets, time: u64, event: Event) -> io::Result<()> {
        let track = self.reserve(packets, [time; 2], None)?;
        packets.instant(track, time, event)
    }

    /// Gives a track that is free for the span. Spans that follow one another on it with the same
    /// `enclosure` id lie inside one slice, which its function describes.
    pub fn reserve(
        &mut self,
        packets: &mut Packets,
        [start, end]: [u64; 2],
        enclosure: Option<(u64, &dyn Fn() -> Event)>,
    ) -> io::Result<u64> {
        let index = match self.lanes.iter().position(|lane| lane.free_at <= start) {
            Some(free) => free,
            None => self.add_lane(packets)?,
        };
        let lane = &mut self.lanes[index];
        if lane.enclosed_by != enclosure.map(|(id, _)| id) {
            lane.close(packets)?;
            if let Some((id, describe)) = enclosure {
                packets.begin(lane.track, start, describe())?;
                lane.enclosed_by = Some(id);
            }
        }
        lane.free_at = end;
        Ok(lane.track)
    }

    pub fn close(&mut self, packets: &mut Packets) -> io::Result<()> {
        self.lanes.iter_mut().try_for_each(|lane| lane.close(packets))
    }

    fn add_lane(&mut self, packets: &mut Packets) -> io::Result<usize> {
        if self.lanes.len() == REMEMBERED_LANES
            && let Some(mut forgotten) = self.lanes.pop()
        {
            forgotten.close(packets)?;
        }
        self.lanes.push(Lane { track: packets.track(&self.row)?, free_at: 0, enclosed_by: None });
        Ok(self.lanes.len() - 1)
    }
}

impl Lane {
    fn close(&mut self, packets: &mut Packets) -> io::Result<()> {
        self.enclosed_by.take().map_or(Ok(()), |_| packets.end(self.track, self.free_at))
    }
}
