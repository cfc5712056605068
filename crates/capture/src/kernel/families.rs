//! The optional families of programs. Each stands or falls alone.

use std::io;
use std::path::Path;

use anyhow::{Context, Result};
use aya::programs::{BtfTracePoint, FEntry, FExit, KProbe, RawTracePoint};
use aya::{Btf, Ebpf};
use aya_obj::btf::BtfKind;
use commprobe_trace::{Note, Source, State, placement_source as source};

use super::{explain, program};
use crate::host;

/// A program, and the tracepoint or function that it goes on.
#[derive(Clone, Copy)]
enum Hook {
    Raw(&'static str, &'static str),
    Typed(&'static str, &'static str),
    Entry(&'static str, &'static str),
    Exit(&'static str, &'static str),
    Kprobe(&'static str, &'static str),
}

struct Family {
    name: &'static str,
    sees: &'static str,
    /// Why it would see nothing on this host, if so.
    obstacle: fn() -> Option<&'static str>,
    /// A call's end comes before its start, so that no start goes without one.
    hooks: &'static [Hook],
    /// Those that only some kernels have.
    extras: &'static [Hook],
}

impl Family {
    const fn new(name: &'static str, sees: &'static str, hooks: &'static [Hook]) -> Self {
        Self { name, sees, obstacle: || None, hooks, extras: &[] }
    }

    const fn unless(self, obstacle: fn() -> Option<&'static str>) -> Self {
        Self { obstacle, ..self }
    }
}

const REGISTER: &str = "ib_uverbs_reg_mr";
const REGISTER_BY_IOCTL: &str = "ib_uverbs_handler_UVERBS_METHOD_REG_MR";
const REGISTER_DMA_BUF: &str = "ib_uverbs_handler_UVERBS_METHOD_REG_DMABUF_MR";

const FAMILIES: [Family; 9] = {
    use Hook::*;
    [
        Family::new(source::AER, "PCIe errors", &[Raw("aer_event", "aer_event")]),
        Family::new(
            source::PCIE_LINK,
            "link changes and hot-plug",
            &[Raw("pcie_link_event", "pcie_link_event"), Raw("pci_hp_event", "pci_hp_event")],
        ),
        Family::new(
            source::IOMMU,
            "faults, and the job's mappings",
            &[
                Raw("io_page_fault", "io_page_fault"),
                Raw("iommu_map", "map"),
                Raw("iommu_unmap", "unmap"),
            ],
        )
        .unless(lacks_iommu),
        Family {
            name: source::REGISTRATION,
            sees: "each registration's range and duration",
            obstacle: lacks_uverbs_probes,
            hooks: &[Kprobe("register_exit", REGISTER), Kprobe("register_entry", REGISTER)],
            extras: &[
                Kprobe("pin_memory", "ib_umem_get"),
                // Its name from Linux 7.2 on.
                Kprobe("pin_memory", "__ib_umem_get_va"),
                Kprobe("pin_memory", "ib_umem_get_peer"),
                Kprobe("pin_memory", "ib_umem_odp_get"),
                Kprobe("attach_dma_buf", "ib_umem_dmabuf_get"),
                Kprobe("register_exit", REGISTER_BY_IOCTL),
                Kprobe("register_entry", REGISTER_BY_IOCTL),
                Kprobe("register_exit", REGISTER_DMA_BUF),
                Kprobe("register_entry", REGISTER_DMA_BUF),
            ],
        },
        Family::new(
            source::NUMA_SCANS,
            "the time that threads spend in NUMA balancing's scans",
            &[Exit("numa_scan_exit", "task_numa_work"), Entry("numa_scan_entry", "task_numa_work")],
        )
        .unless(lacks_balancing),
        Family::new(
            source::NUMA_FAULTS,
            "NUMA balancing's hint faults",
            &[Entry("numa_hint_fault", "task_numa_fault")],
        )
        .unless(lacks_balancing),
        Family::new(
            source::NUMA_MOVES,
            "threads that NUMA balancing moves",
            &[
                Typed("sched_move_numa", "sched_move_numa"),
                Typed("sched_swap_numa", "sched_swap_numa"),
            ],
        )
        .unless(lacks_balancing),
        Family::new(
            source::PAGE_MIGRATION,
            "pages that the job's threads migrate",
            &[
                Raw("mm_migrate_pages", "mm_migrate_pages"),
                Raw("mm_migrate_pages_start", "mm_migrate_pages_start"),
            ],
        ),
        Family::new(
            source::AFFINITY,
            "every change of a thread's allowed CPUs",
            &[
                Exit("mask_changed", "set_cpus_allowed_common"),
                Typed("mask_inherited", "task_newtask"),
            ],
        ),
    ]
};

fn lacks_iommu() -> Option<&'static str> {
    let has_one = std::fs::read_dir("/sys/class/iommu").is_ok_and(|mut all| all.next().is_some());
    (!has_one).then_some("no IOMMU is on")
}

fn lacks_uverbs_probes() -> Option<&'static str> {
    if !Path::new("/sys/class/infiniband_verbs").exists() {
        Some("no RDMA device")
    } else if !Path::new("/sys/bus/event_source/devices/kprobe").exists() {
        Some("needs a kernel with kprobes")
    } else {
        super::requirements::uprobe_obstacle()
    }
}

fn lacks_balancing() -> Option<&'static str> {
    let mode = host::read("/proc/sys/kernel/numa_balancing");
    mode.is_none_or(|mode| mode == "0").then_some("NUMA balancing is off")
}

impl Hook {
    fn is_in(self, btf: &Btf) -> bool {
        match self {
            Self::Raw(_, point) | Self::Typed(_, point) => {
                btf.id_by_type_name_kind(&format!("btf_trace_{point}"), BtfKind::Typedef).is_ok()
            }
            Self::Entry(_, function) | Self::Exit(_, function) => {
                btf.id_by_type_name_kind(function, BtfKind::Func).is_ok()
            }
            // A module's functions are not in the kernel's own BTF.
            Self::Kprobe(..) => true,
        }
    }

    fn attach(self, ebpf: &mut Ebpf, btf: &Btf) -> Result<()> {
        macro_rules! with_btf {
            ($type:ty, $name:expr, $target:expr) => {{
                let program: &mut $type = program(ebpf, $name)?;
                program.load($target, btf).and_then(|()| program.attach()).context($target)?;
            }};
        }
        match self {
            Self::Typed(name, point) => with_btf!(BtfTracePoint, name, point),
            Self::Entry(name, function) => with_btf!(FEntry, name, function),
            Self::Exit(name, function) => with_btf!(FExit, name, function),
            Self::Raw(name, point) => {
                let program: &mut RawTracePoint = program(ebpf, name)?;
                program.load().and_then(|()| program.attach(point)).context(point)?;
            }
            Self::Kprobe(name, function) => {
                let program: &mut KProbe = program(ebpf, name)?;
                if program.fd().is_err() {
                    program.load().context(name)?;
                }
                program.attach(function, 0).context(function)?;
            }
        }
        Ok(())
    }
}

fn attach(family: &Family, ebpf: &mut Ebpf, btf: &Btf) -> Note {
    let is_missing = || family.hooks.iter().any(|hook| !hook.is_in(btf));
    if let Some(why) = (family.obstacle)().or_else(|| is_missing().then_some("not in this kernel"))
    {
        return Source::note(family.name, State::Off, why);
    }
    if let Err(error) = family.hooks.iter().try_for_each(|hook| hook.attach(ebpf, btf)) {
        let code = error.root_cause().downcast_ref::<io::Error>().and_then(io::Error::raw_os_error);
        return match code {
            Some(libc::EPERM) => {
                Source::note(family.name, State::Off, "this kernel forbids its hooks")
            }
            _ => Source::note(family.name, State::Failed, explain(&error)),
        };
    }
    for error in family.extras.iter().filter_map(|hook| hook.attach(ebpf, btf).err()) {
        log::debug!("{}: {error:#}", family.name);
    }
    Source::note(family.name, State::On, family.sees)
}

/// Gives a note on each family's state.
pub fn attach_all(ebpf: &mut Ebpf, btf: &Btf) -> Vec<Note> {
    FAMILIES.iter().map(|family| attach(family, ebpf, btf)).collect()
}

pub fn all_off(why: &str) -> impl Iterator<Item = Note> {
    FAMILIES.iter().map(move |family| Source::note(family.name, State::Off, why))
}

/// Every connection of the host pays for these, so they wait until a job may need them.
pub fn attach_tcp(ebpf: &mut Ebpf, btf: &Btf) -> Result<()> {
    use Hook::*;
    let on = |point| Raw(point, point);
    let sends = match on("tcp_sendmsg_locked").is_in(btf) {
        true => ["sock_send_length", "tcp_sendmsg_locked"].map(on),
        false => [Exit("tcp_send_exit", "tcp_sendmsg"), Entry("tcp_send_entry", "tcp_sendmsg")],
    };
    let others = ["tcp_probe", "tcp_rcv_space_adjust", "tcp_retransmit_skb"].map(on);
    sends.into_iter().chain(others).try_for_each(|hook| hook.attach(ebpf, btf))
}
