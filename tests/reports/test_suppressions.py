import re
from pathlib import Path

import pytest
from harness import lacking
from hypothesis import given
from hypothesis import strategies as st
from reports.samples import HOSTILE, every_kind, finding, library, own, report, stack

from memtrace.analysis.suppressions import Suppressions
from memtrace.errors import MemtraceError
from memtrace.report import supp
from memtrace.report.model import Dependent

READ = own("Parser::read(int)", 12, "src/parser.cpp", symbol="_ZN6Parser4readEi")
LEAK = finding("leak", stack(library("__GI___strdup"), READ))


def entry(*lines):
    return "\n".join(["{", "name", *lines, "}", ""])


def suppressions(text):
    return Suppressions(supp.parse(text))


@pytest.mark.parametrize(
    ("lines", "matches"),
    [
        ("fun:malloc fun:strdup fun:_ZN6Parser4readEi fun:main", True),
        ("fun:malloc fun:strdup@@GLIBC_2.2.5", True),
        ("fun:*alloc ... fun:main", True),
        ("fun:malloc ... ... fun:strdup ...", True),
        ("... fun:_ZN6Parser4rea?Ei", True),
        ("obj:*/vgpreload_memcheck-*.so obj:/lib/*/libc.so*", True),
        ("... src:parser.cpp:12", True),
        ("... src:pars*.cpp", True),
        ("match-leak-kinds:definite,possible fun:malloc", True),
        ("match-leak-kinds:reachable fun:malloc", False),
        ("match-leak-kinds:none fun:malloc", False),
        ("... src:parser.cpp:1", False),
        ("fun:calloc fun:strdup", False),
        ("fun:strdup", False),
        ("fun:malloc fun:_ZN6Parser4readEi", False),
        ("... fun:mai", False),
        ("... fun:[m]ain", False),
        ("... fun:main fun:* fun:*", False),
    ],
)
def test_valgrind_leak_entries(lines, matches):
    assert suppressions(entry("Memcheck:Leak", *lines.split())).matches(LEAK) == matches


@pytest.mark.parametrize(
    ("template", "matches"),
    [
        ("Parser::read", True),
        ("^Parser::read$", True),
        ("Par*read", True),
        ("parser.cpp", True),
        ("libc.so", True),
        ("^read", False),
        ("Parser$", False),
        ("Pars?r", False),
        ("Writer", False),
    ],
)
def test_leak_sanitizer_entries(template, matches):
    rules = suppressions(f"# known\nrace:other\nleak:{template}\n")
    assert rules.matches(LEAK) == matches
    assert not rules.matches(finding("double-free", LEAK.stacks.allocated))


def test_an_entry_applies_only_to_its_tool_and_type():
    bad_free = finding("double-free", detected=stack(), released_by="_ZdlPvm")
    overflow = finding("overflow", detected=stack())
    expected = {
        "Memcheck:Free": bad_free,
        "Memcheck,Addrcheck:Addr4": overflow,
        "Memcheck:Leak": LEAK,
        "Memcheck:Cond": None,
        "Helgrind:Race": None,
    }
    for header, suppressed in expected.items():
        rules = suppressions(entry(header, "...", "fun:main"))
        assert next(filter(rules.matches, [LEAK, bad_free, overflow]), None) is suppressed


def test_what_hangs_from_a_suppressed_leak_goes_with_it():
    nodes = stack(own("node", 5))
    saved = report(
        finding("leak", stack(own("known", 1)), dependents=[Dependent(2, 64, nodes)]),
        finding("leak", stack(own("fresh", 2)), dependents=[Dependent(1, 32, nodes)]),
        finding("indirect-leak", nodes, count=3, bytes=96),
    )
    left = suppressions("leak:known").apply(saved)
    assert [(f.kind, f.bytes) for f in left.findings] == [("leak", 32), ("indirect-leak", 32)]
    left = suppressions("leak:fresh").apply(left)
    assert (left.findings, left.summary.suppressed) == ([], 3)


@given(st.just(HOSTILE) | st.sampled_from(["}", "{", "...", "#", "@", " "]) | st.text(min_size=1))
def test_generated_entries_suppress_their_findings_and_no_others(name):
    saved = every_kind(name)
    rules = suppressions(supp.render(saved).decode())
    assert rules.apply(saved).findings == []
    assert not rules.matches(finding("leak", stack(own("other", 1))))


@given(
    st.lists(st.lists(st.sampled_from(["a", "b", "*", "..."]), min_size=1, max_size=5), max_size=4),
    st.text("ab", max_size=7),
)
def test_the_automaton_agrees_with_a_regular_expression(entries, calls):
    entries = [words for words in entries if set(words) != {"..."}]
    text = "".join(
        entry("memtrace:leak", *(word if word == "..." else f"fun:{word}" for word in words))
        for words in entries
    )
    patterns = ["".join({"*": ".", "...": ".*"}.get(w, w) for w in words) for words in entries]
    leak = finding("leak", tuple(own(call, 1) for call in calls))
    assert suppressions(text).matches(leak) == any(re.match(each, calls) for each in patterns)


def installed(path):
    return path if Path(path).exists() else lacking(path)


@pytest.mark.parametrize(
    "path",
    [
        "/usr/libexec/valgrind/default.supp",
        *sorted(map(str, Path("/usr/lib/valgrind").glob("*.supp"))),
        "/usr/share/glib-2.0/valgrind/glib.supp",
    ],
)
def test_debians_files_read_the_same_as_windows_saves_them(path, folder):
    entries = supp.read_all([installed(path)])
    text = Path(path).read_text()
    assert len(entries) == len(re.findall(r"(?m)^\s*Memcheck:(Leak|Free|Addr\d+)\s*$", text))
    copy = folder / "copy.supp"
    copy.write_bytes(("\ufeff" + text.replace("\n", " \r\n\r\n# note\r\n")).encode())
    assert supp.read_all([copy]) == entries
    assert not Suppressions(entries).matches(LEAK)


def test_glibs_file_suppresses_its_type_tables():
    rules = Suppressions(supp.read_all([installed("/usr/share/glib-2.0/valgrind/glib.supp")]))
    calls = stack(library("g_malloc0"), library("g_type_register_static"))
    assert rules.matches(finding("still-reachable", calls, allocated_by="calloc"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (entry("Memcheck:Leak", "fun:malloc", "func:main"), ":5: expected fun:, obj:, src: or ..."),
        (entry("Memcheck:Leek", "fun:malloc"), ":3: expected a Memcheck type"),
        (entry("Memcheck:Leak", "match-leak-kinds: lost", "fun:f"), ":4: expected leak kinds"),
        (entry("Memcheck:Leak", "..."), ":5: expected a fun:"),
        (entry("Memcheck:Leak"), ":4: expected a name"),
        ("{\nMemcheck:Leak\nfun:malloc\nfun:main\n}", ":3: expected TOOL:TYPE"),
        ("{\nMemcheck:Leak\nmatch-leak-kinds:all\nfun:main\n}", ":3: expected TOOL:TYPE"),
        ("\n{\nname\nMemcheck:Leak\nfun:malloc\n", ":2: expected } to close"),
        ("{\nname\nMemcheck:Leak\n{\n", ":4: expected } to close the entry of line 1"),
        ("leak:a\nleek:b\n", ":2: expected { or leak:PATTERN"),
        ("leak:\n", ":1: expected { or leak:PATTERN"),
        ("#" * (supp.LARGEST_FILE + 1), " is over the 4 MiB limit"),
    ],
    ids=range(12),
)
def test_a_malformed_entry_gives_its_file_and_line(text, message, folder):
    (folder / "bad.supp").write_text(text)
    with pytest.raises(MemtraceError, match=re.escape(f"bad.supp{message}")):
        supp.read_all([folder / "bad.supp"])
