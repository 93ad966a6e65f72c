from hypothesis import given
from hypothesis import strategies as st
from reports.samples import finding, library, own, report, site, stack

from memtrace.report.diff import finding_changes, site_changes
from memtrace.report.diff_text import Comparison


def leaks(*lines, inner="strdup"):
    """From (function, line, source text, bytes)."""
    found = [
        finding("leak", stack(library(inner), own(function, line)), bytes=size)
        for function, line, _, size in lines
    ]
    return report(*found, excerpts={own("", 1).file: {line: text for _, line, text, _ in lines}})


def states(old, new):
    return sorted((change.state, change.item.bytes) for change in finding_changes(old, new))


@given(
    st.lists(st.tuples(st.sampled_from("fg"), st.sampled_from("ab"), st.integers(1, 3))),
    st.integers(0, 50),
)
def test_moved_lines_and_a_changed_library_are_no_change(lines, shift):
    old = leaks(*((name, n + 1, text, size) for n, (name, text, size) in enumerate(lines)))
    moved = [(name, 2 * n + shift + 1, text, size) for n, (name, text, size) in enumerate(lines)]
    new = leaks(*moved[::-1], inner="__GI___strdup")
    assert [state for state, _ in states(old, new)] == ["same"] * len(lines)


def test_a_fix_does_not_hide_a_new_leak_in_the_same_function():
    old = leaks(("f", 1, "a = malloc(100);", 100), ("f", 2, "b = malloc(n);", 20))
    new = leaks(("f", 1, "c = malloc(5);", 5), ("f", 3, "b = malloc( n );", 30))
    assert states(old, new) == [("fixed", 100), ("grown", 30), ("new", 5)]


def test_an_edited_line_or_a_renamed_caller_is_the_same_leak():
    old = leaks(("f", 1, "a = malloc(8);", 8))
    assert states(old, leaks(("f", 4, "name = malloc(8);", 8))) == [("same", 8)]
    moved = finding("leak", stack(own("f", 1), own("extracted", 50)), bytes=8)
    assert states(old, report(moved, excerpts=old.excerpts)) == [("same", 8)]


def test_blocks_that_change_between_direct_and_indirect_are_the_same_leak():
    old = report(finding("leak", stack(), count=3, bytes=96))
    new = report(finding("indirect-leak", stack()), finding("leak", stack(), count=2, bytes=64))
    assert states(old, new) == states(new, old) == [("same", 96)]


def test_an_estimate_grows_only_beyond_its_error():
    def sampled(live):
        return report(sites=[site(stack(), live, error_bytes=300, live_count=live)])

    assert [change.state for change in site_changes(sampled(1000), sampled(1300))] == ["same"]
    assert [change.state for change in site_changes(sampled(1000), sampled(1500))] == ["grown"]


def test_a_probable_finding_does_not_fail():
    assert not Comparison(report(), report(finding("leak", stack(), probable=True))).failed


def test_an_incomplete_check_fixes_nothing():
    comparison = Comparison(report(finding("leak", stack())), report(complete=False))
    page = "\n".join(line.text for line in comparison.lines())
    assert "1 not seen" in page
    assert "fixed" not in page
