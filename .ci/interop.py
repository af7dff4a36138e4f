"""Checks the real process against what others wrote: MCP's clients and schemas, and the hosts' schema and responses.

    python .ci/interop.py [TEST ...]

Two folders in `shared`, beside the checkout, are read if they are there: mcp-schema/REVISION.json, from
modelcontextprotocol/modelcontextprotocol, and recorded/HOST/*.json, real responses as {url, status, headers, body}.
"""

import asyncio
import contextlib
import http.server
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import unittest
import urllib.request
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlsplit

import jsonschema
import mcp

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import dumbwaiter_mcp as dw  # noqa: E402
from test_dumbwaiter_mcp import PATIENCE, QUICK, TOKENS, Fake, Process, bare, listen  # noqa: E402

SCHEMAS = ROOT.parent / "shared/mcp-schema"
RECORDED = ROOT.parent / "shared/recorded"

START = {"selector": {"owner": "acme", "repo": "widgets", "pr": 42}, "condition": "checks_succeeded"}
MODES = {"auto": "2026-07-28", "legacy": "2025-11-25"}


def needs(folder):
    return unittest.skipUnless(folder.is_dir(), f"there is no shared/{folder.name} beside the checkout")


class Case(unittest.TestCase):
    maxDiff = None

    def folder(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        return Path(folder.name)

    def spawn(self, environment, revision="2025-11-25"):
        process = Process(environment, revision, program=dw.__file__)
        self.addCleanup(process.stop)
        return process

    def expect(self, result, status, reason=None):
        self.assertEqual((result.get("status"), result.get("reason")), (status, reason), result)
        return result


# ==== On the fake: clients and schemas ================================================================================


class OnTheFake(Case):
    def setUp(self):
        self.fake = Fake().serve()
        self.addCleanup(self.fake.stop)
        self.pull = self.fake.open_pull()
        self.environment = self.fake.environment(str(self.folder() / "waits.sqlite"), **QUICK)


class Clients(OnTheFake):
    def server(self):
        return {"command": sys.executable, "args": [dw.__file__], "env": bare(self.environment)}

    def test_the_python_sdk_across_a_restart(self):
        async def drive(mode, job):
            async def on_progress(progress, total, message):
                self.pull.finish(job)

            parameters = mcp.StdioServerParameters(**self.server())
            async with mcp.Client(parameters, mode=mode) as client:
                self.assertEqual(client.protocol_version, MODES[mode])
                self.assertEqual([tool.name for tool in (await client.list_tools()).tools], list(dw.TOOLS))
                self.assertTrue((await client.call_tool("wait_start", {})).is_error)
                wait = self.expect((await client.call_tool("wait_start", START)).structured_content, "pending")
                self.assertNotIn("error", wait)
            async with mcp.Client(parameters, mode=mode) as client:
                arguments = {"wait_id": wait["wait_id"], "timeout_secs": 30}
                result = await client.call_tool("wait_await", arguments, progress_callback=on_progress)
                self.assertIn("green", self.expect(result.structured_content, "satisfied")["summary"])

        for mode in MODES:
            asyncio.run(drive(mode, self.pull.job(mode)))

    def test_the_typescript_sdk(self):
        for mode, revision in MODES.items():
            job = self.pull.job(mode)
            script = json.dumps({"mode": mode, "server": self.server(), "start": START})
            with subprocess.Popen(["node", ROOT / ".ci/client.mjs", script], stdout=subprocess.PIPE) as node:
                first = node.stdout.readline()
                self.pull.finish(job)
                heard = json.loads(node.stdout.readlines()[-1])
            self.assertIn(job.name, json.loads(first)["progress"])
            self.assertEqual((node.returncode, heard["tools"], heard["revision"]), (0, len(dw.TOOLS), revision))
            self.assertIn("green", self.expect(heard["result"], "satisfied")["summary"])


@needs(SCHEMAS)
class Schemas(OnTheFake):
    def validate(self, revision, name, value):
        schema = json.loads((SCHEMAS / f"{revision}.json").read_text("utf-8"))
        pointer = f"#/{'$defs' if '$defs' in schema else 'definitions'}/{name}"
        jsonschema.validators.validator_for(schema)({**schema, "$ref": pointer}).validate(value)

    def test_each_revisions_messages(self):
        self.pull.comment("hello")
        for revision in dw.REVISIONS:
            server = self.spawn(self.environment, revision)
            if revision == dw.STATELESS_REVISION:
                expected = {server.send("server/discover"): "DiscoverResult"}
                refusal = server.ask("tools/list", _meta={dw.META + "protocolVersion": "2099-01-01"})
                self.validate(revision, "UnsupportedProtocolVersionError", refusal)
                self.validate(revision, "MissingRequiredClientCapabilityError", server.ask("tasks/get", taskId="x"))
            else:
                expected = {server.hello: "InitializeResult", server.send("ping"): "EmptyResult"}
            expected[server.send("tools/list")] = "ListToolsResult"
            news = {**START, "condition": "comment_received", "filters": {"since": "2020-01-01"}, "await": True}
            for arguments in {}, {**START, "timeout_secs": 0.2}, news:
                expected[server.begin("wait_start", **arguments)] = "CallToolResult"
            for request_id, name in expected.items():
                self.validate(revision, name, server.reply_to(request_id)["result"])
            if revision == "2025-03-26":
                server.write([{"jsonrpc": "2.0", "id": name, "method": "ping"} for name in "ab"])
                self.validate(revision, "JSONRPCBatchResponse", server.until(lambda each: isinstance(each, list)))
                server.heard.pop()
            if revision >= "2025-11-25":  # Earlier schemas have no form for an error without an id.
                server.write(b"{")
            self.assertIn("error", server.ask("no/such/method"))
            self.assertGreater(len(server.progress()), 1)
            for message in server.heard:
                self.validate(revision, "JSONRPCMessage", message)
                if "method" in message:
                    self.validate(revision, "ProgressNotification", message)


class GraphQL(OnTheFake):
    def on_the_schema(self, query, *cases):
        given = json.dumps({"query": query, "cases": cases})
        return json.loads(subprocess.check_output(["node", ROOT / ".ci/graphql.mjs"], input=given, text=True))

    def ask_the_fake(self, cursor=None):
        variables = {"owner": "acme", "name": "widgets", "number": 42, "cursor": cursor}
        body = json.dumps({"query": dw.MERGE_QUERY, "variables": variables}).encode()
        request = urllib.request.Request(
            f"{self.fake.url}/graphql", body, {"Authorization": f"Bearer {TOKENS['github']}"}
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return {"variables": variables, "data": json.load(answer)["data"]}

    def test_the_query_and_the_fakes_answers_fit_the_schema(self):
        pull = self.pull
        cases = [self.ask_the_fake()]
        pull.auto_merge = True
        pull.resolution_required = "protection"
        for number in range(101):
            pull.inline("Why?").resolved = number < 50
        cases.append(self.ask_the_fake())
        page = cases[-1]["data"]["repository"]["pullRequest"]["reviewThreads"]["pageInfo"]
        cases.append(self.ask_the_fake(page["endCursor"]))
        ejected = [pull.enqueue, pull.dequeue, pull.push]
        withdrawn = [pull.enqueue, lambda: pull.dequeue("manual", tested=False), lambda: pull.push(forced=True)]
        for step in [*ejected, *withdrawn, pull.enqueue, pull.merge]:
            step()
            cases.append(self.ask_the_fake())
        for case, result in zip(cases, self.on_the_schema(dw.MERGE_QUERY, *cases)):
            self.assertNotIn("errors", result)
            self.assertEqual(result["data"], case["data"])

    def test_the_request_that_the_product_sends_fits_the_schema(self):
        self.spawn(self.environment).call("wait_start", **{**START, "condition": "merge_stalled"}, timeout_secs=5)
        sent = [request.body for request in self.fake.requests if request.body]
        self.assertEqual({body["query"] for body in sent}, {dw.MERGE_QUERY})
        case = {**self.ask_the_fake(), "variables": sent[0]["variables"]}
        self.assertEqual(self.on_the_schema(dw.MERGE_QUERY, case), [{"data": case["data"]}])

    def test_the_queries_for_a_stack_and_for_the_rollup_fit_the_schema(self):
        stacked = dw.MERGE_QUERY.replace("autoMergeRequest", "autoMergeRequest(includeStack: true)")
        self.assertNotIn("errors", self.on_the_schema(stacked, self.ask_the_fake())[0])
        commit = {"__typename": "Commit", "statusCheckRollup": {"state": "SUCCESS"}}
        variables = {"owner": "acme", "name": "widgets", "sha": self.pull.head}
        case = {"variables": variables, "data": {"repository": {"object": commit}}}
        self.assertIn("SUCCESS", json.dumps(self.on_the_schema(dw.ROLLUP_QUERY, case)[0]["data"]))

    def test_the_schema_refuses_a_wrong_query_and_a_wrong_answer(self):
        case = self.ask_the_fake()
        self.assertIn("errors", self.on_the_schema(dw.MERGE_QUERY.replace("isInMergeQueue", "isQueued"), case)[0])
        case["data"]["repository"]["pullRequest"]["state"] = "QUEUED"
        self.assertIn("errors", self.on_the_schema(dw.MERGE_QUERY, case)[0])


# ==== On recorded responses ===========================================================================================
#
# The recordings come from many repositories and years, so a test joins a few into one story, changes what it must to
# make them agree, and says so. Every recording has to be asked for by the product, or be listed here.

NEVER_ASKED_FOR = {
    "github/deployments": "what holds a run is read from its pending_deployments",
    "github/deployment-statuses": "what holds a run is read from its pending_deployments",
    "github/issue-events": "the merge queue's events are read from GraphQL",
    "github/ref-annotated-tag": "commits/{ref} resolves a tag to its commit",
    "github/tag-object": "commits/{ref} resolves a tag to its commit",
    "github/repository": "nothing depends on a repository's own record",
}
asked_for = set()


class Answer(NamedTuple):
    body: Any
    status: int = 200
    headers: dict = {}
    recording: str = ""

    def with_body(self, body):
        return self._replace(body=body, headers={k: v for k, v in self.headers.items() if k != "ETag"})

    def changed(self, **fields):
        return self.with_body({**self.body, **fields})


class Request(NamedTuple):
    query: dict
    headers: Any


def pages(*answers):
    return lambda request: answers[int(request.query.get("page", 1)) - 1]


def only_with(answer, **query):
    """A list that is empty unless it is asked for with these filters."""
    return lambda request: answer if query.items() <= request.query.items() else Answer([])


class Replay(http.server.BaseHTTPRequestHandler):
    """Answers by the routes of a test, the latest first, and tells it what was asked."""

    # Not the recorded date and quota, which would put the host's clock years back.
    HEADERS = {"Content-Type", "ETag", "Link", "X-Next-Page", "X-Page", "X-Per-Page", "X-Total", "X-Total-Pages"}
    test = None

    def handle(self):
        with contextlib.suppress(ConnectionError):  # A process that is stopped hangs up.
            super().handle()

    def do_GET(self):
        url = urlsplit(self.path)
        routes = (answer for pattern, answer in reversed(self.test.routes) if re.search(f"(?:{pattern})$", url.path))
        answer = next(routes, Answer({"message": "Not Found"}, 404))
        if callable(answer):
            answer = answer(Request(dict(parse_qsl(url.query)), self.headers))
        self.test.requests.append((self.path, answer.status, answer.recording))
        asked_for.add(answer.recording)
        self.send(answer)

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.do_GET()

    def send(self, answer):
        body = self.bring_home(answer.body if isinstance(answer.body, str) else json.dumps(answer.body)).encode()
        self.send_response(answer.status)
        for name, value in answer.headers.items():
            if name in self.HEADERS:
                self.send_header(name, self.bring_home(value))
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def bring_home(self, text):
        """Makes links to the real APIs lead here."""
        return re.sub(r"https://api\.github\.com|https://gitlab\.com(?=/api/)", self.test.origin, text)

    def log_message(self, *arguments):
        pass


class OnRecordings(Case):
    provider = ""
    EMPTY = {}  # What the host answers where a story has nothing. Anything else is a 404.

    def setUp(self):
        self.routes = [(pattern, Answer(body)) for pattern, body in self.EMPTY.items()]
        self.requests = []
        server = listen(type("Handler", (Replay,), {"test": self}))
        self.addCleanup(server.server_close)
        self.addCleanup(server.shutdown)
        self.origin = f"http://127.0.0.1:{server.server_port}"

    def recorded(self, name):
        recording = f"{self.provider}/{name}"
        found = json.loads((RECORDED / f"{recording}.json").read_text("utf-8"))
        return Answer(found["body"], found["status"], found["headers"], recording)

    def serve(self, pattern, answer):
        """Answers the paths that end so: with a recording's name, an Answer, or a function of the Request."""
        self.routes.append((pattern, self.recorded(answer) if isinstance(answer, str) else answer))

    def environment(self):
        """Settings with a new database, so that no wait is answered from another's cache."""
        other = self.origin.replace("127.0.0.1", "localhost")  # So that a remote's host says whose it is.
        return {
            **{f"DUMBWAITER_{name.upper()}": str(value) for name, value in QUICK.items()},
            "DUMBWAITER_DB": str(self.folder() / "waits.sqlite"),
            "DUMBWAITER_LOGIN": "0",
            "GITHUB_API_URL": self.origin if self.provider == "github" else other,
            "GITLAB_API_URL": f"{self.origin if self.provider == 'gitlab' else other}/api/v4",
            "GITHUB_TOKEN": TOKENS["github"],
            "GITLAB_TOKEN": TOKENS["gitlab"],
        }

    def start(self, condition, selector=None, timeout_secs=None, **filters):
        self.requests.clear()
        self.server = self.spawn(self.environment())
        subject = {"provider": self.provider, "selector": selector or self.selector}
        return self.server.call(
            "wait_start", **subject, condition=condition, filters=filters, timeout_secs=timeout_secs
        )

    def wait(self, condition, selector=None, **filters):
        return self.start(condition, selector, timeout_secs=15, **filters)

    def keeps_waiting(self, condition, recording, selector=None):
        """Returns the result once a recording has been read ten times, which takes longer than settling."""
        result = self.expect(self.start(condition, selector), "pending")
        deadline = time.monotonic() + PATIENCE
        while self.times_asked(recording) < 10:
            self.assertLess(time.monotonic(), deadline, self.explain(f"{recording} was not polled.", result))
            time.sleep(QUICK["settle_secs"] / 4)
            result = self.expect(self.server.call("wait_status", wait_id=result["wait_id"]), "pending")
        return result

    def times_asked(self, name):
        return sum(recording == f"{self.provider}/{name}" for _, _, recording in self.requests)

    def wait_in_a_checkout(self, branch, condition, **remotes):
        """Waits from the command line for a branch that is pushed to `origin`."""
        self.requests.clear()
        folder = self.folder()
        place = {"cwd": folder, "env": bare({**self.environment(), "PATH": os.environ["PATH"], "HOME": str(folder)})}
        commands = [
            ["init", "--quiet", "--initial-branch", branch],
            ["-c", "user.name=CI", "-c", "user.email=ci@example.com", "commit", "--quiet", "--allow-empty", "-m", "."],
            *(["remote", "add", name, f"{self.origin}/{path}.git"] for name, path in remotes.items()),
            ["update-ref", f"refs/remotes/origin/{branch}", "HEAD"],
            ["branch", "--quiet", "--set-upstream-to", f"origin/{branch}"],
        ]
        for command in commands:
            subprocess.run(["git", *command], check=True, **place)
        command = [sys.executable, dw.__file__, "wait", branch, condition, "--json", "--timeout", "15"]
        done = subprocess.run(command, capture_output=True, text=True, **place)
        return json.loads(done.stdout) if done.stdout else {"stderr": done.stderr}

    def explain(self, problem, result):
        requests = [f"  {status} {path}  {recording}" for path, status, recording in dict.fromkeys(self.requests)]
        return "\n".join([problem, f"The result: {json.dumps(result)}", "The requests:", *requests])

    def expect(self, result, status, reason=None, **parts):
        """Each part is a key of the result, and what it must hold. Of an object, only the given keys are compared."""
        for key, expected in {"status": status, "reason": reason, "error": None, **parts}.items():
            found = result.get(key)
            if isinstance(expected, dict) and found:
                found = {name: found.get(name) for name in expected}
            if found != expected:
                self.fail(self.explain(f"{key} is {found!r}, and should be {expected!r}.", result))
        return result


@needs(RECORDED)
class GitHub(OnRecordings):
    provider = "github"
    selector = "hub4j-test-org/GHWorkflowRunTest#8"
    EMPTY = {
        "/comments|/reviews|/reactions|/pulls|/annotations|/rules/branches/.+": [],
        "/check-runs": {"total_count": 0, "check_runs": []},
        "/status": {"state": "pending", "total_count": 0, "statuses": []},
        "/actions/runs": {"total_count": 0, "workflow_runs": []},
        "/jobs": {"total_count": 0, "jobs": []},
    }

    def setUp(self):
        super().setUp()
        self.serve("/rules/branches/main", "branch-rules")
        self.open_pull()

    def open_pull(self, sha=None):
        """No open pull request was recorded whole, so this is one from a list, with the fields that a list lacks."""
        pull = self.recorded("pulls-from-fork").body[0]
        pull["head"]["sha"] = sha or pull["head"]["sha"]
        self.serve("/pulls/8", Answer({**pull, "merged": False, "mergeable": True, "mergeable_state": "blocked"}))

    # -- Pull requests and their discussion

    def test_a_closed_pull_request_that_says_clean(self):
        self.serve("/pulls/8", "pull")
        self.expect(self.wait("pr_closed"), "satisfied", merge_commit_sha=None)
        self.expect(self.wait("pr_merged"), "failed", "pr_closed")
        self.expect(self.wait("pr_mergeable"), "failed", "pr_closed")

    def test_an_approval(self):
        self.serve("/pulls/8", "pull")
        self.serve("/reviews", "reviews")
        result = self.expect(self.wait("pr_approved"), "satisfied", reviews={"approved_by": ["sahansera-test2"]})
        self.assertEqual([event["body"] for event in result["events"]], ["LGTM 👍 "])

    def test_a_deleted_reviewer(self):
        self.serve("/pulls/8", "pull-with-deleted-reviewer")
        self.serve("/reviews", "reviews-deleted-reviewer")
        self.expect(self.wait("pr_approved"), "satisfied", reviews={"approved_by": ["ghost"]})

    def test_a_draft_review_is_no_event(self):
        self.serve("/pulls/8", "pull")
        self.serve("/reviews", "reviews-pending-draft")
        self.expect(self.wait("comment_received", since="2000-01-01"), "failed", "pr_closed", events=None)

    def test_events(self):
        self.serve("/issues/8/comments", "issue-comments")
        self.serve("/issues/8/reactions", "pull-body-reactions")
        self.serve("/pulls/8/comments", "review-comments-reply-and-reactions")
        self.serve("/pulls/comments/1641776783/reactions", "review-comment-reactions")
        self.keeps_waiting("comment_received", "issue-comments")
        events = self.expect(self.wait("comment_received", since="2000-01-01"), "satisfied")["events"]
        kinds = ["comment"] * 2 + ["reaction"] + ["review_comment"] * 3 + ["reaction"] * 7 + ["review_comment"]
        self.assertEqual([event["kind"] for event in events], kinds)
        said = [event.get("body") or event["content"] for event in events]
        self.assertEqual(said[:4], ["First comment", "Second comment", "confused", "Sample review comment"])
        self.assertEqual((events[-1]["in_reply_to"], events[-1]["code"]["line"]), ("review_comment:1641776783", 3))
        self.assertEqual(sum(events[5]["reactions"].values()), 7)

    # -- Checks

    def test_check_runs_on_three_pages(self):
        second = self.recorded("check-runs-page-2")
        row = second.body["check_runs"][0]
        others = [{**row, "id": number, "name": f"job {number}"} for number in range(1, 7)]
        link = second.headers["Link"].split(";")[0].replace("page=1", "page=2") + '; rel="next"'
        first = Answer({**second.body, "check_runs": others[:2]}, headers={"Link": link})
        last = Answer({**second.body, "check_runs": others[2:]})
        self.serve(f"{row['head_sha']}/check-runs|/repositories/.*/check-runs", pages(first, second, last))
        self.open_pull(row["head_sha"])
        self.expect(self.wait("checks_succeeded"), "satisfied", checks={"total": 8, "passed": 8})

    def test_only_failure_annotations_are_given(self):
        row = self.recorded("check-runs-page-2").body["check_runs"][0]
        row.update(id=51295429, conclusion="failure", output={**row["output"], "annotations_count": 1})
        self.serve("/check-runs", Answer({"total_count": 1, "check_runs": [row]}))
        self.open_pull(row["head_sha"])
        notice = self.recorded("check-run-annotations")
        failure = notice.with_body([{**notice.body[0], "annotation_level": "failure"}])
        for answer, given in (notice, None), (failure, [{"path": "README.md", "line": 1, "message": "Looks good!"}]):
            self.serve("/check-runs/51295429/annotations", answer)
            result = self.expect(self.wait("checks_succeeded"), "failed", "checks_failed")
            self.assertEqual(result["checks"]["failed"][0].get("annotations"), given, self.explain("", result))

    def test_a_forks_runs_await_approval(self):
        self.serve("/actions/runs", "workflow-runs-awaiting-approval")
        result = self.expect(self.wait("checks_succeeded"), "failed", "checks_blocked")
        self.assertIn("Slow workflow", result["checks"]["pending"])
        self.assertIn("approv", result["summary"])

    def refuse_check_runs(self, job):
        """Leaves the product only the jobs of the run that has this one."""
        run = self.recorded("workflow-run").body
        run.update(id=job["run_id"], head_sha=job["head_sha"], run_attempt=1)
        self.serve("/actions/runs", Answer({"total_count": 1, "workflow_runs": [run]}))
        self.serve("/check-runs", Answer({"message": "Resource not accessible by personal access token"}, 403))
        rollup = {"object": {"statusCheckRollup": {"state": "SUCCESS"}}}
        self.serve("/graphql", Answer({"data": {"repository": rollup}}))
        self.open_pull(job["head_sha"])

    def test_jobs_stand_in_for_refused_check_runs(self):
        self.refuse_check_runs(self.recorded("jobs").body["jobs"][0])
        self.serve("/jobs", "jobs")
        result = self.expect(self.wait("checks_succeeded", checks=["job1", "job2"]), "satisfied", checks={"passed": 2})
        self.assertIn("other apps", result["checks"]["note"].lower())

    def test_jobs_on_two_pages(self):
        first = self.recorded("jobs-of-attempt-page-1")
        job = first.body["jobs"][0]
        self.refuse_check_runs(job)
        self.serve("/jobs", pages(first, Answer({**first.body, "jobs": [{**job, "id": 1, "name": "second"}]})))
        self.expect(self.wait("checks_succeeded", checks=[job["name"], "second"]), "satisfied", checks={"passed": 2})

    # -- Other subjects

    def test_a_run(self):
        self.serve("/actions/runs/2874767918", "workflow-run")
        selector = {"owner": "hub4j-test-org", "repo": "GHWorkflowRunTest", "run": 2874767918}
        head = "b49a973e2a387787b8b3ef1212b848a1ec4f7b9a"
        result = self.expect(self.wait("workflow_completed", selector), "satisfied", head_sha=head)
        finished = [(run["name"], run["conclusion"]) for run in result["workflows"]]
        self.assertEqual(finished, [("Fast workflow", "success")])

    def test_a_branch(self):
        self.serve("/commits/(heads/)?develop", "commit-sha")
        result = self.start("head_changed", "sigmavirus24/github3.py@develop")
        self.expect(result, "pending", ref="develop", head_sha="977560f205a84449522988b52e196f4bf502f79a")

    def test_a_branch_with_a_slash_that_has_not_moved(self):
        unchanged = self.recorded("commit-sha-not-modified")
        etag = unchanged.headers["ETag"]
        tip = Answer(etag.strip('"'), headers={**self.recorded("commit-sha").headers, "ETag": etag})
        self.serve(
            "/commits/(heads/)?stable/2.6",
            lambda request: unchanged if request.headers["If-None-Match"] == etag else tip,
        )
        result = self.keeps_waiting("head_changed", "commit-sha-not-modified", "PyCQA/flake8@stable/2.6")
        self.expect(result, "pending", head_sha=tip.body)

    def test_an_annotated_tag_is_its_commit(self):
        commit = "8233d9a3459d651b6d17707ac77bda6f4dee0391"
        self.serve("/commits/(tags/)?0.9.3", self.recorded("commit-sha").with_body(commit))
        self.serve("/git/ref/tags/0.9.3", "ref-annotated-tag")
        self.serve("/git/tags/d356e51740a7570d7e344c94a86bee36e41113e9", "tag-object")
        self.expect(self.start("head_changed", "sigmavirus24/github3.py@0.9.3"), "pending", head_sha=commit)

    def test_the_pull_request_of_a_branch(self):
        self.serve("/pulls", only_with(self.recorded("pulls-by-head"), head="hub4j-test-org:test/stable"))
        self.serve("/pulls/259", "pull")
        result = self.wait_in_a_checkout("test/stable", "pr_closed", origin="hub4j-test-org/github-api")
        self.expect(result, "satisfied")

    def test_the_pull_request_of_a_forks_branch(self):
        project = "hub4j-test-org/GHWorkflowRunTest"
        self.serve(f"/repos/{project}", "repository")
        self.serve(f"/repos/{project}/pulls", only_with(self.recorded("pulls-from-fork"), head="holly-cummins:main"))
        self.serve("/pulls/8", "pull")
        result = self.wait_in_a_checkout(
            "main", "pr_closed", origin="holly-cummins/GHWorkflowRunTest", upstream=project
        )
        self.expect(result, "satisfied")

    # -- The merge queue and threads

    def serve_graphql(self, name, **changes):
        """The recordings answer other queries, so this adds the fields that only ours has, and drops other events."""
        answer = self.recorded(name)
        pull = {
            "state": "OPEN",
            "headRefOid": "0" * 40,
            "isInMergeQueue": False,
            "autoMergeRequest": None,
            "baseRef": {"refUpdateRule": {"requiresConversationResolution": True}},
            "reviewThreads": {"nodes": []},
            "timelineItems": {"nodes": []},
            **answer.body["data"]["repository"]["pullRequest"],
            **changes,
        }
        pull["reviewThreads"]["pageInfo"] = {"hasNextPage": False, "endCursor": None}
        for thread in pull["reviewThreads"]["nodes"]:
            comment = thread["comments"]["nodes"][0]
            comment["url"] = f"{self.origin}/pull/8#discussion_r{comment['databaseId']}"
        events = [each for each in pull["timelineItems"]["nodes"] if re.search("Queue|Commit", each["__typename"])]
        pull["timelineItems"]["nodes"] = [{**each, "beforeCommit": None} for each in events]
        self.serve("/graphql", answer.changed(data={"repository": {"pullRequest": pull}}))
        self.open_pull(pull["headRefOid"])
        return pull

    def test_nothing_in_the_queue_has_stalled(self):
        for name in "graphql-merge-queue-queued", "graphql-merge-queue-requeued":
            self.serve_graphql(name)
            self.keeps_waiting("merge_stalled", name)

    def test_leaving_the_queue_to_be_merged_is_no_stall(self):
        self.serve_graphql("graphql-merge-queue-merged")  # REST has yet to hear of the merge.
        self.keeps_waiting("merge_stalled", "graphql-merge-queue-merged")

    def test_an_ejection(self):
        before_rejoining = self.serve_graphql("graphql-merge-queue-requeued")["timelineItems"]["nodes"][:-1]
        changes = {"isInMergeQueue": False, "timelineItems": {"nodes": before_rejoining}}
        self.serve_graphql("graphql-merge-queue-requeued", **changes)
        self.expect(
            self.wait("merge_stalled"), "satisfied", merge_stall={"cause": "ejected", "reason": "failed_checks"}
        )

    def test_a_push_ends_an_ejection(self):
        self.serve_graphql("graphql-merge-queue-removed")
        self.expect(self.wait("merge_stalled"), "satisfied", merge_stall={"cause": "auto_merge_off"})

    def test_threads_stall_only_if_unresolved_and_required(self):
        threads = self.serve_graphql("graphql-review-threads")["reviewThreads"]
        self.expect(self.wait("merge_stalled"), "satisfied", merge_stall={"cause": "auto_merge_off"})
        threads["nodes"][1]["isResolved"] = False
        self.serve_graphql("graphql-review-threads", reviewThreads=threads)
        stall = {"cause": "threads", "threads": [f"{self.origin}/pull/8#discussion_r3599482292"]}
        self.expect(self.wait("merge_stalled"), "satisfied", merge_stall=stall)
        # Without classic protection it is up to the recorded ruleset, which does not want them resolved.
        self.serve_graphql("graphql-review-threads", reviewThreads=threads, baseRef={"refUpdateRule": None})
        self.expect(self.wait("merge_stalled"), "satisfied", merge_stall={"cause": "auto_merge_off"})

    def test_an_error_in_a_200_is_quoted(self):
        self.serve("/graphql", "graphql-error")
        result = self.start("merge_stalled")
        self.assertIn("a verified email", result.get("error", {}).get("message", ""), self.explain("", result))


@needs(RECORDED)
class GitLab(OnRecordings):
    provider = "gitlab"
    selector = "jordilin/gitlapi!33"
    EMPTY = {
        "/merge_requests|/pipelines|/jobs|/bridges|/trigger_jobs|/statuses|/versions": [],
        "/notes|/discussions|/award_emoji|/reviewers": [],
        "/approvals": {"approved": True, "approved_by": []},
        "/projects/[^/]+": {"id": 44438708, "default_branch": "main"},
    }

    def setUp(self):
        super().setUp()
        self.serve("/repository/branches/.+", "branch-not-found")
        self.serve_merge_request("merge-request")

    def serve_merge_request(self, name, **changes):
        answer = self.recorded(name)
        self.serve("/merge_requests/33", answer.changed(**changes) if changes else answer)
        pipeline = answer.body["head_pipeline"]
        if pipeline:
            self.serve(f"/pipelines/{pipeline['id']}", Answer(pipeline))

    # -- Merge requests and their discussion

    def test_mergeable(self):
        self.expect(self.wait("pr_mergeable"), "satisfied", merge_state="mergeable")

    def test_the_branch_is_not_at_the_head(self):
        self.serve("/repository/branches/feature", "branch")
        self.expect(self.wait("pr_mergeable"), "failed", "head_mismatch")

    def test_merged(self):
        self.serve_merge_request("merge-request-merged")
        self.expect(self.wait("pr_merged"), "satisfied", merge_commit_sha="101a42bbbe174d04b465d49caf274dc3b4defeca")

    def test_a_conflict_before_15_6(self):
        self.serve_merge_request("merge-request-before-15.6")
        self.expect(self.wait("merge_conflict"), "satisfied")

    def test_can_be_merged_is_not_mergeable(self):
        self.serve_merge_request("merge-request-before-15.6", has_conflicts=False, merge_status="can_be_merged")
        self.keeps_waiting("pr_mergeable", "merge-request-before-15.6")

    def test_approvals(self):
        self.serve("/approvals", "approvals")
        result = self.expect(self.wait("pr_approved"), "satisfied")
        self.assertCountEqual(result["reviews"]["approved_by"], ["reprazent", "dbalexandre"])

    def test_notes(self):
        self.serve("/notes", "notes-with-diff-note")
        self.keeps_waiting("comment_received", "notes-with-diff-note")
        comment, inline = self.expect(self.wait("comment_received", since="2000-01-01"), "satisfied")["events"]
        self.assertEqual((comment["kind"], comment["body"]), ("comment", "comment to be updated\n\nedited"))
        self.assertEqual(inline["url"], "https://gitlab.com/jordilin/gitlapi/-/merge_requests/33#note_343239317")
        self.assertEqual(inline["code"], {"path": "README.md", "line": 5, "side": "LEFT"})

    def test_unresolved_threads_stall(self):
        blocked = {"blocking_discussions_resolved": False, "detailed_merge_status": "discussions_not_resolved"}
        self.serve_merge_request("merge-request", **blocked)
        self.serve("/discussions", "discussions")
        url = "https://gitlab.com/jordilin/gitlapi/-/merge_requests/33"
        stall = {"cause": "threads", "threads": [f"{url}#note_140674746", f"{url}#note_141485123"]}
        self.expect(self.wait("merge_stalled"), "satisfied", merge_stall=stall)

    # -- Pipelines

    def test_an_earlier_pushs_failure_does_not_count(self):
        self.serve("/pipelines", "pipelines")
        self.serve("/pipelines/1191917538/jobs", "jobs")  # They are another pipeline's.
        self.expect(self.wait("checks_succeeded"), "satisfied", checks={"total": 1, "passed": 1})
        self.expect(self.wait("checks_succeeded", checks=["test_vars"]), "satisfied")

    def test_no_pipeline(self):
        self.serve_merge_request("merge-request-no-pipeline")
        self.expect(self.wait("checks_succeeded"), "failed", "no_checks")

    def test_a_pipeline_of_2019(self):
        project = "/projects/long%2Fnamespace%2Fnbedos%2Fcistern"  # The pipeline has no project_id.
        self.serve(f"{project}/pipelines/103230300", "pipeline")
        self.serve(f"{project}/pipelines/103230300/jobs", "jobs-2019")
        selector = {"owner": "long/namespace/nbedos", "repo": "cistern", "run": 103230300}
        result = self.wait("checks_succeeded", selector, checks=["golang 1.13"])
        self.expect(result, "satisfied", head_sha="6645b9ba15963e480be7763d68d9c275760d555e")

    # -- Other subjects

    def test_a_commit_with_external_statuses(self):
        commit = self.recorded("commit")
        self.serve(r"/repository/commits/11b37d9\w*", commit)
        self.serve("/pipelines", only_with(Answer([commit.body["last_pipeline"]]), sha=commit.body["id"]))
        self.serve("/pipelines/81824705", Answer(commit.body["last_pipeline"]))
        self.serve("/statuses", "commit-statuses")  # They have no pipeline_id.
        result = self.wait("checks_succeeded", "packit-service/ogr-tests@11b37d9", checks=["default", "test"])
        self.expect(result, "satisfied", head_sha=commit.body["id"], checks={"passed": 2})

    def test_a_branch(self):
        branch = self.recorded("branch")
        self.serve("/repository/branches/change", branch)
        self.serve("/repository/commits/change", Answer(branch.body["commit"]))
        result = self.start("head_changed", "packit-service/ogr-tests@change")
        self.expect(result, "pending", head_sha="d490ec67dd98f69dfdc1732b98bb3189f0e0aace")

    def test_a_missing_branch(self):
        result = self.start("head_changed", "packit-service/ogr-tests@non-existing")
        self.expect(result, None, wait_id=None, error={"kind": "not_found"})

    def test_a_fork_has_a_branch_of_the_same_name(self):
        project = "packit-service/ogr-tests"
        listed = self.recorded("merge-requests")
        of_the_branch = listed.with_body([row for row in listed.body if row["source_branch"] == "pr-test1"])
        self.serve("/projects/packit-service%2Fogr-tests", Answer({"id": 14233409, "path_with_namespace": project}))
        self.serve("/merge_requests", only_with(of_the_branch, source_branch="pr-test1"))
        self.serve("/merge_requests/52", "merge-request-merged")  # The fork's, 54, comes first in the list.
        self.expect(self.wait_in_a_checkout("pr-test1", "pr_merged", origin=project), "satisfied")


def audit_recordings():
    """Prints what became of the recordings, and returns whether each is accounted for."""
    everything = {f"{path.parent.name}/{path.stem}" for path in RECORDED.glob("*/*.json")}
    faults = [
        *(f"{name} was not asked for." for name in sorted(everything - asked_for - set(NEVER_ASKED_FOR))),
        *(f"{name} was asked for: take it off NEVER_ASKED_FOR." for name in NEVER_ASKED_FOR if name in asked_for),
    ]
    print(f"The product asked for {len(everything & asked_for)} of {len(everything)} recorded responses.")
    for name, reason in NEVER_ASKED_FOR.items():
        print(f"  Never {name}: {reason}.")
    for fault in faults:
        print(f"FAILED: {fault}")
    return not faults


def main():
    result = unittest.main(exit=False).result
    for reason in sorted({reason for _, reason in result.skipped}):
        print(f"Skipped some tests: {reason}.")
    is_whole_run = RECORDED.is_dir() and not sys.argv[1:]
    is_accounted_for = audit_recordings() if is_whole_run else True
    return 0 if result.wasSuccessful() and is_accounted_for else 1


if __name__ == "__main__":
    sys.exit(main())
