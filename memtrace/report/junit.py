"""JUnit XML: a test for each finding, and one for the check itself."""

from xml.etree import ElementTree

from memtrace.report import explain, frames, overview, text
from memtrace.report.model import Report
from memtrace.report.verdict import fails, verdict
from memtrace.report.wording import printable


def render(report: Report) -> bytes:
    summary = [verdict(report, report.findings), *overview.totals(report), *report.notes]
    root = ElementTree.Element("testsuites", name="memtrace")
    suite = _add(root, "testsuite", name="memtrace", time=f"{report.summary.seconds:.3f}")
    check = _add(suite, "testcase", classname="memtrace", name="the check is complete")
    if not report.complete:
        error = _add(check, "error", type="incomplete", message=summary[0])
        error.text = text.join(map(text.Line, report.gaps))
    page = text.Page(report, verbose=False)
    names: dict[str, int] = {}
    for finding in report.findings:
        name = explain.heading(finding, report.directory)
        names[name] = names.get(name, 0) + 1  # CI servers merge tests of one name
        name += f" ({names[name]})" if names[name] > 1 else ""
        program = frames.base_name(finding.program) or "memtrace"
        case = _add(suite, "testcase", classname=program, name=name)
        if (frame := frames.headline(frames.main_stack(finding))) and frame.file:
            case.set("file", printable(frames.relative(frame.file, report.repository)))
            case.set("line", str(frame.line or 0))
        if fails(finding, report):
            outcome = _add(case, "failure", type=finding.kind, message=explain.sentence(finding))
        else:
            outcome = _add(case, "skipped", message=explain.sentence(finding))
        outcome.text = text.join(page.finding(finding))
    _add(suite, "system-out").text = text.join(map(text.Line, summary))
    counts = {"tests": "", "failures": "/failure", "errors": "/error", "skipped": "/skipped"}
    for attribute, path in counts.items():
        suite.set(attribute, str(len(suite.findall(f"testcase{path}"))))
        if attribute != "skipped":
            root.set(attribute, suite.attrib[attribute])
    document: bytes = ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)
    return document + b"\n"


def _add(parent: ElementTree.Element, tag: str, **attributes: str) -> ElementTree.Element:
    # XML 1.0 has no way to write most control characters.
    return ElementTree.SubElement(parent, tag, {k: printable(v) for k, v in attributes.items()})
