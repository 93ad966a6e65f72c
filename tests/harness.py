"""Builds target programs, and runs them and memtrace the way a user does.

    run("run", "--", build("core/leak.c")).findings("leak")

    target = start(build("core/server.c"))  # prints "ready", then reads standard input
    tracer = trace("attach", target.pid)  # returns once events flow
    target.ask("work", "done")
    result = tracer.stop()

Every wait has a time limit, and whatever a test starts is killed when the test ends.
"""

import contextlib
import fcntl
import functools
import hashlib
import json
import os
import pwd
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from signal import SIGINT, SIGKILL

import pytest

ROOT = Path(__file__).resolve().parent.parent
PROGRAMS = ROOT / "tests" / "programs"
WORKLOADS = ROOT / "bench" / "workloads"
MEMTRACE = [sys.executable, "-m", "memtrace"]
USER = pwd.getpwnam("nobody") if os.geteuid() == 0 else pwd.getpwuid(os.geteuid())
SESSION_VARIABLE = "MEMTRACE_TEST_FOLDER"
TIMEOUT = int(os.environ.get("MEMTRACE_TEST_TIMEOUT", 90))

_started = []


def lacking(what):
    """Skips the test, except in CI, where a skip would hide a missing install step."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def need(program):
    """The path of a program that the test cannot do without."""
    path = shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
    return path or lacking(f"the program {program}")


@contextlib.contextmanager
def session():
    """Holds the folder for everything that is built or written, and leaves nothing behind."""
    with tempfile.TemporaryDirectory(prefix="memtrace-", ignore_cleanup_errors=True) as folder:
        Path(folder).chmod(0o755)
        os.environ[SESSION_VARIABLE] = folder
        os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(dir=folder)
        os.environ.pop("DEBUGINFOD_URLS", None)
        try:
            yield
        finally:
            end_children()


def new_folder():
    """An empty folder that, unlike pytest's tmp_path, the ordinary user can write to."""
    folder = Path(tempfile.mkdtemp(dir=os.environ[SESSION_VARIABLE]))
    folder.chmod(0o777)
    return folder


def _once(key, fill):
    """The folder that `fill` fills once per session, whichever worker comes first."""
    name = hashlib.sha256(repr(key).encode()).hexdigest()[:16]
    folder = Path(os.environ[SESSION_VARIABLE], name)
    with folder.with_suffix(".lock").open("a+") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not os.fstat(lock.fileno()).st_size:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            fill(folder)
            lock.write("filled")
    return folder


def compiler_for(source):
    return "gcc" if source.suffix == ".c" else "g++"


def build(source, *flags, output=None, compiler=None):
    """Compiles a file (absolute, or under tests/programs) with -O2 -g -pthread, then `flags`.

    Tests share the result: copy it before changing or deleting it.
    """
    source = PROGRAMS / source
    output, compiler = output or source.stem, compiler or compiler_for(source)
    command = [need(compiler), "-O2", "-g", "-pthread", str(source), *map(str, flags)]

    def compile_into(folder):
        done = execute(*command, "-o", folder / output)
        assert done.status == 0, done.stderr

    return _once((command, output, source.read_bytes()), compile_into) / output


def build_text(text, *flags, name="program.c", **options):
    """Like `build`, for source given as a string. `name` decides the language."""
    folder = _once((text, name), lambda folder: (folder / name).write_text(text))
    return build(folder / name, *flags, **options)


def line_of(source, mark):
    """The number of the one line in a source file that holds `mark`."""
    lines = (PROGRAMS / source).read_text().splitlines()
    (number,) = (number for number, line in enumerate(lines, 1) if mark in line)
    return number


def functions(stack):
    return [frame["function"] for frame in stack]


def wait_until(condition, what="the condition", timeout=TIMEOUT):
    """Polls for what gives no signal of its own, and returns the first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            pytest.fail(f"waited {timeout} s for {what}")
        time.sleep(TIMEOUT / 18_000)  # on a slow machine, polling would take a whole core
    return value


@dataclass
class Result:
    status: int  # -N if signal N killed the process
    stdout: str
    stderr: str
    report_path: Path | None

    @functools.cached_property
    def report(self):
        assert self.report_path.exists(), f"no report; status {self.status}:\n{self.stderr}"
        return json.loads(self.report_path.read_text())

    @property
    def kinds(self):
        return sorted(finding["kind"] for finding in self.report["findings"])

    def findings(self, kind=None):
        return [found for found in self.report["findings"] if kind in (None, found["kind"])]


class Child:
    """A started process, in a session of its own. `env` adds to the environment."""

    def __init__(self, *command, cwd=None, env=None, as_user=False, report_path=None, **popen):
        self.command = [word if isinstance(word, bytes) else str(word) for word in command]
        self.report_path = report_path
        self._folder = new_folder()
        self._seen = {"stdout": 0, "stderr": 0}
        # Under sudo memtrace would run every target as the caller.
        environment = {k: v for k, v in os.environ.items() if not k.startswith("SUDO_")}
        if as_user and os.geteuid() == 0:
            popen |= {"user": USER.pw_uid, "group": USER.pw_gid, "extra_groups": []}
            home = str(self._folder)
            environment |= {"HOME": home, "XDG_CACHE_HOME": home, "USER": USER.pw_name}
        # Files, not pipes: nothing blocks on output that the test has not read yet.
        with (
            (self._folder / "stdout").open("ab") as out,
            (self._folder / "stderr").open("ab") as err,
        ):
            streams = {"stdin": subprocess.PIPE, "stdout": out, "stderr": err, "bufsize": 0}
            self._process = subprocess.Popen(
                self.command,
                cwd=cwd or new_folder(),
                env=environment | {name: str(value) for name, value in (env or {}).items()},
                start_new_session=True,
                **streams | popen,
            )
        self.pid = self._process.pid
        _started.append(self)

    def __repr__(self):
        command = shlex.join(map(os.fsdecode, self.command))
        return f"`{command}`\nstdout: {self.stdout[-2000:]}\nstderr: {self.stderr[-4000:]}"

    def _read(self, stream):
        return (self._folder / stream).read_bytes().decode(errors="replace")

    @property
    def stdout(self):
        return self._read("stdout")

    @property
    def stderr(self):
        return self._read("stderr")

    @property
    def status(self):
        """None while it runs. It stays a zombie until `close`, so that its pid is not reused."""
        end = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if end and end.si_code in (os.CLD_KILLED, os.CLD_DUMPED):
            return -end.si_status
        return end.si_status if end and end.si_code == os.CLD_EXITED else None

    def expect(self, text, stream="stdout", timeout=TIMEOUT):
        """Waits for the next line that holds `text`, and returns it."""

        def next_match():
            ended = self.status is not None
            for line in self._read(stream).split("\n")[self._seen[stream] : -1]:
                self._seen[stream] += 1
                if text in line:
                    return [line]
            assert not ended, f"ended with {self.status} before printing {text!r}: {self}"
            return None

        return wait_until(next_match, _Awaited(repr(text), self), timeout)[0]

    def send(self, line=""):
        self._process.stdin.write(f"{line}\n".encode())

    def ask(self, line, answer):
        self.send(line)
        return self.expect(answer)

    def signal(self, number):
        os.kill(self.pid, number)

    def wait(self, timeout=TIMEOUT):
        wait_until(lambda: self.status is not None, _Awaited("the end", self), timeout)
        return Result(self.status, self.stdout, self.stderr, self.report_path)

    def finish(self, input="", timeout=TIMEOUT):
        """Ends standard input, after `input`, and waits for the exit."""
        if stdin := self._process.stdin:
            with contextlib.suppress(BrokenPipeError), stdin:
                if input:
                    stdin.write(input.encode())
        return self.wait(timeout)

    def stop(self, number=SIGINT, timeout=TIMEOUT):
        self.signal(number)
        return self.wait(timeout)

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, SIGKILL)
        with self._process:
            pass


@dataclass
class _Awaited:
    """Formats the child's output only when the wait has failed."""

    what: str
    child: Child

    def __str__(self):
        return f"{self.what} of {self.child}"


def end_children():
    while _started:
        _started.pop().close()


def execute(*command, input="", timeout=TIMEOUT, **options):
    """Runs any command to its end."""
    return Child(*command, **options).finish(input, timeout)


def start(*command, ready="ready", **options):
    """Starts a target and waits for its `ready` line."""
    target = Child(*command, **options)
    target.expect(ready)
    return target


def _open_to_all(path):
    return all(folder.stat().st_mode & 0o001 for folder in path.resolve().parents)


def _within_reach(folder):
    if _open_to_all(folder):
        return folder
    return _once(folder, lambda copy: shutil.copytree(folder, copy / folder.name)) / folder.name


def _memtrace_for_user():
    """Root's interpreter, packages and tree may lie in a folder that only root can enter.

    The ordinary user then gets the system's Python of the same version, and copies of the rest.
    """
    python = Path(sys.executable).resolve()
    if not _open_to_all(python):
        python = need(f"/usr/bin/python{sysconfig.get_python_version()}")
    packages = _within_reach(Path(sysconfig.get_path("purelib")))
    tree = _within_reach(ROOT / "memtrace").parent
    return [python, "-m", "memtrace"], {"PYTHONPATH": f"{tree}:{packages}"}


def spawn(*arguments, env=None, under=(), **options):
    """Starts memtrace, `under` a wrapper command if given. A command that traces gets --json."""
    words, report_path = list(arguments), None
    own = words[: words.index("--")] if "--" in words else words
    if "--json" in own[:-1]:
        report_path = Path(options.get("cwd") or "", words[words.index("--json") + 1])
    elif "--" in words or own[:1] in (["attach"], ["sample"]):
        report_path = new_folder() / "report.json"
        words[len(own) : len(own)] = ["--json", report_path]
    command, environment = MEMTRACE, {}
    if options.get("as_user") and os.geteuid() == 0:
        command, environment = _memtrace_for_user()
    environment |= env or {}
    return Child(*under, *command, *words, env=environment, report_path=report_path, **options)


def run(*arguments, input="", timeout=TIMEOUT, **options):
    """Runs memtrace to its end."""
    return spawn(*arguments, **options).finish(input, timeout)


def trace(*arguments, **options):
    """Starts `memtrace attach` or `sample`, and waits until events flow."""
    tracer = spawn(*arguments, **options)
    tracer.expect("memtrace: tracing", "stderr")
    return tracer
