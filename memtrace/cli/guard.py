"""`memtrace guard`: where the guard library is, for use without memtrace."""

import click

from memtrace.capture.guard.library import NAME, library_path
from memtrace.capture.guard.settings import SETTINGS, VARIABLE


def _settings_help() -> str:
    lines = (
        f"{name + ('' if setting.form == 'SWITCH' else '=' + setting.form):22}{setting.help}"
        for name, setting in SETTINGS.items()
    )
    return f"Settings go in {VARIABLE}, such as fence,halt=off:\n\n\b\n" + "\n".join(lines)


@click.command("guard", epilog=_settings_help())
@click.option("--path", is_flag=True, help="The library, for LD_PRELOAD.")
@click.option("--cflags", is_flag=True, help="Compiler flags that enable <memtrace.h>.")
@click.option("--libs", is_flag=True, help="Linker flags that link the library.")
def command(path: bool, cflags: bool, libs: bool) -> int:
    """Print how to preload or link the guard library."""
    if path == (cflags or libs):
        raise click.UsageError("give --path, or else --cflags, --libs or both")
    library = library_path()
    folder = library.parent
    words = [str(library)] * path
    words += [f"-I{folder / 'include'}", "-DMEMTRACE_ENABLED"] * cflags
    # A program that calls no allocator itself would otherwise lose the library.
    keep = f"-Wl,--push-state,--no-as-needed -l{NAME} -Wl,--pop-state"
    words += [f"-L{folder}", f"-Wl,-rpath,{folder}", keep] * libs
    click.echo(" ".join(words))
    return 0
