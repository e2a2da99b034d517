"""The signs that a line of a job's log may show, and how much each says about why the job ended."""

import enum
import re
from dataclasses import dataclass, replace

from gputui.core.model import Component, Remedy, Severity
from gputui.diagnosis.readers._base import Cause
from gputui.diagnosis.rule import Rule
from gputui.diagnosis.rules import error_counters, gpus, kernel_events, ports, reachability


class Weight(enum.IntEnum):
    #: The hardware or the scheduler reports a fault. Nothing else in the log overrides it.
    STATED = 0
    #: It can end a job. Of several, the first counts.
    CAUSE = 1
    #: How a process or the job ended, without the reason.
    ENDING = 2
    #: What the other ranks print when one is late or gone.
    ECHO = 3


class Scope(enum.Enum):
    """What a sign is about."""

    GPU = enum.auto()
    RANK = enum.auto()
    NODE = enum.auto()
    NOBODY = enum.auto()


@dataclass(frozen=True, eq=False)
class Sign:
    rule: Rule
    summary: str
    cause: Cause
    scope: Scope
    #: In lower case. Any one of them is a match.
    phrases: tuple[str, ...] = ()
    weight: Weight = Weight.CAUSE
    #: A pattern that the line must also match.
    also: re.Pattern[str] | None = None


def _owner_rule(name: str, action: str = "") -> Rule:
    return Rule(name, Severity.WARNING, Component.SOFTWARE, action, remedy=Remedy.TELL_OWNER)


def _site_rule(name: str, component: Component, action: str) -> Rule:
    return Rule(name, Severity.WARNING, component, action, remedy=Remedy.TELL_SITE)


def _check_rule(name: str, component: Component, action: str) -> Rule:
    return Rule(name, Severity.WARNING, component, action, remedy=Remedy.CHECK)


def _watch_rule(name: str, action: str) -> Rule:
    return Rule(name, Severity.WARNING, Component.OTHER, action, remedy=Remedy.WATCH)


_SEE_XIDS = "Do not drain yet. Run `gputui explain` on its `dmesg`: an Xid there shows the cause."
_SEE_PATH = (
    "Do not drain yet: either end or a switch between them may be at fault. Run `gputui explain` "
    "on `ibstat` and `dmesg` of both nodes."
)
_SEE_OTHERS = "Do not drain. Run `gputui explain` on all ranks' logs, and on their nodes' `dmesg`."
_CUDA_FAILURE = _check_rule("cuda-failure", Component.GPU, _SEE_XIDS)

FABRIC_ERROR = Sign(
    _check_rule("nccl-ib-error", Component.NIC, _SEE_PATH),
    "an RDMA transfer failed",
    Cause.NETWORK,
    Scope.NODE,
    ("got completion", "net/ofi request"),
    also=re.compile(
        r"got completion.*(?:status=|error )(?!5\b|ibv_wc_wr_flush)\w"
        r"|completed with error.*(?:unresponsive|unreachable)"
    ),
)
NVLINK_ERROR = Sign(
    Rule("cuda-nvlink", Severity.CRITICAL, Component.NVLINK, remedy=Remedy.RESET),
    "CUDA hit an uncorrectable NVLink error",
    Cause.HARDWARE,
    Scope.GPU,
    ("uncorrectable nvlink error", "nvlink_uncorrectable", "cudaerrornvlinkuncorrectable"),
    Weight.STATED,
)
NODE_FAILURE = Sign(
    _check_rule(
        "job-node-failure", Component.OTHER, "See why with `sinfo -R`, and on its console."
    ),
    "Slurm lost a node of the job",
    Cause.HARDWARE,
    Scope.NODE,
    ("node failure on ", "due to node failure"),
    Weight.STATED,
)
HOST_MEMORY = Sign(
    replace(kernel_events.JOB_OOM, severity=Severity.WARNING),
    "the job exceeded its memory limit, and was killed",
    Cause.JOB,
    Scope.NODE,
    ("oom-kill event", "oom_kill event", "exceeded job memory limit", "oomkilled"),
)
DUPLICATE_GPU = Sign(
    _owner_rule("nccl-duplicate-gpu", "Do not drain. The job must give each rank its own GPU."),
    "two ranks were given the same GPU",
    Cause.JOB,
    Scope.NOBODY,
    ("duplicate gpu detected",),
)
TIMEOUT = Sign(
    _watch_rule(
        "job-timeout",
        "Do not drain: a rank that times out was waiting. Look for the rank that logged "
        "no timeout, and run `gputui explain` on its node's `dmesg`.",
    ),
    "a collective timed out, and the log does not show which rank was late",
    Cause.UNKNOWN,
    Scope.NOBODY,
    (
        *("collective operation timeout", "detected by watchdog", "timeout at nccl work"),
        *("collective timeout", "dump signal", "watchdog got stuck", "timed out waiting"),
        *("heartbeat monitor timed out", "monitoredbarrier", "timed out after", "wait timeout"),
        *("socket timeout", "timed out initializing process group", "rpc call to "),
    ),
    Weight.ECHO,
    also=re.compile(
        r"nccl|rank|watchdog|gloo|c10d|torch|store|socket (?:timeout|has timed)|timeouterror"
    ),
)
PEER_GONE = Sign(
    _watch_rule("job-peer-lost", _SEE_OTHERS),
    "ranks lost touch with a peer, and the log does not show why",
    Cause.UNKNOWN,
    Scope.NOBODY,
    (
        *("got completion", "remote process exited", "connection reset", "connection closed"),
        *("connection refused", "broken pipe", "communicator was aborted", "ncclremoteerror"),
        *("ncclsystemerror", "ncclinternalerror", "ncclunhandledcudaerror", "nccl error"),
        *("distbackenderror", "distnetworkerror", "diststoreerror", "failed to recv"),
        *("rendezvousconnectionerror", "rendezvoustimeouterror", "rendezvousclosederror"),
        *("some nccl operations have failed", "connectfullmesh failed"),
    ),
    Weight.ECHO,
    also=re.compile(r"nccl|rank|gloo|c10d|torch|store|net/ib|runtimeerror"),
)
STOPPED = Sign(
    _watch_rule("job-stopped", _SEE_OTHERS),
    "the job was stopped, and the log does not show why",
    Cause.UNKNOWN,
    Scope.NOBODY,
    (
        *("childfailederror", "signalexception", "closing signal sig", "death signal"),
        *("processexitedexception", "processraisedexception", "calledprocesserror"),
        *("keyboardinterrupt", "job step aborted"),
    ),
    Weight.ECHO,
)
CANCELLED = replace(STOPPED, phrases=(" cancelled at ",))
EXCEPTION = Sign(_owner_rule("job-exception"), "the program raised an error", Cause.JOB, Scope.RANK)
CRASHED = Sign(
    _owner_rule("job-crashed"), "a process crashed", Cause.JOB, Scope.RANK, weight=Weight.ENDING
)
KILLED = Sign(
    _watch_rule(
        "job-killed", "Run `gputui explain` on its `dmesg`: usually the host ran out of memory."
    ),
    "a process was killed from outside",
    Cause.UNKNOWN,
    Scope.RANK,
    weight=Weight.ENDING,
)
EXITED = Sign(
    _watch_rule("job-exited", "Do not drain. Run `gputui explain` on that process's own log."),
    "a process failed first, and the log does not show why",
    Cause.UNKNOWN,
    Scope.RANK,
    weight=Weight.ENDING,
)

# The first that matches a line counts. Those that say CUDA are HIP's too, and the reader rewords
# them for the log's vendor.
_SIGNS = (
    Sign(
        error_counters.ECC_UNCORRECTED,
        "CUDA hit an uncorrectable ECC error",
        Cause.HARDWARE,
        Scope.GPU,
        (
            *("uncorrectable ecc error enc", "ecc_uncorrectable", "cudaerroreccuncorrectable"),
            *("hiperroreccnotcorrectable", ") reason :ecc", "reason: ecc failure"),
            *("reason: dram ecc failure", "reason: sram ecc failure"),
        ),
        Weight.STATED,
    ),
    NVLINK_ERROR,
    Sign(
        gpus.LOST,
        "the GPU is lost",
        Cause.HARDWARE,
        Scope.GPU,
        ("nvmlerror_gpuislost", "nvml_error_gpu_is_lost", "failed: gpu is lost"),
        Weight.STATED,
    ),
    NODE_FAILURE,
    FABRIC_ERROR,
    DUPLICATE_GPU,
    Sign(
        replace(ports.DOWN.advising(Remedy.CHECK, _SEE_PATH), severity=Severity.WARNING),
        "a port went down while the job ran",
        Cause.NETWORK,
        Scope.NODE,
        ("port error", "device fatal", "local catastrophic"),
        also=re.compile(r"async"),
    ),
    Sign(
        _check_rule("nccl-unreachable", Component.NIC, "Check the route, firewall and interface."),
        "a peer cannot be reached",
        Cause.NETWORK,
        Scope.NOBODY,
        ("no route to host", "network is unreachable", "connection timed out"),
        also=re.compile(r"nccl warn|socket(?:start|poll|progress)|gloo"),
    ),
    Sign(
        _site_rule(
            "cuda-fabric-not-ready",
            Component.SOFTWARE,
            "Start nvidia-fabricmanager on the node. Until then every job fails there.",
        ),
        "CUDA cannot start: the NVLink fabric is not ready (error 802)",
        Cause.CONFIGURATION,
        Scope.NODE,
        ("system not yet initialized", "system_not_ready", "cudaerrorsystemnotready"),
    ),
    Sign(
        replace(
            reachability.DRIVER_MISMATCH.advising(
                Remedy.CHECK, kernel_events.CLIENT_MISMATCH.action
            ),
            severity=Severity.WARNING,
        ),
        "the driver's library and kernel module differ in version",
        Cause.CONFIGURATION,
        Scope.NODE,
        ("library version mismatch", "unsupported display driver", "system_driver_mismatch"),
        also=re.compile(r"error|nccl"),
    ),
    Sign(
        _site_rule("cuda-too-new", Component.DRIVER, "Use an image built for this driver and GPU."),
        "the program's CUDA is not compatible with the driver or the GPU",
        Cause.CONFIGURATION,
        Scope.NODE,
        (
            *("driver version is insufficient", "driver on your system is too old"),
            *("no kernel image is available", "forward compatibility was attempted"),
            *("unsupported toolchain", "hiperrornobinaryforgpu", "hiperrorinsufficientdriver"),
            *("hip error: invalid device function", "hsa_status_error_invalid_isa"),
        ),
    ),
    Sign(
        _site_rule(
            "cuda-no-device",
            Component.DRIVER,
            "Check that the job asks for GPUs. Then run `gputui explain` on `nvidia-smi -q`.",
        ),
        "CUDA finds no GPU that it may use",
        Cause.CONFIGURATION,
        Scope.NODE,
        (
            *("no cuda-capable device", "no cuda gpus are available", "found no nvidia driver"),
            *("busy or unavailable", "invalid device ordinal", "driver initialization failed"),
            *("no rocm-capable device", "no hip gpus are available", "hiperrornodevice"),
            *("'hiperrorinvaliddevice'", "unable to open /dev/kfd"),
        ),
    ),
    Sign(
        _site_rule(
            "nccl-set-up",
            Component.SOFTWARE,
            "Check NCCL's variables, the locked-memory limit and the size of /dev/shm.",
        ),
        "NCCL lacks something that it needs on the node",
        Cause.CONFIGURATION,
        Scope.NODE,
        (
            *("no socket interface found", "ibv_reg_mr", "ibv_create_", "/dev/shm/nccl"),
            "hipipcgetmemhandle failed",
        ),
        also=re.compile(r"(?<!nccl info )(?:failed|error while|no socket)"),
    ),
    Sign(
        _owner_rule(
            "cuda-oom", "Do not drain: the job asked for more than the GPU has. Tell its owner."
        ),
        "the job ran out of GPU memory",
        Cause.JOB,
        Scope.GPU,
        (
            *("cuda out of memory", "cuda error: out of memory", "cuda_error_out_of_memory"),
            *("'out of memory'", "cublas_status_alloc_failed", "torch.outofmemoryerror"),
            *("hip out of memory", "hip error: out of memory", "hiperroroutofmemory"),
            *("hipblas_status_alloc_failed", "hsa_status_error_out_of_resources"),
        ),
    ),
    Sign(
        _owner_rule("cuda-assert"),
        "an assertion failed in a kernel",
        Cause.JOB,
        Scope.GPU,
        # ROCm ends a kernel whose assertion fails with a trap, which it reports as an exception.
        (
            *("device-side assert triggered", "], thread: ["),
            *("device-side assertion `", "hsa_status_error_exception"),
        ),
    ),
    Sign(
        _CUDA_FAILURE,
        "a GPU hung, which the GPU or the job may have caused",
        Cause.UNKNOWN,
        Scope.GPU,
        ("reason :gpu hang", "reason: generic hang recovery"),
    ),
    Sign(
        _owner_rule(
            "cuda-illegal-access",
            "Do not drain: this is most often the job's bug. If other programs fail on the same "
            "GPU, test it with `gputui check`.",
        ),
        "a kernel made an illegal access",
        Cause.JOB,
        Scope.GPU,
        (
            *("illegal memory access", "misaligned address", "illegal instruction was"),
            *("illegal_addr", "memory access fault by gpu", "hiperrorillegaladdress"),
            *("hsa_status_error_memory_aperture_violation", "hsa_status_error_memory_fault"),
            "hsa_status_error_illegal_instruction",
        ),
    ),
    Sign(
        _check_rule("cuda-peer-access", Component.NVLINK, _SEE_XIDS),
        "an access to another GPU's memory failed",
        Cause.UNKNOWN,
        Scope.GPU,
        ("peer gpu memory over nvlink",),
    ),
    Sign(
        _CUDA_FAILURE,
        "CUDA failed, which the GPU or the job may have caused",
        Cause.UNKNOWN,
        Scope.GPU,
        (
            *("unspecified launch failure", "cuda error: unknown error", "cuda unknown error"),
            *("launch timed out", "cuda_error_launch_failed", "_status_execution_failed"),
            *("_status_internal_error", "hip error: unknown error", "hiperrorlaunchfailure"),
            *("hw exception by gpu", "aborting with error : hsa_status_error"),
        ),
    ),
    HOST_MEMORY,
    Sign(
        _site_rule("job-disk-full", Component.DISK, "Free some space, or raise the quota."),
        "a file system is full",
        Cause.CONFIGURATION,
        Scope.NODE,
        ("no space left on device", "disk quota exceeded"),
    ),
    Sign(
        _check_rule(
            "job-storage", Component.DISK, "Check the file system, and the node's `dmesg`."
        ),
        "a file system failed",
        Cause.UNKNOWN,
        Scope.NODE,
        ("] input/output error", "stale file handle", "transport endpoint", "read-only file sys"),
        also=re.compile(r"errno"),
    ),
    Sign(
        _owner_rule("job-nan"),
        "the loss or a gradient is not a number",
        Cause.JOB,
        Scope.RANK,
        ("nan",),
        also=re.compile(
            r"\bloss\W{1,6}(?:is |was |became )?nan\b|\bnan (?:loss|(?:\w+ ){0,3}in (?:\w+ ){0,3}"
            r"(?:loss|grad))"
        ),
    ),
    Sign(
        _owner_rule("job-time-limit", "Do not drain. The job needs a longer limit, or to resume."),
        "the job reached its time limit",
        Cause.JOB,
        Scope.NOBODY,
        ("due to time limit",),
        Weight.ENDING,
    ),
    Sign(
        _owner_rule("job-preempted", "Do not drain: nothing failed. Resume the job."),
        "the scheduler preempted or requeued the job",
        Cause.JOB,
        Scope.NOBODY,
        ("due to preemption", "due to job requeue"),
    ),
    TIMEOUT,
    PEER_GONE,
    CANCELLED,
    STOPPED,
)
_PHRASES = [(phrase, sign) for sign in _SIGNS for phrase in sign.phrases]


def sign_in(text: str) -> Sign | None:
    text = text.lower()
    for phrase, sign in _PHRASES:
        if phrase in text and (sign.also is None or sign.also.search(text)):
            return sign
    return None


def sign_of_exit(code: int) -> Sign:
    """A negative code is a signal. A launcher sends SIGTERM, and a watchdog aborts its own rank."""
    by_signal = {-9: KILLED, -4: CRASHED, -7: CRASHED, -8: CRASHED, -11: CRASHED}
    return by_signal.get(code, STOPPED if code < 0 or code in (134, 137, 143) else EXITED)
