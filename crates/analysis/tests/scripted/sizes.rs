//! What a lone receiver knows of sizes that its completions do not show.

use commprobe_abi::nccl::state;
use commprobe_abi::verbs::WR_RDMA_WRITE;

use super::*;

fn credit(qp: ConnectionId) -> Post {
    Post { opcode: WR_RDMA_WRITE as u8, signalled: false, ..write(qp, 0, 64) }
}

fn sizes(script: Script) -> Vec<Option<u64>> {
    script.run().1.iter().map(|step| step.bytes).collect()
}

#[test]
fn a_registered_buffers_large_send_does_not_fix_the_wrong_byte_order() {
    let mut script = Script::new();
    let into = script.queue_pair(RECEIVER, (1, 2), |_| ());
    for (time, immediate) in [(10_000, 512 << 20), (20_000, 20_100), (30_000, 512 << 20)] {
        script.at(time, RECEIVER, EventKind::PostRecv { qp: into, wr_id: 0, buffers: 0 });
        script.post(RECEIVER, time, credit(into));
        script.found(RECEIVER, time + 5000, Completion { immediate, ..receipt(into, 0, 0) });
    }
    assert_eq!(sizes(script), [None, Some(20_100), Some(512 << 20)]);
}

#[test]
fn merged_devices_each_get_their_share_of_the_size_that_the_profiler_tells() {
    let mut script = Script::new();
    let devices = [10, 20].map(|number| {
        script.queue_pair(RECEIVER, (number, number + 1), |qp| {
            (qp.send_cq, qp.recv_cq) = (Some(number), Some(number))
        })
    });
    script.operation(100, RECEIVER, (1, 0), "SIMPLE");
    for (step, time) in (0..4).zip((10_000..).step_by(10_000)) {
        for qp in devices {
            script.at(time, RECEIVER, EventKind::Label { qp, op: 1, step });
            script.at(time, RECEIVER, EventKind::PostRecv { qp, wr_id: 0, buffers: 0 });
        }
        script.post(RECEIVER, time, credit(devices[step as usize % 2]));
        for qp in devices {
            script.found(
                RECEIVER,
                time + 5000,
                Completion { immediate: 65_792, ..receipt(qp, 0, 0) },
            );
        }
        let (state, bytes) = (state::RECV_FLUSH_WAIT, Some(65_792 + 100));
        script.at(time + 5100, RECEIVER, EventKind::StepState { op: 1, step, state, bytes });
    }
    // Half is 32,946 bytes, and the first device's share is rounded up to a multiple of 128.
    assert_eq!(sizes(script)[2..], [Some(33_024), Some(32_868)].repeat(3));
}
