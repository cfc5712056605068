//! Makes one report of the traces' own.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use commprobe_analysis::hops::MAX_SLOWEST;
use commprobe_report::{
    CallTotals, Capture, Cluster, Collective, Placement, ProxyTime, Report, SourceState,
    StackSamples, add,
};
use commprobe_text::units::counted;
use commprobe_trace::State;

use super::{notices, outliers};

/// `reports` are in the order of the cluster's traces.
pub fn report(reports: Vec<Report>, mut cluster: Cluster) -> Report {
    let mut all = Report {
        capture: capture(&cluster),
        notices: notices::of_cluster(&cluster),
        proxy_time: None,
        ports: Vec::new(),
        hops: Vec::new(),
        collectives: Vec::new(),
        calls: Vec::new(),
        ranks: Vec::new(),
        threads: Vec::new(),
        placement: Placement::default(),
        slowest_steps: Vec::new(),
        cluster: None,
        evidence: Default::default(),
    };
    all.notices.extend(notices::of_traces(&reports));
    let mut collectives = BTreeMap::new();
    for (report, trace) in reports.into_iter().zip(&mut cluster.traces) {
        if let Some(own) = report.proxy_time {
            let sum: &mut ProxyTime = all.proxy_time.get_or_insert_default();
            add(&mut sum.waiting_ns, own.waiting_ns);
            add(&mut sum.bytes_ns, own.bytes_ns);
            add(&mut sum.alpha_ns, own.alpha_ns);
        }
        all.hops.extend(report.hops);
        all.ranks.extend(report.ranks);
        report.calls.into_iter().for_each(|own| add_calls(&mut all.calls, own));
        if report.evidence.calls.span_ns > all.evidence.calls.span_ns {
            all.evidence.calls = report.evidence.calls;
        }
        all.threads.extend(report.threads);
        all.slowest_steps.extend(report.slowest_steps);
        all.evidence.workers.extend(report.evidence.workers);
        report.collectives.into_iter().for_each(|own| add_collective(&mut collectives, own));
        (trace.ports, trace.placement) = (report.ports, report.placement);
    }
    all.collectives.extend(collectives.into_values());
    all.collectives.sort_by_key(|collective| Reverse(collective.totals.alpha_ns));
    all.calls.sort_by_key(|totals| Reverse(totals.total_ns));
    all.hops.sort_by_key(|hop| (hop.sender.rank, hop.receiver.rank, hop.channel, hop.basis));
    all.slowest_steps.sort_by_key(|step| Reverse(step.alpha_ns));
    all.slowest_steps.truncate(MAX_SLOWEST);
    cluster.outliers = outliers::find(&cluster.hosts, &all.hops);
    Report { cluster: Some(cluster.into()), ..all }
}

fn add_calls(all: &mut Vec<CallTotals>, own: CallTotals) {
    let kind = |it: &CallTotals| (it.backend, it.function, it.bytes);
    let Some(sum) = all.iter_mut().find(|sum| kind(sum) == kind(&own)) else {
        return all.push(own);
    };
    add(&mut sum.count, own.count);
    add(&mut sum.timed, own.timed);
    sum.total_ns = sum.total_ns.into_iter().chain(own.total_ns).reduce(u64::saturating_add);
    sum.max_ns = sum.max_ns.max(own.max_ns);
}

fn add_collective(all: &mut BTreeMap<[Option<String>; 4], Collective>, mut own: Collective) {
    // The sender's trace counts those.
    let receipts = std::mem::take(&mut own.receipts);
    own.totals.steps -= receipts.steps;
    own.totals.bytes -= receipts.bytes;
    own.totals.alpha_ns -= receipts.alpha_ns;
    let Collective { communicator, function, algorithm, protocol, .. } = &own;
    let key = [Some(communicator.clone()), function.clone(), algorithm.clone(), protocol.clone()];
    let Some(sum) = all.get_mut(&key) else {
        all.insert(key, own);
        return;
    };
    add(&mut sum.calls, own.calls);
    sum.totals.add(own.totals);
    for (name, time) in own.states {
        let state = sum.states.entry(name).or_default();
        add(&mut state.steps, time.steps);
        add(&mut state.total_ns, time.total_ns);
    }
}

fn capture(cluster: &Cluster) -> Capture {
    let all = || cluster.traces.iter().map(|trace| &trace.capture);
    let sum = |pick: fn(&Capture) -> u64| all().map(pick).fold(0, u64::saturating_add);
    let shared = |pick: fn(&Capture) -> &String| {
        let first = all().next().map(pick).filter(|first| all().all(|it| pick(it) == *first));
        first.cloned()
    };
    Capture {
        subject: shared(|it| &it.subject).unwrap_or_default(),
        host: shared(|it| &it.host).unwrap_or_else(|| counted(cluster.hosts.len() as u64, "host")),
        kernel: shared(|it| &it.kernel).unwrap_or_default(),
        started_unix_ns: all().filter_map(|it| it.started_unix_ns).min(),
        duration_ns: all().map(|it| it.duration_ns).max().unwrap_or(0),
        lost_events: sum(|it| it.lost_events),
        unrecorded: all().flat_map(|it| it.unrecorded.iter().copied()).collect(),
        late_events: sum(|it| it.late_events),
        truncated: all().any(|it| it.truncated),
        overhead_percent: all().filter_map(|it| it.overhead_percent).reduce(f64::max),
        sources: sources(&Vec::from_iter(all())),
        windows: None,
        stack_samples: all().filter_map(|it| it.stack_samples).reduce(|sum, more| StackSamples {
            taken: sum.taken.saturating_add(more.taken),
            torn: sum.torn.saturating_add(more.torn),
        }),
    }
}

/// A source has failed if it did anywhere, and otherwise is on if it was anywhere.
fn sources(captures: &[&Capture]) -> Vec<SourceState> {
    let weight = |state| [State::Off, State::On, State::Failed].iter().position(|it| *it == state);
    let mut all: Vec<(SourceState, usize)> = Vec::new();
    for source in captures.iter().flat_map(|capture| &capture.sources) {
        match all.iter_mut().find(|known| known.0.name == source.name) {
            Some(known) if known.0.state == source.state => known.1 += 1,
            Some(known) if weight(known.0.state) > weight(source.state) => {}
            Some(known) => *known = (source.clone(), 1),
            None => all.push((source.clone(), 1)),
        }
    }
    let each = all.into_iter().map(|(mut source, count)| {
        if count < captures.len() {
            source.detail += &format!(" (in {count} of {} traces)", captures.len());
        }
        source
    });
    each.collect()
}
