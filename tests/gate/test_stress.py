"""Attaches, detaches and kills memtrace at random, against a program that checks itself.

GATE_STRESS_ROUNDS=1000 gives the long run. GATE_STRESS_SEED varies it.
"""

import contextlib
import itertools
import os
import random
import signal
import time

import harness
import pytest
from gate_checks import INJECT, SAMPLE, await_release, changed_code, gate_mappings, preloading

from memtrace.capture.gate.inject import InjectSource
from memtrace.capture.image import Image
from memtrace.capture.stacks import StackTable
from memtrace.process import procfs, ptrace
from memtrace.process.keeper.client import Keeper
from memtrace.process.memory import Memory
from memtrace.process.modules import ElfFiles

ROUNDS = int(os.environ.get("GATE_STRESS_ROUNDS", 6))
ROUNDS_PER_TARGET = 50
SEED = int(os.environ.get("GATE_STRESS_SEED", 1))
QUIRKS = {"mimalloc": {"NEW_ABORTS": 1}, "tcmalloc": {"FORK_KEEPS_LOCKS": 1}}
STATUS_FIELDS = ["State", "TracerPid", "SigPnd", "SigBlk", "voluntary_ctxt_switches"]
ALLOCATORS = [None, "jemalloc", None, "tcmalloc", None, "mimalloc"]


def start_target(allocator=None):
    environment = preloading(allocator) | QUIRKS.get(allocator, {})
    return harness.start(harness.build("gate/stress.cpp"), env=environment)


def interruptions(target):
    """Fails if the target has crashed, or if any of its threads hangs."""
    try:
        return int(target.ask("", "alive").split()[1])
    except pytest.fail.Exception:
        for pid in 2 * [target.pid, *procfs.children(target.pid)]:
            for thread in procfs.threads(pid):
                status, call = procfs.status(thread), procfs.read(thread, "syscall")[:40]
                print(pid, thread, [status.get(name) for name in STATUS_FIELDS], call)
        raise


def interruptions_once_free(target):
    await_release(target.pid)
    return interruptions(target)


def descriptors(pid):
    links = []
    for entry in os.scandir(f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError):
            links.append(os.readlink(entry))  # noqa: PTH115
    return [link for link in links if "memfd" in link]


def kill_at_random(tracer, target, chance):
    """Half of the kills fall into the few milliseconds after the keeper has attached."""

    def keeper():
        return int(procfs.status(target.pid)["TracerPid"]) or tracer.status is not None

    found = harness.wait_until(keeper)
    assert found is not True, tracer
    time.sleep(chance.uniform(0, chance.choice([0.04, 0.3])))
    if chance.random() < 0.3:  # or into the scan and the removal
        tracer.expect("memtrace: tracing", "stderr")
        tracer.signal(signal.SIGINT)
        time.sleep(chance.uniform(0, 0.1))
    for pid in chance.choice([[found], [tracer.pid], [found, tracer.pid]]):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    tracer.wait()


@pytest.mark.parametrize("mode", [INJECT, SAMPLE])
def test_rounds_of_attaching_and_killing(mode):
    chance = random.Random(SEED)
    mode = [4096 if word == 64 else word for word in mode]
    for first, allocator in zip(range(0, ROUNDS, ROUNDS_PER_TARGET), itertools.cycle(ALLOCATORS)):
        target, count = start_target(allocator), min(ROUNDS_PER_TARGET, ROUNDS - first)
        for left in reversed(range(count)):
            tracer = harness.spawn(*mode, target.pid)
            if left and chance.random() < 0.7:
                kill_at_random(tracer, target, chance)
                assert interruptions_once_free(target) <= 1
            else:
                tracer.expect("memtrace: tracing", "stderr")
                assert interruptions(target) == 0
                result = tracer.stop()
                assert (result.status, result.kinds) == (0, []), result.stderr
                assert (interruptions_once_free(target), changed_code(target.pid)) == (0, [])
            assert descriptors(target.pid) == []
        # The gate, its ring and two groups of stubs; a second set if a thread sat in the first.
        assert len(gate_mappings(target.pid)) <= 2 * 5
        assert target.finish().status == 0
        harness.end_children()


def install_and_remove(pid, fatal_step):
    """In a process of its own, whose keeper is killed just before its Nth change to the target."""
    steps, tracer = itertools.count(), os.getpid()

    def deadly(change):
        def step(*arguments):
            if os.getpid() != tracer and next(steps) == fatal_step:
                os.kill(os.getpid(), signal.SIGKILL)
            return change(*arguments)

        return step

    Memory.write = deadly(Memory.write)
    for name in ("set_registers", "set_signal_mask", "resume_to_syscall"):
        setattr(ptrace, name, deadly(getattr(ptrace, name)))
    keeper = Keeper(patience=0.001)
    keeper.attach(pid)
    source, image = InjectSource(keeper, (), 64), Image(pid, "attach", ElfFiles(), StackTable())
    source.begin(image)
    source.end(image, running=True)
    keeper.close()
    return not image.notes


@pytest.mark.ptrace
def test_the_keeper_is_killed_at_each_step():
    target = start_target()
    for fatal_step in itertools.count(0, 1 if ROUNDS > 100 else 3):
        if not (child := os.fork()):
            survived = False
            try:
                survived = install_and_remove(target.pid, fatal_step)
            finally:
                os._exit(survived)
        survived = os.waitpid(child, 0)[1]
        assert interruptions_once_free(target) <= 1
        assert descriptors(target.pid) == []
        if survived:
            break
    assert fatal_step > 40
    assert (changed_code(target.pid), target.finish().status) == ([], 0)
