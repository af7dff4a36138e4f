"""Measures what waiting costs, against the fake, with `gh pr checks --watch` and the official SDK as peers.

    .ci/cache/venv/bin/python .ci/bench.py PATH_TO_GH [MEASURE ...]

To measure version 1.0.0, or to compare with it, give --module or --baseline the file that this writes:

    git show 3ac5895:dumbwaiter_mcp.py > .ci/cache/released.py

Run .ci/run first, for the SDK. `gh` is on conda-forge. It needs Linux, root and a C compiler, and moves itself into a
network namespace that has only loopback. It takes about 11 minutes, and exits with 1 if a target is missed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path
from unittest import mock

from isolate import isolate

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import dumbwaiter_mcp as dw
from test_dumbwaiter_mcp import TIMELINES, UNFINISHED, Fake, Process, Record, bare, reply, verdict_of

LATENCY = 0.15  # For each request.
TENFOLD = {"poll_min_secs": 0.1, "poll_max_secs": 3, "settle_secs": 3}  # With gh at --interval 1.
LOOK_AFTER = ["checks_succeeded", "comment_received", "pr_approved", "changes_requested", "merge_conflict", "pr_closed"]
options = argparse.Namespace()
missed = []


def report(figure, value, met, target):
    print(f"{'ok  ' if met else 'MISS'} {figure}: {value} (target: {target})", flush=True)
    if not met:
        missed.append(figure)


def report_against_baseline(figure, ours, theirs, unit):
    value = f"{ours:.1f} {unit}; baseline {theirs:.1f} {unit}; ratio {ours / theirs:.2f}"
    report(figure, value, ours <= 1.1 * theirs, "1.1")


# ==== The stage =======================================================================================================


class Server(Process):
    """The real server. It notes when each reply came, and lets progress go by."""

    def __init__(self, environment):
        self.arrivals = {}
        super().__init__(environment, program=dw.__file__)
        self.reply_to(self.hello)

    def read(self):
        for line in self.child.stdout:
            message = json.loads(line) if line.endswith(b"\n") else {}
            if "id" in message:
                self.arrivals[message["id"]] = time.monotonic()
                self.inbox.put(message)
        self.inbox.put(None)

    def result(self, request_id, patience=120):
        found = self.reply_to(request_id, patience)
        self.heard.remove(found)
        return found["result"]["structuredContent"]

    def watch(self, selector="acme/widgets#42", conditions=("checks_succeeded",)):
        """Begins a call that lasts until its wait ends."""
        return self.begin("wait_start", selector=selector, any_of=conditions, timeout_secs=900)

    def is_waiting(self, request_id):
        return request_id not in self.arrivals and self.child.poll() is None

    def processor_time(self):
        ticks = Path(f"/proc/{self.child.pid}/stat").read_text().split()[13:15]
        return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")

    def bytes_written(self):
        """The disk's count is of whole pages, but it is zero where the folder is in memory."""
        return max(process_figure(self.child, "io", name) for name in ("write_bytes", "wchar"))


def process_figure(child, file, name):
    return int(Path(f"/proc/{child.pid}/{file}").read_text().split(f"{name}:")[1].split()[0])


def peak_mib(child):
    return process_figure(child, "status", "VmHWM") / 1024


class Stage(Fake):
    """The fake with one pull request, a database, and the few GraphQL queries of `gh pr checks`."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.pull = self.open_pull()
        self.servers = []

    def post(self, handler):
        request = json.loads(handler.rfile.read(int(handler.headers["Content-Length"])))
        self.travel()
        fault = next((fault for fault in self.faults if fault.times > 0 and not fault.pattern), None)
        if fault:
            fault.times -= 1
            return fault.response
        body = json.dumps({"data": self.query(request["query"], request.get("variables") or {})}).encode()
        self.travel()
        return reply(200, body, Content_Type="application/json")

    def query(self, query, variables):
        if "PullRequestByNumber" in query:
            return {"repository": {"pullRequest": {"id": "PR_1", "number": 42, "headRefName": self.pull.branch}}}
        if "__type(" in query:
            types = "PullRequest", "StatusCheckRollupContextConnection", "WorkflowRun"
            return {name: {"fields": [{"name": "event"}]} for name in types if f"{name}: __type" in query}
        pull, start = self.pull, int(variables.get("endCursor") or 0)
        jobs = [(job, run) for run in pull.runs if run.sha == pull.head for job in run.jobs]
        nodes = [
            {
                "__typename": "CheckRun",
                "name": job.name,
                "checkSuite": {"workflowRun": run and {"event": run.event, "workflow": {"name": run.name}}},
                "status": "IN_PROGRESS" if job.result in UNFINISHED else "COMPLETED",
                "conclusion": None if job.result in UNFINISHED else job.result.upper(),
                "startedAt": dw.format_time(job.at),
            }
            for job, run in jobs + [(check, None) for check in reversed(pull.checks) if check.sha == pull.head]
        ]
        info = {"hasNextPage": len(nodes) > start + 100, "endCursor": str(start + 100)}
        rollup = {"contexts": {"nodes": nodes[start : start + 100], "pageInfo": info}} if nodes else None
        return {"node": {"statusCheckRollup": {"nodes": [{"commit": {"statusCheckRollup": rollup}}]}}}

    def gh(self, *flags, patience=120):
        """Watches the checks. Gives the exit status, or None if it would watch for ever."""
        environment = {"GH_HOST": "github.localhost", "GH_TOKEN": "dummy", "HTTP_PROXY": self.url, "HOME": self.folder}
        environment.update(GH_NO_UPDATE_NOTIFIER="1", GH_TELEMETRY="0")
        command = [options.gh, "pr", "checks", "42", "--repo", "acme/widgets", "--watch", *flags]
        try:
            return subprocess.run(command, env=environment, capture_output=True, timeout=patience).returncode
        except subprocess.TimeoutExpired:
            return None

    def dumbwaiter(self, **settings):
        self.servers.append(Server(self.environment(f"{self.folder}/waits.sqlite", **settings)))
        return self.servers[-1]

    def open_pulls(self, count):
        for number in range(43, 42 + count):
            self.open_pull(number=number)
        return self.pulls

    def sent_since(self, moment):
        """How many requests a minute came from then until now, and how many of those cost quota."""
        minutes = (time.time() - moment) / 60
        requests = [request for request in self.requests if request.at >= moment]
        return Record(sent=len(requests) / minutes, charged=sum(each.charged for each in requests) / minutes)


@contextmanager
def stage(latency=0, parent=None):
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        fake = Stage(folder).serve()
        fake.latency = latency
        try:
            yield fake
        finally:
            for server in fake.servers:
                server.stop()
            fake.stop()


def in_background(work, *arguments, **keywords):
    return ThreadPoolExecutor(1).submit(lambda: Record(value=work(*arguments, **keywords), at=time.monotonic()))


def sleep_until(moment):
    time.sleep(max(0, moment - time.monotonic()))


def final_result(server):
    return server.result(server.watch())


def watch_running_checks(pulls, servers, conditions):
    """Gives each pull request two running jobs, and a call that awaits it in one of the servers."""
    watches = []
    for number, pull in enumerate(pulls):
        pull.job("slow")
        job = pull.job("unit", log=b"AssertionError: 3 != 4\n##[error]exit 1")
        server = servers[number % len(servers)]
        wait = server.call("wait_start", selector=f"{pull.project}#{pull.number}", any_of=conditions)
        watches.append(Record(pull=pull, job=job, server=server, wait_id=wait["wait_id"]))
    for watch in watches:  # Only now: on a slow disk, the polls of version 1.0.0 lock a new wait out.
        watch.call = watch.server.begin("wait_await", wait_id=watch.wait_id)
    return watches


def fail_a_job(watch):
    assert watch.server.is_waiting(watch.call), watch.server.result(watch.call)
    watch.pull.finish(watch.job, "failure")
    watch.failed_at = time.monotonic()


def await_the_red(watch):
    """Gives the result, and how long after the failure it came."""
    result = watch.server.result(watch.call)
    assert result.get("reason") == "checks_failed", result
    return result, watch.server.arrivals[watch.call] - watch.failed_at


# ==== Verdicts and wake-ups ===========================================================================================


def verdicts():
    def play(timeline, ours):
        with stage() as fake:
            server = ours and fake.dumbwaiter(**TENFOLD)
            waiter = None
            for seconds in timeline.play(fake.pull, fake):
                if not waiter and ours:
                    waiter = in_background(final_result, server)
                elif not waiter:
                    waiter = in_background(fake.gh, "--interval", "1", patience=30)
                time.sleep(seconds / 10)
            return waiter.result().value

    with ThreadPoolExecutor(4) as pool:
        ours = [verdict_of(result) for result in pool.map(lambda each: play(each, True), TIMELINES)]
        passes = [status == 0 for status in pool.map(lambda each: play(each, False), TIMELINES)]
    right = sum(verdict == each.answer for verdict, each in zip(ours, TIMELINES))
    gh_right = sum(passed == (each.answer == "green") for passed, each in zip(passes, TIMELINES))
    gh_false = sum(passed and each.answer != "green" for passed, each in zip(passes, TIMELINES))
    value = f"{right} of {len(TIMELINES)}; gh {gh_right}, with {gh_false} false passes"
    report("Right verdicts", value, right == len(TIMELINES), "all")


def delay(trials=20):
    def trial(result, number):
        time.sleep(number * 0.3)
        with stage(LATENCY) as fake:
            job = fake.pull.job("test", log=b"##[error]exit 1")
            waiters = in_background(final_result, fake.dumbwaiter()), in_background(fake.gh)
            time.sleep(40 + 10 * (number + 0.5) / trials)  # Spread evenly over gh's interval.
            fake.pull.finish(job, result)
            ended = time.monotonic()
            ours, theirs = (waiter.result() for waiter in waiters)
            assert (ours.value["checks"]["state"], theirs.value) == (result, int(result == "failure"))
            return ours.at - ended, theirs.at - ended

    for result in "success", "failure":
        with ThreadPoolExecutor(trials) as pool:
            ours, theirs = map(statistics.mean, zip(*pool.map(trial, [result] * trials, range(trials))))
        value = f"{ours:.2f} s; gh {theirs:.2f} s; ratio {ours / theirs:.2f}"
        report(f"Mean delay to the wake-up, {result}", value, ours <= 0.5 * theirs, "0.5 of gh")


SLOW_SYNC = """
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <unistd.h>
int fsync(int file) { usleep(5000); return syscall(SYS_fsync, file); }
int fdatasync(int file) { usleep(5000); return syscall(SYS_fdatasync, file); }
"""


def slow_disk():
    def mean_delay(**environment):
        with stage(LATENCY, parent="/dev/shm") as fake:  # In memory, so that a sync costs only what is added to it.
            servers = [fake.dumbwaiter(**environment)]
            watches = watch_running_checks(fake.open_pulls(50), servers, ["checks_succeeded"])
            time.sleep(45)  # Until the first polls are repaid.
            for watch in watches:
                fail_a_job(watch)
                time.sleep(0.4)
            return statistics.mean(await_the_red(watch)[1] for watch in watches)

    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/slow_sync.so"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, "-x", "c", "-"], input=SLOW_SYNC.encode(), check=True)
        slow = mean_delay(LD_PRELOAD=library)
    fast = mean_delay()
    figure = "Mean delay to the wake-up, 50 pull requests on a disk with a 5 ms sync"
    report(figure, f"{slow:.1f} s; a fast disk {fast:.1f} s", slow <= fast + 2, "within 2 s")


def long_log(cause, ending, size=50_000_000):
    """A test run with its cause nine tenths of the way through, and megabytes of other lines after it."""
    stamp = dw.format_time(time.time() + 1)
    lines = [
        "tests/test_gear.py::test_turn[{}] \x1b[32mPASSED\x1b[0m",
        "DEBUG gear.motor: turned {} degrees in the usual direction",
        "tests/test_lift.py::test_error_is_reported[{}] \x1b[32mPASSED\x1b[0m",
        "Downloading https://files.example.com/wheels/gear-{}.whl",
    ]
    block = "".join(f"{stamp} {lines[number % len(lines)].format(number)}\n" for number in range(1000)).encode()
    tenth = block * (size // 10 // len(block) + 1)
    return tenth * 9 + f"{stamp} {cause}\n".encode() + tenth + f"{stamp} {ending}\n".encode()


def log():
    cause = "E   AssertionError: the gear turned 3 times, not 4"
    for host, selector, ending in [
        ("GitHub", "acme/widgets#42", "##[error]Process completed with exit code 1."),
        ("GitLab", "acme/widgets!42", "ERROR: Job failed: exit code 1"),
    ]:
        with stage(LATENCY) as fake:
            job = fake.pull.job("unit", "failure")
            job.log = long_log(cause, ending)
            server = fake.dumbwaiter()
            began = time.monotonic()
            (check,) = server.result(server.watch(selector))["checks"]["failed"]
            took = time.monotonic() - began
            found = cause in check.get("log", "")
            memory = peak_mib(server.child)
            value = f"cause {'found' if found else 'missed'}; {took:.1f} s from the call to the red; {memory:.0f} MiB"
            report(f"A 50 MB log on {host}", value, found and memory < 60, "found; 60 MiB")


# ==== The budget ======================================================================================================


def idle():
    with stage() as fake:
        fake.pull.job("test")
        for _ in range(250):
            fake.pull.react(fake.pull.comment("hello"))
        server = fake.dumbwaiter(**TENFOLD)
        server.call("wait_start", selector="acme/widgets#42", condition="comment_received")
        report("Requests to start on 250 comments with reactions", len(fake.requests), len(fake.requests) <= 15, 15)
        conditions = ["checks_succeeded", "comment_received", "pr_approved"]
        wait = server.call("wait_start", selector="acme/widgets#42", any_of=conditions)
        fake.requests.clear()
        server.call("wait_await", wait_id=wait["wait_id"], timeout_secs=10)
        value = f"{len(fake.charged())} of {len(fake.requests)}"
        report("Charged requests while nothing changes", value, fake.requests and not fake.charged(), 0)


def steady_state(selector, conditions, waits=1, processes=1, stars_a_second=0):
    """What it costs to await one pull request whose checks are running: the first 40 s, then the next 150."""
    with stage(LATENCY) as fake:

        def pass_time(seconds):
            for _ in range(seconds):
                fake.pull.stars += stars_a_second
                time.sleep(1)

        fake.pull.job("test")
        servers = [fake.dumbwaiter() for _ in range(processes)]
        calls = [(server, server.watch(selector, conditions)) for server in servers * (waits // processes)]
        pass_time(40)
        began = time.time()
        connections = len(fake.connections)
        written = servers[0].bytes_written()
        pass_time(150)
        assert all(server.is_waiting(call) for server, call in calls)
        cost = fake.sent_since(began)
        assert cost.sent, "nothing was polled"
        cost.connections = connections
        cost.written = (servers[0].bytes_written() - written) * 60 / (time.time() - began)
        return cost


def requests():
    shared = in_background(steady_state, "acme/widgets#42", ["checks_succeeded"], waits=20, processes=5)
    one = steady_state("acme/widgets#42", ["checks_succeeded"])
    report("Requests a minute, one pull request with running checks", f"{one.sent:.0f}", one.sent <= 55, 55)
    report("Connections in its first 40 s", one.connections, one.connections <= 12, 12)
    ratio = shared.result().value.sent / one.sent
    report("Requests for 20 waits on it in 5 processes, against one", f"{ratio:.2f} times", ratio <= 1.5, 1.5)


def busy():
    charged = 60 * steady_state("acme/widgets#42", ["checks_succeeded"], stars_a_second=1).charged
    report("Charged requests an hour, running checks on a busy repository", f"{charged:.0f}", charged <= 360, 360)


def gitlab():
    sent = steady_state("acme/widgets!42", LOOK_AFTER).sent
    report("Requests a minute, one GitLab merge request in the look-after loop", f"{sent:.0f}", sent <= 60, 60)


def writes():
    megabytes = 60 * steady_state("acme/widgets#42", ["pr_merged"]).written / 1e6
    report("Written in an hour of awaiting pr_merged", f"{megabytes:.1f} MB", megabytes <= 10, "10 MB")


def fleet():
    with stage(LATENCY) as fake:
        servers = [fake.dumbwaiter() for _ in range(4)]
        watches = watch_running_checks(fake.open_pulls(20), servers, LOOK_AFTER)
        time.sleep(30)  # Until the first polls are repaid.
        began, delays = time.time(), []
        first = time.monotonic()
        for number, watch in enumerate(watches[:15]):
            fail_a_job(watch)
            result, delay = await_the_red(watch)
            delays.append(delay)
            watch.server.begin("wait_start", after=result["wait_id"], timeout_secs=900)  # So there are always 20.
            sleep_until(first + 10.3 * (number + 1))  # Out of step with any round interval.
        sent, delay = fake.sent_since(began).sent, statistics.mean(delays)
    figure = "20 pull requests in the look-after loop, in 4 processes"
    report(f"{figure}: requests a minute", f"{sent:.0f}", sent <= 660, 660)
    report(f"{figure}: mean delay to a red", f"{delay:.1f} s", delay <= 5, "5 s")


# ==== Time and memory =================================================================================================


def start_up(*arguments, is_server=True):
    """The milliseconds until a server has listed its tools, and its peak memory. Any other program runs to its end."""
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "bench", "version": "1"}}
    began = time.monotonic()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, *arguments], env=bare({}), bufsize=0, **pipes) as child:
        if not is_server:
            child.wait()
            return (time.monotonic() - began) * 1000, 0
        for message in [
            {"id": 1, "method": "initialize", "params": hello},
            {"method": "notifications/initialized"},
            {"id": 2, "method": "tools/list"},
        ]:
            child.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
            assert "id" not in message or b'"result"' in child.stdout.read(1 << 16)
        return (time.monotonic() - began) * 1000, peak_mib(child)


def startup():
    programs = {
        "ours": lambda: start_up(dw.__file__),
        "floor": lambda: start_up("-c", "import json, sqlite3, threading, urllib.request", is_server=False),
        "sdk": lambda: start_up("-c", "from mcp.server import MCPServer; MCPServer('empty').run()"),
    }
    if options.baseline:
        programs["baseline"] = lambda: start_up(options.baseline)
    rounds = [{name: run() for name, run in programs.items()} for _ in range(21)]  # In turn, so that noise hits all.
    times = {name: statistics.median(each[name][0] for each in rounds) for name in programs}
    memory = {name: statistics.median(each[name][1] for each in rounds) for name in programs}
    ours, floor, sdk = times["ours"], times["floor"], times["sdk"]
    value = f"{ours:.0f} ms; bare imports {floor:.0f} ms ({ours / floor:.2f}); SDK {sdk:.0f} ms ({ours / sdk:.2f})"
    report("Start to tools/list", value, ours <= 2.5 * floor and ours <= sdk / 5, "2.5 times; a fifth")
    if options.baseline:
        report_against_baseline("Start to tools/list", ours, times["baseline"], "ms")
        report_against_baseline("Peak memory at tools/list", memory["ours"], memory["baseline"], "MiB")


def fill(fake, server, count, pulls):
    fake.quota = fake.remaining = 10**6
    fake.open_pulls(pulls)
    for number in range(count):
        wait = server.call("wait_start", selector=f"acme/widgets#{42 + number % pulls}", condition="pr_merged")
        assert wait["status"] == "pending", wait
    return wait


def time_calls(server, wait):
    """The median and the 99th percentile, in milliseconds, of a call that takes the write lock and sends nothing."""
    times = []
    for _ in range(600):
        began = time.monotonic()
        server.call("wait_cancel", wait_id=wait["wait_id"])
        times.append((time.monotonic() - began) * 1000)
        time.sleep(0.015)
    return Record(median=statistics.median(times), worst=statistics.quantiles(times, n=100)[98])


def run_engine(pulls):
    with stage() as fake:
        fake.tokens.add("another-token")  # For the first polls, which the engine would otherwise have to repay.
        wait = fill(fake, fake.dumbwaiter(GITHUB_TOKEN="another-token"), 1000, pulls)
        fake.latency = LATENCY
        off = time_calls(fake.dumbwaiter(), wait)
        fake.requests.clear()
        server = fake.dumbwaiter(engine=1)
        on = time_calls(server, wait)
        return Record(on=on, off=off, polls=len(fake.requests), memory=peak_mib(server.child))


def engine():
    peak = 0
    for pulls in 1000, 1:
        run = run_engine(pulls)
        peak = max(peak, run.memory)
        value = f"{run.memory:.0f} MiB; {run.polls} polls; a call's median and 99th percentile {run.on.median:.1f} and "
        value += f"{run.on.worst:.1f} ms, with the engine off {run.off.median:.1f} and {run.off.worst:.1f} ms"
        met = run.polls and run.memory < 60 and run.on.worst < run.off.worst + 50
        report(f"1,000 waits on {pulls} pull requests, engine on", value, met, "60 MiB; within 50 ms")
    if options.baseline:
        with mock.patch.object(dw, "__file__", options.baseline), ThreadPoolExecutor(2) as pool:
            theirs = max(run.memory for run in pool.map(run_engine, [1000, 1]))  # Only memory counts, so side by side.
        report_against_baseline("Peak memory with 1,000 waits", peak, theirs, "MiB")


def growth():
    def waits(fake, server, count):
        fill(fake, server, count, 50)

    def start(server, **more):
        return server.call("wait_start", selector="acme/widgets#42", condition="comment_received", **more)

    def comments(fake, server, count):
        for _ in range(count):
            fake.pull.comment("x" * 200)
        assert start(server, filters={"since": "2020-01-01"})["event_count"] == count

    def chain(fake, server, count):
        wait = start(server)
        for _ in range(count):
            fake.pull.comment("x" * 200)
            wait = server.call("wait_start", after=wait["wait_id"])
            assert wait["event_count"] == 1

    def measure(work, count):
        with stage(parent="/dev/shm") as fake:  # Waiting for a disk would add nothing to these figures.
            server = fake.dumbwaiter()
            work(fake, server, count)
            return server.processor_time(), peak_mib(server.child), os.path.getsize(f"{fake.folder}/waits.sqlite")

    for work, count in (waits, 1000), (comments, 500), (chain, 20):
        pairs = [zip(measure(work, count), measure(work, 10 * count)) for _ in range(3)]
        ratios = [statistics.median(large / small for small, large in figure) for figure in zip(*pairs)]
        value = "processor time x{:.1f}, memory x{:.1f}, database x{:.1f}".format(*ratios)
        report(f"{work.__name__}: {10 * count} against {count}", value, max(ratios) <= 10, "x10")


# The first mostly sleep, or count processor time, so they run side by side. The others time things, and run alone.
TOGETHER = verdicts, idle, requests, busy, gitlab, writes, fleet, growth
ALONE = delay, slow_disk, log, startup, engine


def take(measure):
    """Gives whether the measure met its targets."""
    missed.clear()
    try:
        measure()
    except Exception:  # The other measures are still worth having.
        traceback.print_exc()
        report(measure.__name__, "could not be measured", False, "a figure")
    return not missed


def main():
    names = [measure.__name__ for measure in TOGETHER + ALONE]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("gh", metavar="PATH_TO_GH")
    parser.add_argument("measures", metavar="MEASURE", nargs="*", help=f"by default all: {', '.join(names)}")
    parser.add_argument("--module", metavar="FILE", default=dw.__file__, help="measure this copy of the module")
    parser.add_argument("--baseline", metavar="FILE", help="compare start-up time and peak memory with this copy")
    parser.parse_intermixed_args(namespace=options)
    chosen = options.measures or names
    if set(chosen) - set(names):
        parser.error(f"the measures are {', '.join(names)}")
    isolate()
    dw.__file__ = options.module  # The file that Process runs.
    with ProcessPoolExecutor(len(TOGETHER), get_context("fork")) as pool:  # A process each, or the fakes share one GIL.
        met = list(pool.map(take, [measure for measure in TOGETHER if measure.__name__ in chosen]))
    met += [take(measure) for measure in ALONE if measure.__name__ in chosen]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
