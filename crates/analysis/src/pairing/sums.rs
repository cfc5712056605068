//! Turns what the tap summed on a queue pair into the steps of its hop.

use commprobe_report::Basis;
use commprobe_trace::{ConnectionId, PathKind, Pid, Probe, SummedTransfers, Timestamp};

use super::{Pairing, Qp};

pub struct SummedSteps {
    pub hop: ConnectionId,
    pub basis: Basis,
    pub steps: u64,
    /// A receiver's are not summed.
    pub bytes: Option<u64>,
}

/// NCCL may split each transfer over several queue pairs, always the same number.
#[derive(Default)]
pub struct Split {
    pieces_each: u64,
    /// So far, recorded or summed.
    pieces: u64,
    transfers: u64,
    /// How many pieces the latest recorded transfer has, and when the last was posted.
    latest: (u64, Timestamp),
}

impl Split {
    #[inline]
    pub fn learn(&mut self, pieces: u64) {
        self.pieces_each = self.pieces_each.max(pieces);
    }

    /// The recorded send is the `nth` piece of its transfer.
    #[inline]
    pub fn count_send(&mut self, nth: u64, time: Timestamp) {
        self.pieces = self.pieces.saturating_add(1);
        self.transfers = self.transfers.saturating_add(u64::from(nth == 1));
        self.latest = (nth, time);
    }

    /// The transfers that summed pieces add. One that was recorded in part has been counted, and one
    /// that was recorded since the summing `ended` may have more pieces to come.
    fn add_summed(&mut self, pieces: u64, ended: Timestamp) -> u64 {
        self.pieces = self.pieces.saturating_add(pieces);
        let open = if self.latest.1 >= ended { self.latest.0 } else { 0 };
        let all = (self.pieces - open) / self.pieces_each.max(1) + open.min(1);
        let new = all.saturating_sub(self.transfers);
        self.transfers += new;
        new
    }
}

impl Pairing {
    pub fn begin_summing(&mut self, pid: Pid, until: Timestamp) {
        let is_summed = |Qp { info, .. }: &Qp| {
            info.pid == pid && info.probe == Probe::Tap && info.kind() == PathKind::Verbs
        };
        self.blind(is_summed, until);
    }

    /// Of what it sent, and of what it received. A traced sender counts for its receiver.
    pub fn summed_steps(&mut self, sums: &SummedTransfers) -> [Option<SummedSteps>; 2] {
        let Some(qp) = self.queues.qps.get(sums.qp.index()) else { return [None, None] };
        let (send_cq, recv_cq, has_peer) = (qp.send_cq, qp.recv_cq, qp.peer.is_some());
        let is_nccls_receiver = self.queues.cqs[recv_cq].takes_notifications;
        let ended = qp.blind_until;
        let is_control = qp.is_looped() || is_nccls_receiver || sums.received > 0;
        let has_sent = sums.sent_bytes > 0 || sums.sent > 0;
        let sent = (has_sent && (qp.carries_data() || !is_control)).then(|| SummedSteps {
            hop: self.queues.connection(sums.qp, self.queues.cqs[send_cq].split.pieces_each > 0),
            basis: if has_peer { Basis::OneWay } else { Basis::SenderAck },
            steps: self.queues.cqs[send_cq].split.add_summed(sums.sent, ended),
            bytes: Some(sums.sent_bytes),
        });
        let received = (sums.received > 0 && !has_peer).then(|| SummedSteps {
            hop: self.queues.connection(sums.qp, is_nccls_receiver),
            basis: Basis::ReceiverOnly,
            steps: self.queues.cqs[recv_cq].split.add_summed(sums.received, ended),
            bytes: None,
        });
        [sent, received]
    }
}
