import ctypes
import os
import random
import re

import pytest
from harness import ROOT, Child, build, build_text, execute

from memtrace.binary.elf import ElfFile
from memtrace.binary.epilogue import infer_rule
from memtrace.binary.unwind import rule_at, saved_registers
from memtrace.binary.walk import Frame, RuleKind, Step, pack_rule, step
from memtrace.process.modules import ElfFiles, ModuleMap

WORD = ctypes.c_uint64
READER = ctypes.CFUNCTYPE(ctypes.c_int, WORD, ctypes.POINTER(WORD))
LIBC = "/lib/x86_64-linux-gnu/libc.so.6"


@pytest.fixture(scope="module")
def step_in_both():
    """Takes a step in Python and in walk.h, which must agree."""
    library = ctypes.CDLL(build("binary/walker.c", "-shared", "-fPIC", f"-I{ROOT}/bpf"))

    def both(frame, rule, read_word):
        @READER
        def read(address, word):
            value = read_word(address)
            word[0] = value or 0
            return value is not None

        words = (WORD * 3)(*frame)
        in_c = Step(library.take_step(ctypes.byref(read), words, ctypes.c_uint32(rule)))
        outcome, caller = step(frame, rule, read_word)
        assert outcome is in_c
        assert outcome is not Step.MOVED or caller == tuple(words)
        return outcome, caller

    return both


def test_the_python_step_is_the_c_step(step_in_both):
    choose, outcomes = random.Random(1).choice, set()
    values = [0, 8, 4096, 4100, 4160, 8192, 1 << 21, 1 << 63, (1 << 64) - 8]
    contents = [*values, None]
    for seed in range(4000):
        rule = pack_rule(choose(list(RuleKind)), choose([0, 8, 48, 1 << 21]), choose([0, 16, 8184]))
        frame = Frame(1, choose(values), choose(values))
        outcome, _ = step_in_both(frame, rule, lambda at, s=seed: contents[hash((at, s)) % 10])
        outcomes.add(outcome)
    assert outcomes == set(Step)


@pytest.mark.parametrize(
    ("compiler", "flags"),
    [
        ("gcc", []),
        ("gcc", ["-O0"]),
        ("gcc", ["-static"]),
        ("gcc", ["-static-pie"]),
        ("gcc", ["-fno-asynchronous-unwind-tables", "-gz"]),  # leaves .debug_frame
        ("musl-gcc", []),
        ("musl-gcc", ["-static"]),
    ],
)
def test_a_real_stack_is_walked(step_in_both, compiler, flags):
    target = Child(build("binary/frames.c", *flags, compiler=compiler))
    frame = Frame(*(int(word, 16) for word in target.expect("ready").split()[1:]))
    modules = ModuleMap(ElfFiles())
    modules.refresh(target.pid)
    names, outcome = [], Step.MOVED
    with open(f"/proc/{target.pid}/mem", "rb") as memory:  # noqa: PTH123

        def read_word(address):
            return int.from_bytes(os.pread(memory.fileno(), 8, address), "little")

        while outcome is Step.MOVED and (module := modules.find(frame.ip - 1)):
            address = frame.ip - 1 - module.bias
            names += [symbol.name] if (symbol := module.elf.symbol_at(address)) else []
            outcome, frame = step_in_both(frame, rule_at(module.elf, address), read_word)
    own = ["handler", "interrupted", "realigned", "compare", "large", "variable", "main"]
    assert [name for name in names if name in own] == own
    if compiler == "gcc":
        assert (names[-1], outcome) == ("_start", Step.ENDED)


def test_a_plt_entry_has_pushed_its_number_by_its_last_jump():
    elf = ElfFile.open(build("binary/frames.c", "-fcf-protection=none"))
    entry = elf.section(".plt").address + 16
    assert rule_at(elf, entry) == pack_rule(RuleKind.FROM_SP, 8)
    assert rule_at(elf, entry + 11) == pack_rule(RuleKind.FROM_SP, 16)


def test_saved_registers():
    source = 'int main(void) { __asm__ volatile("int3" ::: "rbx", "r12"); }'
    elf = ElfFile.open(build_text(source))
    main = elf.symbol("main")
    trap = main.address + elf.read(main.address, main.size).index(b"\xcc")
    assert saved_registers(elf, trap) == {"r12": -16, "rbx": -24}
    assert saved_registers(elf, main.address) == {}


def test_inferred_rules_match_the_tables():
    elf = ElfFile.open(LIBC)
    start = elf.symbol("fopen").address
    listing = execute(
        "objdump", "-d", "--no-show-raw-insn", f"--start-address={start}",
        f"--stop-address={start + 100_000}", LIBC,
    )  # fmt: skip
    returns = [int(at, 16) for at in re.findall(r"\tcall .*\n +(\w+):", listing.stdout)]
    pairs = [(infer_rule(elf, at), rule_at(elf, at - 1)) for at in returns]
    decided = [inferred == true for inferred, true in pairs if inferred != RuleKind.GUESS]
    assert len(decided) > len(pairs) * 0.5 > 200
    assert sum(decided) > len(decided) * 0.97


def test_what_does_not_fit_a_rule_is_unsupported():
    assert pack_rule(RuleKind.FROM_SP, 8 << 19) == RuleKind.UNSUPPORTED
    assert pack_rule(RuleKind.FROM_SP, 12) == RuleKind.UNSUPPORTED
    assert pack_rule(RuleKind.FROM_SP, 16, -8) == RuleKind.UNSUPPORTED
    assert rule_at(ElfFile.open(LIBC), 1 << 40) == RuleKind.GUESS
