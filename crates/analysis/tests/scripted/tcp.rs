//! Steps on a socket that the kernel shows.

use commprobe_report::{Basis, Phase};
use commprobe_trace::{NetEnd, Tcp, TcpStage, Timestamp};

use super::*;

/// The sequence numbers wrap around in the first step.
const FIRST: u32 = u32::MAX - 10;

fn ends(script: &mut Script, has_receiver: bool) -> Vec<ConnectionId> {
    let each = [(SENDER, true), (RECEIVER, false)].into_iter().take(1 + usize::from(has_receiver));
    Vec::from_iter(each.map(|(pid, sends)| {
        script.queue_pair(pid, (0, 0), |end| {
            (end.probe, end.peer_number) = (Probe::Tcp, None);
            end.net = Some(NetEnd { connection: "tcp".to_owned(), sends });
        })
    }))
}

/// The `number`th send of 100 bytes, or the read that reaches its end.
fn event(
    script: &mut Script,
    end: ConnectionId,
    stage: TcpStage,
    number: u32,
    [since, time]: [u64; 2],
) {
    let (tid, bytes) = if stage == TcpStage::Read { (RECEIVER, 0) } else { (SENDER, 100) };
    let (sequence, since) = (FIRST.wrapping_add(100 * number), Timestamp(since));
    script.at(time, tid, EventKind::Tcp(Tcp { end, stage, sequence, bytes, since }));
}

fn phases(step: &Step) -> [Option<u64>; 3] {
    [Phase::Doorbell, Phase::Flight, Phase::Poll].map(|phase| step.phases[phase as usize])
}

#[test]
fn a_step_is_its_call_its_way_and_its_read_and_never_the_readers_other_work() {
    let mut script = Script::new();
    let [out, into] = ends(&mut script, true)[..] else { unreachable!() };
    event(&mut script, out, TcpStage::Sent, 1, [1000, 4000]);
    event(&mut script, into, TcpStage::Read, 1, [9000, 11_000]);
    // It is read before its call has returned.
    event(&mut script, into, TcpStage::Read, 2, [22_000, 23_000]);
    event(&mut script, out, TcpStage::Sent, 2, [20_000, 30_000]);
    event(&mut script, out, TcpStage::Sent, 3, [40_000, 43_000]);
    event(&mut script, out, TcpStage::Retransmitted, 0, [0, 50_000]);
    event(&mut script, into, TcpStage::Read, 3, [60_000, 9_000_000]);
    let (report, steps) = script.run();
    let expected =
        [[3000, 5000, 2000].map(Some), [2000, 0, 1000].map(Some), [Some(3000), Some(17_000), None]];
    assert_eq!(Vec::from_iter(steps.iter().map(phases)), expected);
    let hop = &report.hops[0];
    assert_eq!((hop.steps, hop.bytes, hop.timed_steps, hop.retransmits), (3, 300, 2, Some(1)));
}

#[test]
fn sends_before_the_first_read_that_was_seen_are_counted_and_not_timed() {
    let mut script = Script::new();
    let [out, into] = ends(&mut script, true)[..] else { unreachable!() };
    (1..=3).for_each(|n| {
        event(&mut script, out, TcpStage::Sent, n, [0, 900].map(|ns| 10_000 * u64::from(n) + ns))
    });
    event(&mut script, into, TcpStage::Read, 3, [31_000, 32_000]);
    assert_eq!(
        Vec::from_iter(script.run().1.iter().map(|step| step.complete)),
        [false, false, true]
    );
}

#[test]
fn a_send_to_another_host_has_only_its_call() {
    let mut script = Script::new();
    let out = ends(&mut script, false)[0];
    event(&mut script, out, TcpStage::Sent, 1, [1000, 4000]);
    let (report, steps) = script.run();
    assert_eq!(
        (phases(&steps[0]), report.hops[0].basis),
        ([Some(3000), None, None], Basis::SenderAck)
    );
}
