"""Runs each program in tests/cases in every mode that its header names.

    // modes: probes guard     where it holds
    // flags: -pthread         compiler flags, after -O2 -g
    // build: SHELL            replaces the build; $CC, $SRC and $OUT are set
    // options: --fds          memtrace's options
    // run: $OUT ARG           the traced command
    // prints: done            text in the program's output
    // expect: leak|indirect-leak count=2 bytes=64 allocated=@a,@b

Every `expect` matches a finding and every finding an `expect`. A named stack holds the lines that
end in `// @a`. Counts and bytes are sums over the matches. No `expect` means a clean, complete run.
"""

import functools
import re
import shlex
from collections import defaultdict

import harness
import pytest

MODES = {
    "probes": (["run", "--no-guard"], "probes", [pytest.mark.ebpf]),
    "guard": (["run", "--guard"], "guard", []),
    "fence": (["run", "--fence"], "guard", []),
    "uninit": (["uninit"], "guard", []),
}


def header(source):
    fields = defaultdict(list)
    for key, value in re.findall(r"^// (\w+):(.*)", source.read_text(), re.MULTILINE):
        fields[key].append(value.strip())
    return fields


def words(values):
    return shlex.split(" ".join(values))


def build(source, fields):
    if not fields["build"]:
        return harness.build(source, "-w", *words(fields["flags"]))
    program = harness.new_folder() / source.stem
    names = {"CC": harness.compiler_for(source), "SRC": source, "OUT": program}
    built = harness.execute("sh", "-c", *fields["build"], cwd=program.parent, env=names)
    assert built.status == 0, built.stderr
    return program


@functools.cache
def marked_line(source, mark):
    before, _ = source.read_text().split(f"// {mark}\n")
    return before.count("\n") + 1


def passes_through(stack, source, marks):
    lines = {frame["line"] for frame in stack if (frame["file"] or "").endswith(source.name)}
    return {marked_line(source, mark) for mark in marks.split(",")} <= lines


def check(expectation, findings, source):
    """Returns the findings that the expectation accounts for."""
    kinds, *terms = expectation.split()
    stacks = dict(term.split("=") for term in terms)
    totals = {name: int(stacks.pop(name)) for name in ("count", "bytes") if name in stacks}
    matches = [
        finding
        for finding in findings
        if finding["kind"] in kinds.split("|")
        and all(passes_through(finding["stacks"][name], source, stacks[name]) for name in stacks)
    ]
    assert matches, f"nothing matches {expectation}"
    assert {name: sum(match[name] for match in matches) for name in totals} == totals
    return matches


@pytest.mark.parametrize(
    ("source", "mode"),
    [
        pytest.param(source, mode, id=f"{source.stem}-{mode}", marks=MODES[mode][2])
        for source in sorted((harness.ROOT / "tests" / "cases").rglob("*.c*"))
        for mode in words(header(source)["modes"])
    ],
)
def test_case(source, mode):
    fields = header(source)
    arguments, expected_source, _ = MODES[mode]
    program = build(source, fields)
    command = [word.replace("$OUT", str(program)) for word in words(fields["run"] or ["$OUT"])]

    result = harness.run(*arguments, *words(fields["options"]), "--", *command, cwd=program.parent)

    print(result.stderr)  # shown on a failure
    report, findings = result.report, result.findings()
    explained = {id(match) for each in fields["expect"] for match in check(each, findings, source)}
    assert [finding["kind"] for finding in findings if id(finding) not in explained] == []
    assert all(text in result.stdout for text in fields["prints"])
    assert (report["source"], report["summary"]["lost_events"]) == (expected_source, 0)
    if fields["expect"]:
        assert result.status != 0
    else:
        assert (result.status, report["complete"], report["gaps"]) == (0, True, [])
