//! `memlock-limit`: RDMA pins its queues and buffers, and that counts against `ulimit -l`.

use super::symptom::Symptom;
use super::{Checkup, Machine, rdma_nics};
use crate::{Action, FindingKind, Severity, Subject, When};

/// A limit of this size was set on purpose.
pub const AMPLE_BYTES: u64 = 1 << 30;
pub(super) const AT_LAUNCH: &str = "`ulimit -l unlimited`, `docker run --ulimit memlock=-1`, or `LimitMEMLOCK=infinity` in the \
    unit of slurmd or containerd. With Slurm, also `PropagateResourceLimitsExcept=MEMLOCK`";

pub(super) fn symptom(
    severity: Severity,
    subject: Subject,
    evidence: impl Into<String>,
) -> Symptom {
    Symptom::new(FindingKind::MemlockLimit, severity, subject, evidence)
        .fix(When::AtLaunch, AT_LAUNCH)
}

pub(super) fn check(checkup: &mut Checkup, machine: &Machine) {
    if rdma_nics(&machine.topology).next().is_none() {
        return;
    }
    for rank in &machine.ranks {
        let Some(memlock) = rank.memlock else {
            let how = "run `commprobe doctor -p PID` on the job's host";
            checkup.skip(&[FindingKind::MemlockLimit], "the job's limits were not seen", Some(how));
            continue;
        };
        let Some(limit) = memlock.limit_bytes else { continue };
        let is_nearly_spent = memlock.pinned_bytes > limit - limit / 10;
        let (severity, who, effect) = match rank.pid {
            Some(_) if is_nearly_spent => (Severity::Critical, "the", "Over 90 % of it is in use."),
            _ if limit >= AMPLE_BYTES => continue,
            Some(_) => (Severity::Warning, "the", "Registering more with the NIC fails."),
            None => (Severity::Warning, "this shell's", "A job started from it inherits that."),
        };
        let evidence = format!("{who} limit on locked memory is {} KiB. {effect}", limit / 1024);
        let mut symptom = symptom(severity, machine.subject_of(rank), evidence);
        if let Some(pid) = rank.pid {
            let raise = "sudo prlimit --memlock=unlimited --pid $pid";
            symptom = symptom.operand(pid).fix_for_all(When::Now, move |all| {
                Action::run(format!("for pid in {all}; do {raise}; done"))
            });
        }
        checkup.raise(symptom);
    }
}
