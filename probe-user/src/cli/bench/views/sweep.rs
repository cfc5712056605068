//! A sweep of sizes: nccl-tests' columns, and then what explains them.

use commprobe_bench::{DeviceKind, GpuPath, Placed, Row, Sweep};
use commprobe_model::Operation;
use commprobe_report::Phase;
use commprobe_text::escape::escape_control;
use commprobe_text::table::Table;
use commprobe_text::units;
use commprobe_text::units::{counted, or_absent};
use commprobe_views::model;

const MAX_SEATS_SHOWN: usize = 16;

pub fn render(sweep: &Sweep) -> String {
    let mut lines = vec![title(sweep)];
    if sweep.seats.iter().any(|seat| seat.nic.is_some() || seat.gpu.is_some()) {
        lines.extend(
            sweep.seats.iter().take(MAX_SEATS_SHOWN).map(|seat| escape_control(&describe(seat))),
        );
        let others = sweep.seats.len().saturating_sub(MAX_SEATS_SHOWN);
        lines.extend((others > 0).then(|| format!("and {others} more, which --json lists")));
    }
    lines.extend([String::new(), table(sweep).to_string()]);
    lines.extend(legend(sweep));
    if sweep.rows.len() > 1 {
        lines.push(model::fit::summary(&sweep.fit));
    }
    lines.join("\n").trim_end().to_owned() + "\n"
}

fn title(sweep: &Sweep) -> String {
    let (collective, transport) = (sweep.collective, sweep.transport.name());
    let mut ranks = counted(collective.ranks.into(), "rank");
    if collective.hosts > 1 {
        ranks += &format!(" on {} hosts", collective.hosts);
    }
    let algorithm = match collective.operation {
        Operation::AllToAll | Operation::PingPong => "direct",
        _ => collective.algorithm.name(),
    };
    let is_cuda = sweep.device == DeviceKind::Cuda;
    let mut parts = vec![
        format!("{}, {algorithm}", collective.operation.name()),
        ranks,
        transport.to_owned(),
        if is_cuda { "cuda" } else { "cpu" }.to_owned(),
        counted(sweep.channels as u64, "channel"),
    ];
    if sweep.transport != sweep.transport_within_hosts && collective.ranks > collective.hosts {
        parts.push(format!("{} within hosts", sweep.transport_within_hosts.name()));
    }
    parts.extend(sweep.group.map(|group| format!("groups of {group}")));
    parts.extend(sweep.gpu_path.map(|path| {
        match path {
            GpuPath::Direct => "GPU to GPU",
            GpuPath::DmaBuf => "GPUDirect RDMA through dma-buf",
            GpuPath::PeerMemory => "GPUDirect RDMA through peer memory",
            GpuPath::Staged => "staged in pinned host memory",
        }
        .to_owned()
    }));
    if let [only] = sweep.rows.as_slice() {
        parts.push(counted(only.iterations, "iteration"));
    }
    parts.join(" · ")
}

fn describe(seat: &Placed) -> String {
    let on_node =
        |node: Option<u32>| node.map(|node| format!(" (node {node})")).unwrap_or_default();
    let mut parts = vec![seat.host.clone()];
    parts.extend(seat.gpu.map(|gpu| format!("GPU {gpu}")));
    parts.extend(seat.nic.as_ref().map(|nic| format!("{nic}{}", on_node(seat.nic_numa_node))));
    parts.extend(seat.gid_index.map(|index| format!("GID {index}")));
    parts.extend(
        seat.proxy_cpu.map(|cpu| format!("proxy on CPU {cpu}{}", on_node(seat.proxy_numa_node))),
    );
    let is_far = seat.nic_numa_node.zip(seat.proxy_numa_node).is_some_and(|(nic, cpu)| nic != cpu);
    format!(
        "rank {}: {}{}",
        seat.rank,
        parts.join(", "),
        if is_far { ", far from its NIC" } else { "" }
    )
}

fn microseconds(ns: u64) -> String {
    format!("{:.2}", ns as f64 / 1e3)
}

fn has_phases(sweep: &Sweep) -> bool {
    sweep.rows.iter().any(|row| {
        !row.phases_ns.within_hosts.is_empty() || !row.phases_ns.between_hosts.is_empty()
    })
}

fn table(sweep: &Sweep) -> Table {
    let phases = if has_phases(sweep) { &Phase::ALL[..] } else { &[] };
    let gpu = if sweep.device == DeviceKind::Cuda { &["launch", "wait", "copy"][..] } else { &[] };
    let headings =
        ["size (B)", "count", "time (µs)", "algbw (GB/s)", "busbw (GB/s)", "wrong", "p99 (µs)"];
    let mut table = Table::new(
        headings
            .into_iter()
            .chain(phases.iter().map(|phase| phase.name()))
            .chain(gpu.iter().copied()),
    );
    for Row {
        size, count, time_us, p99_us, algbw_gb_s, busbw_gb_s, wrong, phases_ns, gpu, ..
    } in &sweep.rows
    {
        let shown = if sweep.collective.hosts > 1 {
            &phases_ns.between_hosts
        } else {
            &phases_ns.within_hosts
        };
        let figures = [time_us, algbw_gb_s, busbw_gb_s].map(|figure| format!("{figure:.2}"));
        table.row(
            [size.to_string(), count.to_string()]
                .into_iter()
                .chain(figures)
                .chain([wrong.to_string(), or_absent(*p99_us, |us| format!("{us:.2}"))])
                .chain(
                    phases.iter().map(|phase| or_absent(shown.get(phase).copied(), microseconds)),
                )
                .chain(
                    gpu.iter().flat_map(|gpu| {
                        [gpu.launch_ns, gpu.wait_ns, gpu.copy_ns].map(microseconds)
                    }),
                ),
        );
    }
    table
}

fn legend(sweep: &Sweep) -> Vec<String> {
    let mut lines = Vec::new();
    if sweep.collective.operation == Operation::PingPong && sweep.collective.ranks > 1 {
        lines.push("Times are one way: half a round trip.".to_owned());
    }
    if has_phases(sweep) {
        let between = " between hosts. Flight includes the acknowledgement, and TCP shows none";
        let which = if sweep.collective.hosts > 1 { between } else { "" };
        lines.push(format!("pickup to handoff: the median µs of each phase of a step's α{which}."));
    }
    if let Some(error_ns) = sweep.rows.iter().filter_map(|row| Some(row.gpu?.clock_error_ns)).max()
    {
        let error = units::time(error_ns);
        lines.push(format!("launch, wait, copy: a kernel's mean µs for a collective. The GPU's clock is within {error} of the host's."));
    }
    if sweep.seats.iter().any(|seat| seat.shares_cpu) {
        lines.push(
            "The ranks outnumber their CPUs, so these times are mostly the scheduler's.".to_owned(),
        );
    }
    lines
}
