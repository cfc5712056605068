//! `slow-channels`: a job got fewer or slower channels than its hardware allows.

use commprobe_channels::{Change, Channels, Given, Graph, Scenario, Source};
use commprobe_formats::nccl_log::{Log, LoggedHost};
use commprobe_text::units::counted;
use commprobe_topology::nccl::{Rate, Settings};

use super::log::host_subject;
use super::pricing::doubt;
use super::symptom::Symptom;
use super::{Checkup, Machine, routes, sockets};
use crate::wording::{listed, plain};
use crate::{Action, Bandwidth, FindingKind, Severity, Subject, When};

/// Versions of NCCL differ by less, and so does a job that leaves a storage NIC out.
const SHORTFALL: f64 = 0.76;
/// Other checks speak of these, where a job is read from its processes.
const OF_NICS: [&str; 4] =
    ["NCCL_IB_HCA", "NCCL_IB_DISABLE", "NCCL_NET_GDR_LEVEL", "NCCL_SOCKET_IFNAME"];
/// Hosts that are alike may well differ in these.
const OF_ONE_HOST: [&str; 4] =
    ["NCCL_IGNORE_CPU_AFFINITY", "NCCL_PROXY_CPUSET", "NCCL_SOCKET_IFNAME", "NCCL_TOPO_FILE"];
const CAPS: [&str; 3] = ["NCCL_MAX_NCHANNELS", "NCCL_MAX_NRINGS", "NCCL_MAX_CTAS"];
const WITH_GRAPH_LINES: &str =
    "run the job with `NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=INIT,ENV,GRAPH`";

/// What may have held a job back.
enum Suspect {
    Variable(String, String),
    MissingNics(Vec<String>),
    NoGdr,
}

impl Suspect {
    fn changes(&self) -> Vec<Change> {
        let set =
            |name: &str, value: &str| vec![Change::Set(name.to_owned(), Some(value.to_owned()))];
        match self {
            Self::Variable(name, value) => set(name, value),
            Self::MissingNics(names) => names.iter().cloned().map(Change::Without).collect(),
            Self::NoGdr => set("NCCL_NET_GDR_LEVEL", "LOC"),
        }
    }

    fn words(&self) -> String {
        match self {
            Self::Variable(name, value) => format!("{name}={}", plain(value)),
            Self::MissingNics(names) => format!("that NCCL did not find {}", listed(names)),
            Self::NoGdr => "that GPUDirect RDMA is off".to_owned(),
        }
    }
}

fn variables(settings: &Settings) -> impl Iterator<Item = Suspect> {
    settings.variables.iter().map(|(name, value)| Suspect::Variable(name.clone(), value.clone()))
}

fn is_short(got: Rate, allowed: Rate) -> bool {
    got.gb_s() < SHORTFALL * allowed.gb_s()
}

fn rings((count, speed): (u32, Rate)) -> String {
    format!("{} of {speed} GB/s", counted(count.into(), "ring"))
}

/// Those that cost bandwidth by themselves, and the channels with all suspects at once.
fn try_out(
    ideal: &Scenario,
    allowed: &Channels,
    suspects: Vec<Suspect>,
) -> (Vec<Suspect>, Option<Channels>) {
    let with = |changes: Vec<Change>| ideal.after(&changes).ok()?.search().ok();
    let as_run = with(suspects.iter().flat_map(Suspect::changes).collect());
    let costs = |it: &Suspect| with(it.changes()).is_some_and(|it| it.bus_gb_s < allowed.bus_gb_s);
    let is_worse = as_run.as_ref().is_some_and(|it| it.bus_gb_s < allowed.bus_gb_s);
    (suspects.into_iter().filter(|it| is_worse && costs(it)).collect(), as_run)
}

fn symptom(severity: Severity, subject: Subject, what: &str, causes: &[Suspect]) -> Symptom {
    hedged("", severity, subject, what, causes)
}

fn hedged(
    hedge: &str,
    severity: Severity,
    subject: Subject,
    what: &str,
    causes: &[Suspect],
) -> Symptom {
    let why = match &Vec::from_iter(causes.iter().map(Suspect::words))[..] {
        [] => "Nothing that was given tells why.".to_owned(),
        [only] => format!("The {hedge}cause is {only}."),
        all => format!("The {hedge}causes are {}.", all.join(", and ")),
    };
    let mut symptom =
        Symptom::new(FindingKind::SlowChannels, severity, subject, format!("{what} {why}"));
    let names = causes
        .iter()
        .filter_map(|it| if let Suspect::Variable(name, _) = it { Some(&name[..]) } else { None });
    let names = Vec::from_iter(names).join(" ");
    if !names.is_empty() {
        let unset = Action::run(format!("unset {names}")).followed_by(", in /etc/nccl.conf too");
        symptom = symptom
            .fix(When::AtLaunch, unset)
            .risk("A variable may have been set to get round another fault.");
    }
    if causes.is_empty() || causes.iter().any(|it| !matches!(it, Suspect::Variable(..))) {
        let check = "`commprobe doctor -p PID` on that host, and any NCCL_TOPO_FILE or NCCL_GRAPH_FILE that the job has";
        symptom = symptom.fix(When::Check, check);
    }
    symptom
}

/// What the variables of a running job cost it.
pub fn check_ranks(checkup: &mut Checkup, machine: &Machine) -> Option<()> {
    machine.ranks.iter().find(|rank| rank.pid.is_some() && !rank.lacks_nccl)?;
    let mut scenario = machine.scenario(None)?;
    let suspects =
        scenario.settings.variables.extract_if(.., |name, _| !OF_NICS.contains(&&name[..]));
    let suspects = Settings { variables: suspects.collect(), ..Settings::default() };
    suspects.variables.first_key_value()?;
    // Whether the job spans hosts is not known, so only a loss on one host too is certain.
    let found = [
        (1, Severity::Warning, "within the host"),
        (2, Severity::Info, "if it spans hosts"),
    ]
    .into_iter()
    .find_map(|(hosts, severity, place)| {
        scenario.hosts = hosts;
        let allowed = scenario.search().ok().filter(|it| !it.is_cut_short)?;
        let (causes, as_run) = try_out(&scenario, &allowed, variables(&suspects).collect());
        let (got, allowed) = (as_run?.bus_gb_s?, allowed.bus_gb_s?);
        let doubt = doubt(&scenario);
        let what = format!(
            "the job's rings get {got} GB/s {place}, and the hardware allows {allowed}.{doubt}"
        );
        let bandwidth = Some(Bandwidth { now_gb_s: got, mended_gb_s: allowed });
        is_short(got, allowed)
            .then(|| symptom(severity, machine.subject(None), &what, &causes).costing(bandwidth))
    });
    checkup.symptoms.extend(found);
    Some(())
}

pub fn check_log(checkup: &mut Checkup, log: &Log, machine: Option<&Machine>) {
    let mut skip = |why: &str, how| checkup.skip(&[FindingKind::SlowChannels], why, how);
    let Some(got) = log.channels() else {
        return skip("the log has no line on channels", Some(WITH_GRAPH_LINES));
    };
    let mut symptoms = slower_hosts(log);
    if symptoms.is_empty() {
        match machine.map(|machine| against_topology(log, &got, machine)) {
            Some(Ok(found)) => symptoms.extend(found),
            Some(Err(why)) => skip(&why, None),
            None => skip(
                "a log does not say what the hardware allows",
                Some("add the hosts' NCCL_TOPO_DUMP_FILE with --from"),
            ),
        }
    }
    if symptoms.is_empty() {
        symptoms.extend(capped(&got));
    }
    checkup.symptoms.extend(symptoms);
}

fn total(graph: &Graph) -> Option<Rate> {
    Some(graph.speed()?.times(graph.count))
}

/// The job runs on the fewest and slowest rings that any host found.
fn slower_hosts(log: &Log) -> Vec<Symptom> {
    let mut own = Vec::from_iter(
        log.accounts().filter_map(|(host, gpu, built)| Some((host, gpu, built.ring()?))),
    );
    own.sort_by_key(|(host, _, ring)| (&host.name, total(ring)));
    own.dedup_by_key(|it| &it.0.name);
    let Some(&(best_host, best_gpu, best)) = own.iter().max_by_key(|it| total(it.2)) else {
        return Vec::new();
    };
    let each = own.iter().filter(|it| it.0.gpus.len() == best_host.gpus.len()).filter_map(
        |(host, gpu, ring)| {
            let (now_gb_s, mended_gb_s) = (total(ring)?, total(best)?);
            let (mut settings, others) = (gpu.settings(), best_gpu.settings());
            settings.variables.retain(|name, value| {
                others.get(name) != Some(value) && !OF_ONE_HOST.contains(&&name[..])
            });
            let missing = Vec::from_iter(
                (&best_host.nic_names() - &host.nic_names()).into_iter().map(str::to_owned),
            );
            let is_subset =
                !missing.is_empty() && host.nic_names().is_subset(&best_host.nic_names());
            let causes = match Vec::from_iter(variables(&settings)) {
                differing if !differing.is_empty() => differing,
                _ if is_subset => vec![Suspect::MissingNics(missing)],
                _ => Vec::from_iter(
                    (lacks_gdr(host) && !lacks_gdr(best_host)).then_some(Suspect::NoGdr),
                ),
            };
            let what = format!(
                "NCCL found {} here, and {} on {}. The whole job runs at the lower.",
                rings((ring.count, ring.speed()?)),
                rings((best.count, best.speed()?)),
                plain(&best_host.name)
            );
            // Without a topology, a difference cannot be tried out.
            let found = hedged("likely ", Severity::Warning, host_subject(host), &what, &causes);
            is_short(now_gb_s, mended_gb_s)
                .then(|| found.costing(Some(Bandwidth { now_gb_s, mended_gb_s })))
        },
    );
    each.collect()
}

fn lacks_gdr(host: &LoggedHost) -> bool {
    let channels = || host.gpus.iter().map(|gpu| gpu.channels);
    host.has_gdr_nic == Some(false)
        || channels().all(|it| it.gdrdma == 0) && channels().any(|it| it.staged_receives > 0)
}

/// The search found more rings than the job was let use.
fn capped(got: &Channels) -> Option<Symptom> {
    let (found, (used, speed)) = (got.rings()?, got.rings_in_use()?);
    let settings =
        Settings::from_variables(got.settings.iter().filter(|it| CAPS.contains(&&it.0[..])));
    let causes = Vec::from_iter(variables(&settings));
    let (now_gb_s, mended_gb_s) = (speed.times(used), total(found)?);
    let what = format!("NCCL found {}, and the job uses {used}.", rings((found.count, speed)));
    let symptom = symptom(Severity::Warning, Subject::default(), &what, &causes);
    (is_short(now_gb_s, mended_gb_s) && !causes.is_empty())
        .then(|| symptom.costing(Some(Bandwidth { now_gb_s, mended_gb_s })))
}

/// The job's GPUs on the machine, with nothing in NCCL's way, and what the log shows that was in it.
fn ideal<'a>(
    log: &'a Log,
    got: &Channels,
    machine: &Machine,
) -> Result<(Scenario, Vec<Suspect>, Option<&'a LoggedHost>), String> {
    let first = got.rings().and_then(|rings| rings.channels.first());
    let host = routes::hosts_like(machine, log).into_iter().next().filter(|_| log.has_all_ranks());
    let hosts = match (host, first) {
        (Some(_), _) => log.hosts.len() as u32,
        (None, Some(first)) if got.source == Source::GraphFile => {
            1 + u32::from(!first.nics.is_empty())
        }
        _ => return Err("the log does not have all ranks of a job on this host".to_owned()),
    };
    let topology = &machine.topology;
    let mut scenario = Scenario::new(topology, &Settings::default(), Some(hosts), Given::default())
        .map_err(|it| it.to_string())?;
    let gpus = match host {
        Some(host) => Vec::from_iter(
            host.gpus.iter().map(|seen| Some(routes::gpu_like(topology, seen)?.index)),
        ),
        None => first.iter().flat_map(|first| &first.gpus).map(|index| Some(*index)).collect(),
    };
    scenario.keep_gpus(|gpu| gpus.contains(&Some(gpu.index)));
    if gpus.len() != scenario.host.gpus.len() {
        return Err("the job's GPUs are not those of the topology".to_owned());
    }
    let settings = Settings::from_variables(&got.settings);
    let mut suspects = Vec::from_iter(variables(&settings));
    if let Some(host) = host {
        let (listed, names) = (host.nic_names(), topology.nics.iter().map(|nic| &nic.device.name));
        let (found, missing): (Vec<_>, Vec<_>) =
            names.cloned().partition(|name| listed.contains(&name[..]));
        let is_unexplained =
            !found.is_empty() && !missing.is_empty() && settings.get("NCCL_IB_HCA").is_none();
        suspects.extend(is_unexplained.then_some(Suspect::MissingNics(missing)));
        suspects.extend(
            (lacks_gdr(host) && settings.get("NCCL_NET_GDR_LEVEL").is_none())
                .then_some(Suspect::NoGdr),
        );
    }
    Ok((scenario, suspects, host))
}

fn against_topology(
    log: &Log,
    got: &Channels,
    machine: &Machine,
) -> Result<Option<Symptom>, String> {
    let has_rdma = machine.topology.nics.iter().any(|nic| nic.is_rdma != Some(false));
    if log.hosts.len() > 1 && log.networks.contains(sockets::NETWORK) && has_rdma {
        return Err("the job runs on sockets, whatever its channels".to_owned());
    }
    let (ideal, suspects, host) = ideal(log, got, machine)?;
    let allowed = ideal.search().map_err(|refusal| refusal.to_string())?;
    if allowed.is_cut_short {
        return Err("the search for this host's channels was given up".to_owned());
    }
    let Some((best, mended_gb_s)) = allowed.rings_in_use().zip(allowed.bus_gb_s) else {
        return Ok(None);
    };
    let (causes, as_run) = try_out(&ideal, &allowed, suspects);
    // A log without speeds has them from the search, if that gives the job's count of channels.
    let replayed = as_run.filter(|it| it.collective_channels == got.collective_channels);
    let in_use = got.rings_in_use().or_else(|| replayed?.rings_in_use());
    let subject = host.filter(|_| log.hosts.len() == 1).map_or_else(Subject::default, host_subject);
    let opening = if subject.host.is_some() { "the job" } else { "The job" };
    let doubt = doubt(&ideal);
    let Some((count, speed)) = in_use else {
        let counts = got.collective_channels.zip(allowed.collective_channels);
        return Ok(counts.filter(|(got, allowed)| 2 * got <= *allowed).map(|(got, allowed)| {
            let what = format!("{opening} has {}, and the hardware allows {allowed}. The log does not give their speeds.{doubt}", counted(got.into(), "channel"));
            hedged("likely ", Severity::Info, subject, &what, &causes).fix(When::Check, WITH_GRAPH_LINES)
        }));
    };
    let now_gb_s = speed.times(count);
    let what = format!(
        "{opening} got {}, and the hardware allows {}: {now_gb_s} GB/s against {mended_gb_s}.{doubt}",
        rings((count, speed)),
        rings(best)
    );
    let severity =
        if causes.is_empty() && ideal.is_guesswork() { Severity::Info } else { Severity::Warning };
    let found = symptom(severity, subject, &what, &causes)
        .costing(Some(Bandwidth { now_gb_s, mended_gb_s }));
    Ok(is_short(now_gb_s, mended_gb_s).then_some(found))
}
