"""Measures what waiting costs, against the fake, with `gh pr checks --watch` and version 1.0.0 as peers.

    python .ci/bench.py PATH_TO_GH [MEASURE ...]

`gh` is on conda-forge, and 1.0.0 is taken from git's history. It needs Linux and root, and moves itself into a network
namespace that has only loopback. It takes about 12 minutes, and exits with 1 if a target is missed.
"""

import argparse
import json
import os
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle, islice
from multiprocessing import get_context
from pathlib import Path

from isolate import isolate

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import dumbwaiter_mcp as dw  # noqa: E402
from test_dumbwaiter_mcp import TIMELINES, UNFINISHED, Fake, Process, Record, bare, reply, verdict_of  # noqa: E402

LATENCY = 0.15  # For each request.
TENFOLD = {"poll_min_secs": 0.1, "poll_max_secs": 3, "settle_secs": 3}  # With gh at --interval 1.
FIRST_RELEASE = "3ac5895"  # The commit of version 1.0.0.
GH_HOST = "github.localhost"  # The one host that gh speaks plain HTTP to.
options = argparse.Namespace()
missed = []


def show(figure, value, mark=""):
    print(f"{mark:4} {figure}: {value}", flush=True)


def report(figure, value, met, target):
    show(figure, f"{value} (target: {target})", "ok" if met else "MISS")
    if not met:
        missed.append(figure)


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

    def watch(self, selector="acme/widgets#42", condition="checks_succeeded"):
        """Begins a call that lasts until its wait ends."""
        return self.begin("wait_start", selector={"url": selector}, condition=condition, timeout_secs=900)

    def is_waiting(self, request_id):
        return request_id not in self.arrivals and self.child.poll() is None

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
        if not handler.headers["Host"].endswith(GH_HOST):  # The server's own query.
            return super().post(handler)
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
        environment = {"GH_HOST": GH_HOST, "GH_TOKEN": "dummy", "HTTP_PROXY": self.url, "HOME": self.folder}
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
        """The requests a minute from then until now: all, those that cost quota, and the GraphQL queries."""
        minutes = (time.time() - moment) / 60
        requests = [request for request in self.requests if request.at >= moment]
        return Record(
            sent=len(requests) / minutes,
            charged=sum(each.charged for each in requests) / minutes,
            queries=sum(bool(each.body) for each in requests) / minutes,
        )


@contextmanager
def stage(latency=0):
    with tempfile.TemporaryDirectory() as folder:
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


def start_ci(pull):
    """Starts two jobs on the head, and gives the one that is to fail."""
    pull.job("slow")
    return pull.job("unit", log=b"AssertionError: 3 != 4\n##[error]exit 1")


def watch_running_checks(pulls, servers, condition):
    """Gives each pull request running checks, and a call that awaits it in one of the servers."""
    watches = []
    for number, pull in enumerate(pulls):
        job, server = start_ci(pull), servers[number % len(servers)]
        wait = server.call("wait_start", selector={"url": f"{pull.project}#{pull.number}"}, condition=condition)
        call = server.begin("wait_await", wait_id=wait["wait_id"])
        watches.append(Record(pull=pull, job=job, server=server, condition=condition, call=call))
    return watches


def fail_a_job(watch):
    assert watch.server.is_waiting(watch.call), watch.server.result(watch.call)
    watch.pull.finish(watch.job, "failure")
    watch.failed_at = time.monotonic()


def await_the_red(watch):
    """Gives the result, and how long after the failure it came."""
    result = watch.server.result(watch.call)
    if watch.condition == "needs_attention":
        assert result["status"] == "satisfied" and "checks_failed" in result["blockers"], result
    else:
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
    show("Right verdicts", value)


def delay(trials=40):
    """Green and red take turns. gh treats the two alike, so its mean is of them all."""

    def trial(number):
        result = "failure" if number % 2 else "success"
        time.sleep(number / 2)  # All have started before the first is timed.
        with stage(LATENCY) as fake:
            job = fake.pull.job("test", log=b"##[error]exit 1")
            waiters = in_background(final_result, fake.dumbwaiter()), in_background(fake.gh)
            time.sleep(35 + (10 + LATENCY) * number / trials)  # Past the settling, and evenly over gh's interval.
            fake.pull.finish(job, result)
            ended = time.monotonic()
            ours, theirs = (waiter.result() for waiter in waiters)
            assert (ours.value["checks"]["state"], theirs.value) == (result, int(result == "failure"))
            return ours.at - ended, theirs.at - ended

    with ThreadPoolExecutor(trials) as pool:
        delays, gh_delays = zip(*pool.map(trial, range(trials)))
    theirs = statistics.mean(gh_delays)
    for colour, ours in ("green", statistics.mean(delays[::2])), ("red", statistics.mean(delays[1::2])):
        value = f"{ours:.2f} s; gh {theirs:.2f} s; ratio {ours / theirs:.2f}"
        report(f"Mean delay to the wake-up, {colour}", value, ours <= 0.45 * theirs, "0.45 of gh")


def pushes(trials=6):
    """Each agent pushes, and at once starts a wait on its pull request."""

    def trial(number):
        time.sleep(10 * number)  # So that few of them are at work at once.
        with stage(LATENCY) as fake:
            server, watches = fake.dumbwaiter(), []
            for pull in fake.open_pulls(5):
                pull.push()
                job, call = start_ci(pull), server.watch(f"{pull.project}#{pull.number}")
                watches.append(Record(pull=pull, job=job, server=server, condition="checks_succeeded", call=call))
            time.sleep(6)
            for watch in watches:
                fail_a_job(watch)
            return [await_the_red(watch)[1] for watch in watches]

    with ThreadPoolExecutor(trials) as pool:
        delays = [delay for five in pool.map(trial, range(trials)) for delay in five]
    mean = statistics.mean(delays)
    figure = "Five pull requests pushed to at once, failing 6 s later: mean delay to a red"
    report(figure, f"{mean:.1f} s; the longest {max(delays):.1f} s", mean <= 4, "4 s")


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
            show(f"A 50 MB log on {host}", value)


# ==== The budget ======================================================================================================


def steady_state(selector, condition, waits=1, processes=1, stars_a_second=0):
    """What it costs to await one pull request whose checks are running, over the 150 s after the first 40."""
    with stage(LATENCY) as fake:

        def pass_time(seconds):
            for _ in range(seconds):
                fake.pull.stars += stars_a_second
                time.sleep(1)

        fake.pull.job("test")
        servers = [fake.dumbwaiter() for _ in range(processes)]
        calls = [(server, server.watch(selector, condition)) for server in islice(cycle(servers), waits)]
        pass_time(40)
        began = time.time()
        written = servers[0].bytes_written()
        pass_time(150)
        assert all(server.is_waiting(call) for server, call in calls)
        cost = fake.sent_since(began)
        assert cost.sent, "nothing was polled"
        cost.written = (servers[0].bytes_written() - written) * 60 / (time.time() - began)
        return cost


def requests():
    shared = in_background(steady_state, "acme/widgets#42", "checks_succeeded", waits=21, processes=5)
    one = steady_state("acme/widgets#42", "checks_succeeded")
    report("Requests a minute, one pull request with running checks", f"{one.sent:.0f}", one.sent <= 55, 55)
    ratio = shared.result().value.sent / one.sent
    report("Requests for 21 waits on it in 5 processes, against one", f"{ratio:.2f} times", ratio <= 1.5, 1.5)


def busy():
    charged = 60 * steady_state("acme/widgets#42", "checks_succeeded", stars_a_second=1).charged
    report("Charged requests an hour, running checks on a busy repository", f"{charged:.0f}", charged <= 360, 360)


def attention():
    on_gitlab = in_background(steady_state, "acme/widgets!42", "needs_attention")
    sent = steady_state("acme/widgets#42", "needs_attention").sent
    report("Requests a minute, one pull request with needs_attention", f"{sent:.0f}", sent <= 62, 62)
    sent = on_gitlab.result().value.sent
    report("Requests a minute, one merge request with needs_attention", f"{sent:.0f}", sent <= 60, 60)


def writes():
    megabytes = 60 * steady_state("acme/widgets#42", "pr_merged").written / 1e6
    report("Written in an hour of awaiting pr_merged", f"{megabytes:.1f} MB", megabytes <= 30, "30 MB")


def fleet():
    with stage(LATENCY) as fake:
        servers = [fake.dumbwaiter() for _ in range(4)]
        watches = watch_running_checks(fake.open_pulls(20), servers, "needs_attention")
        time.sleep(30)  # Until the first polls are repaid.
        began, delays = time.time(), []
        first = time.monotonic()
        for number, watch in enumerate(watches[:15]):
            fail_a_job(watch)
            result, delay = await_the_red(watch)
            delays.append(delay)
            watch.call = watch.server.begin("wait_start", after=result["wait_id"], timeout_secs=900)
            sleep_until(first + 10.3 * (number + 1))  # Out of step with any round interval.
        cost, delay = fake.sent_since(began), statistics.mean(delays)
        for watch in watches:  # There were always 20.
            assert watch.server.is_waiting(watch.call), watch.server.result(watch.call)
    points = 60 * cost.queries / len(watches)  # A query costs one point.
    figure = "20 pull requests with needs_attention, in 4 processes"
    report(f"{figure}: requests a minute", f"{cost.sent:.0f}", cost.sent <= 660, 660)
    report(f"{figure}: mean delay to a red", f"{delay:.1f} s", delay <= 5, "5 s")
    report(f"{figure}: GraphQL points an hour for each", f"{points:.0f}", points <= 150, 150)


def crowd():
    """Fifty agents on one database, whose lock another process holds for 1.6 s in every 5."""

    def hold_the_lock():
        db = sqlite3.connect(f"{fake.folder}/waits.sqlite", timeout=30, isolation_level=None)
        while not fake.stopped.is_set():
            db.execute("BEGIN IMMEDIATE")
            time.sleep(1.6)
            db.execute("COMMIT")
            fake.stopped.wait(3.4)

    with stage(LATENCY) as fake:
        servers = [fake.dumbwaiter() for _ in range(50)]
        watches = watch_running_checks(fake.open_pulls(50), servers, "needs_attention")
        in_background(hold_the_lock)
        time.sleep(30)  # Until the first polls are repaid.
        began, first = time.time(), time.monotonic()
        for number, watch in enumerate(watches[:8]):
            sleep_until(first + 11.3 * number)
            fail_a_job(watch)
        delays = [await_the_red(watch)[1] for watch in watches[:8]]
        sent = fake.sent_since(began).sent
    figure = "50 agents with needs_attention, on a database that is locked a third of the time"
    report(f"{figure}: requests a minute", f"{sent:.0f}", sent <= 700, 700)
    value = f"{max(delays):.1f} s; the mean {statistics.mean(delays):.1f} s"
    report(f"{figure}: longest delay to a red", value, max(delays) <= 25, "25 s")


# ==== Time and memory =================================================================================================


def processor_secs(server):
    fields = Path(f"/proc/{server.child.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def cost_of(arrange, condition):
    """The server's processor time for one wait, once it has warmed up on another pull request."""
    with stage() as fake:
        fake.quota = fake.remaining = 10**7
        server = fake.dumbwaiter(poll_min_secs=0.05)
        server.call("wait_start", selector=f"acme/widgets#{fake.open_pull(number=1).number}", condition=condition)
        arrange(fake.pull)
        before = processor_secs(server)
        server.result(server.watch(condition=condition))
        return processor_secs(server) - before


def chain_megabytes(links):
    with stage() as fake:
        fake.quota = fake.remaining = 10**7
        fake.pull.bots.add("robot")
        server = fake.dumbwaiter(poll_min_secs=0.01)
        wait = server.call(
            "wait_start", selector="acme/widgets#42", condition="comment_received", filters={"include_bots": False}
        )
        for number in range(links):
            fake.pull.comment(f"{number} {'x' * 2000}", "robot")
            fake.pull.comment("hello")
            server.call("wait_await", wait_id=wait["wait_id"])
            wait = server.call("wait_start", after=wait["wait_id"])
        return Path(fake.folder, "waits.sqlite").stat().st_size / 1e6


def growth():
    def objections(count):
        def arrange(pull):
            reviews = [pull.review("CHANGES_REQUESTED", f"user{number}") for number in range(count)]
            for review in islice(cycle(reviews), 500):
                pull.inline("Why?", review.author, review)

        return cost_of(arrange, "needs_attention")

    def matrix(count):
        def arrange(pull):
            for result in "cancelled", "skipped":
                run = pull.run()
                for number in range(count if result == "cancelled" else 1):
                    pull.job(f"test ({number})" if result == "cancelled" else "test", result, run)
            pull.job("lint", "success")

        return cost_of(arrange, "checks_succeeded")

    short, long = chain_megabytes(50), chain_megabytes(250)
    report("A chain of 50 links, each with a hidden 2 KB comment", f"{short:.1f} MB", short <= 1.5, "1.5 MB")
    report("The same of 250 links", f"{long:.1f} MB", long <= 5.5 * short, "linear")
    ratio = objections(50) / objections(1)
    report("500 inline comments in 50 change requests, against in one", f"{ratio:.1f} times", ratio <= 1.5, 1.5)
    ratio = matrix(3000) / matrix(300)
    report("A cancelled matrix of 3,000 jobs, against 300", f"{ratio:.1f} times", ratio <= 11, "linear")
    with stage() as fake:
        server, began = fake.dumbwaiter(), time.monotonic()
        assert "error" in server.call("wait_await", wait_id="w_1", timeout_secs="1" * 8000 + "x")
        took = time.monotonic() - began
    report("Refusing a timeout_secs of 8,000 digits", f"{took:.2f} s", took <= 0.1, "0.1 s")


def start_up(program, environment):
    """The milliseconds until a server has listed its tools, and its peak memory."""
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "bench", "version": "1"}}
    began = time.monotonic()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, program], env=bare(environment), bufsize=0, **pipes) as child:
        for message in [
            {"id": 1, "method": "initialize", "params": hello},
            {"method": "notifications/initialized"},
            {"id": 2, "method": "tools/list"},
        ]:
            child.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
            assert "id" not in message or b'"result"' in child.stdout.read(1 << 16)
        return (time.monotonic() - began) * 1000, peak_mib(child)


def startup():
    with stage() as fake:
        released = Path(fake.folder, "released.py")
        released.write_bytes(subprocess.check_output(["git", "show", f"{FIRST_RELEASE}:dumbwaiter_mcp.py"], cwd=ROOT))
        ours, theirs = [], []
        for _ in range(21):  # In turn, so that noise hits both.
            ours.append(start_up(dw.__file__, fake.environment(f"{fake.folder}/ours.sqlite")))
            theirs.append(start_up(released, fake.environment(f"{fake.folder}/theirs.sqlite")))
    for column, (figure, unit) in enumerate([("Start to tools/list", "ms"), ("Peak memory at tools/list", "MiB")]):
        new, old = (statistics.median(run[column] for run in runs) for runs in (ours, theirs))
        value = f"{new:.1f} {unit}; 1.0.0 {old:.1f} {unit}; ratio {new / old:.2f}"
        report(figure, value, new <= 1.15 * old, "1.15 of 1.0.0")


# The first mostly sleep, so they run side by side. The others keep the processor busy, and run alone.
TOGETHER = verdicts, requests, busy, attention, writes, fleet, pushes
ALONE = delay, crowd, log, growth, startup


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
