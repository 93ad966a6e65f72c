"""What must not grow in a run of weeks."""

import pytest
from harness import build, start, trace

from memtrace.analysis.faults import NO_SITE
from memtrace.capture.stacks import Location, RawStack, StackTable


def stack(*addresses):
    return RawStack(tuple(Location(None, address) for address in addresses), False, None)


def test_endless_distinct_stacks_are_cut_short_and_then_share_a_site():
    table = StackTable()
    table.most = 100
    first = table.site(stack(*range(10)))
    recursive = [table.site(stack(*range(10), outer)) for outer in range(1000)]
    assert len(table) == 51
    assert table[recursive[-1]] == stack(*range(6))._replace(cut=True)

    assert [table.site(stack(inner)) for inner in range(1000)][-1] == NO_SITE
    assert (len(table), table.site(stack(*range(10)))) == (100, first)


@pytest.mark.ebpf
@pytest.mark.ptrace
def test_of_many_ended_workers_only_the_findings_and_the_last_records_stay():
    target = start(build("sampling/orders.c"))
    sampler = trace("sample", target.pid)
    target.ask("fork 120", "done")
    result = sampler.stop()
    (leak,) = result.findings()
    assert leak["count"] == pytest.approx(120 * 2000, rel=0.25)
    assert (len(result.report["processes"]), result.report["summary"]["live_count"] < 3000) == (
        100,
        True,
    )
