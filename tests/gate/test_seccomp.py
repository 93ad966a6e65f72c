"""The filter interpreter gives the kernel's verdicts."""

import ctypes
import os
import struct

from hypothesis import given
from hypothesis import strategies as st

from memtrace.capture.gate.seccomp import run_filter
from memtrace.process.system import syscall
from memtrace.process.x86_64 import Syscall

GETPPID, ALLOW, ERRNO = 110, 0x7FFF0000, 0x50000
PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS = 22, 38
WORDS = st.integers(0, 40) | st.integers(0, 2**32 - 1)
STEPS = st.one_of(
    st.tuples(st.just(0x20), st.just(0), st.just(0), st.sampled_from([0, 16, 20, 24])),  # load
    st.tuples(st.sampled_from([0x00, 0x01, 0x80, 0x81]), st.just(0), st.just(0), WORDS),
    st.tuples(st.sampled_from([0x02, 0x03, 0x60, 0x61, 0x07, 0x87, 0x84]), *[st.just(0)] * 3),
    st.tuples(st.sampled_from([4, 0x14, 0x24, 0x44, 0x54, 0xA4, 0xC]), *[st.just(0)] * 2, WORDS),
    st.tuples(st.sampled_from([0x34, 0x64, 0x74]), *[st.just(0)] * 2, st.integers(1, 31)),
    st.tuples(st.sampled_from([0x15, 0x25, 0x35, 0x45, 0x2D]), *[st.integers(0, 1)] * 2, WORDS),
)


def kernels_error(program, *arguments):
    if not (child := os.fork()):
        code = ctypes.create_string_buffer(program)
        header = (ctypes.c_uint64 * 2)(len(program) // 8, ctypes.addressof(code))
        try:
            syscall(Syscall.PRCTL, PR_SET_NO_NEW_PRIVS, 1)
            syscall(Syscall.PRCTL, PR_SET_SECCOMP, 2, ctypes.addressof(header))
            syscall(GETPPID, *arguments)
        except OSError as error:
            os._exit(error.errno)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@given(st.lists(STEPS, max_size=12), st.integers(0, 2**62), WORDS)
def test_random_filters(steps, first, second):
    only_getppid = [(0x20, 0, 0, 0), (0x15, 1, 0, GETPPID), (0x06, 0, 0, ALLOW), (0x02, 0, 0, 0)]
    nothing, fold = (0x04, 0, 0, 0), [(0x07, 0, 0, 0), (0x74, 0, 0, 16), (0xAC, 0, 0, 0)]
    as_error = [(0x54, 0, 0, 127), (0x44, 0, 0, ERRNO | 128), (0x16, 0, 0, 0)]
    rows = [*only_getppid, *steps, nothing, *fold, *as_error]
    program = b"".join(struct.pack("<HBBI", *row) for row in rows)

    verdict = run_filter(program, struct.pack("<I12xQQ32x", GETPPID, first, second))

    assert verdict == ERRNO | kernels_error(program, first, second)
