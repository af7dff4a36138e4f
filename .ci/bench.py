"""Measures what waiting costs, against the fake, with `gh pr checks --watch` and the official SDK as peers.

    .ci/cache/venv/bin/python .ci/bench.py PATH_TO_GH [MEASURE ...]

Run .ci/run first, for the SDK. `gh` is on conda-forge. Linux only, as root: it moves itself into a network namespace
that has only loopback. It takes about a quarter of an hour, and exits with 1 if a target is missed.
"""

import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import dumbwaiter_mcp as dw
from test_dumbwaiter_mcp import TIMELINES, Fake, Process, Record, bare, reply, verdict_of

TENFOLD = {"poll_min_secs": 0.1, "poll_max_secs": 3, "settle_secs": 3}  # With gh at --interval 1.
missed = []


def report(figure, value, met, target):
    print(f"{'ok  ' if met else 'MISS'} {figure}: {value} (target: {target})", flush=True)
    missed.extend([] if met else [figure])


class Stage(Fake):
    """The fake with one pull request, a database, and the few GraphQL queries of `gh pr checks`."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.pull, self.servers, self.queries = folder, self.open_pull(), [], 0

    def post(self, handler):
        request = json.loads(handler.rfile.read(int(handler.headers["Content-Length"])))
        self.queries += 1
        time.sleep(self.latency / 2)
        fault = next((fault for fault in self.faults if fault.times > 0 and not fault.pattern), None)
        if fault:
            fault.times -= 1
            return fault.response
        body = json.dumps({"data": self.query(request["query"], request.get("variables") or {})}).encode()
        time.sleep(self.latency / 2)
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
                "status": "COMPLETED" if job.result else "IN_PROGRESS",
                "conclusion": job.result and job.result.upper(),
                "startedAt": dw.format_time(job.at),
            }
            for job, run in jobs + [(check, None) for check in reversed(pull.checks) if check.sha == pull.head]
        ]
        info = {"hasNextPage": len(nodes) > start + 100, "endCursor": str(start + 100)}
        rollup = {"contexts": {"nodes": nodes[start : start + 100], "pageInfo": info}} if nodes else None
        return {"node": {"statusCheckRollup": {"nodes": [{"commit": {"statusCheckRollup": rollup}}]}}}

    def gh(self, *flags):
        """Watches the checks. Gives the exit status."""
        environment = {"GH_HOST": "github.localhost", "GH_TOKEN": "dummy", "HTTP_PROXY": self.url, "HOME": self.folder}
        environment.update(GH_NO_UPDATE_NOTIFIER="1", GH_TELEMETRY="0")
        command = [sys.argv[1], "pr", "checks", "42", "--repo", "acme/widgets", "--watch", *flags]
        return subprocess.run(command, env=environment, capture_output=True).returncode

    def dumbwaiter(self, **settings):
        server = Process(self.environment(f"{self.folder}/waits.sqlite", **settings))
        server.reply_to(server.hello)
        self.servers.append(server)
        return server


@contextmanager
def stage():
    with tempfile.TemporaryDirectory() as folder:
        fake = Stage(folder).serve()
        try:
            yield fake
        finally:
            for server in fake.servers:
                server.stop()
            fake.stop()


def in_background(work, *arguments):
    return ThreadPoolExecutor(1).submit(lambda: Record(value=work(*arguments), at=time.monotonic()))


def start(server, condition, number=42, **more):
    return server.begin("wait_start", selector=f"acme/widgets#{number}", condition=condition, **more)


def watch(server):
    return server.result(start(server, "checks_succeeded", timeout_secs=900), patience=900)


def call(server, tool, **arguments):
    result = server.call(tool, **arguments)
    server.heard.clear()
    return result


def peak_mib(server):
    status = Path(f"/proc/{server.child.pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


def verdicts():
    def play(timeline, ours):
        with stage() as fake:
            server = ours and fake.dumbwaiter(**TENFOLD)
            waiter = None
            for seconds in timeline.play(fake.pull, fake):
                waiter = waiter or (in_background(watch, server) if ours else in_background(fake.gh, "--interval", "1"))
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
        with stage() as fake:
            fake.latency, job = 0.15, fake.pull.job("test", log=b"##[error]exit 1")
            waiters = in_background(watch, fake.dumbwaiter()), in_background(fake.gh)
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
        report(f"Mean delay to the wake-up, {result}", value, ours <= 0.6 * theirs, "0.6 of gh")


def idle():
    with stage() as fake:
        fake.pull.job("test")
        for _ in range(250):
            fake.pull.react(fake.pull.comment("hello"))
        server = fake.dumbwaiter(**TENFOLD)
        server.result(start(server, "comment_received"))
        report("Requests to start on 250 comments with reactions", len(fake.requests), len(fake.requests) <= 15, 15)
        wait = server.result(start(server, ["checks_succeeded", "comment_received", "pr_approved"]))
        fake.requests.clear()
        server.call("wait_await", wait_id=wait["wait_id"], timeout_secs=10)
        value = f"{len(fake.charged())} of {len(fake.requests)}"
        report("Charged requests while nothing changes", value, fake.requests and not fake.charged(), 0)


def long_run():
    def play(waits, processes):
        """Ten jobs that start and end at different times over 20 minutes, at tenfold speed."""
        with stage() as fake:
            servers = [fake.dumbwaiter(**TENFOLD) for _ in range(processes)]
            jobs, began = [fake.pull.job("job 0")], time.monotonic()
            waiters = [start(servers[n % processes], "checks_succeeded", timeout_secs=900) for n in range(waits)]
            peer = in_background(fake.gh, "--interval", "1") if waits == 1 else None
            steps = [(n, lambda n=n: jobs.append(fake.pull.job(f"job {n}"))) for n in range(1, 10)]
            for second, step in steps + [(12 * (n + 1), lambda n=n: fake.pull.finish(jobs[n])) for n in range(10)]:
                time.sleep(max(0, began + second - time.monotonic()))
                step()
            assert all(servers[n % processes].result(each)["status"] == "satisfied" for n, each in enumerate(waiters))
            assert not peer or peer.result().value == 0
            return Record(charged=len(fake.charged()), sent=len(fake.requests), gh=fake.queries)

    one, twenty = (each.result().value for each in [in_background(play, 1, 1), in_background(play, 20, 5)])
    report("Charged requests, 20-minute run", f"{one.charged}; gh {one.gh}", one.charged <= one.gh / 2, "half of gh")
    value = f"{twenty.sent}; one wait {one.sent}; ratio {twenty.sent / one.sent:.2f}"
    report("Requests for 20 waits in 5 processes", value, twenty.sent <= 1.5 * one.sent, "1.5 times one")


def startup():
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "bench", "version": "1"}}

    def timed(*arguments):
        began = time.monotonic()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, *arguments], env=bare({}), bufsize=0, **pipes) as child:
            if "json, sqlite3" in arguments[-1]:
                child.wait()
            else:
                for message in [
                    {"id": 1, "method": "initialize", "params": hello},
                    {"method": "notifications/initialized"},
                    {"id": 2, "method": "tools/list"},
                ]:
                    child.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
                    assert "id" not in message or b'"result"' in child.stdout.read(1 << 16)
            return (time.monotonic() - began) * 1000

    programs = [
        [dw.__file__],
        ["-c", "import json, sqlite3, threading, urllib.request"],
        ["-c", "from mcp.server import MCPServer; MCPServer('empty').run()"],
    ]
    ours, floor, sdk = map(statistics.median, zip(*([timed(*each) for each in programs] for _ in range(21))))
    value = f"{ours:.0f} ms; bare imports {floor:.0f} ms ({ours / floor:.2f}); SDK {sdk:.0f} ms ({ours / sdk:.2f})"
    report("Start to tools/list", value, ours <= 2.5 * floor and ours <= sdk / 5, "2.5 times; a fifth")


def fill(fake, server, count, pulls):
    fake.quota = fake.remaining = 10**6
    for number in range(1, pulls):
        fake.open_pull(number=42 + number)
    for number in range(count):
        wait = call(server, "wait_start", selector=f"acme/widgets#{42 + number % pulls}", condition="pr_merged")
        assert wait["status"] == "pending", wait
    return wait


def engine():
    for pulls in 1000, 1:
        with stage() as fake:
            wait = fill(fake, fake.dumbwaiter(), 1000, pulls)
            fake.dumbwaiter().call("wait_cancel", wait_id=wait["wait_id"])
            fake.latency, slow = 0.15, {}
            for on in 0, 1:
                server, times, before = fake.dumbwaiter(engine=on), [], len(fake.requests)
                for _ in range(600):
                    began = time.monotonic()
                    call(server, "wait_cancel", wait_id=wait["wait_id"])  # It takes the write lock, and sends nothing.
                    times.append((time.monotonic() - began) * 1000)
                    time.sleep(0.03)
                slow[on] = statistics.median(times), statistics.quantiles(times, n=100)[98]
            polls, memory = len(fake.requests) - before, peak_mib(server)
            value = f"{memory:.0f} MiB; {polls} polls; a call's median and 99th percentile "
            value += "{:.1f} and {:.1f} ms, with the engine off {:.1f} and {:.1f} ms".format(*slow[1], *slow[0])
            met = polls and memory < 60 and slow[1][1] < slow[0][1] + 50
            report(f"1,000 waits on {pulls} pull requests, engine on", value, met, "60 MiB; within 50 ms")


def growth():
    def waits(fake, server, count):
        fill(fake, server, count, 50)

    def comments(fake, server, count):
        for _ in range(count):
            fake.pull.comment("x" * 200)
        assert server.result(start(server, "comment_received", filters={"since": "2020-01-01"}))["event_count"] == count

    def chain(fake, server, count):
        wait = server.result(start(server, "comment_received"))
        for _ in range(count):
            fake.pull.comment("x" * 200)
            wait = call(server, "wait_start", after=wait["wait_id"])
            assert wait["event_count"] == 1

    def measure(work, count):
        with stage() as fake:
            server = fake.dumbwaiter()

            def processor_time():
                return sum(map(int, Path(f"/proc/{server.child.pid}/stat").read_text().split()[13:15])) / 100

            work(fake, server, count)
            return processor_time(), peak_mib(server), os.path.getsize(f"{fake.folder}/waits.sqlite")

    for work, count in (waits, 1000), (comments, 500), (chain, 20):
        pairs = [zip(measure(work, count), measure(work, 10 * count)) for _ in range(3)]
        ratios = [statistics.median(large / small for small, large in figure) for figure in zip(*pairs)]
        value = "processor time x{:.1f}, memory x{:.1f}, database x{:.1f}".format(*ratios)
        report(f"{work.__name__}: {10 * count} against {count}", value, max(ratios) <= 10, "x10")


if __name__ == "__main__":
    measures = {each.__name__: each for each in (verdicts, delay, idle, long_run, startup, engine, growth)}
    if len(sys.argv) < 2 or set(sys.argv[2:]) - set(measures):
        sys.exit(f"{__doc__}\nThe measures are {', '.join(measures)}.")
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        os.execvp("unshare", ["unshare", "--net", sys.executable, *sys.argv])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    for name in sys.argv[2:] or measures:
        measures[name]()
    sys.exit(bool(missed))
