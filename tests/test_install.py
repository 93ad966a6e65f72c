"""An installed memtrace must carry everything that it needs, and work from any folder."""

import shutil
import sys
import sysconfig

import harness
import pytest

LEAK = "#include <stdlib.h>\nvoid *volatile p;\nint main(void) { p = malloc(77); p = 0; }\n"
# The dependencies and build tools are this environment's, so that nothing is downloaded.
PIP_INSTALL = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]


def succeed(*command, **options):
    # Unoptimized, the Cython modules compile several times as fast.
    done = harness.execute(*command, env={"CFLAGS": "-O0"}, timeout=300, **options)
    assert done.status == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def repository(folder):
    """A git repository of the working tree's sources, with nothing built."""
    git = harness.need("git")
    succeed(git, "init", folder)
    tree = [git, f"--git-dir={folder}/.git", f"--work-tree={harness.ROOT}"]
    succeed(*tree, "add", "--all", cwd=harness.ROOT)
    succeed(*tree, "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "All")
    succeed(git, "checkout", ".", cwd=folder)
    return folder


def git_url(repository):
    return f"git+file://{repository}"


def wheel_from_sdist(repository):
    succeed(sys.executable, "-m", "build", "--no-isolation", repository)
    (wheel,) = repository.glob("dist/*.whl")
    return wheel


@pytest.mark.ebpf
@pytest.mark.parametrize("package", [git_url, wheel_from_sdist])
def test_an_installed_memtrace_works_from_any_folder(repository, package):
    installed = harness.new_folder()
    succeed(*PIP_INSTALL, "--target", installed, package(repository))
    shutil.rmtree(repository)
    # -S leaves out the editable install, which would supply whatever the package lacks.
    memtrace = [sys.executable, "-S", installed / "bin" / "memtrace"]
    environment = {"PYTHONPATH": f"{installed}:{sysconfig.get_path('purelib')}"}
    program, saved = harness.build_text(LEAK), installed / "report.json"

    for mode in (["run", "--no-guard"], ["run", "--guard"], ["sample", "--sample-bytes", 1]):
        result = harness.execute(*memtrace, *mode, "--json", saved, "--", program, env=environment)
        assert (result.status, "program.c:3" in result.stderr) == (23, True), result.stderr
    page = harness.execute(*memtrace, "report", saved, "--format", "html", env=environment)
    assert "program.c" in page.stdout
