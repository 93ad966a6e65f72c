"""Debian's Redis, nginx and PostgreSQL under load: they must stay correct, and lose little.

Each runs on loopback with a folder and settings of its own.
"""

import functools
import http.client
import re
import signal
import socket
import statistics
import subprocess
from collections.abc import Iterator
from pathlib import Path

from bench.timing import Row, figure
from memtrace.process import procfs
from tests import harness

HOST = "127.0.0.1"
ROUNDS = 7
FULL_MODES = (("attach",), ("attach", "--inject"))


def output(*command: object, **options: object) -> str:
    done = harness.execute(*command, **options)
    assert done.status == 0, f"{command} exited with {done.status}: {done.stderr[-2000:]}"
    return done.stdout


@functools.cache
def unpacked(package: str) -> Path:
    """Installing a server's package would start it, and at every boot."""
    folder = harness.new_folder()
    output("apt-get", "download", package, cwd=folder)
    output("dpkg-deb", "--extract", *folder.glob("*.deb"), folder)
    return folder


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


class Server:
    name: str
    process: harness.Child
    stop_signal = signal.SIGTERM
    trouble: str  # a pattern that its log must not hold

    def load(self, light: bool = False) -> float:
        """Works it for about a second, checks the answers, and gives the requests per second."""
        raise NotImplementedError

    def fork(self) -> None:
        """Makes it start a process, in the way that it does in service."""
        raise NotImplementedError

    def pids(self) -> list[int]:
        return [self.process.pid, *procfs.children(self.process.pid)]

    def stop(self) -> None:
        done = self.process.stop(self.stop_signal)
        log = done.stdout + done.stderr
        assert done.status == 0 and not re.search(self.trouble, log), log[-2000:]


class Redis(Server):
    name, trouble = "Redis", "BUG REPORT|[Ee]rror"

    def __init__(self) -> None:
        port = free_port()
        self._address = "-h", HOST, "-p", port
        command = harness.need("redis-server"), "--bind", HOST, "--port", port, "--save", ""
        self.process = harness.start(*command, ready="Ready to accept", as_user=True)

    def load(self, light: bool = False) -> float:
        requests = 4_000 if light else 30_000
        self._ask("del", "counter:__rand_int__")
        tests = "-n", requests, "-d", 200, "-t", "set,get,incr,lpush,lpop", "--csv"
        rows = output("redis-benchmark", *self._address, *tests).splitlines()[1:]
        assert int(self._ask("get", "counter:__rand_int__")) == requests
        assert int(self._ask("llen", "mylist")) == 0
        return statistics.harmonic_mean([float(row.split('"')[3]) for row in rows])

    def fork(self) -> None:
        self._ask("bgsave")
        self.process.expect("Background saving terminated with success")

    def _ask(self, *words: str) -> str:
        return output("redis-cli", *self._address, *words)


class Nginx(Server):
    name, trouble, stop_signal = "nginx", r"\[(warn|error|crit|alert|emerg)\]", signal.SIGQUIT
    PAGE = b"<p>A line of a page.</p>\n" * 100
    SETTINGS = """
        daemon off; worker_processes 2; pid nginx.pid; error_log stderr notice; events {{}}
        http {{
            access_log off;
            client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
            uwsgi_temp_path .; scgi_temp_path .;
            server {{ listen {host}:{port}; root .; }}
        }}"""

    def __init__(self) -> None:
        folder, self._port = harness.new_folder(), free_port()
        (folder / "index.html").write_bytes(self.PAGE)
        (folder / "nginx.conf").write_text(self.SETTINGS.format(host=HOST, port=self._port))
        program = unpacked("nginx") / "usr/sbin/nginx"
        settings = "-p", folder, "-c", "nginx.conf", "-e", "stderr"
        self.process = harness.Child(program, *settings, as_user=True)
        self._await_two("start worker process ")

    def load(self, light: bool = False) -> float:
        text = output(harness.need("wrk"), "-t1", "-c32", "-d1", f"http://{HOST}:{self._port}/")
        assert "Non-2xx" not in text and "Socket errors" not in text, text
        connection = http.client.HTTPConnection(HOST, self._port)
        connection.request("GET", "/")
        assert connection.getresponse().read() == self.PAGE
        connection.close()
        return float(text.split("Requests/sec:")[1].split()[0])

    def fork(self) -> None:
        self.process.signal(signal.SIGHUP)
        self._await_two("exited with code 0")

    def _await_two(self, text: str) -> None:
        for _ in range(2):
            self.process.expect(text, "stderr")


class Postgres(Server):
    name, trouble, stop_signal = "PostgreSQL", "WARNING|ERROR|FATAL|PANIC", signal.SIGINT
    BOOKS_BALANCE = """select (select sum(abalance) from pgbench_accounts)
                            = (select sum(delta) from pgbench_history)"""

    def __init__(self) -> None:
        depends = subprocess.check_output(["apt-cache", "depends", "postgresql"], text=True)
        (self._tools,) = unpacked(re.findall(r"postgresql-\d+", depends)[0]).glob("usr/lib/*/*/bin")
        data, port = harness.new_folder() / "data", free_port()
        self._address = "-h", HOST, "-p", port, "-U", "bench", "postgres"
        output(self._tools / "initdb", "--no-sync", "-U", "bench", data, as_user=True)
        settings = "-D", data, "-F", "-h", HOST, "-p", port, "-k", data, "--autovacuum=off"
        self.process = harness.Child(self._tools / "postgres", *settings, as_user=True)
        self.process.expect("ready to accept connections", "stderr")
        output(self._tools / "pgbench", "--initialize", "--scale", 4, *self._address)

    def load(self, light: bool = False) -> float:
        text = output(self._tools / "pgbench", "-n", "-c4", "-T1", *self._address)
        assert figure(text, r"\(0.000%\)") == 0, text
        assert output("psql", "-XAtc", self.BOOKS_BALANCE, *self._address) == "t\n"
        harness.wait_until(lambda: not any(map(self._is_backend, self.pids())), "backends to end")
        return figure(text, r"\(without initial")

    def fork(self) -> None:
        output(self._tools / "pgbench", "-n", "--connect", "-t10", *self._address)

    @staticmethod
    def _is_backend(pid: int) -> bool:
        title = procfs.read(pid, "cmdline")
        return not title or HOST.encode() + b"(" in title


def in_full(server: Server, mode: tuple[str, ...]) -> Row:
    native = server.load()
    tracer = harness.trace(*mode, *server.pids())
    server.fork()
    traced = server.load(light=True)
    result = tracer.stop()
    assert result.status in (0, 23), result.stderr[-2000:]
    work = f"{server.name} under {' '.join(mode)} ({len(result.findings())} findings)"
    return Row(work, traced, "requests/s", ("native", native))


def sampled(server: Server) -> Row:
    """Each sampled second lies between two native ones, since the machine's speed drifts."""
    losses, before = [], server.load()
    for _ in range(ROUNDS):
        sampler = harness.trace("sample", *server.pids())
        server.load(light=True)  # past the first reading of unwind tables
        during = server.load()
        result = sampler.stop()
        assert (result.status, result.kinds) == (0, []), result.stderr[-2000:]
        after = server.load()
        losses.append(100 * (1 - 2 * during / (before + after)))
        before = after
    low, middle, high = statistics.quantiles(losses)
    work = f"requests/s that {server.name} loses under sample (quartiles {low:.1f}, {high:.1f})"
    return Row(work, middle, "%", at_most=2)


def measure() -> Iterator[Row]:
    for kind in (Redis, Nginx, Postgres):
        server = kind()
        yield sampled(server)
        for mode in FULL_MODES:
            yield in_full(server, mode)
        server.stop()
