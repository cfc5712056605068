//! What each known warning and error means. The first rule whose pattern matches holds.
//!
//! A pattern may capture the `rank`, `host` and `pid` that a line is about, its `device`, and a
//! completion's `status`. `{name}` in a sentence stands for a capture, and `{peer}` is an address
//! with its host. A line that is not NCCL's comes here only if it is an uncaught exception, or has
//! one of the reader's `FAILURES`.

use super::super::agreement::SAME_NCCL;
use super::super::memlock;
use super::ITS_OUTPUT;
use crate::FindingKind::{self, *};
use crate::Severity::{self, Info, Warning};
use crate::When::{self, AtBoot, AtLaunch, Check, Now, Repair};

/// How much a line says of why a job failed, the most first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Weight {
    /// It ends a job by itself.
    Cause,
    /// A launcher saw a rank die of a signal that no error of NCCL's leads to.
    Death,
    /// A cause, unless another rank's failure explains it.
    Suspect,
    /// Its writer only saw a peer go away, or waited for one.
    Witness,
    /// A rank ended badly, which a witness does too.
    Exit,
    /// It is about the host, and ends no job.
    Remark(Severity),
    /// It follows from another line, or healthy jobs have it.
    Noise,
}

pub struct Rule {
    pub pattern: &'static str,
    pub weight: Weight,
    pub cause: FindingKind,
    /// Reads on from the ranks and a colon, and for a mismatch from the rank that noticed it.
    pub meaning: &'static str,
    pub fix: &'static [(When, &'static str)],
}

use Weight::*;

const fn rule(
    (weight, cause): (Weight, FindingKind),
    pattern: &'static str,
    meaning: &'static str,
    fix: &'static [(When, &'static str)],
) -> Rule {
    Rule { pattern, weight, cause, meaning, fix }
}

const fn silent(weight: Weight, pattern: &'static str) -> Rule {
    rule((weight, StalledRank), pattern, "", &[])
}

type Steps = &'static [(When, &'static str)];

const SAME_CALLS: Steps = &[(
    AtLaunch,
    "have every rank make the same calls in the same order, with the same sizes and NCCL_* variables",
)];
const OWN_OUTPUT: Steps = &[ITS_OUTPUT];
const MORE_SHM: Steps = &[(
    AtLaunch,
    "give a container more, with `--shm-size=8g`, or in Kubernetes with an emptyDir of medium Memory at /dev/shm. On a host, clear out /dev/shm",
)];
const INTERFACE: Steps = &[(
    AtLaunch,
    "set NCCL_SOCKET_IFNAME, and GLOO_SOCKET_IFNAME for Gloo, to an interface that every host has and can reach, and open the firewall between the hosts",
)];

#[rustfmt::skip]
pub static RULES: &[Rule] = &[
    // Healthy jobs print these.
    silent(Noise, r"Could not find ncclGetVersion|Failed to open libibverbs|NET/OFI.*(?:initialization failed|Failed to initialize|No eligible providers|[Uu]nable to find a protocol|Only EFA provider|plugin is not supported)"),
    silent(Noise, r"async.* event.*(?:port active|client reregistration|communication established|(?:GID table|LID|P_Key|SM) change)"),
    silent(Noise, r"MSCCL\+\+: |NPKIT_DUMP_DIR|No NVML device handle|Could not find real path|Unrecognized request|wrong magic"),

    // The host.
    rule((Remark(Warning), PortDown), r"(?:NET/IB ?: (?P<port>(?P<device>[\w.-]+):\d+) )?Got (?:non-fatal )?async.*port error",
        "a port went down while the job ran.",
        &[(Check, "`rdma link show` on that host, then the cable and the switch port")]),
    rule((Remark(Warning), IommuTranslation), r"Missing .?.?iommu=pt",
        "RCCL says that the IOMMU translates, which can make jobs hang.",
        &[(AtBoot, "`iommu=pt` on the kernel's command line")]),
    rule((Remark(Warning), NumaBalancing), r"NUMA auto balancing enabled",
        "RCCL says that NUMA balancing is on, which makes its speed uneven.",
        &[(Now, "`sudo sysctl kernel.numa_balancing=0`")]),
    rule((Remark(Warning), NcclWarning), r"Missing .?.?HSA_FORCE_FINE_GRAIN_PCIE",
        "RCCL lacks a variable that it needs for transfers over PCIe.",
        &[(AtLaunch, "`export HSA_FORCE_FINE_GRAIN_PCIE=1`")]),
    rule((Remark(Info), NcclWarning), r"is being ignored|is too big\. Limiting|greater than the maximum allowed|cap it to|disabling CollNet|falling back to simple order|Could not open XML",
        "NCCL went on without a setting.",
        &[(AtLaunch, "correct or unset the setting")]),

    // GPUs.
    rule((Cause, DuplicateGpu), r"Duplicate GPU detected ?: rank (?P<rank>\d+) and rank \d+|Multiple Ranks are using the same GPU",
        "two ranks use one GPU.",
        &[(AtLaunch, "have each rank choose its device from its local rank before its first collective, as in `torch.cuda.set_device(int(os.environ[\"LOCAL_RANK\"]))`, and start no more ranks on a host than it has GPUs")]),
    rule((Cause, NetworkSetup), r"MNNVL.*(?:IMEX|not supported)",
        "multi-node NVLink has no working IMEX channel.",
        &[(Check, "`nvidia-imex-ctl -N`, and that the job can open /dev/nvidia-caps-imex-channels"), (AtLaunch, "`NCCL_MNNVL_ENABLE=0` does without it")]),
    rule((Cause, NetworkSetup), r"Failed to bind NVLink SHARP",
        "the NVSwitches refused NVLink SHARP.",
        &[(Check, "`systemctl status nvidia-fabricmanager` on that host"), (AtLaunch, "`NCCL_NVLS_ENABLE=0` does without it")]),
    rule((Cause, NvlinkInactive), r"P2P is disabled between NVLINK connected GPUs",
        "GPUs that NVLink joins cannot reach each other.",
        &[(Check, "`nvidia-smi nvlink -s` on that host, and then a power cycle")]),
    rule((Cause, OutOfMemory), r"(?i)(?:cuda|hip) (?:failure|error).*out of memory|(?:CUDA|HIP) out of memory|Failed to CUDA [cm]alloc",
        "its GPU ran out of memory.",
        &[(AtLaunch, "use smaller batches, and leave NCCL room for its buffers. `nvidia-smi` shows other users of the GPU")]),
    rule((Cause, GpuError), r"(?i)driver version is insufficient|CUDA Driver version found|no kernel image|invalid device function|named symbol not found|unsupported display driver|Driver/library version mismatch",
        "the driver, the GPU and the job's CUDA do not fit together.",
        &[(Repair, "install a build for the CUDA version that `nvidia-smi` shows and for this GPU, or update the driver")]),
    rule((Cause, GpuError), r"(?i)uncorrectable (?:ECC|NVLink)|GPU is lost|system not yet initialized|over nvlink or a hardware error",
        "its GPU or NVLink has failed.",
        &[(Check, "`sudo dmesg | grep Xid` and the fabric manager on that host, and leave the host out until it is mended")]),
    rule((Cause, GpuError), r"(?i)illegal (?:memory access|instruction)|device-side assert|misaligned address|launch failure",
        "a kernel on its GPU faulted, which need not be one of NCCL's.",
        &[(AtLaunch, "`CUDA_LAUNCH_BLOCKING=1` shows which kernel it is")]),
    silent(Noise, r"driver shutting down"),
    rule((Cause, GpuError), r"(?:Cuda|HIP) failure|(?:CUDA|HIP) error:|nvml\w+\(.*\) failed|Failed to open libnvidia-ml|cudaIpcGetMemHandle failed|failed to open CUDA IPC",
        "a call to the GPU's driver failed.",
        &[(Check, "`nvidia-smi` where the job runs, and `sudo dmesg | grep Xid` on that host")]),

    // Memory.
    rule((Cause, ShmFull), r"(?:/dev/shm|shared memory ?(?:segment|file|\(shm\))|posix_fallocate).*No space left|failed to extend /dev/shm|posix_fallocate failed|Error while creating shared memory segment|insufficient shared memory|out of shared memory",
        "/dev/shm is too small, or full.", MORE_SHM),
    rule((Cause, NetworkSetup), r"Error while attaching to shared memory segment|shm_open.* failed",
        "ranks of one host do not share their /dev/shm, or something removed its files.",
        &[(AtLaunch, "give their containers `--ipc=host`, and set `RemoveIPC=no` in logind.conf")]),
    rule((Cause, MemlockLimit), r"(?:ibv_reg_(?:dmabuf_)?mr|ibv_create_[cq][qp]|register memory).*Cannot allocate memory",
        "NCCL could not pin memory. The usual cause is the limit on locked memory.",
        &[(AtLaunch, memlock::AT_LAUNCH)]),
    rule((Cause, NetworkSetup), r"ibv_reg_(?:dmabuf_)?mr\w* failed|Unable to register memory",
        "the NIC refused a buffer. If that is in the GPU's memory, GPUDirect RDMA does not work.",
        &[(Repair, "`sudo modprobe nvidia-peermem`"), (AtLaunch, "`NCCL_NET_GDR_LEVEL=LOC` does without it")]),
    rule((Cause, OutOfMemory), r"oom[-_]kill event|srun: error: (?P<host>[^ :]+): tasks? (?:(?P<rank>\d+)|[\d,-]+): Out Of Memory|Failed to (?:CUDA host |m)alloc|^MemoryError|can't allocate memory",
        "the job ran out of its host's memory.",
        &[(AtLaunch, "ask for more, as with srun's `--mem`, or use fewer data loader workers")]),

    // The ranks disagree.
    rule((Cause, CallMismatch), r"(?:peer (?P<peer>[^< ]+)<\S* )?(?:collective mismatch error|[Mm]essage truncated|op\.preamble\.length <= op\.nbytes)",
        "and {peer} disagree on a message's size, so their calls or their settings differ.", SAME_CALLS),
    rule((Cause, CallMismatch), r"Detected mismatch between collectives|DDP expects same model",
        "found the ranks in different collectives, or in calls of different sizes.", SAME_CALLS),
    rule((Cause, HostMismatch), r"Mismatched NCCL version|NCCL version mismatch|NCCL library is (?:too old|not backwards)",
        "the job has more than one version of NCCL.",
        &[(AtLaunch, SAME_NCCL)]),
    rule((Cause, HostMismatch), r"mismatch in (?:rank count|info) from procs|ranks has already checked in|Invalid rank requested",
        "the ranks disagree on their numbers, or on how many they are.",
        &[(AtLaunch, "give each its own RANK and all the same WORLD_SIZE, and end what is left of an earlier run")]),
    rule((Cause, HostMismatch), r"connect incompatible devices|has a different number of devices|is incompatible with the local",
        "its NICs are not of the same kind as its peer's.",
        &[(AtLaunch, "set NCCL_IB_HCA to NICs of one link type, the same on every host")]),

    // The network.
    rule((Cause, CompletionError), r"Got (?:completion|CQE)(?: from peer (?P<peer>[^< ]+)<)?.*?(?:error |status=(?:\w+\()?)(?P<status>\d+)",
        "a transfer with {peer} failed with {status}.", &[]),
    rule((Cause, ConnectFailed), r"ibv_modify_qp failed",
        "a queue pair could not be connected.",
        &[(Check, "the GID index (`show_gids`, NCCL_IB_GID_INDEX), and the route between the two NICs. On RoCE, each must be able to ping the other")]),
    rule((Cause, PortDown), r"(?:NET/IB ?: (?P<port>(?P<device>[\w.-]+):\d+) )?async fatal event:|local catastrophic error",
        "its NIC failed.",
        &[(Check, "`sudo dmesg` on that host, and the NIC's firmware")]),
    rule((Cause, NetworkSetup), r"no socket interface found|No IP interface found|[Nn]o (?:usable listening interface|interface found)|verify NCCL_OOB_NET_IFNAME|Unable to find (?:address|interface) for",
        "it has no network interface of the name that it was given.", INTERFACE),
    rule((Cause, NetworkSetup), r"network .{1,40} not found|Failed to initialize any NET plugin",
        "the network that NCCL_NET asks for did not start.",
        &[(AtLaunch, "put its plugin on LD_LIBRARY_PATH and give the job its devices, or `unset NCCL_NET`")]),
    rule((Cause, NetworkSetup), r"Too many open files",
        "it ran out of file descriptors.",
        &[(AtLaunch, "`ulimit -n 65536`")]),
    rule((Cause, NetworkSetup), r"[Aa]ddress already in use|EADDRINUSE",
        "the port on which the ranks meet is taken.",
        &[(AtLaunch, "choose another MASTER_PORT, or end what is left of an earlier run")]),
    rule((Suspect, CompletionError), r"NET/OFI.*(?:completed with error|Unable to retrieve completion)",
        "a transfer on libfabric failed.",
        &[(Check, "that the other end lives, and `sudo dmesg` on both hosts. On EFA, the security group must allow all traffic within itself")]),
    rule((Suspect, ConnectFailed), r"[Cc]onnect to (?:(?P<peer>[^< ]+)<)?.*(?:failed|exceeded)|PollConnect to|connect returned .*exceeded|connectFullMesh failed|client socket has timed out|clients joined",
        "it cannot reach {peer}.", INTERFACE),

    // Ranks that went away, and those that saw it.
    rule((Cause, JobEnded), r"CANCELLED AT .* DUE TO (?P<why>TIME LIMIT|PREEMPTION|NODE FAILURE)",
        "Slurm ended the job, for {why}.",
        &[(Check, "`sacct -j JOB`. If the job had stopped making progress before, trace it with commprobe next time")]),
    rule((Cause, StalledRank), r"Ranks? (?P<rank>\d+) failed to pass monitoredBarrier",
        "it never entered a barrier that the others wait in.", OWN_OUTPUT),
    rule((Death, StalledRank), r"exitcode ?: -9\b(?:.*pid: (?P<pid>\d+))?",
        "it was killed by SIGKILL, as the kernel does when memory runs out.",
        &[(Check, "`sudo dmesg | grep -i 'out of memory'` on its host")]),
    rule((Death, StalledRank), r"exitcode ?: -(?:4|7|8|11)\b(?:.*pid: (?P<pid>\d+))?",
        "it crashed.", OWN_OUTPUT),
    rule((Death, StalledRank), r"srun: error: (?P<host>[^ :]+): task (?P<rank>\d+): (?P<how>Killed|Segmentation fault|Bus error|Illegal instruction)",
        "it died: {how}.", OWN_OUTPUT),
    rule((Death, StalledRank), r"process rank (?P<rank>\d+) with PID \d+ on node (?P<host>\S+) exited on signal (?P<how>4|7|8|9|11)\b",
        "it died of signal {how}.", OWN_OUTPUT),
    rule((Death, StalledRank), r"process (?P<rank>\d+) terminated with signal (?P<how>SIG(?:KILL|SEGV|BUS|ILL))",
        "it died of {how}.", OWN_OUTPUT),
    rule((Exit, StalledRank), r"exitcode : (?:[1-9]|-6\b)",
        "it was the first of its launcher's ranks to end, and the log does not say why.", OWN_OUTPUT),
    rule((Suspect, StalledRank), r"watchdog got stuck",
        "PyTorch's watchdog itself hung, as when a thread keeps Python's GIL or a call to CUDA blocks.", OWN_OUTPUT),
    silent(Witness, r"closed by (?:remote )?peer(?: \[?(?P<peer>[\w.:-]+)[<\]])?|Connection reset by peer|Broken pipe|remote process exited|unhandled remote error|ncclRemoteError|Socket closed"),
    silent(Witness, r"Watchdog caught|Timed out waiting|timeout caused pair closure|wait timeout after|Socket Timeout|Failed to recv, got 0 bytes|Connection was likely closed"),

    // These follow from the above.
    rule((Exit, NcclWarning), r"Failed to execute operation|Error encountered progressing|Proxy Call to rank|-> [1-5] \[Async thread\]",
        "NCCL failed here, and gave no reason.",
        &[(Check, "the lines before it, and the other ranks' logs")]),
    silent(Noise, r"^\[(?:Service thread|Proxy [\w ]+)\]|Socket recv failed while polling|socket progress error|commReclaim|is in abort state|communicator (?:encountered a fatal|was aborted)"),
    silent(Noise, r"ncclProxy\w+ call to|wrong socket state|Attempt to use communicator before|async fatal event on|Got async.*(?:work queue error|QP)|ChildFailedError"),
    rule((Exit, RankError), r"Caught \w+ in DataLoader worker|DataLoader worker .* exited unexpectedly",
        "a worker of its data loader failed.", OWN_OUTPUT),
    rule((Exit, NcclWarning), r"DistBackendError|NCCL error in|Test NCCL failure",
        "a call to NCCL failed, and the log does not say why.",
        &[(AtLaunch, "`NCCL_DEBUG=INFO` makes NCCL say more")]),
];

/// For an uncaught exception that no rule knows.
pub static EXCEPTION: Rule = rule(
    (Cause, RankError),
    "",
    "it ended with an exception of its own.",
    &[(Check, "its traceback, which stands above that line")],
);

/// For a warning of NCCL's that no rule knows.
pub static UNKNOWN: Rule = rule(
    (Remark(Warning), NcclWarning),
    "",
    "NCCL warned of something that commprobe has no rule for.",
    &[(Check, "the lines before it, in a run with `NCCL_DEBUG=INFO`")],
);
