"""What this kernel and this user can do, found by trying it."""

import ctypes
import errno
import functools
import os
import struct

from memtrace.capture.probes import kernel
from memtrace.capture.probes.compiler import NoProbesError, find_bcc
from memtrace.capture.probes.kernel import AttachType, ProgramType
from memtrace.process.system import syscall
from memtrace.process.x86_64 import Syscall

_CALL_GET_COOKIE = struct.pack("BBhi", 0x85, 0, 0, 174)
_RETURN_ZERO = struct.pack("BBhiBBhi", 0xB7, 0, 0, 0, 0x95, 0, 0, 0)


def trivial_program(attach: AttachType = AttachType.DEFAULT) -> int:
    return kernel.load_program(_CALL_GET_COOKIE + _RETURN_ZERO, {}, ProgramType.UPROBE, attach)


def require_probes() -> None:
    """Raises NoProbesError, quickly."""
    try:
        os.close(trivial_program())
    except PermissionError:
        raise NoProbesError(
            "eBPF is not permitted; run memtrace as root, or with CAP_SYS_ADMIN and CAP_SYS_PTRACE"
        ) from None
    except OSError as error:
        raise NoProbesError(
            f"this kernel cannot load the probes ({error.strerror}); "
            "they need Linux 5.15 or later with CONFIG_BPF_EVENTS and CONFIG_UPROBE_EVENTS"
        ) from None
    find_bcc()


@functools.cache
def has_multi_links() -> bool:
    """The first kernels with them miss threads. The fix also made a negative pid an error."""
    if os.environ.get("MEMTRACE_UPROBES") == "perf":
        return False
    program = trivial_program(AttachType.UPROBE_MULTI)

    def refusal(pid: int) -> int | None:
        try:  # a folder takes no probes, so nothing is ever set
            os.close(kernel.link_uprobes(program, "/", {0: 0}, pid, returns=False))
        except OSError as error:
            return error.errno
        return None

    answers = refusal(os.getpid()), refusal(-1)
    os.close(program)
    return answers == (errno.EBADF, errno.EINVAL)


@functools.cache
def seccomp_kills_return_probes() -> bool:
    """Some kernels end a return probe with a system call, and let seccomp filters judge it.

    Called from anywhere else, that call raises SIGILL. So a child whose filter refuses it with
    an error lives to tell.
    """
    load_number, jump_if_equal, give, errno_action, allow = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
    steps = [
        (load_number, 0, 0, 0),
        (jump_if_equal, 0, 1, Syscall.URETPROBE),
        (give, 0, 0, errno_action | errno.EDOM),
        (give, 0, 0, allow),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    seccomp_filter = (ctypes.c_uint64 * 2)(len(steps), ctypes.addressof(code))
    filtered = _outcome_of_uretprobe_call(ctypes.addressof(seccomp_filter))
    return filtered == errno.EDOM and _outcome_of_uretprobe_call(0) != errno.ENOSYS


def _outcome_of_uretprobe_call(seccomp_filter: int) -> int:
    set_dumpable, set_seccomp, filter_mode, no_new_privileges = 4, 22, 2, 38
    child = os.fork()
    if child == 0:
        try:
            syscall(Syscall.PRCTL, set_dumpable, 0)
            if seccomp_filter:
                syscall(Syscall.PRCTL, no_new_privileges, 1)
                syscall(Syscall.PRCTL, set_seccomp, filter_mode, seccomp_filter)
            syscall(Syscall.URETPROBE)
        except OSError as error:
            os._exit(error.errno or 0)
        finally:
            os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
