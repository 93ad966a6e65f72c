"""Markers for what a test needs of the machine, and clean-up after each test."""

import os
import re
from contextlib import ExitStack
from pathlib import Path

import harness
import hypothesis
import pytest

CAP_SYS_PTRACE, CAP_SYS_ADMIN = 19, 21

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")


def has_capability(number):
    effective = re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())[1]
    return bool(int(effective, 16) >> number & 1)


def can_use_ebpf():
    return has_capability(CAP_SYS_ADMIN) and Path("/usr/lib/python3/dist-packages/bcc").is_dir()


def can_ptrace():
    yama = Path("/proc/sys/kernel/yama/ptrace_scope")
    scope = int(yama.read_text()) if yama.exists() else 0
    return scope == 0 or (scope < 3 and has_capability(CAP_SYS_PTRACE))


MARKERS = {
    "ebpf": ("CAP_SYS_ADMIN and python3-bpfcc", can_use_ebpf),
    "ptrace": ("permission to ptrace other processes", can_ptrace),
    "root": ("root", lambda: os.geteuid() == 0),
}


def pytest_configure(config):
    for name, (what, _) in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: needs {what}")
    if not hasattr(config, "workerinput"):  # xdist's workers inherit the folder
        stack = ExitStack()
        stack.enter_context(harness.session())
        config.add_cleanup(stack.close)


def pytest_runtest_setup(item):
    for name, (what, available) in MARKERS.items():
        if item.get_closest_marker(name) and not available():
            harness.lacking(what)


@pytest.fixture(autouse=True)
def _end_children():
    yield
    harness.end_children()


@pytest.fixture
def folder():
    return harness.new_folder()
