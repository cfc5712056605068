//! From the traces of many hosts to one report. `docs/internals/many-hosts.md` gives the rules.
//!
//! Each trace is analysed alone, so that no α depends on two clocks, and leaves the times of its
//! transfers in the `store` (`traffic`). `selection` keeps the traces of one job, `connections` finds
//! the two ends of each hop, and `joining` pairs their transfers and fits the `clock`s. `path` then
//! follows the transfers backwards, for the `holders` and the slow `collectives`.

mod calls;
mod clock;
mod collectives;
mod combined;
mod connections;
mod holders;
mod joining;
mod lane;
mod matching;
mod notices;
mod outliers;
mod overview;
mod packing;
pub mod parallel;
mod path;
mod remote;
mod selection;
mod spans;
mod stalls;
mod store;
mod timeline;
mod traffic;

use commprobe_report::{Cluster, LeftOut, Placement, Report, Trace};

pub use self::combined::report as combine;
use self::holders::Holds;
use self::lane::Lane;
use self::path::Graph;
pub use self::remote::{HopNames, name_step};
pub use self::store::Store;
use self::timeline::Chart;
pub use self::traffic::{Traced, read};

/// The reports and the names are in the order of the cluster's traces.
pub struct Gathered {
    pub reports: Vec<Report>,
    pub hop_names: Vec<HopNames>,
    pub cluster: Cluster,
}

pub fn gather(traces: Vec<Traced>, mut left_out: Vec<LeftOut>, store: &Store) -> Gathered {
    let traces = selection::one_job(traces, &mut left_out);
    let (clocks, peers) = (connections::clocks(&traces), connections::peers(&traces));
    let nothing = Lane::default();
    let connections = connections::all(&traces, &peers, &nothing);
    let (joined, pairs) = joining::all(&connections, &clocks, store);
    let offsets = clock::hosts::offsets(clocks.iter().max().map_or(0, |last| last + 1), &pairs);

    let hosts = overview::hosts(&traces, &clocks, offsets.as_ref());
    let starts = overview::starts(&traces, &clocks, &hosts);
    let mut chart = Chart::new(&traces, &starts);

    let mut graph = Graph::new((&traces, &clocks), (&joined, &pairs), store);
    let mut holds = Holds::on_whole_path(&mut graph, &mut chart);
    let collectives = collectives::explain(&mut graph, &mut holds, &mut chart, store);
    let calls = calls::join(&traces, &clocks, &mut chart);

    let mut remote_info = remote::of_peers(&traces, &peers);
    for link in joined.iter().filter(|link| !link.connection.is_in_one_trace()) {
        remote::add_unclaimed(&mut remote_info, &traces, link, &pairs, store);
        remote::add_sizes(&mut remote_info, &traces, link, store);
    }
    remote::add_path(&mut remote_info, &mut graph, &holds);

    let entries = traces.iter().zip(&starts).map(|(trace, &start_ns)| Trace {
        file: trace.file.clone(),
        start_ns,
        capture: trace.report.capture.clone(),
        ports: Vec::new(),
        placement: Placement::default(),
    });
    left_out.sort_by(|one, other| one.file.cmp(&other.file));
    let cluster = Cluster {
        traces: entries.collect(),
        left_out,
        missing_addresses: overview::missing_addresses(&traces, &peers),
        missing_ranks: overview::missing_ranks(&hosts),
        hosts,
        links: overview::links(&traces, &joined, &holds.links),
        critical_path: holds.holders(&graph),
        joined_collectives: collectives.joined,
        slow_collective_count: collectives.slow,
        slow_collectives: collectives.listed,
        outliers: Vec::new(),
        timeline: chart.finish(),
    };
    let usual_flights = remote::usual_flights(&traces);
    let told = traces.into_iter().zip(remote_info).enumerate().map(
        |(at, (Traced { mut report, .. }, remote_info))| {
            calls.iter().for_each(|calls| calls.apply(at, &mut report));
            report.evidence.usual_flights = usual_flights;
            let names = remote_info.apply(&mut report);
            (report, names)
        },
    );
    let (reports, hop_names) = told.unzip();
    Gathered { reports, hop_names, cluster }
}

fn lower_median(mut values: Vec<u64>) -> Option<u64> {
    let middle = values.len().checked_sub(1)? / 2;
    Some(*values.select_nth_unstable(middle).1)
}
