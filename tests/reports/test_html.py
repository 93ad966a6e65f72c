"""The page in a real browser."""

import pytest
from harness import need
from reports.browser import chromium
from reports.samples import HOSTILE, every_kind, large
from selenium.webdriver.common.by import By

from memtrace.report import html
from memtrace.report.flame import CallTree
from memtrace.report.wording import printable


@pytest.fixture
def browse(folder):
    need("chromedriver")
    with chromium() as browser:

        def show(report):
            (folder / "report.html").write_bytes(html.render(report))
            browser.get((folder / "report.html").as_uri())
            return browser

        yield show
        assert browser.get_log("browser") == []


def texts(page, selector):
    found = page.find_elements(By.CSS_SELECTOR, selector)
    return [each.get_attribute("textContent") for each in found]


def click(page, text, within):
    page.find_element(By.XPATH, f"//*[@id='{within}']//*[text()='{text}']").click()


def test_clicking_and_searching(browse):
    page = browse(every_kind())
    assert len(texts(page, ".finding")) == 13
    assert "strdup(make_node)" in texts(page, ".source .marked")[0]
    assert texts(page, "#legend span")[1].startswith("src/make_node.c:10")
    assert len(texts(page, "#chart polyline")) == 2

    page.find_element(By.ID, "search").send_keys("MAKE_")
    assert texts(page, "#graph .match") == ["make_node"]
    assert texts(page, "#matched") == ["Matched 4.0 KiB (97.6%)"]

    click(page, "use", "graph")
    assert texts(page, "#graph div")[1:] == ["(stack cut short)", "use"]
    click(page, "Reset zoom", "flame")
    assert "strdup" in texts(page, "#graph div")
    click(page, "leaked", "weights")
    assert texts(page, "#graph div") == ["all: 100 B (100.0%)", "(stack cut short)", "use"]
    click(page, "allocations", "weights")
    assert texts(page, "#graph div")[0] == "all: 12 (100.0%)"

    assert texts(page, "#rows td:nth-child(6)") == ["2", "10"]
    click(page, "Allocations", "columns")
    assert texts(page, "#rows td:nth-child(6)") == ["10", "2"]
    page.find_element(By.ID, "filter").send_keys("strdup")
    (row,) = page.find_elements(By.CSS_SELECTOR, "#rows tr")
    row.click()
    assert texts(page, "#rows li")[1] == "make_node (src/make_node.c:10)"


def test_hostile_names_stay_text(browse):
    page = browse(every_kind(HOSTILE))
    page.find_element(By.CSS_SELECTOR, "#rows tr").click()
    assert page.find_elements(By.TAG_NAME, "img") == []
    assert len(page.find_elements(By.TAG_NAME, "script")) == 2
    for place in ("#graph", "#rows", ".finding", "#legend"):
        assert printable(HOSTILE) in texts(page, place)[0]
    assert page.execute_script("return performance.getEntriesByType('resource')") == []


def test_a_large_run_gives_a_small_page():
    assert len(html.render(large(1500, findings=300, depth=40, padding=500))) < 5_000_000


def test_small_sites_fold_into_their_callers():
    saved = large(500)
    tree = CallTree(saved.sites)
    nodes = tree.nodes(300)
    assert len(nodes) == 300
    assert nodes[0].weights[0] == saved.summary.live_bytes
    for index, node in enumerate(nodes):
        callees = [each.weights[0] for each in nodes[1:] if each.parent == index]
        assert sum(callees) <= node.weights[0]
    assert max(site.live_bytes for site in saved.sites) in [node.weights[0] for node in nodes]
