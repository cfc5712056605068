//! `no-gdr`, as a topology and a job's settings predict it.

use commprobe_topology::nccl::{Choice, Settings};
use commprobe_topology::{Class, Fabric};

use super::Checkup;
use super::routes::Route;
use super::symptom::Symptom;
use crate::wording::plain;
use crate::{FindingKind, Severity, When};

const AMD: u16 = 0x1002;
pub const STAGED: &str = "staged in host memory, without GPUDirect RDMA";
pub const LOAD_PEER_MEMORY: &str =
    "`sudo modprobe nvidia-peermem`, or use NVIDIA's open driver, which has dma-buf";
pub const FIND_RDMA: &str = "unset `NCCL_IB_DISABLE`, make `NCCL_IB_HCA` match an active port, and \
    give a container /dev/infiniband and libibverbs (or the cloud's net plugin)";

pub fn check(checkup: &mut Checkup, route: &Route, choice: &Choice, settings: &Settings) {
    let symptom = |severity, evidence: String| {
        let symptom = Symptom::new(FindingKind::NoGdr, severity, route.subject.clone(), evidence);
        route
            .nics
            .iter()
            .fold(symptom.involving(&route.gpu.device), |all, nic| all.involving(&nic.device))
    };
    let Some((class, nic)) = route.nearest().filter(|pair| !pair.1.is_software) else {
        if route.nics.is_empty() && route.alternatives().next().is_some() {
            let evidence =
                "the settings leave NCCL none of the RDMA ports that are up, so it would use TCP.";
            checkup.raise(
                symptom(Severity::Warning, evidence.to_owned()).fix(When::AtLaunch, FIND_RDMA),
            );
        }
        return;
    };
    let vendor = route.gpu.device.bus_id.and_then(|id| route.topology.pci_device(id)?.vendor);
    let see_log = Some("give the job's log with --log");
    if vendor == Some(AMD)
        || route.gpu.links.iter().flatten().any(|link| link.fabric == Fabric::Xgmi)
    {
        return checkup.skip(&[FindingKind::NoGdr], "RCCL has rules of its own", see_log);
    }
    let obstacle = match (choice.gdr, &choice.gdr_obstacle) {
        (Some(false), Some(obstacle)) => plain(obstacle),
        (Some(_), _) => return,
        (None, _) => {
            let why =
                "the paths allow GPUDirect RDMA, and nothing here says whether the drivers do";
            return checkup.skip(&[FindingKind::NoGdr], why, see_log);
        }
    };
    let staged = |severity, why: &str| symptom(severity, format!("data would be {STAGED}: {why}."));
    let level = settings.get("NCCL_NET_GDR_LEVEL").filter(|_| class <= Class::Pxb);
    checkup.raise(if route.gpu.supports_gdr == Some(false) {
        staged(Severity::Info, "the GPU does not support it")
            .fix(When::Repair, "none: it takes a data-centre GPU")
    } else if nic.supports_gdr == Some(false) {
        staged(Severity::Warning, &obstacle).fix(When::Now, LOAD_PEER_MEMORY)
    } else if let Some(level) = level {
        let why =
            format!("NCCL_NET_GDR_LEVEL={} rules out a NIC that the default allows", plain(level));
        staged(Severity::Warning, &why).fix(When::AtLaunch, "`unset NCCL_NET_GDR_LEVEL`")
    } else {
        let level = if class == Class::Sys { "SYS" } else { "PHB" };
        staged(Severity::Info, &obstacle)
            .fix(When::AtLaunch, format!("try `NCCL_NET_GDR_LEVEL={level}`"))
            .risk("Peer traffic through some CPUs is slower than staging: measure both.")
    });
}
