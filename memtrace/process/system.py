"""System calls that Python has no wrapper for."""

import ctypes
import os

_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long
_libc.syscall.argtypes = [ctypes.c_long] * 7


def syscall(number: int, *arguments: int) -> int:
    result: int = _libc.syscall(number, *arguments, *[0] * (6 - len(arguments)))
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result
