"""--listen, read by the real Prometheus and pprof."""

import json
import re
import socket
import urllib.error
import urllib.parse
import urllib.request

import pytest
from harness import ROOT, Child, build, execute, need, run, start, trace, wait_until
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from memtrace.report.model import Finding, Frame, Report, Site, Stacks
from memtrace.tracer.sampling import metrics

ALERTS = ROOT / "examples" / "sampling" / "alerts.yml"


def get(url):
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxy.open(url, timeout=30) as response:
        return response.read().decode()


@pytest.fixture
def address():
    """Of a sampler whose target has lost 20 MB."""
    target = start(build("sampling/orders.c"))
    options = ("--listen", 0, "--sample-bytes", 65536, "--growth-window", 1)
    sampler = trace("sample", target.pid, *options)
    for _ in range(10):
        target.ask("lose", "done")
    sampler.expect("lost", "stderr")
    return re.search(r"serving http://(127\.0\.0\.1:\d+)/", sampler.stderr)[1]


@pytest.mark.ebpf
def test_prometheus_scrapes_it_and_the_example_alert_starts(address, folder):
    settings = {
        "global": {"scrape_interval": "200ms", "evaluation_interval": "200ms"},
        "rule_files": [str(ALERTS)],
        "scrape_configs": [{"job_name": "heap", "static_configs": [{"targets": [address]}]}],
    }
    (folder / "settings.yml").write_text(json.dumps(settings))
    with socket.create_server(("127.0.0.1", 0)) as free:
        own_address = f"127.0.0.1:{free.getsockname()[1]}"
    options = ["--config.file=settings.yml", "--storage.tsdb.path=data"]
    server = Child(need("prometheus"), *options, f"--web.listen-address={own_address}", cwd=folder)
    server.expect("Server is ready", "stderr")

    def query(text):
        answer = get(f"http://{own_address}/api/v1/query?query={urllib.parse.quote(text)}")
        return json.loads(answer)["data"]["result"]

    (alert,) = wait_until(lambda: query('ALERTS{alertname="HeapLeak"}'))
    assert alert["metric"]["site"].endswith("in lose")
    (live,) = query('memtrace_site_live_bytes and on (stack) memtrace_site_verdict{verdict="lost"}')
    assert float(live["value"][1]) == pytest.approx(20e6, rel=0.3)


@pytest.mark.ebpf
def test_pprof_and_promtool_read_it_while_another_client_stalls(address, folder):
    host, port = address.split(":")
    with socket.create_connection((host, int(port))):
        url = f"http://{address}/debug/pprof/heap"
        environment = {"HOME": folder, "no_proxy": "*"}
        top = execute(need("go"), "tool", "pprof", "-top", "-unit=MB", url, env=environment)
        checked = execute(
            need("promtool"), "check", "metrics", input=get(f"http://{address}/metrics")
        )
    assert 12 < float(re.search(r"([\d.]+)MB .* lose\n", top.stdout)[1]) < 26
    assert (checked.status, checked.stderr) == (0, "")
    with pytest.raises(urllib.error.HTTPError, match="404"):
        get(f"http://{address}/../etc/passwd")


@pytest.mark.ebpf
def test_a_port_in_use_is_refused_before_the_program_starts():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run("sample", "--listen", taken.getsockname()[1], "--", "echo", "started")
    assert (result.status, result.stdout) == (125, "")
    assert re.fullmatch(r"memtrace: cannot listen on .*already in use.*\n", result.stderr)


def report_of(names):
    stacks = [(Frame(name, name, 1, "/app", offset),) for offset, name in enumerate(names)]
    sites = [
        Site(live_bytes=1 + size, live_count=1, allocations=1, stack=stack, verdict="plateau")
        for size, stack in enumerate(stacks)
    ]
    findings = [
        Finding(kind="leak", pid=1, count=1, bytes=1, stacks=Stacks(stack)) for stack in stacks
    ]
    return Report(source="gate", complete=True, sites=sites, findings=findings)


def series(report):
    families = text_string_to_metric_families(metrics.render(report).decode())
    return [(each.name, *each.labels.values()) for family in families for each in family.samples]


@given(st.text() | st.sampled_from(['"} 1\nup 1\n#', "\\", "x" * 5000]))
def test_a_name_from_the_target_stays_one_short_label(name):
    found = series(report_of([name, name]))
    assert len(set(found)) == len(found) == len(series(report_of(["a", "b"])))
    assert all(len(label) <= 160 and label.isprintable() for each in found for label in each)


def test_the_number_of_series_is_bounded_and_findings_come_first():
    report = report_of([f"function{number}" for number in range(1000)])
    report.sites[0].verdict = "growing"  # the smallest
    found = series(report)
    assert len(found) < 6 * metrics.MOST_SITES
    assert any(each[-1] == "growing" for each in found)
