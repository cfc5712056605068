//! The built-in collectives number each transfer at both ends, so their marks need no decoding.

use commprobe_trace::{Event, Mark, MarkKind};

use super::sends::Outgoing;
use super::{Pairing, Seen};

impl Pairing {
    #[inline]
    pub(super) fn mark(&mut self, event: &Event, mark: &Mark) {
        let Mark { end, kind, number, bytes, since } = *mark;
        match kind {
            MarkKind::Sent | MarkKind::SentWithAck => {
                let signalled = kind == MarkKind::SentWithAck;
                let outgoing = Outgoing { qp: end, wr_id: number, since, signalled };
                let request = self.send(event, outgoing, (end, None), bytes.into(), true);
                self.await_ack(event, outgoing, request);
            }
            MarkKind::Acknowledged => self.acknowledge(end, number, Seen::new(event, since)),
            MarkKind::Received => self.receive_marked(end, number, bytes, Seen::new(event, since)),
        }
    }
}
