"""Gives a setuid program the privileges that the kernel withheld because it was traced."""

import os
from pathlib import Path

from memtrace.process import procfs, ptrace
from memtrace.process.x86_64 import PAGE, SYSCALL_INSTRUCTION, Syscall

_AT_EXECFN = 31
_AT_SYSINFO_EHDR = 33


def repeat_exec_untraced(thread: int) -> None:
    """Make a thread that is stopped in exec call exec again, with the same arguments."""
    # exec has yet to store its result in rax, so go on to the way out of the kernel.
    ptrace.interrupt(thread)
    ptrace.resume(thread)
    os.waitpid(thread, ptrace.WAIT_ALL)
    try:
        auxiliary = procfs.auxiliary_vector(thread)
        vdso = auxiliary[_AT_SYSINFO_EHDR]
        with Path(f"/proc/{thread}/mem").open("rb", buffering=0) as memory:
            code = os.pread(memory.fileno(), 2 * PAGE, vdso)
        registers = ptrace.registers(thread)
        argument_count = ptrace.read_word(thread, registers.rsp)
        registers.rip = vdso + code.index(SYSCALL_INSTRUCTION)
        registers.rax = Syscall.EXECVE
        registers.rdi = auxiliary[_AT_EXECFN]
        registers.rsi = registers.rsp + 8
        registers.rdx = registers.rsi + 8 * (argument_count + 1)
        ptrace.set_registers(thread, registers)
    finally:
        ptrace.detach(thread)
