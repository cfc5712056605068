//! `far-nic` and `shared-nic`, from a topology: the NICs that each GPU gets.

use std::collections::{BTreeMap, BTreeSet};

use commprobe_formats::nccl_log::{Log, LoggedGpu, LoggedHost};
use commprobe_topology::nccl::choices;
use commprobe_topology::{Class, Gpu, Nic, Topology};

use super::pricing::Remedy;
use super::symptom::Symptom;
use super::{Checkup, Machine, gdr, rdma_nics};
use crate::wording::{listed, word};
use crate::{FindingKind, Severity, Subject, When};

const CAUSES: [FindingKind; 3] = [FindingKind::FarNic, FindingKind::SharedNic, FindingKind::NoGdr];

/// A GPU and its NICs.
pub struct Route<'a> {
    pub topology: &'a Topology,
    pub subject: Subject,
    pub gpu: &'a Gpu,
    pub nics: Vec<&'a Nic>,
    is_observed: bool,
    has_relay: bool,
}

impl Route<'_> {
    fn class(&self, nic: &Nic) -> Option<Class> {
        self.topology.path(&self.gpu.device, &nic.device).class
    }

    pub fn nearest(&self) -> Option<(Class, &Nic)> {
        let classed = self.nics.iter().filter_map(|nic| Some((self.class(nic)?, *nic)));
        classed.min_by_key(|pair| pair.0)
    }

    /// The working NICs that are no slower than its own, with their classes.
    pub fn alternatives(&self) -> impl Iterator<Item = (Class, &Nic)> {
        let rate = |nic: &Nic| nic.ports.iter().filter_map(|port| port.gbit_s).reduce(f32::max);
        let own = self.nics.iter().filter_map(|nic| rate(nic)).reduce(f32::max);
        let usable = rdma_nics(self.topology).filter(|nic| nic.is_usable() && !nic.is_software);
        let as_fast =
            usable.filter(move |nic| rate(nic).zip(own).is_none_or(|(its, own)| its >= own));
        as_fast.filter_map(|nic| Some((self.class(nic)?, nic)))
    }

    fn verb(&self) -> &'static str {
        if self.is_observed { "NCCL used" } else { "NCCL would use" }
    }
}

pub fn check(checkup: &mut Checkup, machine: &Machine, log: Option<&Log>) {
    let topology = &machine.topology;
    if topology.gpus.is_empty() || topology.nics.is_empty() {
        let why = match (topology.unidentified.is_empty(), topology.gpus.is_empty()) {
            (false, _) => "the file does not say which of its devices are GPUs and NICs",
            (true, true) => "no GPU was found",
            (true, false) => "no NIC was found",
        };
        return checkup.skip(&CAUSES, why, None);
    }
    let hosts = log.map(|log| hosts_like(machine, log)).unwrap_or_default();
    let mut hosts: Vec<_> = hosts.iter().map(|host| observed(topology, host)).collect();
    hosts.retain(|routes| !routes.is_empty());
    if hosts.is_empty() {
        hosts.push(predicted(checkup, machine));
    }
    for routes in &hosts {
        checkup.symptoms.extend(routes.iter().filter_map(|route| far_nic(route, routes)));
        check_sharing(checkup, routes);
    }
}

/// The host of that name. A topology that was brought from elsewhere stands for all of them.
pub fn hosts_like<'a>(machine: &Machine, log: &'a Log) -> Vec<&'a LoggedHost> {
    let own = machine.topology.host.as_deref().and_then(|name| name.split('.').next());
    match log.hosts.iter().find(|host| host.name.split('.').next() == own) {
        Some(host) => vec![host],
        None if machine.is_live => Vec::new(),
        None => log.hosts.iter().collect(),
    }
}

pub fn gpu_like<'a>(topology: &'a Topology, seen: &LoggedGpu) -> Option<&'a Gpu> {
    topology.gpus.iter().find(|gpu| match gpu.device.bus_id.zip(seen.bus_id) {
        Some((own, logged)) => own == logged,
        None => gpu.index == seen.gpu,
    })
}

fn observed<'a>(topology: &'a Topology, host: &LoggedHost) -> Vec<Route<'a>> {
    let route = |seen: &LoggedGpu| {
        let gpu = gpu_like(topology, seen)?;
        let nics = seen.nics.iter().map(|name| topology.nic(name)).collect::<Option<Vec<_>>>()?;
        let subject =
            Subject { device: Some(gpu.device.name.clone()), ..super::log::subject(host, seen) };
        (!nics.is_empty()).then_some(Route {
            topology,
            subject,
            gpu,
            nics,
            is_observed: true,
            has_relay: false,
        })
    };
    host.gpus.iter().filter_map(route).collect()
}

fn predicted<'a>(checkup: &mut Checkup, machine: &'a Machine) -> Vec<Route<'a>> {
    let mut routes: Vec<Route> = Vec::new();
    for rank in machine.ranks.iter().filter(|rank| rank.unseen.is_none()) {
        let topology = machine.view_of(rank);
        let choices = choices(topology, &rank.settings);
        for gpu in rank.gpus(topology) {
            let choice = choices.iter().find(|choice| choice.gpu == gpu.device.name);
            let is_new = routes.iter().all(|route| route.gpu.index != gpu.index);
            let Some(choice) = choice.filter(|_| is_new) else { continue };
            // Which of its equals a GPU starts at differs between versions, so all of them count.
            let names = if choice.observed { &choice.nics } else { &choice.candidates };
            let is_candidate = |nic: &&Nic| names.contains(&nic.device.name);
            let route = Route {
                topology,
                subject: machine.subject(Some(&gpu.device.name)),
                gpu,
                nics: rdma_nics(topology).filter(is_candidate).collect(),
                is_observed: choice.observed,
                has_relay: choice.pxn_via.is_some(),
            };
            gdr::check(checkup, &route, choice, &rank.settings);
            routes.push(route);
        }
    }
    routes
}

fn allowing(symptom: Symptom, nics: &[&Nic], routes: &[Route]) -> Symptom {
    let name = |nic: &&Nic| nic.device.name.clone();
    let used_nics = routes.iter().flat_map(|route| &route.nics).map(name).collect();
    let remedy =
        Remedy { used_nics, more_nics: nics.iter().map(name).collect(), ..Remedy::default() };
    (nics.iter().fold(symptom, |symptom, nic| symptom.operand(word(&nic.device.name))))
        .mended_by(Some(remedy))
        .fix_for_all(When::AtLaunch, |all| {
            format!("unset `NCCL_IB_HCA` or add to it, and pass to a container: {all}")
        })
        .risk(
            "A NIC that was left out on purpose may be on another network, and then the job hangs.",
        )
}

fn far_nic(route: &Route, all: &[Route]) -> Option<Symptom> {
    let (class, nic) = route.nearest().filter(|pair| !pair.1.is_software)?;
    // Between the host bridges of one node there is little to gain.
    let gains = |other: &Class| *other < class && (class == Class::Sys || *other <= Class::Pxb);
    let best = route
        .alternatives()
        .map(|pair| pair.0)
        .min()
        .filter(|best| class > Class::Pxb && gains(best));
    let symptom = |severity, evidence| {
        Symptom::new(FindingKind::FarNic, severity, route.subject.clone(), evidence)
            .involving(&route.gpu.device)
            .involving(&nic.device)
    };
    let name = &nic.device.name;
    let Some(best) = best else {
        let evidence = format!(
            "{} a NIC on another NUMA node, and the host has no nearer one as fast.",
            route.verb()
        );
        let fix = "add a NIC on this node, or keep jobs that span hosts on the GPUs near one";
        return (class == Class::Sys && !route.has_relay).then(|| {
            symptom(Severity::Info, evidence)
                .detail(format!("{name} is SYS"))
                .fix(When::Repair, fix)
        });
    };
    let nearer: Vec<_> =
        route.alternatives().filter(|pair| pair.0 == best).map(|pair| pair.1).collect();
    let detail = format!("{name} is {class}, {} is {best}", nearer.first()?.device.name);
    let evidence = format!("{} a far NIC, although a nearer one is up.", route.verb());
    let symptom = allowing(symptom(Severity::Warning, evidence).detail(detail), &nearer, all);
    Some(match route.is_observed {
        true => symptom
            .fix(When::Check, "that the job's `NCCL_TOPO_FILE`, if it has one, fits this host"),
        false => symptom,
    })
}

fn check_sharing(checkup: &mut Checkup, routes: &[Route]) {
    fn names<'a>(route: &Route<'a>) -> BTreeSet<&'a str> {
        route.nics.iter().map(|nic| nic.device.name.as_str()).collect()
    }
    let mut users: BTreeMap<_, BTreeSet<u32>> = BTreeMap::new();
    routes
        .iter()
        .for_each(|route| _ = users.entry(names(route)).or_default().insert(route.gpu.index));
    let used: BTreeSet<_> = users.keys().flatten().copied().collect();
    for route in routes {
        let (own, Some((class, _))) = (names(route), route.nearest()) else { continue };
        let is_idle =
            |pair: &(Class, &Nic)| pair.0 <= class && !used.contains(pair.1.device.name.as_str());
        let idle: Vec<_> = route.alternatives().filter(is_idle).map(|pair| pair.1).collect();
        let gpus = users[&own].len();
        if gpus > own.len() && !idle.is_empty() {
            let own = listed(&Vec::from_iter(own));
            let evidence = format!(
                "{} {own} for {gpus} GPUs, while NICs that are as near and as fast stay idle.",
                route.verb()
            );
            let symptom = Symptom::new(
                FindingKind::SharedNic,
                Severity::Warning,
                route.subject.clone(),
                evidence,
            )
            .involving(&route.gpu.device);
            let symptom =
                route.nics.iter().fold(symptom, |symptom, nic| symptom.involving(&nic.device));
            checkup.raise(allowing(symptom, &idle, routes));
        }
    }
}
