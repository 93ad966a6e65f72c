import click

from memtrace.cli.output import log_option
from memtrace.errors import EXIT_FAILED
from memtrace.tracer.doctor import checks
from memtrace.tracer.messages import Messages


@click.command("doctor")
@log_option
def command(log: str | None) -> int:
    """Check this machine, and say how to fix what it lacks."""
    messages = Messages()
    messages.open_log(log or "-")
    status = 0
    for check in checks():
        mark = "ok" if check.works else "LACKS" if check.needed else "note"
        messages.write(f"{mark:<6}{check.subject + ':':<17}{check.text}\n")
        if check.needed and not check.works:
            status = EXIT_FAILED
    return status
