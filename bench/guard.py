"""`run --guard` with default settings, against heaptrack, preloaded ASan and Valgrind."""

from collections.abc import Iterator
from functools import partial

from bench.timing import Row, figure, medians, seconds, workload
from tests import harness

PAIRS = 3_000_000
PROGRAMS = {
    "sqlite": ["sqlite3", ":memory:", f".read {harness.WORKLOADS / 'index.sql'}"],
    "Lua": ["lua5.4", harness.WORKLOADS / "trees.lua"],
    "Python": ["/usr/bin/python3", harness.WORKLOADS / "records.py"],
}


def tools() -> dict[str, list[str]]:
    """The words that go before a command."""
    asan = harness.execute(harness.need("gcc"), "-print-file-name=libasan.so").stdout.strip()
    return {
        "native": [],
        "memtrace": [*harness.MEMTRACE, "run", "--guard", "--error-exitcode=0", "--"],
        "heaptrack": [harness.need("heaptrack")],
        "ASan": ["env", f"LD_PRELOAD={asan}", "LSAN_OPTIONS=exitcode=0"],
        "Valgrind": [harness.need("valgrind"), "--leak-check=full"],
    }


def nanoseconds_per_pair(tool: list[str], depth: int, threads: int) -> float:
    done = harness.execute(*tool, workload("churn.c"), PAIRS // threads, depth, threads)
    return figure(done.stdout, "ns/pair")


def peak_megabytes(*command: object, env: dict[str, str]) -> float:
    return figure(harness.execute(*command, env=env).stderr, "kB") / 1024


def measure() -> Iterator[Row]:
    tool = tools()
    for threads in (1, 2):
        for depth in (0, 16):
            names = ("memtrace", "heaptrack", "ASan")
            cost = medians(
                {n: partial(nanoseconds_per_pair, tool[n], depth, threads) for n in names}
            )
            peer = min(names[1:], key=cost.__getitem__)
            work = f"churn.c, depth {depth}, {threads} thread{'s' * (threads > 1)}"
            yield Row(work, cost["memtrace"], "ns/pair", (peer, cost[peer]), at_most=0.5)

    for name, command in PROGRAMS.items():
        harness.need(command[0])
        env = {"PYTHONMALLOC": "malloc"} if name == "Python" else {}
        runs = {each: partial(seconds, *words, *command, env=env) for each, words in tool.items()}
        valgrind = runs.pop("Valgrind")()
        took = medians(runs)
        added = {each: time - took["native"] for each, time in took.items()}
        row = partial(Row, f"{name}, added to {took['native']:.2f} s", added["memtrace"], "s")
        yield row(("heaptrack", added["heaptrack"]), at_most=0.5)
        yield row(("ASan", added["ASan"]), at_most=1)
        whole = partial(Row, f"{name}, whole command", took["memtrace"], "s")
        yield whole(("Valgrind", valgrind), at_least=10, speedup=True)
        # Of the program alone, with the part of the ring that it touched.
        timed = [harness.need("time"), "--format", "%M kB"]
        ours = peak_megabytes(*tool["memtrace"], *timed, *command, env=env)
        asan = peak_megabytes(*timed, *tool["ASan"], *command, env=env)
        yield Row(f"{name}, peak memory", ours, "MiB", ("ASan", asan), at_most=1)
