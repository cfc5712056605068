//! The agent's totals in Prometheus' text format. `docs/reference/agent.md` lists the series.

use std::collections::BTreeMap;

use commprobe_analysis::jobs::{BUCKET_EDGES_NS, Distribution, Steps, Sums};
use commprobe_diagnosis::{FindingKind, Severity};
use commprobe_report::Phase;
use commprobe_trace::JobId;
use prometheus::TextEncoder;
use prometheus::proto::{
    Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType,
};

#[derive(Clone, Default)]
pub struct JobMetrics {
    pub is_running: bool,
    pub steps: Steps,
    pub sums: Sums,
    pub lost_ns: BTreeMap<FindingKind, u64>,
    pub findings: BTreeMap<(FindingKind, Severity), u64>,
    /// For how long each rank kept the others waiting. Without a rank, all beyond the limit did.
    pub late_ns: BTreeMap<Option<u32>, u64>,
}

impl JobMetrics {
    /// A job chooses its own numbers, and each makes a series.
    const MAX_RANKS: usize = 64;

    pub fn add_lateness(&mut self, rank: Option<u32>, ns: u64) {
        let has_room = self.late_ns.len() < Self::MAX_RANKS || self.late_ns.contains_key(&rank);
        let sum = self.late_ns.entry(rank.filter(|_| has_room)).or_default();
        *sum = sum.saturating_add(ns);
    }
}

#[derive(Clone, Default)]
pub struct Metrics {
    pub jobs: BTreeMap<JobId, JobMetrics>,
    pub lost_events: u64,
    /// Whether each is on.
    pub sources: BTreeMap<String, bool>,
    /// By trigger, and by reason.
    pub dumps: BTreeMap<&'static str, u64>,
    pub skipped_dumps: BTreeMap<&'static str, u64>,
    pub dump_bytes: u64,
}

/// What the agent itself takes.
pub struct OwnCost {
    pub cpu_seconds: f64,
    pub resident_bytes: u64,
    pub descriptors: usize,
}

type Labels = Vec<LabelPair>;

fn labels<const N: usize>(pairs: [(&str, &str); N]) -> Labels {
    let label = |(name, value): (&str, &str)| {
        let mut label = LabelPair::default();
        label.set_name(name.to_owned());
        label.set_value(value.to_owned());
        label
    };
    pairs.map(label).into()
}

fn with_job(id: &JobId, others: Labels) -> Labels {
    let slurm_job = id.slurm_job.map(|number| number.to_string()).unwrap_or_default();
    let pod_uid = id.pod_uid.as_deref().unwrap_or_default();
    [labels([("slurm_job", &slurm_job), ("pod_uid", pod_uid)]), others].concat()
}

fn seconds(ns: u64) -> f64 {
    ns as f64 / 1e9
}

fn histogram(labels: Labels, distribution: &Distribution) -> Metric {
    let (mut histogram, mut so_far) = (Histogram::default(), 0);
    let buckets = BUCKET_EDGES_NS.into_iter().zip(distribution.counts).map(|(edge, count)| {
        let mut bucket = Bucket::default();
        so_far += count;
        bucket.set_upper_bound(seconds(edge));
        bucket.set_cumulative_count(so_far);
        bucket
    });
    histogram.set_bucket(buckets.collect());
    histogram.set_sample_count(distribution.count());
    histogram.set_sample_sum(seconds(distribution.total_ns));
    let mut metric = Metric::from_label(labels);
    metric.set_histogram(histogram);
    metric
}

#[derive(Default)]
struct Page(Vec<MetricFamily>);

impl Page {
    fn family(&mut self, name: &str, help: &str, kind: MetricType, series: Vec<Metric>) {
        if !series.is_empty() {
            let family = self.0.push_mut(MetricFamily::default());
            family.set_name(format!("commprobe_{name}"));
            family.set_help(help.to_owned());
            family.set_field_type(kind);
            family.set_metric(series);
        }
    }

    /// As Prometheus' conventions have it, a name that ends in `_total` is a counter's.
    fn add(&mut self, name: &str, help: &str, series: impl IntoIterator<Item = (Labels, f64)>) {
        let kind = if name.ends_with("_total") { MetricType::COUNTER } else { MetricType::GAUGE };
        let series = series.into_iter().map(|(labels, value)| {
            let mut metric = Metric::from_label(labels);
            let (mut counter, mut gauge) = (Counter::default(), Gauge::default());
            counter.set_value(value);
            gauge.set_value(value);
            metric.set_counter(counter);
            metric.set_gauge(gauge);
            metric
        });
        self.family(name, help, kind, series.collect());
    }

    fn single(&mut self, name: &str, help: &str, value: f64) {
        self.add(name, help, [(Vec::new(), value)]);
    }

    fn jobs(&mut self, jobs: &BTreeMap<JobId, JobMetrics>) {
        let alphas = jobs.iter().flat_map(|(id, job)| {
            job.steps.alphas().map(|(basis, phase, distribution)| {
                let own = [("basis", basis.name()), ("phase", phase.map_or("total", Phase::name))];
                histogram(with_job(id, labels(own)), distribution)
            })
        });
        let help = "The fixed latency of each step, in all and by phase.";
        self.family("alpha_seconds", help, MetricType::HISTOGRAM, alphas.collect());

        let mut add = |name, help, series: &dyn Fn(&JobMetrics) -> Vec<(Labels, f64)>| {
            let all = jobs.iter().flat_map(|(id, job)| {
                series(job).into_iter().map(|(own, value)| (with_job(id, own), value))
            });
            self.add(name, help, all);
        };
        let if_seen = |value: Option<f64>| Vec::from_iter(value.map(|value| (Vec::new(), value)));
        add("steps_total", "Data transfers that were seen.", &|job| {
            if_seen((job.steps.count > 0).then_some(job.steps.count as f64))
        });
        add("lost_seconds_total", "Wall time that findings cost, by cause.", &|job| {
            let lost = job.lost_ns.iter();
            lost.map(|(cause, ns)| (labels([("cause", &cause.to_string())]), seconds(*ns)))
                .collect()
        });
        add("late_seconds_total", "Time for which a rank kept the others waiting.", &|job| {
            let series = job.late_ns.iter().map(|(rank, ns)| {
                let rank = rank.map_or("other".to_owned(), |rank| rank.to_string());
                (labels([("rank", &rank)]), seconds(*ns))
            });
            series.collect()
        });
        add(
            "stall_seconds_total",
            "Time that proxy threads were runnable and off their CPU.",
            &|job| if_seen(job.sums.stalled_ns.map(seconds)),
        );
        add("migrations_total", "Moves of proxy threads to another CPU.", &|job| {
            let Sums { migrations_within_node: within, migrations_across_nodes: across, .. } =
                job.sums;
            let scopes = [("within_node", within), ("across_nodes", across)].into_iter();
            scopes
                .filter_map(|(scope, count)| Some((labels([("scope", scope)]), count? as f64)))
                .collect()
        });
        add("remote_posts_total", "Posts from a CPU on another NUMA node than the NIC.", &|job| {
            if_seen(job.sums.remote_posts.map(|count| count as f64))
        });
        add("findings_total", "Findings, each counted as it begins or gets graver.", &|job| {
            let series = job.findings.iter().map(|((cause, severity), count)| {
                let (cause, severity) = (cause.to_string(), severity.to_string());
                (labels([("cause", &cause), ("severity", &severity)]), *count as f64)
            });
            series.collect()
        });
        add("tracer_seconds_total", "The probes' estimated cost to the job's threads.", &|job| {
            if_seen(job.sums.tracer_ns.map(seconds))
        });
    }

    fn host(&mut self, metrics: &Metrics) {
        let running = metrics.jobs.values().filter(|job| job.is_running).count();
        self.single("jobs", "Jobs that are running.", running as f64);
        self.single("lost_events_total", "Events that were dropped.", metrics.lost_events as f64);
        let sources = metrics.sources.iter();
        let sources = sources.map(|(name, is_on)| (labels([("source", name)]), f64::from(*is_on)));
        self.add("source_up", "Whether a source of events is on.", sources);
        for (name, help, label, counts) in [
            ("dumps_total", "Traces that the flight recorder wrote.", "trigger", &metrics.dumps),
            (
                "dumps_skipped_total",
                "Traces that it did not write.",
                "reason",
                &metrics.skipped_dumps,
            ),
        ] {
            self.add(
                name,
                help,
                counts.iter().map(|(key, count)| (labels([(label, key)]), *count as f64)),
            );
        }
        self.single(
            "dump_bytes",
            "The flight recorder's traces on disk.",
            metrics.dump_bytes as f64,
        );
        let version = labels([("version", env!("CARGO_PKG_VERSION"))]);
        self.add("build_info", "The agent's version. The value is always 1.", [(version, 1.0)]);
    }

    fn own(&mut self, cost: &OwnCost) {
        self.single("agent_cpu_seconds_total", "The agent's CPU time.", cost.cpu_seconds);
        self.single(
            "agent_resident_memory_bytes",
            "The agent's resident memory.",
            cost.resident_bytes as f64,
        );
        self.single("agent_open_fds", "The agent's open descriptors.", cost.descriptors as f64);
    }
}

pub fn text(metrics: &Metrics, cost: Option<&OwnCost>) -> prometheus::Result<String> {
    let mut page = Page::default();
    page.jobs(&metrics.jobs);
    page.host(metrics);
    cost.into_iter().for_each(|cost| page.own(cost));
    TextEncoder::new().encode_to_string(&page.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endless_ranks_make_few_series_and_lose_no_time() {
        let mut job = JobMetrics::default();
        (0..1000).for_each(|rank| job.add_lateness(Some(rank), 1));
        assert_eq!(job.late_ns.len(), JobMetrics::MAX_RANKS + 1);
        assert_eq!(job.late_ns.values().sum::<u64>(), 1000);
    }
}
