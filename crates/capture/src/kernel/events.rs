//! Decodes the eBPF programs' events.

use commprobe_abi::Plain;
use commprobe_abi::kernel::{CallEvent, QueuePairEvent, TaskEvent, VECTORS, kind};
use commprobe_abi::placement::{self as wire, MaskEvent, RegionEvent};
use commprobe_abi::tcp::TcpEvent;
use commprobe_trace::{
    DeviceChange, DeviceEvent, Event, EventKind, ExitStatus, Leave, Note, Pid, SOFT_IRQ_PREFIX,
    Tid, Timestamp,
};

use crate::catalogue::text;
use crate::recorder::Stream;
use crate::sink::Sink;

const SOFT_IRQS: [&str; 10] =
    ["HI", "TIMER", "NET_TX", "NET_RX", "BLOCK", "IRQ_POLL", "TASKLET", "SCHED", "HRTIMER", "RCU"];

/// What the rest of the session has to deal with.
pub enum KernelEvent {
    /// A traced process was created, or executed a new program.
    Started(u32),
    Exited(u32),
    UsesVerbs(u32),
    Connected(QueuePairEvent),
    Called(CallEvent),
    Tcp(TcpEvent),
    Masked(MaskEvent),
    /// A thread registered memory, or a driver pinned a queue for it.
    Pinned(RegionEvent),
}

#[inline]
pub fn decode(record: &[u8], sink: &mut Sink) -> Option<KernelEvent> {
    match u16::from_bytes(record)? {
        kind::CALL => CallEvent::from_bytes(record).map(KernelEvent::Called),
        kind::TCP => TcpEvent::from_bytes(record).map(KernelEvent::Tcp),
        kind::QUEUE_PAIR => QueuePairEvent::from_bytes(record).map(KernelEvent::Connected),
        kind::USES_VERBS => Some(KernelEvent::UsesVerbs(TaskEvent::from_bytes(record)?.task.pid)),
        kind::MASK => MaskEvent::from_bytes(record).map(KernelEvent::Masked),
        kind::REGISTRATION | kind::PINNED_QUEUE => {
            RegionEvent::from_bytes(record).map(KernelEvent::Pinned)
        }
        kind::PCIE_ERROR..=kind::IOMMU_FAULT => {
            let event = device_event(&wire::DeviceEvent::from_bytes(record)?);
            sink.recorder.note(&Note::DeviceEvent(event));
            None
        }
        _ => task_event(&TaskEvent::from_bytes(record)?, sink),
    }
}

fn device_event(event: &wire::DeviceEvent) -> DeviceEvent {
    let wire::DeviceEvent { code, time, values: [first, second], .. } = *event;
    let change = match event.kind {
        kind::PCIE_ERROR => DeviceChange::PcieError { severity: first as u8, status: code },
        kind::PCIE_LINK => {
            DeviceChange::PcieLink { speed: first as u8, max_speed: second as u8, width: code }
        }
        kind::HOT_PLUG => DeviceChange::HotPlug { event: code },
        _ => DeviceChange::IommuFault { write: code & 1 != 0, address: first },
    };
    DeviceEvent { time: Timestamp(time), device: text(&event.device), change }
}

fn irq_name(event: &TaskEvent) -> String {
    let known = |names: &[&str]| {
        names
            .get(event.value as usize)
            .map_or_else(|| event.value.to_string(), |name| (*name).to_owned())
    };
    match event.kind {
        kind::DEVICE_IRQ => format!("{} {}", event.value, text(&event.other.name)),
        kind::VECTOR_IRQ => known(&VECTORS),
        _ => format!("{SOFT_IRQ_PREFIX}{}", known(&SOFT_IRQS)),
    }
}

fn task_event(event: &TaskEvent, sink: &mut Sink) -> Option<KernelEvent> {
    let TaskEvent { task, other, value, .. } = *event;
    let Sink { recorder, catalogue, .. } = sink;
    catalogue.task(recorder, task.pid, task.tid, task.name);
    let is_leader = task.pid == task.tid;
    let (kind, kernel_event) = match event.kind {
        kind::SWITCH => {
            catalogue.task(recorder, other.pid, other.tid, other.name);
            (
                EventKind::Switch { next: Tid(other.tid), leave: *Leave::ALL.get(value as usize)? },
                None,
            )
        }
        kind::WAKE => (EventKind::Wake { throttled: value != 0 }, None),
        kind::MIGRATE => (EventKind::Migrate { to: value as u16 }, None),
        kind::DEVICE_IRQ | kind::VECTOR_IRQ | kind::SOFT_IRQ => {
            let irq = catalogue.irq(recorder, (event.kind, value), || irq_name(event));
            (EventKind::Irq { irq, since: Timestamp(event.since) }, None)
        }
        kind::NUMA_SCAN => (EventKind::NumaScan { since: Timestamp(event.since) }, None),
        kind::NUMA_MOVE => (EventKind::NumaMove { to: value as u16 }, None),
        kind::SPAWN => (EventKind::Spawn, is_leader.then_some(KernelEvent::Started(task.pid))),
        kind::EXIT if other.tid == task.tid => {
            recorder.note(&Note::ExitStatus(ExitStatus {
                pid: Pid(task.pid),
                time: Timestamp(event.time),
                status: value,
            }));
            (EventKind::Exit, Some(KernelEvent::Exited(task.pid)))
        }
        kind::EXIT => (EventKind::Exit, None),
        kind::EXEC => return Some(KernelEvent::Started(task.pid)),
        _ => return None,
    };
    recorder.event(
        Stream::Sched,
        Event { time: Timestamp(event.time), tid: Tid(task.tid), cpu: event.cpu, kind },
    );
    kernel_event
}
