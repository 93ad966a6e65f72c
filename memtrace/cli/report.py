"""`memtrace report`: a saved report in any format."""

from pathlib import Path

import click

from memtrace.cli.output import gen_suppressions_option, suppressions_option, verbose_option
from memtrace.report import files, folded, formats, json, supp, text
from memtrace.tracer.messages import Messages


@click.command("report")
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--format", "name", type=click.Choice(list(formats.FORMATS)), default="text")
@click.option("-o", "--output", "path", default="-", metavar="FILE", help="Default: stdout.")
@click.option(
    "--weight",
    type=click.Choice(list(formats.WEIGHTS)),
    default="live",
    help="What folded stacks count. Default: live bytes.",
)
@suppressions_option
@gen_suppressions_option
@verbose_option
def command(
    file: Path,
    name: str,
    path: str,
    weight: str,
    suppression_files: tuple[str, ...],
    gen_suppressions: str | None,
    verbose: bool,
) -> int:
    """Print a report that --json saved, or convert it."""
    files.require_distinct([str(file), *suppression_files], [path, gen_suppressions or "-"])
    report = json.load(file)
    if suppression_files:
        from memtrace.analysis.suppressions import Suppressions

        report = Suppressions(supp.read_all(suppression_files)).apply(report)
    with json.refusing_absurd_numbers(file):
        if name == "text":
            data = text.layout(report, verbose, path == "-" and Messages(1).colour).encode()
        elif name == "folded":
            data = folded.render(report, weight)
        else:
            data = formats.render(name, report)
    files.write(path, data)
    if gen_suppressions:
        files.write(gen_suppressions, supp.render(report))
    return 0
