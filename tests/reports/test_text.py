import pytest
from reports.samples import every_kind, finding, large, library, own, report, site, stack

from memtrace.report import text
from memtrace.report.frames import bare_name, shortened
from memtrace.report.model import Frame


@pytest.mark.parametrize(
    ("name", "short", "bare"),
    [
        ("parse", "parse", "parse"),
        ("parse.constprop.0", "parse.constprop.0", "parse"),
        ("List::push(int) const [clone .isra.0]", "List::push", "push"),
        ("push<std::pair<int, int> >", "push<...>", "push"),
        (
            "void std::vector<int, std::allocator<int> >::_M_insert<int const&>(int const&)",
            "std::vector<...>::_M_insert<...>",
            "_M_insert",
        ),
        ("(anonymous namespace)::name[abi:cxx11]()", "name", "name"),
        ("Map<int>::operator<(Map<int> const&) const", "Map<...>::operator<", "operator<"),
        ("Log& operator<< <int>(Log&, int)", "operator<< <...>", "operator<< "),
        ("Task::operator()(int)", "Task::operator()", "operator()"),
        ("operator new[](unsigned long)", "operator new[]", "operator new[]"),
        ("<app::Pool<T> as core::Drop>::drop", "<app::Pool<...> as core::Drop>::drop", "drop"),
    ],
)
def test_short_names(name, short, bare):
    assert (shortened(name), bare_name(name)) == (short, bare)


def test_the_verdict_names_what_is_unchecked_and_never_clears_an_incomplete_run():
    clean = text.layout(report(unchecked=["use after free"]))
    assert clean.startswith("memtrace: no problems found; not checked: use after free\n")
    incomplete = text.layout(report(complete=False, gaps=["no scan was made"]))
    assert "no problems" not in incomplete
    assert incomplete.startswith("memtrace: INCOMPLETE")
    assert "no scan was made" in incomplete


@pytest.mark.parametrize("saved", [every_kind(), large(300, 300)], ids=["kinds", "many"])
def test_the_report_fits_a_screen_unless_it_is_verbose(saved):
    assert len(text.layout(saved).splitlines()) <= text.SCREEN_LINES
    assert text.layout(saved, verbose=True).count("  Fix: ") == len(saved.findings)


def test_every_kind_is_explained():
    page = text.layout(every_kind(), verbose=True)
    for words in (
        "A block of 32 bytes was freed a second time.",
        "a pointer 8 bytes inside a block of 32 bytes",
        "from new[] was released with delete.",
        "read past the end of a block of 32 bytes, at offset 32.",
        "wrote before the start",
        "Bytes 4 to 7 of a block of 32 bytes were never set",
        "grows by 60 descriptors an hour, and reaches the limit in 10 hours",
        "held by the global make_node -> blocks from src/make_node.c:10",
        "lost with it: 96 bytes in 3 blocks from src/main.c:40 in child",
        "68 69 ff  |hi.|",
    ):
        assert words in page


def test_library_frames_are_folded():
    header = Frame("std::vector<int>::resize(long)", "/usr/include/c++/12/vector", 9, "/app", 1)
    calls = stack(header, own("compare", 5), library("msort"), library("qsort"), own("sort", 7))
    saved = report(finding("leak", calls))
    page = text.layout(saved)
    assert "src/main.c:5: leak in compare\n" in page
    assert "in compare, through std::vector::resize\n" in page
    assert "called from 2 library frames < sort (src/main.c:7) < main (src/main.c:90)\n" in page
    assert "msort" not in page
    assert "msort" in text.layout(saved, verbose=True)


def test_recursion_is_one_finding_and_another_caller_is_a_second():
    new, left, right = (own("insert", line) for line in (10, 11, 12))
    ways = [(new,), (new, left), (new, right, left), (new, left, own("load", 30))]
    page = text.layout(report(*(finding("leak", stack(*way)) for way in ways)))
    assert page.startswith("memtrace: found 2 leaks\n")
    assert "96 bytes in 3 blocks were never freed" in page


def test_the_remedy_fits_the_way_that_the_block_was_made():
    def remedy(*inner):
        leak = finding("leak", stack(*map(library, inner)), allocated_by="_Znwm")
        return text.layout(report(leak)).partition("Fix: ")[2]

    assert remedy().startswith("Call delete ")
    assert "weak_ptr" in remedy("std::make_shared<Person>()")
    assert "is destroyed" in remedy("std::vector<int>::resize(long)")


def test_sites_behind_one_wrapper_name_their_callers():
    sites = [site(stack(own("xmalloc", 3), own(name, 9))) for name in ("parse", "load")]
    page = text.layout(report(sites=sites))
    assert "src/main.c:3 in xmalloc < src/main.c:9 in parse\n" in page
    assert "src/main.c:3 in xmalloc < src/main.c:9 in load\n" in page


def test_sampled_sites_show_their_verdict_and_error():
    sampled = site(stack(), 3 << 20, verdict="too-early", error_bytes=1 << 20, growth_per_hour=2e7)
    page = text.layout(report(mode="sample", sites=[sampled]))
    assert "3.0 MiB ± 1.0 MiB" in page
    assert "too-early +19.1 MiB/h" in page
