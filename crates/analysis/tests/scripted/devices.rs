//! Device events, NIC counters and GPU clocks.

use commprobe_report::CounterKind;
use commprobe_topology::BusId;
use commprobe_trace::{DeviceChange, DeviceEvent, GpuSample, NicCounters, Timestamp};

use super::placement::{GPU, NIC, SWITCH, host};
use super::*;

fn happened(time: u64, device: &str, change: DeviceChange) -> Note {
    Note::DeviceEvent(DeviceEvent { time: Timestamp(time), device: device.to_owned(), change })
}

#[test]
fn device_events_are_decoded_grouped_and_tied_to_what_lies_behind() {
    let mut script = host(Some(0));
    let corrected = DeviceChange::PcieError { severity: 2, status: 1 << 6 | 1 << 12 };
    script.notes.extend([
        happened(10, NIC, corrected),
        happened(20, SWITCH, DeviceChange::PcieError { severity: 0, status: 1 << 12 | 1 << 31 }),
        happened(30, NIC, corrected),
        happened(40, GPU, DeviceChange::PcieLink { speed: 22, max_speed: 24, width: 8 }),
        happened(50, "0000:99:00.0", DeviceChange::HotPlug { event: 1 }),
        happened(60, NIC, DeviceChange::IommuFault { write: true, address: 0x1000 }),
        happened(70, NIC, DeviceChange::IommuFault { write: true, address: 0x2000 }),
    ]);
    let events = script.run().0.placement.device_events;
    let rows: Vec<_> = events
        .iter()
        .map(|it| {
            format!("{} {:?} {:?} {} {}", it.kind, it.affects, it.severity, it.count, it.detail)
        })
        .collect();
    assert_eq!(
        rows,
        [
            r#"pcie-error ["mlx5_0"] Some(Corrected) 2 bad TLP, replay timer timeout"#,
            r#"pcie-error ["GPU0", "mlx5_0"] Some(NonFatal) 1 poisoned TLP, bit 31"#,
            r#"pcie-link ["GPU0"] None 1 x8 at 8 GT/s, of at most 32 GT/s"#,
            "hot-plug [] None 1 link down",
            r#"iommu-fault ["mlx5_0"] None 2 write, first at 0x1000"#,
        ]
    );
    assert_eq!((events[0].first_ns, events[0].last_ns), (10, 30));
}

#[test]
fn endless_kinds_of_event_are_counted_but_not_listed() {
    let mut script = Script::new();
    let error = |status| DeviceChange::PcieError { severity: 9, status };
    script.notes.extend((0..1000).map(|status| happened(1, "\x1b[2J", error(status))));
    let (report, _) = script.run();
    let listed = report.placement.device_events.len() as u64;
    assert!(listed < 1000 && listed + report.placement.unlisted_device_events == 1000);
    assert!(!text_of(&report).contains('\x1b'));
}

#[test]
fn only_counters_that_changed_between_two_readings_are_shown() {
    let names = [
        "np_cnp_sent",
        "outbound_pci_stalled_wr",
        "port_deferred",
        "rx_prio3_pause",
        "symbol_error",
    ];
    let reading = |device: &str, values: [u64; 5]| {
        let values = names.map(str::to_owned).into_iter().zip(values).collect();
        Note::NicCounters(NicCounters {
            device: device.into(),
            port: 1,
            values,
            time: Timestamp::NEVER,
        })
    };
    let mut script = Script::new();
    script.notes.extend([
        reading("mlx5_0", [1, 40, 5, 0, 3]),
        reading("mlx5_1", [9; 5]),
        reading("mlx5_0", [1001, 10, 99, 7, 3]),
    ]);
    let (report, _) = script.run();
    let [port] = &report.placement.nic_counters[..] else { panic!() };
    let kinds: Vec<_> = port.changed.iter().map(|counter| counter.kind).collect();
    use CounterKind::*;
    assert_eq!(kinds, [Congestion, Pcie, Traffic, Pause]);
    let text = text_of(&report);
    assert!(
        text.contains("+1,000") && text.contains("40 → 10") && !text.contains("deferred"),
        "{text}"
    );
}

#[test]
fn a_gpus_state_holds_until_its_next_sample() {
    let mut script = host(Some(0));
    let bus_id = BusId::parse(GPU).unwrap();
    for (time, clock, reasons) in [(0, 1980, 0), (100, 1200, 0x24), (400, 1500, 0x4)] {
        let (sm_mhz, throttle_reasons) = (Some(clock), Some(reasons));
        let sample = GpuSample {
            time: Timestamp(time),
            bus_id,
            sm_mhz,
            throttle_reasons,
            ..GpuSample::default()
        };
        script.notes.push(Note::GpuSample(sample));
    }
    script.at(1000, SENDER, EventKind::Exit);
    let gpu = script.run().0.placement.gpus.remove(0);
    assert_eq!(
        (gpu.name.as_deref(), gpu.sm_mhz, gpu.memory_mhz),
        (Some("GPU0"), Some([1200, 1980]), None)
    );
    assert_eq!(gpu.throttled_ns, Some([("power-cap", 900), ("thermal", 300)].into()));
}
