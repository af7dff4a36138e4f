"""Checks the server against what others wrote: the official MCP clients, MCP's schemas, and GitHub's real responses.

    python .ci/interop.py [REFERENCE]

REFERENCE, by default the folder `shared` beside the checkout, holds mcp-schema/REVISION.json (from
modelcontextprotocol/modelcontextprotocol) and recorded/github/*.json (from the test data of hub4j/github-api).
"""

import asyncio
import json
import subprocess
import sys
import unittest
from pathlib import Path

import jsonschema
import mcp

ROOT = Path(__file__).resolve().parents[1]
REFERENCE = Path(sys.argv.pop(1)) if sys.argv[1:] else ROOT.parent / "shared"
sys.path.insert(0, str(ROOT))

import dumbwaiter_mcp as dw  # noqa: E402
from test_dumbwaiter_mcp import QUICK, Story, bare, reply  # noqa: E402

START = {"selector": {"owner": "acme", "repo": "widgets", "pr": 42}, "condition": "checks_succeeded"}
MODES = {"auto": "2026-07-28", "legacy": "2025-11-25"}


class Clients(Story):
    def server(self):
        return {"command": sys.executable, "args": [dw.__file__], "env": bare(self.fake.environment(self.db, **QUICK))}

    def test_the_python_sdk_across_a_restart(self):
        async def drive(mode, job):
            async def on_progress(progress, total, message):
                self.pull.finish(job)

            parameters = mcp.StdioServerParameters(**self.server())
            async with mcp.Client(parameters, mode=mode) as client:
                self.assertEqual(client.protocol_version, MODES[mode])
                self.assertEqual([tool.name for tool in (await client.list_tools()).tools], list(dw.TOOLS))
                self.assertTrue((await client.call_tool("wait_start", {})).is_error)
                wait = self.pending((await client.call_tool("wait_start", START)).structured_content)
            async with mcp.Client(parameters, mode=mode) as client:
                arguments = {"wait_id": wait["wait_id"], "timeout_secs": 30}
                result = await client.call_tool("wait_await", arguments, progress_callback=on_progress)
                self.expect(result.structured_content, "satisfied", says="green")

        for mode in MODES:
            asyncio.run(drive(mode, self.pull.job(mode)))

    def test_the_typescript_sdk(self):
        for mode, revision in MODES.items():
            job, script = self.pull.job(mode), json.dumps({"mode": mode, "server": self.server(), "start": START})
            with subprocess.Popen(["node", ROOT / ".ci/client.mjs", script], stdout=subprocess.PIPE) as node:
                self.assertIn("to come", json.loads(node.stdout.readline())["progress"])
                self.pull.finish(job)
                heard = json.loads(node.stdout.readlines()[-1])
            self.assertEqual((node.returncode, heard["tools"], heard["revision"]), (0, len(dw.TOOLS), revision))
            self.expect(heard["result"], "satisfied", says="green")


class Schemas(Story):
    def validate(self, revision, name, value):
        schema = json.loads((REFERENCE / f"mcp-schema/{revision}.json").read_text())
        pointer = f"#/{'$defs' if '$defs' in schema else 'definitions'}/{name}"
        jsonschema.validators.validator_for(schema)({**schema, "$ref": pointer}).validate(value)

    def test_each_revisions_messages(self):
        self.pull.comment("hello")
        for revision in dw.REVISIONS:
            server = self.spawn(revision)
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


class Recorded(Story):
    """Serves recorded bodies to the real process. Whatever was not recorded is the fake's empty list."""

    def setUp(self):
        super().setUp()
        self.server = self.spawn()

    def serve(self, pattern, name, **changes):
        body = json.loads((REFERENCE / f"recorded/github/{name}.json").read_text())["body"]
        self.fake.fail(pattern, reply(200, {**body, **changes} if changes else body))
        self.fake.faults.insert(0, self.fake.faults.pop())
        return body

    def wait(self, condition, **filters):
        return self.server.call(
            "wait_start", selector=self.selector, condition=condition, filters=filters, timeout_secs=3
        )

    def test_a_closed_pull_request_that_says_clean(self):
        self.serve("pulls/42$", "pull")
        self.assertNotIn("merge_commit_sha", self.expect(self.wait("pr_closed"), "satisfied"))
        self.expect(self.wait("pr_merged"), "failed", "pr_closed")
        self.expect(self.wait("pr_mergeable"), "failed", "pr_closed")

    def test_reviews(self):
        self.serve("pulls/42$", "pull")
        self.serve("reviews", "reviews")
        result = self.expect(self.wait("pr_approved"), "satisfied", says="approved by sahansera-test2;")
        self.assertEqual(self.bodies(result), ["LGTM 👍 "])
        self.serve("pulls/42$", "pull-with-deleted-reviewer")
        self.serve("reviews", "reviews-deleted-reviewer")
        self.assertEqual(self.wait("pr_approved")["reviews"], {"approved_by": ["ghost"]})
        self.serve("reviews", "reviews-pending-draft")
        self.expect(self.wait("comment_received", since="2000-01-01"), "failed", "pr_closed")

    def test_checks(self):
        self.serve("rules/branches", "branch-rules")
        self.serve("check-runs", "check-runs-page-2")
        self.assertEqual(self.wait("checks_succeeded")["checks"], {"state": "success", "total": 2, "passed": 2})
        runs = self.serve(r"actions/runs\?", "workflow-runs-awaiting-approval")["workflow_runs"]
        self.expect(self.wait("checks_succeeded"), "failed", "checks_blocked", "Slow workflow")
        self.serve(
            r"actions/runs\?", "workflow-runs-awaiting-approval", workflow_runs=[{**runs[0], "conclusion": "success"}]
        )
        self.serve("/jobs", "jobs")
        self.fake.faults[-2].response = reply(403)
        result = self.expect(self.wait("checks_succeeded", checks=["job1", "job2"]), "satisfied")
        self.assertIn("other apps", result["checks"]["note"])

    def test_events(self):
        self.serve("issues/42/comments", "issue-comments")
        self.serve("issues/42/reactions", "pull-body-reactions")
        self.serve("pulls/42/comments", "review-comments-reply-and-reactions")
        self.serve("pulls/comments/1641776783/reactions", "review-comment-reactions")
        self.expect(self.wait("comment_received"), "timeout")
        result = self.wait("comment_received", since="2000-01-01")
        kinds = ["comment"] * 2 + ["reaction"] + ["review_comment"] * 3 + ["reaction"] * 7 + ["review_comment"]
        self.assertEqual([event["kind"] for event in result["events"]], kinds)
        self.assertEqual(
            self.bodies(result)[:4], ["First comment", "Second comment", "confused", "Sample review comment"]
        )
        last = result["events"][-1]
        self.assertEqual((last["in_reply_to"], last["code"]["line"]), ("review_comment:1641776783", 3))
        self.assertEqual(sum(result["events"][5]["reactions"].values()), 7)


if __name__ == "__main__":
    unittest.main()
