//! Writes tracks and events as packets. All text is made inert here.

use std::io::{self, Write};

use commprobe_text::escape::escape_control;
use prost::Message;

use super::proto::{self, Argument, Event, Kind, Packet, Trace, Track, Value};

pub struct Packets<'a> {
    out: &'a mut dyn Write,
    encoded: Vec<u8>,
    last_id: u64,
    has_begun: bool,
}

impl<'a> Packets<'a> {
    pub fn new(out: &'a mut dyn Write) -> Self {
        Self { out, encoded: Vec::new(), last_id: 0, has_begun: false }
    }

    /// For a track or a flow.
    pub fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// Describes a row of the timeline, of which [`Self::track`] can make any number of tracks.
    pub fn row(&mut self, parent: Option<u64>, order: u32, name: &str) -> Track {
        Track {
            uuid: 0,
            name: escape_control(name),
            parent_uuid: parent,
            child_ordering: proto::EXPLICIT_ORDER,
            order: i32::try_from(order).unwrap_or(i32::MAX),
            merging: proto::MERGE_BY_KEY,
            merge_key: self.new_id().to_string(),
        }
    }

    pub fn track(&mut self, row: &Track) -> io::Result<u64> {
        let uuid = self.new_id();
        self.write(Packet { track: Some(Track { uuid, ..row.clone() }), ..Packet::default() })?;
        Ok(uuid)
    }

    /// A row that only holds others.
    pub fn group(&mut self, parent: Option<u64>, order: u32, name: &str) -> io::Result<u64> {
        let row = self.row(parent, order, name);
        self.track(&row)
    }

    pub fn begin(&mut self, track: u64, time: u64, event: Event) -> io::Result<()> {
        self.event(Kind::Begin, track, time, event)
    }

    /// Ends the track's innermost slice.
    pub fn end(&mut self, track: u64, time: u64) -> io::Result<()> {
        self.event(Kind::End, track, time, Event::default())
    }

    pub fn slice(&mut self, track: u64, [start, end]: [u64; 2], event: Event) -> io::Result<()> {
        self.begin(track, start, event)?;
        self.end(track, end)
    }

    pub fn instant(&mut self, track: u64, time: u64, event: Event) -> io::Result<()> {
        self.event(Kind::Instant, track, time, event)
    }

    fn event(&mut self, kind: Kind, track_uuid: u64, time: u64, event: Event) -> io::Result<()> {
        let event = Some(Event { kind: kind.into(), track_uuid, ..event });
        self.write(Packet { timestamp: Some(time), event, ..Packet::default() })
    }

    pub fn write(&mut self, packet: Packet) -> io::Result<()> {
        let sequence_flags = if self.has_begun { 0 } else { proto::STATE_CLEARED };
        self.has_begun = true;
        self.encoded.clear();
        let packet = Some(Packet { sequence_id: 1, sequence_flags, ..packet });
        Trace { packet }.encode(&mut self.encoded)?;
        self.out.write_all(&self.encoded)
    }
}

/// Each of the `with` methods adds an argument, unless its value is absent.
impl Event {
    pub fn new(category: &str, name: &str) -> Self {
        Self { category: category.to_owned(), name: escape_control(name), ..Self::default() }
    }

    pub fn with_number(self, name: &str, number: Option<impl Into<u64>>) -> Self {
        self.with(name, number.map(|number| Value::Number(number.into())))
    }

    pub fn with_text(self, name: &str, text: Option<&str>) -> Self {
        self.with(name, text.map(|text| Value::Text(escape_control(text))))
    }

    pub fn with_flag(self, name: &str, is_set: bool) -> Self {
        self.with(name, is_set.then_some(Value::Flag(true)))
    }

    fn with(mut self, name: &str, value: Option<Value>) -> Self {
        if value.is_some() {
            self.arguments.push(Argument { name: name.to_owned(), value });
        }
        self
    }
}
